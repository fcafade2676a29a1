"""The picture that the visitors have asked for: the model in one channel, dimmed outside the crop box."""

from collections.abc import Sequence
from dataclasses import replace
from time import perf_counter

import numpy as np
import torch
from torch import Tensor

from nvs.geometry.box import OrientedBox
from nvs.geometry.camera import Camera
from nvs.models.base import Model, Rendering, Viewpoint
from nvs.rendering.pictures import CHANNELS, Painter
from nvs.rendering.survey import surface_depth
from nvs.viewer.pace import Pace

_SURVEYED = 4  # cameras that set the scale of depth
_DIMMED = 0.3


class Canvas:
    """To the painters it is the model, so that they outlast the models that training replaces."""

    def __init__(self, model: Model, cameras: Sequence[Camera]) -> None:
        self.model = model
        self.edition = 0  # counts the changes that call for a new picture
        self.painter: Painter | None = None
        self._viewpoints = [Viewpoint(camera) for camera in cameras[:: -(-len(cameras) // _SURVEYED)]]
        self._box: OrientedBox | None = None
        self._time: float | None = None
        self._photo: int | None = None  # whose appearance is shown
        self.pace = Pace(0)

    def show(self, channel: str | None) -> None:
        self.painter = None if channel is None else CHANNELS[channel](self, self._viewpoints)
        self.edition += 1
        if self.painter is not None:
            speck = Viewpoint(self._viewpoints[0].camera.resized(16, 16))
            self.painter(speck)  # the first picture loads the kernels
            began = perf_counter()
            self.painter(speck)
            self.pace = Pace(perf_counter() - began)

    def dim_outside(self, box: OrientedBox | None) -> None:
        self._box = box
        self.edition += 1

    def set_time(self, time: float) -> None:
        self._time = time
        self.edition += 1

    def set_appearance(self, photo: int | None) -> None:
        self._photo = photo
        self.edition += 1

    @property
    def device(self) -> torch.device:
        return self.model.device

    def tensors(self) -> dict[str, Tensor]:
        return self.model.tensors()

    def render(self, viewpoint: Viewpoint, *, geometry: bool = False) -> Rendering:
        viewpoint = replace(viewpoint, time=self._time)
        if self._photo is not None and self.model.appearances is not None:
            viewpoint = replace(viewpoint, appearance=self.model.appearances[self._photo])
        if self._box is None or geometry:
            return self.model.render(viewpoint, geometry=geometry)
        drawn = self.model.render(viewpoint, geometry=True)
        inside = _shows_inside(viewpoint.camera, surface_depth(drawn, faint=True), self._box)
        return replace(drawn, color=drawn.color * torch.where(inside, 1.0, _DIMMED))


def _shows_inside(camera: Camera, depth: Tensor, box: OrientedBox) -> Tensor:
    """bool [H, W]: whether each pixel has a surface, at `depth` [H, W], that lies in the box."""
    across = depth.new_tensor((np.arange(camera.width) + 0.5 - camera.cx) / camera.fx)
    up = depth.new_tensor((camera.cy - 0.5 - np.arange(camera.height)) / camera.fy)[:, None]
    inside = depth > 0
    for axis, size in zip(box.axes.T, box.size, strict=True):
        x, y, z = axis @ camera.pose[:3, :3]
        inside &= (depth * (x * across + y * up - z) + axis @ (camera.position - box.centre)).abs() <= size / 2
    return inside
