"""This panel shows the capture's cameras, photos and sparse points. Nothing is read until it is asked for."""

from functools import partial
from typing import Any

import cv2
import numpy as np
import viser

from nvs.errors import NvsError
from nvs.geometry.keyframes import Keyframe
from nvs.project.directory import Project
from nvs.project.views import View
from nvs.viewer.framing import Framing, OrbitCamera
from nvs.viewer.scene import ViewerScene
from nvs.viewer.task_queue import NONE, TaskQueue, valid_unicode

MAX_CAMERAS, MAX_POINTS = 300, 300_000  # Beyond these, an even selection is shown.

_THUMBNAIL, _PHOTO = 128, 640  # long sides
_MIN_DISTANCE = 0.3  # in viser's frame; so near to a camera, its thumbnail would fill the window
_TRAINED, _HELD_OUT = (90, 170, 255), (255, 160, 60)


class CapturePanel:
    def __init__(
        self, server: viser.ViserServer, tasks: TaskQueue, info: ViewerScene, project: Project, framing: Framing
    ) -> None:
        self._server, self._framing = server, framing
        self._scene, self._tasks, self._info, self._project = server.scene, tasks, info, project
        self._viser_frame, views = info.viser_frame, info.views
        self._views = {valid_unicode(view.name): view for view in views[:: -(-len(views) // MAX_CAMERAS)]}
        self._frusta: viser.FrameHandle | None = None
        self._cloud: viser.PointCloudHandle | None = None
        with server.gui.add_folder("Capture"):
            self._cameras = server.gui.add_checkbox("Cameras", False, hint="Click one to stand where it stood.")
            self._points = server.gui.add_checkbox("Sparse points", False)
            self._name = server.gui.add_dropdown("Go to photo", [NONE, *self._views])
            self._photo = server.gui.add_image(np.zeros((1, 1, 3), np.uint8), format="jpeg", visible=False)
            self._hide = server.gui.add_button("Hide photo", visible=False)
        self._hide.on_click(tasks.callback(lambda _: self._show_photo(False)))
        self._cameras.on_update(tasks.callback(lambda _: self._toggle_cameras()))
        self._points.on_update(tasks.callback(lambda _: self.show_points(self._points.value)))
        tasks.on_choice(self._name, self._go_to)

    def show_cameras(self, shown: bool) -> None:
        if self._frusta is None and shown:
            self._frusta = self._scene.add_frame("/cameras", show_axes=False)
            for index, (name, view) in enumerate(self._views.items()):
                frustum = self._scene.add_camera_frustum(
                    f"/cameras/{index}",
                    aspect=view.camera.width / view.camera.height,
                    scale=0.12,
                    thickness=1.5,
                    thickness_units="screen",
                    color=_HELD_OUT if view.name in self._info.held_out else _TRAINED,
                    format="jpeg",
                    cast_shadow=False,
                    receive_shadow=False,
                    **self._viser_frame.frustum(Keyframe.of(view.camera)),
                )
                frustum.on_click(self._tasks.callback(partial(self._go_to, name)))
                self._tasks.add_background(partial(_load_thumbnail, view, frustum))
        if self._frusta is not None:
            self._cameras.value = self._frusta.visible = shown
        # A page that is loaded or reset now would otherwise start inside the first photo's thumbnail.
        self._framing.start_outside(shown)

    def show_points(self, shown: bool) -> None:
        if self._cloud is None and shown:
            positions, colors = self._project.read_points()
            step = len(positions) // MAX_POINTS + 1
            self._cloud = self._scene.add_point_cloud(
                "/points",
                self._viser_frame.to_viser(positions[::step]),
                colors[::step],
                point_size=0.008,
                point_shape="circle",
                precision="float32",
            )
        if self._cloud is not None:
            self._points.value = self._cloud.visible = shown

    def _toggle_cameras(self) -> None:
        shown, positions = self._cameras.value, self._viser_frame.to_viser(self._info.positions)
        self.show_cameras(shown)
        for client in self._server.get_clients().values() if shown else ():
            if np.linalg.norm(positions - client.camera.position, axis=1).min() < _MIN_DISTANCE:
                self._framing.move(client, self._framing.overview)

    def _go_to(self, name: str, event: Any) -> None:
        if (view := self._views.get(name)) is None:
            raise NvsError(f"The project has no photo called {name}.")
        self._show_photo(False)
        self.show_cameras(False)
        self._framing.move(event.client, OrbitCamera(view.camera))
        self._photo.image = _small_photo(view, _PHOTO)
        self._photo.label = name
        self._show_photo(True)

    def _show_photo(self, shown: bool) -> None:
        self._photo.visible = self._hide.visible = shown


def _load_thumbnail(view: View, frustum: viser.CameraFrustumHandle) -> None:
    frustum.image = _small_photo(view, _THUMBNAIL)


def _small_photo(view: View, long_side: int) -> np.ndarray:
    """Return the photo as uint8 [H, W, 3], on white."""
    camera = view.camera.fitted(long_side)
    pixels = cv2.resize(view.read_picture(), (camera.width, camera.height), interpolation=cv2.INTER_AREA)
    if pixels.shape[2] == 3:
        return pixels
    return (255 - (255 - pixels[..., :3]) * (pixels[..., 3:] / 255)).round().astype(np.uint8)
