"""A depth for every pixel of every photo: swept, checked against the neighbours', and filled in where that fails."""

from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import torch

from nvs import progress
from nvs.geometry.camera import Camera
from nvs.geometry.partners import Partners
from nvs.models.image_based.rig import Extent
from nvs.models.image_based.warping import EMPTY, UNKNOWN
from nvs.models.plane_sweep import SmallPhoto, match_planes, pixels_under

_PARTNERS = 4
_FEWEST_PLANES, _MOST_PLANES = 24, 128
_PIXELS_A_PLANE = 1.5  # by which a point moves in the partner where it moves most
_AGREEMENT = 1.0  # planes
_MOST_THREADS = 8  # each holds a score for every pixel and plane


def sweep_photos(photos: list[SmallPhoto], extent: Extent) -> list[np.ndarray]:
    """The nearness [H, W] of each, as `WarpModel` takes it."""
    cameras = [camera for camera, _ in photos]
    partners = Partners(cameras, np.full(len(cameras), extent.photos.depth))
    planes = [
        _planes(camera, [cameras[n] for n in partners.of(own, _PARTNERS)], extent) for own, camera in enumerate(cameras)
    ]

    def swept(own: int) -> np.ndarray:
        return match_planes([photos[index] for index in (own, *partners.of(own, _PARTNERS))], planes[own])

    def checked(own: int) -> np.ndarray:
        camera, alpha, confirmed = cameras[own], photos[own][1][..., 3], np.zeros(found[own].size, bool)
        depths = np.nan_to_num(1 / found[own])[..., None]
        points = (camera.position + camera.directions(camera.pixel_centres()) * depths).reshape(-1, 3).T
        for other in partners.of(own, 2 * _PARTNERS):
            pixels, inside, nearness = pixels_under(cameras[other], points)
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


def _planes(camera: Camera, others: list[Camera], extent: Extent) -> np.ndarray:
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
