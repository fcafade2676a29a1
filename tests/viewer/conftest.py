from contextlib import ExitStack
from time import monotonic

import pytest

from nvs.viewer.address import HOST, Address
from nvs.viewer.server import listening
from nvs.viewer.viewer import Viewer
from tests.support.visitor import Visitor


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


@pytest.fixture
def visit():
    with ExitStack() as stack:

        def start(exhibit, model, size=(96, 72)):
            server, url = stack.enter_context(listening(Address.checked(HOST, 0)))
            return stack.enter_context(Visit(Viewer(server, exhibit, model), url, size))

        yield start
