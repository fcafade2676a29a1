"""This module supplies the images that a mesh is colored from: the photos, or else renderings of the model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import cv2
import numpy as np
import torch

from nvs.geometry.camera import Camera
from nvs.geometry.paths import look_at
from nvs.geometry.selection import Selection
from nvs.geometry.view_selection import evenly_spaced
from nvs.kernels.cpu.runtime.jit import Jobs, Kernel, bind
from nvs.kernels.cpu.runtime.memory import Memory, broadcast3, load_row, store_row
from nvs.kernels.cpu.runtime.simd import LANES
from nvs.kernels.formulas.exposure import undo_response
from nvs.meshing.fusion.region import crop_window
from nvs.models.base import Model, Viewpoint
from nvs.models.exposure import image_gains
from nvs.project.corrections import Corrections
from nvs.project.photos import PhotoCache
from nvs.project.views import View
from nvs.rendering.depth import surface_depth
from nvs.resources import free_host_memory

_CPU = torch.device("cpu")
_MAX_CACHE_BYTES = 512 * 2**20
_FILL_IMAGE_SIZE = 384  # in pixels
_MAX_RENDERED_VIEWS, _MAX_RENDERED_PIXELS = 32, 6e6  # in place of the photos; the pixels are of all views together
_DEPTH_TOLERANCE = 0.02  # relative

DEPTH_SIZE = 320  # the longer side of the depth maps that tell which pixels show the sky or what is kept

_undo_response = bind(undo_response)


@dataclass(frozen=True, eq=False)
class SourceImage:
    camera: Camera
    color: np.ndarray  # float32 [H, W, 3] in the scene's own light; 1 is white
    alpha: np.ndarray  # float32 [H, W]
    valid: np.ndarray  # bool [H, W]: false for pixels to ignore


def undo_response_in_place(color: np.ndarray, gains: torch.Tensor, curve: Sequence[float]) -> None:
    """Both are [3, H, W]. Texturing reads each photo several times, so this is fused into one pass."""
    _undo_planes(torch.from_numpy(color), gains, np.array(curve, np.float32), jobs=3)


@Kernel
def _undo_planes(jobs: Jobs, color: Memory, gains: Memory, curve: Memory) -> None:
    count, coeffs = len(color) // 3, broadcast3(curve, 0)
    for channel in jobs:
        for at in range(0, count, LANES):
            photo, factor = load_row(color, channel * count, at, count), load_row(gains, channel * count, at, count)
            store_row(color, channel * count, at, count, _undo_response(photo, factor, coeffs))


class PhotoSource:
    """This gives the photos without the camera's processing that the run fitted to each."""

    def __init__(self, views: Sequence[View], corrections: Corrections) -> None:
        self.views, self._corrections = views, corrections
        self._photos = PhotoCache(views, _CPU, min(_MAX_CACHE_BYTES, free_host_memory() // 8))

    def iterate(self, indices: Sequence[int], scale: float = 1.0) -> Iterator[SourceImage]:
        """Yield those photos, decoding each while the one before it is used."""
        for position, index in enumerate(indices):
            for upcoming in indices[position + 1 : position + 2]:
                self._photos.prefetch(upcoming, scale)
            yield self.get(index, scale)

    def get(self, index: int, scale: float = 1.0) -> SourceImage:
        photo = self._photos.get(index, scale)
        channels = photo.pixels.numpy() * np.float32(1 / 255)
        if (exposure := self._corrections.exposure(self.views[index])) is not None:
            undo_response_in_place(channels[:3], image_gains(exposure, photo.camera, _CPU), exposure.curve)
        alpha = channels[3] if len(channels) == 4 else np.ones_like(channels[0])
        valid = np.ones(alpha.shape, bool) if photo.mask is None else photo.mask.numpy()
        return SourceImage(photo.camera, cv2.merge(list(channels[:3])), alpha, valid)


class ObjectPhotoSource(PhotoSource):
    """This ignores the pixels where the model shows something other than an object, such as the shadow under it."""

    def __init__(self, views: Sequence[View], corrections: Corrections, model: Model, kept: Selection) -> None:
        super().__init__(views, corrections)
        self._model, self._kept = model, kept
        self._masks: dict[tuple[int, float], np.ndarray] = {}  # Texturing reads each image twice.

    def get(self, index: int, scale: float = 1.0) -> SourceImage:
        image = super().get(index, scale)
        if (index, scale) not in self._masks:
            self._masks[index, scale] = model_within(self._kept, self._model, image.camera, faint=True)[0]
        return replace(image, valid=image.valid & self._masks[index, scale])


class RenderedSource:
    """This renders the model from the photos' cameras, for photos that differ in their light or their time."""

    def __init__(self, views: Sequence[View], model: Model) -> None:
        self.views, self._model = [views[index] for index in evenly_spaced(len(views), _MAX_RENDERED_VIEWS)], model
        self._rendered: dict[tuple[int, float], SourceImage] = {}  # Texturing reads each image twice.

    def iterate(self, indices: Sequence[int], scale: float = 1.0) -> Iterator[SourceImage]:
        return (self.get(index, scale) for index in indices)

    def get(self, index: int, scale: float = 1.0) -> SourceImage:
        cameras = [view.camera for view in self.views]
        affordable = (_MAX_RENDERED_PIXELS / sum(camera.width * camera.height for camera in cameras)) ** 0.5
        if (key := (index, min(scale, affordable))) not in self._rendered:
            self._rendered[key] = render_source_image(self._model, cameras[index].scaled(key[1]))
        return self._rendered[key]


def model_within(crop: Selection, model: Model, camera: Camera, faint: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return where [H, W] the model's surface lies within `crop`, and its depth [H, W] about there, or else 0."""
    inside, depth = np.zeros((2, camera.height, camera.width), np.float32)
    if (window := crop_window(crop.box, camera)) is not None:
        part, (left, top, right, bottom) = camera.cut(window), window
        small = part.fitted(DEPTH_SIZE)
        coarse = surface_depth(model.render(Viewpoint(small), geometry=True), faint).cpu().numpy()
        kept = (coarse > 0) & crop.contains(
            small.position + small.directions(small.pixel_centres()) * coarse[..., None]
        )
        for image, values in ((inside, kept.astype(np.float32)), (depth, coarse)):
            size = part.width, part.height
            image[top:bottom, left:right] = cv2.resize(values, size, interpolation=cv2.INTER_NEAREST_EXACT)
    return inside > 0, depth


def photos_agree(model: Model, corrections: Corrections) -> bool:
    """Return whether all of the model's photos show one moment in one light."""
    return model.time_range is None and model.appearances is None and not corrections.fits_light


def fill_cameras(vertices: np.ndarray, views: Sequence[View]) -> list[Camera]:
    """Return small cameras for what no photo shows: some of the photos' own, in case of masks, and some all round."""
    own = [view.camera for view in views[:: -(-len(views) // 6)]]
    cameras = [camera.fitted(_FILL_IMAGE_SIZE) for camera in own]
    side = max(cameras[0].width, cameras[0].height)
    center = (vertices.min(0) + vertices.max(0)) / 2
    radius = np.linalg.norm(vertices - center, axis=1).max()
    for direction in map(np.array, product((-1, 0, 1), repeat=3)):
        if np.abs(direction).sum() in (1, 3):
            pose = look_at(center + 2.2 * radius * direction / np.linalg.norm(direction), center)
            cameras.append(Camera(2, 2, 2, 2, 1, 1, pose).resized(side, side))
    return cameras


def render_source_image(model: Model, camera: Camera, inv_depth: np.ndarray | None = None) -> SourceImage:
    """With a mesh's `inv_depth` [H, W], only the pixels where the model's depth agrees with it are valid."""
    rendering = model.render(Viewpoint(camera, background=(0, 0, 0)), geometry=inv_depth is not None)
    color = (rendering.color / rendering.alpha.clamp(min=0.1)).nan_to_num(0).clamp(0, 1).permute(1, 2, 0)
    valid = np.ones((camera.height, camera.width), bool)
    if inv_depth is not None:
        valid = np.abs(surface_depth(rendering, faint=True).cpu().numpy() * inv_depth - 1) < _DEPTH_TOLERANCE
    return SourceImage(camera, color.contiguous().cpu().numpy(), rendering.alpha.nan_to_num(0).cpu().numpy(), valid)
