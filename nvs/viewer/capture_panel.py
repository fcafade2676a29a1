"""The capture: its cameras with their photos, and its sparse points. Nothing is read until it is asked for."""

from functools import partial
from typing import Any

import cv2
import numpy as np
import viser

from nvs.errors import NvsError
from nvs.geometry.keyframes import Keyframe
from nvs.project.directory import Project
from nvs.project.views import View
from nvs.viewer.desk import NONE, Desk, plain
from nvs.viewer.exhibit import Exhibit, standing_at

MOST_CAMERAS, MOST_POINTS = 300, 300_000  # of more, an even selection is shown

_THUMBNAIL, _PHOTO = 128, 640  # long sides
_CLOSE = 0.3  # in the browser's frame; so near to a camera, its thumbnail would fill the window
_TRAINED, _HELD_OUT = (90, 170, 255), (255, 160, 60)


class CapturePanel:
    def __init__(
        self, server: viser.ViserServer, desk: Desk, exhibit: Exhibit, project: Project, start: Keyframe
    ) -> None:
        """`start` is where a new page's camera stands while the cameras are hidden."""
        self._server, self._start = server, start
        self._scene, self._desk, self._exhibit, self._project = server.scene, desk, exhibit, project
        self._space, views = exhibit.space, exhibit.views
        self._views = {plain(view.name): view for view in views[:: -(-len(views) // MOST_CAMERAS)]}
        self._frusta: viser.FrameHandle | None = None
        self._cloud: viser.PointCloudHandle | None = None
        with server.gui.add_folder("Capture"):
            self._cameras = server.gui.add_checkbox("Cameras", False, hint="Click one to stand where it stood.")
            self._points = server.gui.add_checkbox("Sparse points", False)
            self._name = server.gui.add_dropdown("Go to photo", [NONE, *self._views])
            self._photo = server.gui.add_image(np.zeros((1, 1, 3), np.uint8), format="jpeg", visible=False)
            self._hide = server.gui.add_button("Hide photo", visible=False)
        self._hide.on_click(desk.will(lambda _: self._show_photo(False)))
        self._cameras.on_update(desk.will(lambda _: self._switch_cameras()))
        self._points.on_update(desk.will(lambda _: self.show_points(self._points.value)))
        desk.on_choice(self._name, self._visit)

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
                    color=_HELD_OUT if view.name in self._exhibit.held_out else _TRAINED,
                    format="jpeg",
                    cast_shadow=False,
                    receive_shadow=False,
                    **self._space.frustum(Keyframe.of(view.camera)),
                )
                frustum.on_click(self._desk.will(partial(self._visit, name)))
                self._desk.later(partial(_hang, view, frustum))
        if self._frusta is not None:
            self._cameras.value = self._frusta.visible = shown
        # A page that is loaded or reset now would otherwise start inside the first photo's thumbnail.
        self._space.move(self._server.initial_camera, self._exhibit.overview if shown else self._start)

    def show_points(self, shown: bool) -> None:
        if self._cloud is None and shown:
            positions, colours = self._project.read_points()
            step = len(positions) // MOST_POINTS + 1
            self._cloud = self._scene.add_point_cloud(
                "/points",
                self._space.enter(positions[::step]),
                colours[::step],
                point_size=0.008,
                point_shape="circle",
                precision="float32",
            )
        if self._cloud is not None:
            self._points.value = self._cloud.visible = shown

    def _switch_cameras(self) -> None:
        shown, positions = self._cameras.value, self._space.enter(self._exhibit.positions)
        self.show_cameras(shown)
        for client in self._server.get_clients().values() if shown else ():
            if np.linalg.norm(positions - client.camera.position, axis=1).min() < _CLOSE:
                self._space.move(client.camera, self._exhibit.overview)

    def _visit(self, name: str, event: Any) -> None:
        if (view := self._views.get(name)) is None:
            raise NvsError(f"The project has no photo called {name}.")
        self._show_photo(False)
        self.show_cameras(False)
        self._space.move(event.client.camera, standing_at(view.camera))
        self._photo.image = _small_photo(view, _PHOTO)
        self._photo.label = name
        self._show_photo(True)

    def _show_photo(self, shown: bool) -> None:
        self._photo.visible = self._hide.visible = shown


def _hang(view: View, frustum: viser.CameraFrustumHandle) -> None:
    frustum.image = _small_photo(view, _THUMBNAIL)


def _small_photo(view: View, long_side: int) -> np.ndarray:
    """uint8 [H, W, 3], on white."""
    camera = view.camera.scaled(min(1, long_side / max(view.camera.width, view.camera.height)))
    pixels = cv2.resize(view.read_picture(), (camera.width, camera.height), interpolation=cv2.INTER_AREA)
    if pixels.shape[2] == 3:
        return pixels
    return (255 - (255 - pixels[..., :3]) * (pixels[..., 3:] / 255)).round().astype(np.uint8)
