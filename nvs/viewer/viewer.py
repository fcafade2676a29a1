"""The viewer as a whole. It has no thread of its own for drawing: its owner gives it turns."""

from collections.abc import Callable
from functools import partial
from time import perf_counter, sleep

import viser

from nvs import progress
from nvs.geometry.box import OrientedBox
from nvs.models.base import Model
from nvs.training.interrupts import deferred_interrupts
from nvs.viewer.canvas import Canvas
from nvs.viewer.capture_panel import CapturePanel
from nvs.viewer.conditions_panel import add_conditions
from nvs.viewer.crop_panel import CropPanel
from nvs.viewer.desk import Desk, plain
from nvs.viewer.exhibit import Exhibit, standing_at
from nvs.viewer.mesh_panel import MeshPanel
from nvs.viewer.path_panel import PathPanel
from nvs.viewer.screen import Screen

_CHANNELS = {"Colour": "rgb", "Depth": "depth", "Normals": "normal"}
_MESH, _NOTHING = "Mesh", "Nothing"
_NEAR = 0.05  # in the browser's frame
_IDLE_SECONDS = 0.01
_SHARE_MOVING, _SHARE_AT_REST = 0.5, 0.1  # of a training run's time, while someone is looking


class Viewer:
    def __init__(self, server: viser.ViserServer, exhibit: Exhibit, model: Model | None) -> None:
        self._server, self._space, self._desk = server, exhibit.space, Desk(server)
        self._canvas = None if model is None else Canvas(model, exhibit.cameras)
        self._screens: dict[int, Screen] = {}
        self._follow_at = self._refresh_at = 0.0
        parts, project = (server, self._desk, self._space), exhibit.project

        server.gui.set_panel_label(plain(exhibit.title))
        choices = [*(_CHANNELS if model else ()), *([_NOTHING, _MESH] if project else ())]
        self._choice = server.gui.add_dropdown("Show", choices)
        self._choice.on_update(self._desk.will(lambda _: self._show()))
        self._shown = self._choice.value  # the last choice that could be shown
        if self._canvas is not None:
            add_conditions(server, self._desk, self._canvas, exhibit.trained_on)
        self._mesh = MeshPanel(*parts, project) if project else None
        start = standing_at(exhibit.cameras[0]) if model else exhibit.overview
        self._space.move(server.initial_camera, start)
        server.initial_camera.near = _NEAR
        if project:
            capture = CapturePanel(server, self._desk, exhibit, project, start)
            capture.show_cameras(model is None)
            capture.show_points(model is None)
            CropPanel(*parts, project, self._dim_outside)
        self.paths = PathPanel(server, self._desk, exhibit)
        self._show()

    def serve(self, stop: Callable[[], bool]) -> None:
        while not stop():
            worked, followed = self._desk.work(), self._on_each_screen(Screen.follow)
            if not (followed or self._on_each_screen(Screen.sharpen) or worked):
                sleep(_IDLE_SECONDS)

    def watch(self, model: Model) -> None:
        """A turn between two steps of training. With nobody looking, it draws nothing."""
        assert self._canvas is not None
        self._canvas.model = model
        self._desk.work()
        began = perf_counter()
        if began < self._follow_at:
            return
        if self._on_each_screen(Screen.follow):
            self._follow_at, self._refresh_at = began + (perf_counter() - began) / _SHARE_MOVING, 0.0
        elif began > self._refresh_at and self._on_each_screen(Screen.refresh):
            self._refresh_at = began + (perf_counter() - began) / _SHARE_AT_REST

    def close(self, cause: str) -> None:
        """Keep the unsaved keyframes, and leave a notice in each page, which starts with the sentence `cause`."""
        with deferred_interrupts():
            self._desk.do_requests()
            if kept := self.paths.keep_unsaved():
                progress.announce(kept)
            text = " ".join(filter(None, (cause, kept, "To go on, run nvs view, and open its new address.")))
            for client in self._server.get_clients().values():
                client.add_notification("The viewer has ended", plain(text), auto_close_seconds=None)

    def _on_each_screen(self, draw: Callable[[Screen], bool]) -> bool:
        """Whether any drew."""
        if self._canvas is None:
            return False
        self._screens = {
            key: self._screens.get(key) or Screen(client, self._space, self._canvas)
            for key, client in self._server.get_clients().items()
        }
        return sum(self._desk.attempt(partial(draw, screen)) for screen in self._screens.values()) > 0

    def _show(self) -> None:
        """A choice that fails is taken back, so that it can be made again."""
        choice = self._choice.value
        try:
            if self._mesh is not None and choice == _MESH:
                self._mesh.show()
            elif self._mesh is not None:
                self._mesh.hide()
            if self._canvas is not None:
                self._canvas.show(_CHANNELS.get(choice))
        except Exception:
            self._choice.value = self._shown  # type: ignore[misc]  # mypy misses viser's setter
            raise
        self._shown = choice

    def _dim_outside(self, box: OrientedBox | None) -> None:
        if self._canvas is not None:
            self._canvas.dim_outside(box)
