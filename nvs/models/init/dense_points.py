"""This adds initial points to the sparse ones, by plane-sweep stereo (Collins 1996) and by filling the gaps left.

Gradient descent only refines a depth that is nearly right. A search also finds the rest: bare floors, walls and
whatever else has too little texture for sparse points.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial import KDTree

from nvs.geometry.camera import Camera
from nvs.geometry.focus import typical_depths
from nvs.geometry.view_selection import StereoPartners
from nvs.models.plane_sweep import SmallPhoto, inv_depth_range, plane_sweep, project_to_pixels, small_photo
from nvs.project.photos import PhotoCache

_PLANES, _PARTNERS = 48, 3
_TOLERANCE = 1.0  # in plane spacings, within which two depth maps are consistent
_MAX_SWEEP_POINTS, _MAX_GAP_POINTS = 5000, 12_000  # of the given points, that each function looks at
_GAP = 0.05  # of the long side: a pixel this far from every point is in a gap
_GAP_PIXELS, _GAP_NEIGHBOURS = 600, 8  # pixels tried in each photo, and the points that give each its depth


@dataclass(frozen=True, eq=False)
class _DepthMap:
    """This holds one photo's result, for every second row and column."""

    camera: Camera
    image: np.ndarray  # [H, W, 4]
    inv_depth: np.ndarray  # [H, W]; NaN where nothing matched
    spacing: float  # in inverse depth, between the planes

    def consistent_colors(self, points: np.ndarray) -> np.ndarray:
        """Return [N, 4]: the color and 1 where the map is consistent with `points` [3, N], and elsewhere zeros."""
        pixels, inside, inv_depth = project_to_pixels(self.camera, points)
        agreed = inside & (np.abs(self.inv_depth.take(pixels) - inv_depth) < _TOLERANCE * self.spacing)
        found = np.zeros((len(agreed), 4), np.float32)
        found[agreed, :3], found[agreed, 3] = self.image.reshape(-1, 4).take(pixels[agreed], 0)[:, :3], 1
        return found

    def exposure(self, points: np.ndarray, colors: np.ndarray) -> np.ndarray:
        """Return the log [3] of how much brighter it shows `points` [N, 3] than their `colors` [N, 3] are."""
        found = self.consistent_colors(points.T)
        ratios = np.log((found[:, :3] + 0.02) / (colors + 0.02))[found[:, 3] > 0]
        return np.median(ratios, 0) if len(ratios) else np.zeros(3)


def dense_points(photos: PhotoCache, points: np.ndarray, point_colors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return positions [N, 3] that several photos agree on, and colors [N, 3] from 0 to 1, guided by sparse ones."""
    cameras, stride = [view.camera for view in photos.views], len(points) // _MAX_SWEEP_POINTS + 1
    points, point_colors = points[::stride], point_colors[::stride]
    partners = StereoPartners(cameras, typical_depths(cameras, points))
    groups = [[view, *partners.of(view, _PARTNERS)] for view in photos.sample]
    images = {view: small_photo(photos, view) for view in sorted({*np.concatenate(groups)})}
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        found = pool.map(lambda group: _sweep([images[view] for view in group], points), groups)
        maps = [each for each in found if each is not None]

    # Colors that kept their photos' exposures would be mistaken for the scene's own.
    exposures = np.array([each.exposure(points, point_colors) for each in maps])
    for each, exposure in zip(maps, exposures, strict=True):
        each.image[..., :3] *= np.exp(np.clip(exposures.mean(0) - exposure, -0.5, 0.5))

    positions, colors = [np.empty((0, 3))], [np.empty((0, 3))]
    for number, each in enumerate(maps):
        camera, matched = each.camera, ~np.isnan(each.inv_depth)
        rays = camera.directions(camera.pixel_centres()[matched])
        candidates = camera.position + rays / each.inv_depth[matched, None]
        totals = np.sum([other.consistent_colors(candidates.T) for other in maps], 0)
        # Each photo that shows a place gives its share of the points there.
        view_counts = totals[:, 3]
        kept = (view_counts >= 2) & (np.random.default_rng(number).random(len(candidates)) * view_counts < 2)
        positions.append(candidates[kept])
        colors.append(totals[kept, :3] / view_counts[kept, None])
    return np.concatenate(positions), np.concatenate(colors)


def _sweep(group: list[SmallPhoto], points: np.ndarray) -> _DepthMap | None:
    """Match the first photo against the others."""
    camera, image = group[0]
    if len(group) < 2 or (bounds := inv_depth_range(camera, points)) is None:
        return None
    planes, image = np.linspace(*bounds, _PLANES), image[1::2, 1::2].copy()
    intrinsics = camera.fx / 2, camera.fy / 2, camera.cx / 2 - 0.25, camera.cy / 2 - 0.25
    sampled = Camera(image.shape[1], len(image), *intrinsics, camera.pose)
    return _DepthMap(sampled, image, plane_sweep(group, planes, stride=2), planes[1] - planes[0])


def fill_gaps(photos: PhotoCache, points: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return positions [N, 3] and colors [N, 3] from 0 to 1, for the parts of the photos that show no point.

    Each is as deep as the farther `points` around it. Splitting only refines splats that exist, so without these,
    foliage, water and the distance stay blurred.
    """
    points = points[:: len(points) // _MAX_GAP_POINTS + 1]
    added, colors = np.empty((0, 3)), np.empty((0, 3))
    for index in photos.sample:
        camera, image = small_photo(photos, index)
        known, depths = camera.project(points[camera.sees(points)])
        if len(known) < _GAP_NEIGHBOURS:
            continue
        pixels = rng.random((_GAP_PIXELS, 2)) * (camera.width, camera.height)
        values, gap = image[pixels[:, 1].astype(int), pixels[:, 0].astype(int)], _GAP * max(image.shape)
        distances, nearest = KDTree(known).query(pixels, _GAP_NEIGHBOURS)
        wanted = (distances[:, 1] > gap) & (values[:, 3] > 0.5)
        if len(earlier := added[camera.sees(added)]):
            wanted &= KDTree(camera.project(earlier)[0]).query(pixels)[0] > gap / 2
        depth = np.quantile(depths[nearest], 0.75, axis=1)[wanted, None]
        added = np.concatenate([added, camera.position + camera.directions(pixels[wanted]) * depth])
        colors = np.concatenate([colors, values[wanted, :3]])
    return added, colors
