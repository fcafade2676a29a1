"""This finds the pixels that show the sky or the far background, by classical cues and without a trained model.

Stereo finds a far background that has texture. A plain sky has no parallax to measure, so it is told from walls and
ceilings as a smooth region that lies above the horizon, is blue or else white and brighter than the scene, has no
sparse points in it, and shows the same color in the same direction in all photos.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

import cv2
import numpy as np
from scipy import ndimage

from nvs.geometry.camera import Camera
from nvs.models.plane_sweep import SmallPhoto, project_to_pixels

UNKNOWN, SKY, SOLID = 0, 1, 2  # a pixel's label

HORIZON = -0.05  # the sine of the lowest elevation that the sky may have; it allows for an imprecise up
_MAX_GRADIENT = 0.03  # the range of a color channel within 3 x 3 pixels of a smooth region
_MIN_AREA = 0.004  # of the photo, for one region
_MIN_SKY_SHARE = 0.005  # of all pixels; a capture with less has no sky
_MAX_POINT_DENSITY = 0.25  # of the whole photo's; clouds and mismatches put a few sparse points in the sky
_MIN_WHITE, _MIN_CONTRAST = 0.7, 1.4  # a white sky's brightness, and that over the median of the rest of the photo
_WARMTH = 0.02  # by which the blue of a white may fall short of its red and green
_MAX_DISAGREEMENT, _SIMILAR = 0.25, 0.12  # color differences that allow for changing exposure
_MAP_ROWS = 90
_CEILING_HEIGHTS = np.geomspace(0.1, 1.5, 12)  # above the camera, over the depth of the scene
_NOISE = 0.002  # of the logarithm of a blurred pixel


@dataclass(frozen=True, eq=False)
class EnvironmentMap:
    """This holds the mean color that the photos show at infinity, on a grid of elevation and azimuth."""

    colors: np.ndarray  # [cells, 3]; NaN where no photo shows infinity

    @classmethod
    def of(cls, photos: Mapping[int, SmallPhoto], masks: Mapping[int, np.ndarray]) -> "EnvironmentMap":
        cells = np.concatenate([_cells(_rays(photos[view][0])[mask]) for view, mask in masks.items()])
        colors = np.concatenate([photos[view][1][mask, :3] for view, mask in masks.items()])
        sums = [np.bincount(cells, weights, 2 * _MAP_ROWS**2) for weights in (*colors.T, None)]
        return cls(np.stack(sums[:3], 1) / np.where(sums[3], sums[3], np.nan)[:, None])

    def at(self, directions: np.ndarray) -> np.ndarray:
        """Return the colors [..., 3] in unit `directions` [..., 3], or NaN."""
        return self.colors[_cells(directions)]

    def extended(self) -> "EnvironmentMap":
        """Return the map in which each empty cell has the color of a near one, preferably of the same elevation."""
        grid = np.tile(self.colors.reshape(_MAP_ROWS, -1, 3), (1, 3, 1))  # The azimuth wraps round.
        empty = np.isnan(grid[..., 0])
        filled = grid[*ndimage.distance_transform_edt(empty, (8, 1), return_distances=False, return_indices=True)]
        grid[empty] = cv2.blur(filled, (15, 5))[empty]
        return EnvironmentMap(grid[:, 2 * _MAP_ROWS : 4 * _MAP_ROWS].reshape(-1, 3))


@dataclass(frozen=True, eq=False)
class Sky:
    cameras: dict[int, Camera]  # of the small photos, by view
    labels: dict[int, np.ndarray]  # uint8 [H, W] for each of those
    environment: EnvironmentMap

    def contains(self, points: np.ndarray) -> np.ndarray:
        """Tell which `points` [N, 3] most of the photos that face them show against the sky, so are false."""
        votes = np.zeros(len(points))
        for view, camera in self.cameras.items():
            pixels, inside, _ = project_to_pixels(camera, points.T)
            labels = self.labels[view].take(pixels)
            votes += inside * (3.0 * (labels == SKY) - (labels == SOLID))  # Other photos may show what hides it.
        return votes > 0


def find_sky(
    photos: Mapping[int, SmallPhoto], points: np.ndarray, depth: float, far: Mapping[int, np.ndarray]
) -> Sky | None:
    """Label the pixels of the `photos`, by view, or return None if they show nothing at infinity.

    The sparse `points` [N, 3] typically lie at `depth`. For some views, `far` [H, W] has what stereo puts at infinity.
    """
    plain = _confirmed(photos, {view: _plain_regions(photo, points) for view, photo in photos.items()})
    if _is_ceiling(photos, plain, depth):
        plain = {view: np.zeros_like(mask) for view, mask in plain.items()}
    masks = {view: mask | (_clouds(photos[view], mask) > 0) | far.get(view, False) for view, mask in plain.items()}
    if np.mean([mask.mean() for mask in masks.values()]) < _MIN_SKY_SHARE:
        return None
    environment = EnvironmentMap.of(photos, masks)
    labels = {view: _labels(photos[view], mask, environment) for view, mask in masks.items()}
    return Sky({view: camera for view, (camera, _) in photos.items()}, labels, environment)


def _rays(camera: Camera) -> np.ndarray:
    """Return the unit directions [H, W, 3] of all pixels."""
    rays = camera.directions(camera.pixel_centres()).astype(np.float32)
    return rays / np.sqrt(np.einsum("ijk,ijk->ij", rays, rays))[..., None]


def _cells(directions: np.ndarray) -> np.ndarray:
    x, y, z = np.moveaxis(directions, -1, 0)
    rows = (np.arccos(z.clip(-1, 1)) * (_MAP_ROWS / np.pi)).astype(int).clip(max=_MAP_ROWS - 1)
    return rows * 2 * _MAP_ROWS + ((np.arctan2(y, x) / np.pi + 1) * _MAP_ROWS).astype(int) % (2 * _MAP_ROWS)


def _region_means(regions: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the mean of `values` [H, W] in each of the `regions` [H, W], which are numbered from 0."""
    return np.bincount(regions.ravel(), values.ravel()) / np.bincount(regions.ravel()).clip(1)


