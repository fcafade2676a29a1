"""This module puts the viewer together from its panels and renderers.

It has no rendering thread. `nvs view` runs it in the main thread, and `nvs train --view` between two batches.
"""

from collections.abc import Callable
from functools import partial
from time import monotonic, perf_counter, sleep
from typing import Any

import numpy as np
import viser

from nvs import progress
from nvs.geometry.box import OrientedBox
from nvs.geometry.selection import EVERYTHING, Sphere
from nvs.meshing.objects.presentation import choose_subject
from nvs.models.base import Model, Viewpoint
from nvs.rendering.scene import LoadedScene
from nvs.training.interrupts import deferred_interrupts
from nvs.viewer.framing import Framing, OrbitCamera
from nvs.viewer.panels.capture import CapturePanel
from nvs.viewer.panels.conditions import add_conditions
from nvs.viewer.panels.crop import CropPanel
from nvs.viewer.panels.eraser import Eraser, EraserTool
from nvs.viewer.panels.mesh import MeshPanel
from nvs.viewer.panels.objects import ObjectTool
from nvs.viewer.panels.path import PathPanel
from nvs.viewer.panels.ruler import Ruler
from nvs.viewer.panels.tools import Tool, ToolPanel
from nvs.viewer.renderer import ClientRenderer, DisplayedModel
from nvs.viewer.scene import ViewerScene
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
        self._info, self._framing = info, Framing(server, info)
        self._preview_at = self._refresh_at = 0.0
        self.used_at = 0.0  # by the monotonic clock: when `serve` last answered a move or a request
        parts, project = (server, self._tasks, self._viser_frame), info.project

        server.gui.set_panel_label(valid_unicode(info.title))
        channels = [name for name, channel in _CHANNELS.items() if model and (model.has_geometry or channel == "rgb")]
        choices = [*channels, *([_NOTHING, _MESH] if project else ())]
        self._choice = server.gui.add_dropdown("Show", choices)
        self._choice.on_update(self._tasks.callback(lambda _: self._show()))
        self._shown = self._choice.value  # the last choice that could be shown
        if self._displayed is not None:
            add_conditions(server, self._tasks, self._displayed, info.trained_on)
        self._mesh = MeshPanel(*parts, project) if project else None
        home = server.gui.add_button("Frame", hint="Show all that is kept, or else the scene's main object.")
        home.on_click(self._tasks.callback(self._go_home))
        with server.gui.add_folder("Tools") as folder:
            tools = ToolPanel(*parts)
        self._crop = CropPanel(*parts, project) if project else None
        if self._displayed is not None:
            with folder:
                self._add_tools(tools, self._displayed)
        is_cropped = self._crop is not None and self._crop.selection.box is not None
        self._framing.start_from(self._home() if is_cropped or model is None else OrbitCamera(info.cameras[0]))
        server.initial_camera.near = _NEAR
        if project:
            capture = CapturePanel(server, self._tasks, info, project, self._framing)
            capture.show_cameras(model is None)
            capture.show_points(model is None)
        self.paths = PathPanel(server, self._tasks, info)
        self._show()

    def serve(self, stop: Callable[[], bool]) -> None:
        while not stop():
            self._tasks.attempt(self._framing.follow_windows)
            worked, previewed = self._tasks.run_pending(), self._for_each_client(ClientRenderer.draw_preview)
            if worked or previewed:
                self.used_at = monotonic()
            if not (previewed or self._for_each_client(ClientRenderer.refine) or worked):
                sleep(_IDLE_SECONDS)

    def watch(self, model: Model) -> None:
        """Take a turn between two batches of training. With no page open, it renders nothing."""
        assert self._displayed is not None
        self._displayed.set_model(model)
        self._tasks.attempt(self._framing.follow_windows)
        self._tasks.run_pending()
        began = perf_counter()
        if began < self._preview_at:
            return
        if self._for_each_client(ClientRenderer.draw_preview):
            self._preview_at, self._refresh_at = began + (perf_counter() - began) / _SHARE_MOVING, 0.0
        elif began > self._refresh_at and self._for_each_client(ClientRenderer.refresh):
            self._refresh_at = began + (perf_counter() - began) / _SHARE_AT_REST

    def redraw(self) -> None:
        """Start every visitor's image afresh, as when training has ended."""
        self._renderers = {}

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

    def _add_tools(self, tools: ToolPanel, displayed: DisplayedModel) -> None:
        server, tasks, info, crop = self._server, self._tasks, self._info, self._crop
        offered: dict[str, Tool] = {"Ruler": Ruler(server, tasks, info, displayed)}
        if crop is not None:
            eraser = Eraser(server, tasks, info.viser_frame, crop, displayed)
            offered["Erase with a sphere"] = EraserTool(eraser, Sphere)
            offered["Erase with a box"] = EraserTool(eraser, OrientedBox)
            offered["Choose an object"] = ObjectTool(server, tasks, info, crop, displayed)
            crop.on_change(lambda: displayed.select(crop.selection))
            crop.on_change(lambda: displayed.reveal_outside(crop, crop.is_editing))
        tools.offer(offered)

    def _home(self) -> OrbitCamera:
        """Return the view of what an orbit would keep whole."""
        info, displayed = self._info, self._displayed
        if displayed is None:
            return self._framing.overview
        scene = LoadedScene(info.title, displayed.model, list(map(Viewpoint, info.cameras)), np.eye(4), {})
        selection = self._crop.selection if self._crop else EVERYTHING
        subject = choose_subject(scene, scene.model.restricted_to(selection), selection, None)
        return OrbitCamera.of_subject(subject, info.cameras[0])

    def _go_home(self, event: Any) -> None:
        self._framing.move(event.client, home := self._home())
        self._framing.start_from(home)
