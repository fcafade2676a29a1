"""This finds the pixels that show the sky or the far background, by classical cues and without a trained model.

Stereo finds a far background that has texture. A plain sky has no parallax to measure, so it is told from walls and
ceilings as a smooth region that lies above the horizon, is blue or else white and brighter than the scene, has no
sparse points in it, and shows the same color in the same direction in all photos.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import cv2
import numpy as np
from scipy import ndimage

from nvs.geometry.camera import Camera
from nvs.models.init.environment_map import EnvironmentMap, direction_cells
from nvs.models.plane_sweep import SmallPhoto, project_to_pixels

UNKNOWN, SKY, SOLID = 0, 1, 2  # a pixel's label
HORIZON = -0.05  # the sine of the lowest elevation that the sky may have; it allows for an imprecise up

_MAX_RANGE = 0.06  # of a color channel, within 3 x 3 pixels of a smooth region
_MIN_AREA = 0.004  # of the photo, for one region
_MIN_SKY_SHARE = 0.005  # of all pixels; a capture with less has no sky
_MAX_POINT_DENSITY = 0.25  # of the whole photo's; clouds and mismatches put a few sparse points in the sky
_MIN_WHITE, _MIN_CONTRAST = 0.7, 1.4  # a white sky's brightness, and that over the median of the rest of the photo
_CLIPPED = 0.98
_MAX_DISAGREEMENT, _SIMILAR = 0.25, 0.12  # color differences that allow for changing exposure
_MIN_SURROUNDED = 0.6  # the share of a cloud's outline that is sky
_SKY_VOTE = 3  # times that of a photo which shows something solid, since that may only hide the point
_CEILING_HEIGHTS = np.geomspace(0.1, 1.5, 12)  # above the camera, over the depth of the scene
_CEILING_PIXELS, _MIN_SHARED_PIXELS = 400, 50
_SHADING_NOISE, _MAX_CEILING_ERROR = 0.002, 0.6  # of a log brightness; a ceiling's mismatch over that at infinity


@dataclass(frozen=True, eq=False)
class Sky:
    cameras: dict[int, Camera]  # of the small photos, by view
    labels: dict[int, np.ndarray]  # uint8 [H, W] for each of those
    environment: EnvironmentMap

    def contains(self, points: np.ndarray) -> np.ndarray:
        """Tell which `points` [N, 3] the photos show against the sky, so that they are mismatches or clouds."""
        votes = np.zeros(len(points), int)
        for view, camera in self.cameras.items():
            pixels, inside, _ = project_to_pixels(camera, points.T)
            labels = self.labels[view].take(pixels)
            votes += inside * (_SKY_VOTE * (labels == SKY) - (labels == SOLID))
        return votes > 0


class _Photo:
    def __init__(self, photo: SmallPhoto) -> None:
        self.camera, self.colors = photo[0], np.ascontiguousarray(photo[1][..., :3])  # [H, W, 3]; NaN where masked
        rays = self.camera.directions(self.camera.pixel_centres()).astype(np.float32)
        self.rays = rays / np.sqrt(np.einsum("ijk,ijk->ij", rays, rays))[..., None]  # [H, W, 3] unit
        self.cells, self.above = direction_cells(self.rays), self.rays[..., 2] > HORIZON  # [H, W]

    def differences(self, environment: EnvironmentMap) -> np.ndarray:
        """Return how far each pixel [H, W] is from the environment's color in its direction, or NaN."""
        return _largest_channel(np.abs(self.colors - environment.colors.take(self.cells, 0)))