def _is_blue(red: np.ndarray, green: np.ndarray, blue: np.ndarray) -> np.ndarray:
    return (blue > 0.35) & (blue > 1.15 * red) & (blue > green) & (green > 0.95 * red)


def _is_white(red: np.ndarray, green: np.ndarray, blue: np.ndarray) -> np.ndarray:
    """Daylight is never warmer than the camera's white, as lamplight on a ceiling usually is."""
    return (blue > _MIN_WHITE) & (blue > np.maximum(red, green) - _WARMTH)


def _plain_regions(photo: SmallPhoto, points: np.ndarray) -> np.ndarray:
    """Return int [H, W], which numbers from 1 the smooth regions that one photo alone would take for sky."""
    camera, image = photo
    above = _rays(camera)[..., 2] > HORIZON
    if not above.any():
        return np.zeros(above.shape, int)
    colors = np.nan_to_num(image[..., :3], nan=-1)
    ranges = cv2.morphologyEx(cv2.blur(colors, (2, 2)), cv2.MORPH_GRADIENT, np.ones((3, 3))).max(-1)
    regions = ndimage.label(ranges < 2 * _MAX_GRADIENT)[0]
    areas = np.bincount(regions.ravel()) / regions.size
    pixels, inside, _ = project_to_pixels(camera, points.T)
    occupied = np.bincount(pixels[inside], minlength=regions.size) > 0
    kept = (areas > _MIN_AREA) & (_region_means(regions, above) > 0.95)
    kept &= _region_means(regions, occupied) <= _MAX_POINT_DENSITY * occupied.mean()
    kept[0] = False
    red, green, blue = (_region_means(regions, colors[..., channel]) for channel in range(3))
    rest = colors[~kept[regions], 1]
    bright = green > min(_MIN_CONTRAST * np.median(rest[::7]) if len(rest) else 0, 0.98)
    return regions * (kept & (_is_blue(red, green, blue) | (_is_white(red, green, blue) & bright)))[regions]


