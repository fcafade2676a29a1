"""This adds initial points to the sparse ones by plane-sweep stereo (Collins 1996), and finds what lies at infinity.

Gradient descent only refines a depth that is nearly right. A search also finds the rest: bare floors, walls and
whatever else has too little texture for sparse points. Where a phone measured the depth, that takes the search's place.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import ndimage

from nvs.geometry.camera import Camera
from nvs.geometry.focus import typical_depths
from nvs.geometry.view_selection import StereoPartners
from nvs.models.plane_sweep import SMALL_SIDE, SmallPhoto, inv_depth_range, plane_sweep, project_to_pixels, small_photo
from nvs.project.measured_depth import measured_inv_depth
from nvs.project.photos import PhotoCache
from nvs.project.views import View

_PLANES, _PARTNERS = 48, 3
_TOLERANCE = 1.0  # in plane spacings, within which two depth maps are consistent
_MAX_POINTS = 5000  # of the sparse points, that guide the search
_CELLS = 16  # along the long side, of the depth buffer that tells which sparse points are in front
_FORWARD_COSINE = 0.6
_FAR_WINDOW = np.ones((5, 5), bool)  # a smaller patch at infinity is taken for a mismatch


@dataclass(frozen=True, eq=False)
class DepthMap:
    """This holds one photo's result, for every second row and column."""

    camera: Camera
    image: np.ndarray  # [H, W, 4]
    inv_depth: np.ndarray  # [H, W]; NaN where nothing matched
    spacing: float  # in inverse depth, between the planes
    far: np.ndarray  # bool, at the small photo's full size: where the match has no parallax
    is_measured: np.ndarray  # bool [H, W]: where the inverse depth is a sensor's

    def consistent_colors(self, points: np.ndarray) -> np.ndarray:
        """Return [N, 4]: the color and 1 where the map is consistent with `points` [3, N], and elsewhere zeros."""
        pixels, inside, inv_depth = project_to_pixels(self.camera, points)
        agreed = inside & (np.abs(self.inv_depth.take(pixels) - inv_depth) < _TOLERANCE * self.spacing)
        found = np.zeros((len(agreed), 4), np.float32)
        found[agreed, :3], found[agreed, 3] = self.image.reshape(-1, 4).take(pixels[agreed], 0)[:, :3], 1
        return found

    def sees_through(self, points: np.ndarray) -> np.ndarray:
        """Tell for which `points` [3, N] the map has a surface clearly behind them."""
        pixels, inside, inv_depth = project_to_pixels(self.camera, points)
        return inside & (self.inv_depth.take(pixels) < inv_depth - 3 * _TOLERANCE * self.spacing)

    def exposure(self, points: np.ndarray, colors: np.ndarray) -> np.ndarray:
        """Return the log [3] of how much brighter it shows `points` [N, 3] than their `colors` [N, 3] are."""
        found = self.consistent_colors(points.T)
        ratios = np.log((found[:, :3] + 0.02) / (colors + 0.02))[found[:, 3] > 0]
        return np.median(ratios, 0) if len(ratios) else np.zeros(3)