def find_sky(
    small_photos: Mapping[int, SmallPhoto], points: np.ndarray, depth: float, far: Mapping[int, np.ndarray]
) -> Sky | None:
    """Label the pixels of the photos, by view, or return None if they show nothing at infinity.

    The sparse `points` [N, 3] typically lie at `depth`. For some views, `far` [H, W] has what stereo puts at infinity.
    """
    views, photos = list(small_photos), [_Photo(photo) for photo in small_photos.values()]
    masks = _confirmed(photos, [_plain_regions(photo, points) for photo in photos])
    if _is_ceiling(photos, masks, depth):
        masks = [np.zeros_like(mask) for mask in masks]
    masks = [
        mask | _clouds(photo, mask) | far.get(view, False)
        for view, photo, mask in zip(views, photos, masks, strict=True)
    ]
    if np.mean([mask.mean() for mask in masks]) < _MIN_SKY_SHARE:
        return None
    environment = _environment(photos, masks)
    labels = {view: _labels(photo, mask, environment) for view, photo, mask in zip(views, photos, masks, strict=True)}
    return Sky({view: camera for view, (camera, _) in small_photos.items()}, labels, environment)


def _environment(photos: Sequence[_Photo], masks: Sequence[np.ndarray]) -> EnvironmentMap:
    pairs = list(zip(photos, masks, strict=True))
    return EnvironmentMap.of([each.cells[mask] for each, mask in pairs], [each.colors[mask] for each, mask in pairs])


def _largest_channel(image: np.ndarray) -> np.ndarray:
    return np.maximum(np.maximum(image[..., 0], image[..., 1]), image[..., 2])


