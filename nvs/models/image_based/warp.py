"""The method `warp`: no training. The model is the photos themselves, each with a depth from plane sweeping.

A depth for every pixel of every photo: swept, checked against the neighbours', and filled in where that fails.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import ClassVar, NoReturn

import cv2
import numpy as np
import torch
from torch import Tensor

from nvs import progress
from nvs.errors import NvsError
from nvs.geometry.camera import Camera
from nvs.geometry.paths import farthest_point_sample
from nvs.geometry.view_selection import StereoPartners
from nvs.models.image_based.depth_image_warping import EMPTY, UNKNOWN, WarpModel
from nvs.models.image_based.rig import SceneExtent
from nvs.models.method import Method, NoOpTrainer, TrainingSet, Traits
from nvs.models.plane_sweep import SmallPhoto, plane_sweep, project_to_pixels, small_photo


@dataclass(frozen=True)
class Warp(Method):
    name: ClassVar[str] = "warp"
    purpose: ClassVar[str] = "no training: the nearest photos, warped by their depth; for views close to them"
    traits: ClassVar[Traits] = Traits(takes_steps=False)

    sweep_side: int = 512  # pixels
    most_photos: int = 200
    most_pixels: int = 150_000_000  # of all the photos that it keeps

    def for_surfaces(self) -> NoReturn:
        raise NvsError("warp does no training, so there is nothing for --surface to change. Leave it out.")

    def default_seconds(self, data: TrainingSet) -> float:
        return 0.0

    def start(self, data: TrainingSet, seed: int, parent: dict[str, Tensor] | None) -> NoOpTrainer:
        if len(data.photos) < 3:
            raise NvsError("warp finds depth by comparing photos, and needs three or more to train on.")
        extent = SceneExtent.of(data, seed)
        cameras = extent.photos.cameras
        most = max(3, min(self.most_photos, self.most_pixels // max(each.width * each.height for each in cameras)))
        kept = farthest_point_sample(np.array([each.pose for each in cameras]), extent.photos.depth, most)
        if len(kept) < len(cameras):
            progress.note(f"The model holds its photos, so it keeps only the {len(kept)} most varied of them.")
        nearness = sweep_photos([small_photo(data.photos, index, self.sweep_side) for index in kept], extent)
        planes = (photo.pixels for photo in data.photos.iterate(kept))
        pictures = [torch.cat([each, torch.full_like(each[:1], 255)])[:4].clone() for each in planes]
        rig = replace(extent.photos, cameras=[cameras[index] for index in kept])
        model = WarpModel(rig, pictures, [torch.from_numpy(each).to(data.device) for each in nearness])
        return NoOpTrainer(model, {"photos": len(kept)})

    def resume(self, data: TrainingSet, state: dict[str, Tensor]) -> NoOpTrainer:
        model = self.load(state)
        return NoOpTrainer(model, {"photos": len(model.pictures)})

    def load(self, tensors: dict[str, Tensor]) -> WarpModel:
        return WarpModel.from_tensors(tensors)


_PARTNERS = 4
_FEWEST_PLANES, _MOST_PLANES = 24, 128
_PIXELS_A_PLANE = 1.5  # by which a point moves in the partner where it moves most
_AGREEMENT = 1.0  # planes
_MOST_THREADS = 8  # each holds a score for every pixel and plane


def sweep_photos(photos: list[SmallPhoto], extent: SceneExtent) -> list[np.ndarray]:
    """The nearness [H, W] of each, as `WarpModel` takes it."""
    cameras = [camera for camera, _ in photos]
    partners = StereoPartners(cameras, np.full(len(cameras), extent.photos.depth))
    planes = [
        _planes(camera, [cameras[n] for n in partners.of(own, _PARTNERS)], extent) for own, camera in enumerate(cameras)
    ]

    def swept(own: int) -> np.ndarray:
        return plane_sweep([photos[index] for index in (own, *partners.of(own, _PARTNERS))], planes[own])

    def checked(own: int) -> np.ndarray:
        camera, alpha, confirmed = cameras[own], photos[own][1][..., 3], np.zeros(found[own].size, bool)
        depths = np.nan_to_num(1 / found[own])[..., None]
        points = (camera.position + camera.directions(camera.pixel_centres()) * depths).reshape(-1, 3).T
        for other in partners.of(own, 2 * _PARTNERS):
            pixels, inside, nearness = project_to_pixels(cameras[other], points)
            step = planes[other][1] - planes[other][0]
            confirmed |= inside & (np.abs(found[other].take(pixels) - nearness) < _AGREEMENT * step)
        known = confirmed.reshape(alpha.shape) & ~np.isnan(found[own])
        filled = cv2.medianBlur(_filled(np.where(known, found[own], 0), known), 5) if known.any() else UNKNOWN
        return np.select([np.isnan(alpha), alpha == 0], [UNKNOWN, EMPTY], filled).astype(np.float32)

    with ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_THREADS)) as pool:
        try:
            sweeps = [pool.submit(swept, own) for own in range(len(photos))]
            found = [sweep.result() for sweep in progress.track("Sweeping for depth", sweeps)]
            return list(pool.map(checked, range(len(photos))))
        finally:
            pool.shutdown(cancel_futures=True)


def _planes(camera: Camera, others: list[Camera], extent: SceneExtent) -> np.ndarray:
    least, most = extent.nearness_range(camera)
    baseline = max(float(np.linalg.norm(other.position - camera.position)) for other in others)
    count = np.clip(camera.fx * baseline * (most - least) / _PIXELS_A_PLANE, _FEWEST_PLANES, _MOST_PLANES)
    return np.linspace(least, most, int(count))


def _filled(values: np.ndarray, known: np.ndarray) -> np.ndarray:
    """float32 [H, W]: what is not `known`, and 0 in `values`, follows its surroundings, from coarse to fine."""
    values, weights = values.astype(np.float32), known.astype(np.float32)
    if known.all():
        return values
    half = tuple(-(-side // 2) for side in values.shape[::-1])
    sums, counts = (cv2.resize(each, half, interpolation=cv2.INTER_AREA) for each in (values, weights))
    coarse = _filled(sums / counts.clip(1e-9), counts > 0)
    return np.where(known, values, cv2.resize(coarse, values.shape[::-1], interpolation=cv2.INTER_LINEAR))
