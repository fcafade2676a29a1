from contextlib import ExitStack
from dataclasses import replace
from time import monotonic

import numpy as np
import pytest

import nvs
from nvs.project.directory import open_project
from nvs.project.reference_poses import reference_poses
from nvs.viewer.address import HOST, Address
from nvs.viewer.server import listening
from nvs.viewer.viewer import Viewer
from tests.support.visitor import Visitor
from tests.viewer.scene import BARE


class Visit(Visitor):
    """One visitor, who stands where the viewer starts them. The viewer works only within `until`."""

    def __init__(self, viewer, url, size):
        super().__init__(url)
        self.viewer, self.url, self.size = viewer, url, size
        self.until(lambda: self.got("ReplayDoneMessage"))
        self.look(*self.placed(), size)

    def until(self, condition):
        deadline = monotonic() + 30
        self.viewer.serve(lambda: bool(condition()) or monotonic() > deadline)
        assert condition()

    def answer(self, act, read):
        """The first new item of the list `read()` after `act()`."""
        before = len(read())
        act()
        self.until(lambda: len(read()) > before)
        return read()[before]

    def sharp_picture(self, act=lambda: None):
        """A picture at rest is told from a quick one by its finer quantisation."""
        return self.answer(
            act, lambda: [each for each in self.pictures() if each.size == self.size and each.quantization[0][0] < 4]
        )

    def notice(self, label, value=True):
        return self.answer(lambda: self.set(label, value), self.notices)

    def settle(self):
        """Wait until all that was sent has been done. Requests are done in order, and the last here is refused."""
        mark = f"mark-{len(self.notices())}"
        self.set("Open", mark)
        self.until(lambda: any(each.startswith(mark) for each in self.notices()))

    def do(self, *steps):
        """Each step is a button's label, or a label and a value. Returns the notices that they led to."""
        before = len(self.notices())
        for step in steps:
            self.set(*((step,) if isinstance(step, str) else step))
        self.settle()
        return [each for each in self.notices()[before:] if not each.startswith("mark-")]

    def stand_at(self, camera):
        self.look(
            *BARE.viser_frame.to_viser(camera.position + np.outer([0, 1], camera.forward)), np.radians(40), self.size
        )


@pytest.fixture
def project(posed_source, tmp_path):
    return open_project(nvs.process(posed_source, project=tmp_path / "project").project)


@pytest.fixture
def viewer_scene(project):
    return replace(BARE, references=reference_poses(project), project=project, views=project.views)


@pytest.fixture
def visit():
    with ExitStack() as stack:

        def start(viewer_scene, model, size=(96, 72)):
            server, url = stack.enter_context(listening(Address.checked(HOST, 0)))
            return stack.enter_context(Visit(Viewer(server, viewer_scene, model), url, size))

        yield start