def _confirmed(photos: Mapping[int, SmallPhoto], regions: Mapping[int, np.ndarray]) -> dict[int, np.ndarray]:
    """Return masks [H, W] of the `regions` whose colors the other half of the photos show in the same directions.

    Blue needs only that they do not contradict it. White could be a sunlit gable.
    """
    masks, views = {view: each > 0 for view, each in regions.items()}, list(regions)
    halves = [EnvironmentMap.of(photos, {view: masks[view] for view in views[first::2] or views}) for first in (1, 0)]
    for number, view in enumerate(views):
        if masks[view].any():
            camera, colors = photos[view][0], photos[view][1][..., :3]
            errors = np.abs(colors - halves[number % 2].at(_rays(camera))).max(-1)
            agrees = np.where(np.isnan(errors), _is_blue(*colors.transpose(2, 0, 1)), errors < _MAX_DISAGREEMENT)
            masks[view] &= (_region_means(regions[view], agrees) > 0.5)[regions[view]]
    return masks


def _is_ceiling(photos: Mapping[int, SmallPhoto], masks: Mapping[int, np.ndarray], depth: float) -> bool:
    """Tell whether the shading within the `masks` moves between photos as it would on a level plane overhead."""
    votes = []
    for view, other in pairwise(view for view, mask in masks.items() if mask.any()):
        (camera, image), (other_camera, other_image) = photos[view], photos[other]
        rays = _rays(camera)
        chosen = masks[view] & (rays[..., 2] > 0.05)
        stride = int(chosen.sum()) // 400 + 1
        rays, shading = rays[chosen][::stride], _shading(image, masks[view])[chosen][::stride]
        heights = depth * np.append(1e6, _CEILING_HEIGHTS)[:, None, None]
        points = (camera.position + rays / rays[:, 2:] * heights).reshape(-1, 3)
        pixels, inside, _ = project_to_pixels(other_camera, points.T)
        seen = np.where(inside, _shading(other_image, masks[other]).take(pixels), np.nan)
        at_infinity, *at_heights = seen.reshape(len(heights), -1) - shading
        # The deviations ignore a change of exposure, and are compared on the pixels that both hypotheses cover.
        shared = [(each, np.isfinite(each + at_infinity)) for each in at_heights]
        ratios = [
            (each[both].std() + _NOISE) / (at_infinity[both].std() + _NOISE) for each, both in shared if both.sum() > 50
        ]
        if ratios:
            votes.append(min(ratios) < 0.6)
    return 2 * sum(votes) > len(votes)


def _shading(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return np.where(mask, np.log(cv2.blur(np.nan_to_num(image[..., 1]), (3, 3)).clip(0.01)), np.nan)


def _clouds(photo: SmallPhoto, mask: np.ndarray) -> np.ndarray:
    """Return int [H, W], which numbers from 1 the bright, cool patches that the `mask` [H, W] mostly surrounds."""
    if not mask.any():
        return np.zeros(mask.shape, int)
    camera, (red, green, blue) = photo[0], photo[1].transpose(2, 0, 1)[:3]
    cloudy = (blue > np.maximum(red, green) - _WARMTH) & (green > 0.9 * np.quantile(green[mask], 0.25))
    patches = ndimage.label(cloudy & ~mask & (_rays(camera)[..., 2] > HORIZON))[0]
    outlines = np.where(patches > 0, 0, ndimage.grey_dilation(patches, 3))
    surrounded = np.bincount(outlines.ravel(), mask.ravel() - 0.6, patches.max() + 1) > 0
    return patches * surrounded[patches]


def _labels(photo: SmallPhoto, mask: np.ndarray, environment: EnvironmentMap) -> np.ndarray:
    """Return uint8 [H, W]. A pixel outside the `mask` is unknown if it looks like infinity in its direction."""
    camera, image = photo
    colors = image[..., :3]
    # Smoothness ends a few pixels short of an outline, so the mask grows over the pixels that have its color.
    for _ in range(2):
        sums = cv2.blur(np.dstack([np.nan_to_num(colors), np.ones_like(mask)]) * mask[..., None], (3, 3))
        near = np.abs(colors - sums[..., :3] / sums[..., 3:].clip(0.01)).max(-1) < _MAX_GRADIENT
        mask = mask | (near & (sums[..., 3] > 0.01))
    similar = np.abs(colors - environment.at(_rays(camera))).max(-1) < _SIMILAR
    unknown = ndimage.binary_dilation(mask | similar) | np.isnan(image[..., 3])
    return np.select([mask, unknown], [SKY, UNKNOWN], SOLID).astype(np.uint8)
