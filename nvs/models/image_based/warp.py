"""The method `warp` takes no training steps: its model is the photos, each with a depth map from a plane sweep.

The model is in depth_image_warping.py.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import ClassVar

import cv2
import numpy as np
import torch
from torch import Tensor

from nvs import progress
from nvs.geometry.camera import Camera
from nvs.geometry.view_selection import StereoPartners
from nvs.models.image_based.depth_image_warping import EMPTY, UNKNOWN, WarpModel
from nvs.models.image_based.photos import KeepsPhotos, SourcePhotos
from nvs.models.image_based.rig import SceneExtent
from nvs.models.method import NoOpTrainer, TrainingSet, Traits
from nvs.models.plane_sweep import SmallPhoto, plane_sweep, project_to_pixels, small_photo
from nvs.models.settings import Renames, setting

_NUM_NEIGHBORS = 4
_MIN_PLANES, _MAX_PLANES = 24, 128
_DISPARITY_STEP = 1.5  # pixels between planes, in the neighbor with the longest baseline
_CONSISTENCY_TOLERANCE = 1.0  # in planes
_MAX_THREADS = 8  # Each holds a cost volume.


@dataclass(frozen=True)
class Warp(KeepsPhotos):
    name: ClassVar[str] = "warp"
    purpose: ClassVar[str] = "no training: the nearest photos, warped by their depth; for views close to them"
    traits: ClassVar[Traits] = Traits(takes_steps=False)
    renamed_tensors: ClassVar[Renames] = {"nearness": "inv_depth", "picture": "image"}
    renamed_settings: ClassVar[Renames] = {
        "sweep_side": "sweep_size",
        "most_photos": "max_photos",
        "most_pixels": "max_pixels",
    }

    sweep_size: int = setting(512, "[16, 2048]", "The longest side of the depth maps, in pixels.", fixed=True)

    def start(self, data: TrainingSet, seed: int, parent: dict[str, Tensor] | None) -> NoOpTrainer:
        extent = SceneExtent.estimate(data, seed)
        kept = self.kept_photos(extent.rig)
        inv_depth = estimate_depth_maps([small_photo(data.photos, index, self.sweep_size) for index in kept], extent)
        photos = SourcePhotos.read(data.photos, extent.rig, kept)
        model = WarpModel(photos.rig, photos.images, [torch.from_numpy(each).to(data.device) for each in inv_depth])
        return NoOpTrainer(model, {"photos": len(kept)})

    def resume(self, data: TrainingSet, state: dict[str, Tensor]) -> NoOpTrainer:
        model = self.load(state)
        return NoOpTrainer(model, {"photos": len(model.images)})

    def load(self, tensors: dict[str, Tensor]) -> WarpModel:
        return WarpModel.from_tensors(tensors)


def estimate_depth_maps(photos: list[SmallPhoto], extent: SceneExtent) -> list[np.ndarray]:
    """Return each photo's inverse depth [H, W]. Depths that no neighbor's map confirms are filled in."""
    cameras = [camera for camera, _ in photos]
    if len(photos) == 1:
        progress.note("One photo gives no depth, so it is shown as a plane.")
        return [_where_opaque(photos[0], 1 / extent.rig.typical_depth)]
    partners = StereoPartners(cameras, np.full(len(cameras), extent.rig.typical_depth))
    planes = [
        _sweep_planes(camera, [cameras[n] for n in partners.of(ref, _NUM_NEIGHBORS)], extent)
        for ref, camera in enumerate(cameras)
    ]

    def swept(ref: int) -> np.ndarray:
        return plane_sweep([photos[index] for index in (ref, *partners.of(ref, _NUM_NEIGHBORS))], planes[ref])[0]

    def cross_checked(ref: int) -> np.ndarray:
        camera, consistent = cameras[ref], np.zeros(raw[ref].size, bool)
        depths = np.nan_to_num(1 / raw[ref])[..., None]
        points = (camera.position + camera.directions(camera.pixel_centres()) * depths).reshape(-1, 3).T
        for other in partners.of(ref, 2 * _NUM_NEIGHBORS):
            pixels, inside, inv_depth = project_to_pixels(cameras[other], points)
            step = planes[other][1] - planes[other][0]
            consistent |= inside & (np.abs(raw[other].take(pixels) - inv_depth) < _CONSISTENCY_TOLERANCE * step)
        known = consistent.reshape(raw[ref].shape) & ~np.isnan(raw[ref])
        filled = cv2.medianBlur(pull_push(np.where(known, raw[ref], 0), known), 5) if known.any() else UNKNOWN
        return _where_opaque(photos[ref], filled)

    with ThreadPoolExecutor(min(torch.get_num_threads(), _MAX_THREADS)) as pool:
        try:
            sweeps = [pool.submit(swept, ref) for ref in range(len(photos))]
            raw = [sweep.result() for sweep in progress.track("Sweeping for depth", sweeps)]
            return list(pool.map(cross_checked, range(len(photos))))
        finally:
            pool.shutdown(cancel_futures=True)


def _where_opaque(photo: SmallPhoto, inv_depth: np.ndarray | float) -> np.ndarray:
    alpha = photo[1][..., 3]
    return np.select([np.isnan(alpha), alpha == 0], [UNKNOWN, EMPTY], inv_depth).astype(np.float32)


def _sweep_planes(camera: Camera, others: list[Camera], extent: SceneExtent) -> np.ndarray:
    far, near = extent.inv_depth_range(camera)
    baseline = max(float(np.linalg.norm(other.position - camera.position)) for other in others)
    count = np.clip(camera.fx * baseline * (near - far) / _DISPARITY_STEP, _MIN_PLANES, _MAX_PLANES)
    return np.linspace(far, near, int(count))


def pull_push(values: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Fill the pixels of `values` [H, W] that are not `known`, and hold 0, by pull-push (Gortler et al. 1996)."""
    values, weights = values.astype(np.float32), known.astype(np.float32)
    if known.all():
        return values
    half = tuple(-(-side // 2) for side in values.shape[::-1])
    sums, counts = (cv2.resize(each, half, interpolation=cv2.INTER_AREA) for each in (values, weights))
    coarse = pull_push(sums / counts.clip(1e-9), counts > 0)
    return np.where(known, values, cv2.resize(coarse, values.shape[::-1], interpolation=cv2.INTER_LINEAR))
