"""This module puts the viewer together from its panels and renderers.

It has no rendering thread. `nvs view` runs it in the main thread, and `nvs train --view` between two batches.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from time import perf_counter, sleep

import viser

from nvs import progress
from nvs.geometry.box import OrientedBox
from nvs.models.base import Model
from nvs.project.runs import Run
from nvs.training.interrupts import deferred_interrupts
from nvs.viewer.address import Address
from nvs.viewer.panels.capture import CapturePanel
from nvs.viewer.panels.conditions import add_conditions
from nvs.viewer.panels.crop import CropPanel
from nvs.viewer.panels.mesh import MeshPanel
from nvs.viewer.panels.path import PathPanel
from nvs.viewer.renderer import ClientRenderer, DisplayedModel
from nvs.viewer.scene import ViewerScene, landscape_keyframe
from nvs.viewer.server import listening
from nvs.viewer.task_queue import TaskQueue, valid_unicode

_CHANNELS = {"Colour": "rgb", "Depth": "depth", "Normals": "normal"}
_MESH, _NOTHING = "Mesh", "Nothing"
_NEAR = 0.05  # in viser's frame
_IDLE_SECONDS = 0.01
_SHARE_MOVING, _SHARE_AT_REST = 0.5, 0.1  # of a training run's time, while someone is looking


class Viewer:
    def __init__(self, server: viser.ViserServer, info: ViewerScene, model: Model | None) -> None:
        self._server, self._viser_frame, self._tasks = server, info.viser_frame, TaskQueue(server)
        self._displayed = None if model is None else DisplayedModel(model, info.cameras)
        self._renderers: dict[int, ClientRenderer] = {}
        self._preview_at = self._refresh_at = 0.0
        parts, project = (server, self._tasks, self._viser_frame), info.project

        server.gui.set_panel_label(valid_unicode(info.title))
        choices = [*(_CHANNELS if model else ()), *([_NOTHING, _MESH] if project else ())]
        self._choice = server.gui.add_dropdown("Show", choices)
        self._choice.on_update(self._tasks.callback(lambda _: self._show()))
        self._shown = self._choice.value  # the last choice that could be shown
        if self._displayed is not None:
            add_conditions(server, self._tasks, self._displayed, info.trained_on)
        self._mesh = MeshPanel(*parts, project) if project else None
        start = landscape_keyframe(info.cameras[0]) if model else info.overview
        self._viser_frame.move_camera(server.initial_camera, start)
        server.initial_camera.near = _NEAR
        if project:
            capture = CapturePanel(server, self._tasks, info, project, start)
            capture.show_cameras(model is None)
            capture.show_points(model is None)
            CropPanel(*parts, project, self._dim_outside)
        self.paths = PathPanel(server, self._tasks, info)
        self._show()

    def serve(self, stop: Callable[[], bool]) -> None:
        while not stop():
            worked, previewed = self._tasks.run_pending(), self._for_each_client(ClientRenderer.draw_preview)
            if not (previewed or self._for_each_client(ClientRenderer.refine) or worked):
                sleep(_IDLE_SECONDS)

    def watch(self, model: Model) -> None:
        """Take a turn between two batches of training. With no page open, it renders nothing."""
        assert self._displayed is not None
        self._displayed.model = model
        self._tasks.run_pending()
        began = perf_counter()
        if began < self._preview_at:
            return
        if self._for_each_client(ClientRenderer.draw_preview):
            self._preview_at, self._refresh_at = began + (perf_counter() - began) / _SHARE_MOVING, 0.0
        elif began > self._refresh_at and self._for_each_client(ClientRenderer.refresh):
            self._refresh_at = began + (perf_counter() - began) / _SHARE_AT_REST

    def close(self, cause: str) -> None:
        """Keep the unsaved keyframes, and leave a notice in each page, which starts with the sentence `cause`."""
        with deferred_interrupts():
            self._tasks.run_requests()
            if kept := self.paths.keep_unsaved():
                progress.announce(kept)
            text = " ".join(filter(None, (cause, kept, "To go on, run nvs view, and open its new address.")))
            for client in self._server.get_clients().values():
                client.add_notification("The viewer has ended", valid_unicode(text), auto_close_seconds=None)

    def _for_each_client(self, draw: Callable[[ClientRenderer], bool]) -> bool:
        """Return whether any client got an image."""
        if self._displayed is None:
            return False
        self._renderers = {
            key: self._renderers.get(key) or ClientRenderer(client, self._viser_frame, self._displayed)
            for key, client in self._server.get_clients().items()
        }
        return sum(self._tasks.attempt(partial(draw, renderer)) for renderer in self._renderers.values()) > 0

    def _show(self) -> None:
        """A choice that fails is taken back, so that it can be made again."""
        choice = self._choice.value
        try:
            if self._mesh is not None and choice == _MESH:
                self._mesh.show()
            elif self._mesh is not None:
                self._mesh.hide()
            if self._displayed is not None:
                self._displayed.show(_CHANNELS.get(choice))
        except Exception:
            self._choice.value = self._shown  # type: ignore[misc]  # mypy misses viser's setter
            raise
        self._shown = choice

    def _dim_outside(self, box: OrientedBox | None) -> None:
        if self._displayed is not None:
            self._displayed.dim_outside(box)


@contextmanager
def watching(address: Address, run: Run, model: Model) -> Iterator[Callable[[Model], None]]:
    """Serve the viewer, and yield the function that gives it a turn between two batches."""
    with listening(address) as (server, url):
        viewer = Viewer(server, ViewerScene.of_project(run.project, run), model)
        progress.announce(f"The viewer is at {url} while this trains.")
        cause = "Training has failed. The terminal says why."
        try:
            yield viewer.watch
            cause = "Training has finished." if run.finished else "Training was stopped."
        finally:
            viewer.close(cause)
