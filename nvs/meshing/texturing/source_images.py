"""Pictures to colour a mesh from: the photos, and the model's own for what no photo shows."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch

from nvs.geometry.camera import Camera
from nvs.geometry.paths import look_at
from nvs.geometry.view_selection import evenly_spaced
from nvs.models.base import Model, Viewpoint
from nvs.models.exposure import exposure_gains
from nvs.project.corrections import Corrections
from nvs.project.photos import PhotoCache
from nvs.project.views import View
from nvs.rendering.survey import surface_depth
from nvs.resources import free_host_memory

_CPU = torch.device("cpu")
_CACHE = 512 * 2**20  # bytes
_MODEL_SIDE = 384  # pixels
_MOST_RENDERED, _RENDERED_PIXELS = 32, 6e6  # pictures in place of the photos, and their pixels together
_AGREEMENT = 0.02  # of the depth


@dataclass(frozen=True, eq=False)
class SourceImage:
    camera: Camera
    color: np.ndarray  # float32 [H, W, 3] in the scene's own light; 1 is white
    alpha: np.ndarray  # float32 [H, W]
    kept: np.ndarray  # bool [H, W]: false where it is to be ignored


class PhotoSource:
    """The photos, with the exposure and vignetting that the run found for each taken out."""

    def __init__(self, views: Sequence[View], corrections: Corrections) -> None:
        self.views, self._corrections = views, corrections
        self._photos = PhotoCache(views, _CPU, min(_CACHE, free_host_memory() // 8))

    def prefetch(self, index: int, scale: float) -> None:
        if index < len(self.views):
            self._photos.prefetch(index, scale)

    def get(self, index: int, scale: float = 1.0) -> SourceImage:
        photo = self._photos.get(index, scale)
        planes = photo.pixels.numpy() * np.float32(1 / 255)
        if (exposure := self._corrections.exposure(self.views[index])) is not None:
            planes[:3] /= exposure_gains(exposure, photo.camera, _CPU).numpy()
        alpha = planes[3] if len(planes) == 4 else np.ones_like(planes[0])
        kept = np.ones(alpha.shape, bool) if photo.mask is None else photo.mask.numpy()
        return SourceImage(photo.camera, np.stack(list(planes[:3]), -1), alpha, kept)


class RenderedSource:
    """The model's pictures from the photos' cameras, for photos that differ in their light or their time."""

    def __init__(self, views: Sequence[View], model: Model) -> None:
        self.views, self._model = [views[index] for index in evenly_spaced(len(views), _MOST_RENDERED)], model

    def prefetch(self, index: int, scale: float) -> None:
        pass

    def get(self, index: int, scale: float = 1.0) -> SourceImage:
        cameras = [view.camera for view in self.views]
        affordable = (_RENDERED_PIXELS / sum(camera.width * camera.height for camera in cameras)) ** 0.5
        return model_shot(self._model, cameras[index].scaled(min(scale, affordable)))


def cameras_all_round(vertices: np.ndarray, views: Sequence[View]) -> list[Camera]:
    """Small ones: some of the photos' own, since they may be masked, and others from every side."""
    own = [view.camera for view in views[:: -(-len(views) // 6)]]
    cameras = [camera.scaled(min(1, _MODEL_SIDE / max(camera.width, camera.height))) for camera in own]
    side = max(cameras[0].width, cameras[0].height)
    centre = (vertices.min(0) + vertices.max(0)) / 2
    radius = np.linalg.norm(vertices - centre, axis=1).max()
    for way in map(np.array, product((-1, 0, 1), repeat=3)):
        if np.abs(way).sum() in (1, 3):
            pose = look_at(centre + 2.2 * radius * way / np.linalg.norm(way), centre)
            cameras.append(Camera(2, 2, 2, 2, 1, 1, pose).resized(side, side))
    return cameras


def model_shot(model: Model, camera: Camera, nearness: np.ndarray | None = None) -> SourceImage:
    """It is kept where the model's surface is the one whose `nearness` [H, W] is given; without that, everywhere."""
    rendering = model.render(Viewpoint(camera, background=(0, 0, 0)), geometry=nearness is not None)
    color = (rendering.color / rendering.alpha.clamp(min=0.1)).nan_to_num(0).clamp(0, 1).permute(1, 2, 0)
    kept = np.ones((camera.height, camera.width), bool)
    if nearness is not None:
        kept = np.abs(surface_depth(rendering, faint=True).cpu().numpy() * nearness - 1) < _AGREEMENT
    return SourceImage(camera, color.contiguous().cpu().numpy(), rendering.alpha.nan_to_num(0).cpu().numpy(), kept)