def dense_points(photos: PhotoCache, points: np.ndarray, point_colors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return positions [N, 3] that several photos agree on, and colors [N, 3] from 0 to 1, guided by sparse ones.

    A field finds these again when it resumes, so stored runs depend on them. Its depth loss ignores outliers.
    """
    maps = sweep_depth_maps(photos, points, strict=False)
    return fuse_depth_maps(list(maps.values()), points, point_colors, strict=False)


def visible_depth(camera: Camera, points: np.ndarray) -> float:
    """Return the median depth, over the image, of the nearest of the `points` [N, 3].

    Down a street, the median over the points themselves would be that of the crowd around the vanishing point.
    """
    pixels, inside, inv_depth = project_to_pixels(camera.fitted(_CELLS), points.T)
    nearest = np.zeros(_CELLS**2)
    np.maximum.at(nearest, pixels[inside], inv_depth[inside])
    return 1 / float(np.median(nearest[nearest > 0])) if inside.any() else float(typical_depths([camera], points)[0])


def sweep_depth_maps(
    photos: PhotoCache, points: np.ndarray, *, strict: bool = True, zoom: int = 1
) -> dict[int, DepthMap]:
    """Return small depth maps of some of the photos, by view. The sparse `points` [N, 3] bound the search.

    A `strict` search goes on to infinity, and under forward motion takes only unique matches. With a `zoom`, the maps
    are that many times as fine, in pixels and in depth.
    """
    cameras, points = [view.camera for view in photos.views], points[:: len(points) // _MAX_POINTS + 1]
    depths = typical_depths(cameras, points)
    if strict:
        depths[photos.sample] = [visible_depth(cameras[view], points) for view in photos.sample]
    partners = StereoPartners(cameras, depths)
    groups = [[view, *partners.of(view, _PARTNERS)] for view in photos.sample]
    images = {view: small_photo(photos, view, zoom * SMALL_SIDE) for view in sorted({*np.concatenate(groups)})}
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        found = pool.map(lambda group: _sweep([images[view] for view in group], points, strict, zoom), groups)
        pairs = zip(photos.sample, found, strict=True)
        return {view: _with_measured(each, photos.views[view]) for view, each in pairs if each is not None}


def fuse_depth_maps(
    maps: list[DepthMap], points: np.ndarray, point_colors: np.ndarray, *, strict: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions [N, 3] that several `maps` agree on, and their colors [N, 3], exposed like the `points`.

    If `strict`, a position is dropped when more maps see through it than agree on it.
    """
    stride = len(points) // _MAX_POINTS + 1
    points, point_colors = points[::stride], point_colors[::stride]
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
        kept = view_counts >= np.where(each.is_measured[matched], 1, 2)
        kept &= np.random.default_rng(number).random(len(candidates)) * view_counts < 2
        if strict:
            kept[kept] = np.sum([other.sees_through(candidates[kept].T) for other in maps], 0) <= view_counts[kept]
        positions.append(candidates[kept])
        colors.append(totals[kept, :3] / view_counts[kept, None])
    return np.concatenate(positions), np.concatenate(colors)


def _with_measured(swept: DepthMap, view: View) -> DepthMap:
    if (measured := measured_inv_depth(view, swept.camera)) is None:
        return swept
    return replace(swept, inv_depth=np.where(measured > 0, measured, swept.inv_depth), is_measured=measured > 0)


def _sweep(group: list[SmallPhoto], points: np.ndarray, strict: bool, zoom: int) -> DepthMap | None:
    """Match the first photo against the others."""
    camera, image = group[0]
    if len(group) < 2 or (bounds := inv_depth_range(camera, points)) is None:
        return None
    (farthest, nearest), image = bounds, image[1::2, 1::2].copy()
    planes = np.linspace(farthest, nearest, zoom * _PLANES)
    spacing = planes[1] - planes[0]
    if strict:
        planes = spacing * np.arange(-1, nearest / spacing + 1)
    inv_depth, unique = plane_sweep(group, planes, stride=2)
    far = ndimage.binary_opening(unique & (inv_depth < min(farthest / 2, zoom * spacing / 2)), _FAR_WINDOW)
    # A road's edges run with a camera that moves forward. Sideways, the other maps weed out ambiguous matches.
    motion = group[1][0].position - camera.position
    if strict and abs(motion @ camera.forward) > _FORWARD_COSINE * np.linalg.norm(motion):
        inv_depth[~unique] = np.nan
    rows, columns = (np.arange(side) // 2 for side in (camera.height, camera.width))
    far = np.pad(far, (0, 1))[rows[:, None], columns]
    intrinsics = camera.fx / 2, camera.fy / 2, camera.cx / 2 - 0.25, camera.cy / 2 - 0.25
    sampled = Camera(image.shape[1], len(image), *intrinsics, camera.pose)
    inv_depth = np.where(inv_depth > farthest, inv_depth, np.nan)
    return DepthMap(sampled, image, inv_depth, spacing, far, np.zeros(inv_depth.shape, bool))
