"""Dense points on the surface, by plane sweeping on small copies of the photos.

Gradient descent only refines a depth that is nearly right. A search also finds the rest: bare floors, walls and
whatever else has too little texture for sparse points.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch

from nvs.geometry.camera import Camera
from nvs.geometry.focus import typical_depths
from nvs.geometry.view_selection import StereoPartners
from nvs.models.plane_sweep import SmallPhoto, inv_depth_range, plane_sweep, project_to_pixels, small_photo
from nvs.project.photos import PhotoCache

_PLANES = 48
_PARTNERS = 3
_AGREEMENT = 1.0  # planes
_MOST_POINTS = 5000


@dataclass(frozen=True, eq=False)
class _Sweep:
    """Of every second row and column."""

    camera: Camera
    picture: np.ndarray  # [H, W, 4]
    nearness: np.ndarray  # [H, W]: one over the depth; NaN where nothing matched
    step: float  # in nearness, between the planes

    def confirms(self, points: np.ndarray) -> np.ndarray:
        """[N, 4]: where it found a surface at `points` [3, N], its colour and 1; elsewhere zeros."""
        pixels, inside, nearness = project_to_pixels(self.camera, points)
        agreed = inside & (np.abs(self.nearness.take(pixels) - nearness) < _AGREEMENT * self.step)
        found = np.zeros((len(agreed), 4), np.float32)
        found[agreed, :3], found[agreed, 3] = self.picture.reshape(-1, 4).take(pixels[agreed], 0)[:, :3], 1
        return found

    def exposure(self, points: np.ndarray, colours: np.ndarray) -> np.ndarray:
        """[3]: the logarithm of how much brighter it shows `points` [N, 3] than their `colours` [N, 3] are."""
        found = self.confirms(points.T)
        ratios = np.log((found[:, :3] + 0.02) / (colours + 0.02))[found[:, 3] > 0]
        return np.median(ratios, 0) if len(ratios) else np.zeros(3)


def dense_points(photos: PhotoCache, points: np.ndarray, point_colors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Positions [N, 3] that several photos agree on, and colours [N, 3] from 0 to 1. The sparse points guide both."""
    cameras, stride = [view.camera for view in photos.views], len(points) // _MOST_POINTS + 1
    points, point_colors = points[::stride], point_colors[::stride]
    depths = typical_depths(cameras, points)
    partners = StereoPartners(cameras, depths)
    groups = [[view, *partners.of(view, _PARTNERS)] for view in photos.sample]
    pictures = {view: small_photo(photos, view) for view in sorted({*np.concatenate(groups)})}
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        found = pool.map(lambda group: _sweep([pictures[view] for view in group], points), groups)
        sweeps = [sweep for sweep in found if sweep is not None]

    # Colours that kept their photos' exposures would be mistaken for the scene's own.
    exposures = np.array([sweep.exposure(points, point_colors) for sweep in sweeps])
    for sweep, exposure in zip(sweeps, exposures, strict=True):
        sweep.picture[..., :3] *= np.exp(np.clip(exposures.mean(0) - exposure, -0.5, 0.5))

    positions, colours = [np.empty((0, 3))], [np.empty((0, 3))]
    for number, sweep in enumerate(sweeps):
        camera, matched = sweep.camera, ~np.isnan(sweep.nearness)
        rays = camera.directions(camera.pixel_centres()[matched])
        own = camera.position + rays / sweep.nearness[matched, None]
        totals = np.sum([other.confirms(own.T) for other in sweeps], 0)
        # Each photo that shows a place gives its share of the points there.
        witnesses = totals[:, 3]
        kept = (witnesses >= 2) & (np.random.default_rng(number).random(len(own)) * witnesses < 2)
        positions.append(own[kept])
        colours.append(totals[kept, :3] / witnesses[kept, None])
    return np.concatenate(positions), np.concatenate(colours)


def _sweep(group: list[SmallPhoto], points: np.ndarray) -> _Sweep | None:
    """For the first of the cameras and pictures, against the others."""
    camera, picture = group[0]
    if len(group) < 2 or (bounds := inv_depth_range(camera, points)) is None:
        return None
    planes, picture = np.linspace(*bounds, _PLANES), picture[1::2, 1::2].copy()
    sampled = Camera(
        picture.shape[1],
        len(picture),
        camera.fx / 2,
        camera.fy / 2,
        camera.cx / 2 - 0.25,
        camera.cy / 2 - 0.25,
        camera.pose,
    )
    return _Sweep(sampled, picture, plane_sweep(group, planes, stride=2), planes[1] - planes[0])