def _region_means(regions: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the mean of `values` [H, W] in each of the `regions` [H, W], which are numbered from 0."""
    return np.bincount(regions.ravel(), values.ravel()) / np.bincount(regions.ravel()).clip(1)


def _is_blue(colors: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis(colors, -1, 0)
    return (blue > 0.35) & (blue > 1.15 * red) & (blue > green) & (green > 0.95 * red)


def _is_cool(colors: np.ndarray) -> np.ndarray:
    """Daylight is hardly warmer than the camera's white, as lamplight on a ceiling usually is."""
    return colors[..., 2] > _largest_channel(colors) - 0.02


def _plain_regions(photo: _Photo, points: np.ndarray) -> np.ndarray:
    """Return int [H, W], which numbers from 1 the smooth regions that one photo alone would take for sky."""
    if not photo.above.any():
        return np.zeros(photo.above.shape, int)
    colors = np.nan_to_num(photo.colors, nan=-1)
    ranges = _largest_channel(cv2.morphologyEx(cv2.blur(colors, (2, 2)), cv2.MORPH_GRADIENT, np.ones((3, 3))))
    regions = ndimage.label(ranges < _MAX_RANGE)[0]
    pixels, inside, _ = project_to_pixels(photo.camera, points.T)
    occupied = np.bincount(pixels[inside], minlength=regions.size) > 0
    kept = (np.bincount(regions.ravel()) > _MIN_AREA * regions.size) & (_region_means(regions, photo.above) > 0.95)
    kept &= _region_means(regions, occupied) <= _MAX_POINT_DENSITY * occupied.mean()
    kept[0] = False
    means = np.stack([_region_means(regions, colors[..., channel]) for channel in range(3)], 1)
    rest = colors[~kept[regions], 1]
    least = np.clip(_MIN_CONTRAST * np.median(rest) if len(rest) else 0, _MIN_WHITE, _CLIPPED)
    return regions * (kept & (_is_blue(means) | (_is_cool(means) & (means[:, 1] > least))))[regions]


def _confirmed(photos: Sequence[_Photo], regions: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return masks [H, W] of the `regions` whose colors the other half of the photos show in the same directions.

    Only open regions, which reach the photo's border, count as evidence: any other could be a poster. One that is open
    and blue needs only not to be contradicted. A white one could be a sunlit gable.
    """
    are_open = [(each > 0) & np.isin(each, np.r_[each[0], each[:, 0], each[:, -1]]) for each in regions]
    halves = [
        _environment(photos, [mask & (number % 2 != half) for number, mask in enumerate(are_open)]) for half in (0, 1)
    ]
    masks = [each > 0 for each in regions]
    for number, photo in enumerate(photos):
        if masks[number].any():
            errors = photo.differences(halves[number % 2])
            agrees = np.where(np.isnan(errors), are_open[number] & _is_blue(photo.colors), errors < _MAX_DISAGREEMENT)
            masks[number] &= (_region_means(regions[number], agrees) > 0.5)[regions[number]]
    return masks


def _is_ceiling(photos: Sequence[_Photo], masks: Sequence[np.ndarray], depth: float) -> bool:
    """Tell whether the shading within the `masks` moves between photos as it would on a level plane overhead."""
    shadings = [
        (photo, np.where(mask, np.log(cv2.blur(np.nan_to_num(photo.colors[..., 1]), (3, 3)).clip(0.01)), np.nan))
        for photo, mask in zip(photos, masks, strict=True)
        if mask.any()
    ]
    heights, votes = depth * np.append(1e6, _CEILING_HEIGHTS)[:, None, None], []
    for (photo, shading), (other, other_shading) in pairwise(shadings):
        chosen = np.flatnonzero(np.isfinite(shading) & (photo.rays[..., 2] > -HORIZON))
        chosen = chosen[:: len(chosen) // _CEILING_PIXELS + 1]
        rays = photo.rays.reshape(-1, 3)[chosen]
        points = photo.camera.position + rays / rays[:, 2:] * heights
        pixels, inside, _ = project_to_pixels(other.camera, points.reshape(-1, 3).T)
        seen = np.where(inside, other_shading.take(pixels), np.nan).reshape(len(heights), len(chosen))
        at_infinity, *at_heights = seen - shading.take(chosen)
        # A deviation ignores a change of exposure. Two are compared on the pixels that both hypotheses cover.
        ratios = [
            (errors[both].std() + _SHADING_NOISE) / (at_infinity[both].std() + _SHADING_NOISE)
            for errors in at_heights
            if (both := np.isfinite(errors + at_infinity)).sum() > _MIN_SHARED_PIXELS
        ]
        if ratios:
            votes.append(min(ratios) < _MAX_CEILING_ERROR)
    return 2 * sum(votes) > len(votes)


def _clouds(photo: _Photo, mask: np.ndarray) -> np.ndarray:
    """Return bool [H, W]: the bright, cool patches that the `mask` [H, W] mostly surrounds."""
    if not mask.any():
        return mask
    green = photo.colors[..., 1]
    cloudy = _is_cool(photo.colors) & (green > 0.9 * np.quantile(green[mask], 0.25))
    patches = ndimage.label(cloudy & photo.above & ~mask)[0]
    outlines = np.where(patches > 0, 0, ndimage.grey_dilation(patches, 3))
    surrounded = np.bincount(outlines.ravel(), mask.ravel() - _MIN_SURROUNDED, patches.max() + 1) > 0
    return (patches > 0) & surrounded[patches]


def _labels(photo: _Photo, mask: np.ndarray, environment: EnvironmentMap) -> np.ndarray:
    """Return uint8 [H, W]. A pixel outside the `mask` is unknown if it looks like infinity in its direction."""
    # Smoothness ends a few pixels short of an outline, so the mask grows over the pixels that have its color.
    homogeneous = np.dstack([np.nan_to_num(photo.colors), np.ones_like(mask)])
    for _ in range(2):
        sums = cv2.blur(homogeneous * mask[..., None], (3, 3))
        errors = _largest_channel(np.abs(photo.colors - sums[..., :3] / sums[..., 3:].clip(0.01)))
        mask = mask | ((errors < _MAX_RANGE / 2) & (sums[..., 3] > 0.01))
    similar = photo.differences(environment) < _SIMILAR
    unknown = ndimage.binary_dilation(mask | similar) | np.isnan(photo.colors[..., 0])
    return np.select([mask, unknown], [SKY, UNKNOWN], SOLID).astype(np.uint8)
