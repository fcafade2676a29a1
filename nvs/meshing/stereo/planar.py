"""This module finds the scene's planes among the measured points, and how far each one reaches.

A plane covers the convex hull of its points, except where the cameras see through it. So it bridges the plain parts of
a floor or a wall, but neither a doorway nor the sky above a roof. Where its points lie to one side of it by more than
their noise, as on a cambered road or a lawn, it has a smooth relief that follows them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np
from scipy.ndimage import binary_erosion, distance_transform_edt, gaussian_filter, label

from nvs.geometry.camera import Camera
from nvs.geometry.planes import Plane, find_planes, find_upright_planes
from nvs.geometry.view_selection import evenly_spaced
from nvs.meshing.stereo.matcher import FINEST_SPACING, Matcher
from nvs.meshing.stereo.measurement import Measurement
from nvs.meshing.stereo.views import StereoView

NEAR = 2.0  # in a plane's tolerances
SPANNED, ADJOINING = 2, 1  # how a cell is covered: between measurements, or in the rectangle about those

# These are for finding planes. Each round of RANSAC has a tolerance, in the footprints of a map's pixels, and says
# whether the model's depth stands in where nothing is measured. Faint or distant planes are measured less exactly, and
# plain ones only at their edges.
_ROUNDS = (1.0, False), (3.0, False), (3.0, True)
_EDGE_TOLERANCE = 2.0  # of a last round, for upright planes
_PRIOR_SLACK = 2.0  # a factor on the tolerance of the model's depth
_NOISE_BAND = 6.0  # in footprints: what is this near a plane that has been found is no part of another
_SAMPLES, _FITTED_SAMPLES = 300_000, 70_000
_MIN_SHARE, _MIN_POINTS = 0.004, 100  # of the measured samples, for a plane

# These are for a plane's extent.
_CELLS = 96  # along each side of its grid
_MARGIN = 0.05  # of its points' extent
_MAX_UPRIGHT = 0.5  # the vertical part of a wall's normal
_MIN_COSINE = 0.5  # between its normal and that of a point on it
_SEEN_THROUGH = 4.0  # in tolerances: how far behind it a point must be to show that it is not there
# Reflections and false matches are sparse. So the points on a plane must be dense enough, relative to its typical part,
# and those behind it must be a large enough share of the rays.
_MIN_RELATIVE_DENSITY, _MIN_SHARE_THROUGH, _STRAY_SHARE = 0.3, 0.35, 0.03
_MIN_UPRIGHT_CELLS = 9  # each way, in a part of a plane that only edges suggest
_MAX_HOLE_CELLS = 0.02 * _CELLS**2
_PARALLEL_COSINE, _PARALLEL_GAP = 0.97, 0.08  # The gap is relative to the typical depth.
_SUPPORT_RATIO, _MIN_SUPPORT = 3.0, 0.03

# These are for its relief, and for the test of whether measurements snap to it.
_MIN_RELIEF, _RELIEF_SIGMA = 0.5, 1.5  # in footprints, and in cells
_MIN_CURVED_SHARE = 0.2  # of its points, that must need a relief for all to get one
_TESTED_VIEWS, _MAX_PRIOR_MARGIN = 12, 0.013  # The margin is a difference of scores.
_TESTED_BAND, _INLIER_BAND, _MIN_INLIER_SHARE = 3.0, 0.5, 0.33  # The bands are in tolerances.


@dataclass(frozen=True, eq=False)
class PlanarRegion:
    plane: Plane
    tolerance: float
    to_cells: np.ndarray  # [2, 3] from an offset from the plane's point to a (column, row) of `covered`
    corner: np.ndarray  # [2] the (column, row) of that point
    covered: np.ndarray  # uint8 [_CELLS, _CELLS]: SPANNED, ADJOINING or 0
    support: np.ndarray  # [_CELLS, _CELLS]: the share of the pixels thereabouts that measure it
    relief: np.ndarray  # float32 [_CELLS, _CELLS]: the surface's height above the plane
    snaps: bool = False  # whether measurements are moved onto it; if not, it only bridges gaps

    @property
    def area(self) -> float:
        """What it spans counts a tenth where it needs a relief, so that a true plane beats a bent copy of itself."""
        cells = np.where(self.relief == 0, 1, 0.1)[self.covered == SPANNED].sum()
        return float(cells / np.prod(np.linalg.norm(self.to_cells, axis=1)))

    def at(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows and columns [...] of the cells that lie straight above or below `points` [..., 3]."""
        cells = ((points - self.plane.point) @ self.to_cells.T + self.corner).clip(0, _CELLS - 1).astype(int)
        return cells[..., 1], cells[..., 0]

    def cell_centers(self) -> np.ndarray:
        cells = np.moveaxis(np.indices((_CELLS, _CELLS))[::-1], 0, -1) + 0.5
        return self.plane.point + (cells - self.corner) @ np.linalg.pinv(self.to_cells).T

    def residuals(self, camera: Camera, planar: np.ndarray, inv_depth: np.ndarray) -> np.ndarray:
        """Return how many footprints [H, W] an inverse depth map is from the region's own. Both must have a value."""
        scale = np.float32(self.plane.signed_distance(camera.position) * camera.fx)
        return np.where((planar > 0) & (inv_depth > 0), np.abs(inv_depth - planar) * scale, np.inf)

    def render(self, camera: Camera) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the region's inverse depth [H, W] or 0, and how it covers each pixel. It is None if it covers none."""
        height = float(self.plane.signed_distance(camera.position))
        if height <= 0:
            return None
        to_rays = np.linalg.inv(camera.projection()[:, :3]) @ [[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]]
        linear = -self.plane.normal @ to_rays / height
        below = self.to_cells @ (camera.position - self.plane.point) + self.corner - 0.5
        homography = np.vstack([self.to_cells @ to_rays + np.outer(below, linear), linear])
        size = camera.width, camera.height
        covered = cv2.warpPerspective(self.covered, homography, size, flags=cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP)
        if not covered.any():
            return None
        across, down = linear[0] * np.arange(camera.width), linear[1] * np.arange(camera.height) + linear[2]
        relief = cv2.warpPerspective(self.relief, homography, size, flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
        flat = np.add(across, down[:, None], dtype=np.float32).clip(0) * (covered > 0)
        return flat / (1 - relief / height).clip(0.5), covered


@dataclass(frozen=True, eq=False)
class _Rays:
    """These are random pixels of all the views."""

    origins: np.ndarray  # [N, 3]
    directions: np.ndarray  # [N, 3] for a depth of 1
    focals: np.ndarray  # [N]
    inv_depths: np.ndarray  # [N]: measured, or else the model's; 0 where there is neither
    measured: np.ndarray  # bool [N]
    normals: np.ndarray  # [N, 3], likewise
    prior_normals: np.ndarray  # [N, 3]

    @classmethod
    def sample(cls, views: Sequence[StereoView], measurements: Sequence[Measurement]) -> "_Rays":
        rng, parts = np.random.default_rng(0), []
        share = _SAMPLES / max(1, sum(np.count_nonzero(view.valid) for view in views))
        for view, found in zip(views, measurements, strict=True):
            y, x = np.nonzero(view.valid & (rng.random(view.valid.shape, np.float32) < share))
            camera, measured = view.camera, found.inv_depth[y, x] > 0
            rays = np.tile(camera.position, (len(x), 1)), camera.directions(np.column_stack([x, y]) + 0.5)
            inv_depths = np.where(measured, found.inv_depth[y, x], view.prior[y, x])
            normals = (each[:, y, x].T.astype(float) for each in (found.normal, view.prior_normal))
            parts.append((*rays, np.full(len(x), camera.fx), inv_depths, measured, *normals))
        columns = [np.concatenate(column) for column in zip(*parts, strict=True)]
        order = rng.permutation(len(columns[0]))
        return cls(*(column[order] for column in columns))

    def ground_height(self) -> float:
        """Return the height of the lowest measurements."""
        heights = self.origins[self.measured, 2] + self.directions[self.measured, 2] / self.inv_depths[self.measured]
        return float(np.percentile(heights, 1))


def find_planar_regions(matcher: Matcher, measurements: Sequence[Measurement]) -> list[PlanarRegion]:
    rays = _Rays.sample(matcher.views, measurements)
    chosen = np.flatnonzero(rays.inv_depths)[:_FITTED_SAMPLES]
    depths, measured, normals = 1 / rays.inv_depths[chosen], rays.measured[chosen], rays.normals[chosen]
    points, footprints = rays.origins[chosen] + rays.directions[chosen] * depths[:, None], depths / rays.focals[chosen]
    slack = footprints * np.where(measured, 1, _PRIOR_SLACK)
    least, regions, left = max(_MIN_POINTS, int(_MIN_SHARE * measured.sum())), [], np.ones(len(points), bool)
    for tolerance, with_prior in _ROUNDS:
        used = left & (measured | with_prior)
        for plane in find_planes(points[used], tolerance * slack[used], least, normals[used]):
            regions.append(region := _bound(plane, tolerance, points[used], rays))
            apart = np.abs(plane.signed_distance(points)) > _NOISE_BAND * slack
            left &= apart | (region.covered[region.at(points)] == 0)
    gap = _PARALLEL_GAP * float(np.median(depths[measured]))
    kept: list[PlanarRegion] = []
    for region in sorted(regions, key=lambda each: -each.area):
        region = _without_overlap(region, kept, gap, lambda own, other: ~_outweighs(own, other))
        kept = [
            *(_without_overlap(each, [region], gap, lambda own, other: _outweighs(other, own)) for each in kept),
            region,
        ]
    kept = [replace(each, snaps=_explains_photos(each, matcher, measurements)) for each in kept]

    used = left & measured
    edges, to_cameras = points[used], -rays.directions[chosen[used]]
    for plane in find_upright_planes(edges, _EDGE_TOLERANCE * slack[used], least, to_cameras):
        region = _bound(plane, _EDGE_TOLERANCE, edges, rays, by_edges=True)
        kept.append(_without_overlap(region, kept, gap, lambda own, other: True))
    return [each for each in kept if each.covered.any()]


def _explains_photos(region: PlanarRegion, matcher: Matcher, measurements: Sequence[Measurement]) -> bool:
    """Return whether the surface is the plane itself, and not fur, studs or a curve about it.

    The smallest patches must match about as well on it as on the model's surface. Unless they match clearly better,
    enough of the measurements must lie right on it too.
    """
    margins, offsets = [np.zeros(1)], [np.full(1, np.inf)]
    for index in evenly_spaced(len(measurements), _TESTED_VIEWS):
        view = matcher.views[index]
        if (rendered := region.render(view.camera)) is not None:
            residuals = region.residuals(view.camera, rendered[0], measurements[index].inv_depth) / region.tolerance
            chosen = residuals < _TESTED_BAND
            chosen[::2] = False
            hypotheses = [matcher.planes_of(each, chosen) for each in (rendered[0], view.prior)]
            plane_scores, prior_scores = matcher.map_scores(index, chosen, hypotheses, FINEST_SPACING)
            margins.append(prior_scores - plane_scores)
            offsets.append(residuals[chosen])
    sharp = np.mean(np.concatenate(offsets) < _INLIER_BAND) > _MIN_INLIER_SHARE
    return bool(np.concatenate(margins).mean() < (_MAX_PRIOR_MARGIN if sharp else -2 * _MAX_PRIOR_MARGIN))


def _outweighs(support: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Where neither of two planes does, the larger stays. So a picture does not lend its depth to a plain wall."""
    return support > _SUPPORT_RATIO * other + _MIN_SUPPORT


def _without_overlap(
    region: PlanarRegion, others: Sequence[PlanarRegion], gap: float, yields: Callable[[np.ndarray, np.ndarray], Any]
) -> PlanarRegion:
    """Uncover the cells within `gap` of another, parallel plane, where `yields` is true of the two's support."""
    centers, covered = region.cell_centers(), region.covered.copy()
    for other in others:
        if other.plane.normal @ region.plane.normal > _PARALLEL_COSINE:
            cells, near = other.at(centers), np.abs(other.plane.signed_distance(centers)) < gap
            lost = near & (other.covered[cells] >= covered) & yields(region.support, other.support[cells])
            covered[binary_erosion(lost, border_value=1)] = 0  # The two grids differ, and must leave no slit.
    return replace(region, covered=covered)


def _bound(plane: Plane, tolerance: float, points: np.ndarray, rays: _Rays, by_edges: bool = False) -> PlanarRegion:
    """Count, in a grid on a plane that was found in `points` [N, 3], the rays that end on it and that pass through.

    With `by_edges` the measurements' normals do not count, and the grid reaches down to the ground.
    """
    to_cells, corner = _lay_grid(plane, points[plane.inliers], rays.ground_height() if by_edges else np.inf)
    heights, descents = plane.signed_distance(rays.origins), -rays.directions @ plane.normal
    with np.errstate(divide="ignore", invalid="ignore"):
        depths = (heights / descents)[:, None]
        crossings = (rays.origins - plane.point) @ to_cells.T + rays.directions @ to_cells.T * depths + corner
    reach = (heights > 0) & (descents > 0) & ((crossings >= 0) & (crossings < _CELLS)).all(1)
    cells, inv_depths = crossings[reach].astype(int) @ (1, _CELLS), (rays.inv_depths * rays.measured)[reach]
    above = (heights[reach] * inv_depths - descents[reach]) * rays.focals[reach]  # in footprints
    cosines = np.maximum(rays.normals @ plane.normal, rays.prior_normals @ plane.normal)[reach]
    facing = (inv_depths > 0) & ((cosines > _MIN_COSINE) | by_edges)
    beyond = (inv_depths > 0) & (above < -max(_SEEN_THROUGH * tolerance, _NOISE_BAND))
    kinds = facing & (np.abs(above) < tolerance), beyond, above < tolerance
    on, through, unhidden = (np.bincount(cells, kind, _CELLS**2).reshape(_CELLS, _CELLS) for kind in kinds)

    density, share_through = (cv2.blur(each, (5, 5)) / cv2.blur(unhidden, (5, 5)).clip(1e-6) for each in (on, through))
    # The hull of a stretch of road may float over another that is sparsely measured, with no points of its own there.
    upright = abs(plane.normal[2]) < _MAX_UPRIGHT
    through *= share_through > (
        _MIN_SHARE_THROUGH if upright else (density + _STRAY_SHARE).clip(max=_MIN_SHARE_THROUGH)
    )
    on *= density > _MIN_RELATIVE_DENSITY * (density * on).sum() / max(on.sum(), 1)
    covered = _cover(on, through, 1 / np.linalg.norm(to_cells, axis=1), by_edges)
    support = gaussian_filter(on, 1.5) / gaussian_filter(unhidden, 1.5).clip(1e-6)

    near = facing & (np.abs(above) < _NOISE_BAND)
    footprints = 1 / (inv_depths[near] * rays.focals[reach][near])
    # The steps between the parts of a wall are sharp, which the measurements show better than a smooth relief does.
    relief = _relief(cells[near], above[near] * footprints, footprints) * (not upright)
    return PlanarRegion(plane, tolerance, to_cells, corner, covered, support, relief)


def _lay_grid(plane: Plane, inliers: np.ndarray, bottom: float) -> tuple[np.ndarray, np.ndarray]:
    """Return a region's `to_cells` and `corner`. Its grid spans the `inliers` [N, 3], and a wall's goes to `bottom`."""
    axes = plane.axes[:2]
    if abs(plane.normal[2]) < _MAX_UPRIGHT:  # The edges of a wall are level and plumb.
        level = np.cross((0, 0, 1), plane.normal) / np.linalg.norm(plane.normal[:2])
        axes = np.stack([level, np.cross(plane.normal, level)])
    low, high = np.percentile((inliers - plane.point) @ axes.T, [0.2, 99.8], axis=0)
    low[1] = min(low[1], bottom - plane.point[2])
    cell = (high - low) * (1 + 2 * _MARGIN) / _CELLS
    return axes / cell[:, None], (_MARGIN * (high - low) - low) / cell


def _cover(on: np.ndarray, through: np.ndarray, cell: np.ndarray, by_edges: bool) -> np.ndarray:
    """Return a region's `covered`. Each cell, of size `cell` [2], follows the nearest that has either kind of ray."""
    solid = on > through
    nearest = distance_transform_edt(on + through == 0, cell[::-1], return_distances=False, return_indices=True)
    covered = cv2.medianBlur(solid[*nearest].view(np.uint8), 3)
    if by_edges:  # Any plane meets the floor in a line.
        covered = cv2.morphologyEx(covered, cv2.MORPH_OPEN, np.ones((_MIN_UPRIGHT_CELLS,) * 2, np.uint8))
    # A small opening may be false matches. If it is true, its measurements will match better than the plane does.
    openings = label(covered == 0)[0]
    covered |= (np.bincount(openings.ravel()) < _MAX_HOLE_CELLS)[openings]
    hull = np.zeros_like(covered)
    if (corners := cv2.findNonZero(covered & solid)) is not None:
        left, top, width, height = cv2.boundingRect(corners)
        hull[top : top + height, left : left + width] = ADJOINING
        cv2.fillConvexPoly(hull, cv2.convexHull(corners), SPANNED)
    return covered * cv2.dilate(hull, np.ones((3, 3), np.uint8))


def _relief(cells: np.ndarray, heights: np.ndarray, footprints: np.ndarray) -> np.ndarray:
    """Return the local mean [_CELLS, _CELLS] of points' `heights` [N], or 0 where it is within their noise."""
    weights = (np.median(footprints) / footprints) ** 2 if len(cells) else footprints
    sums = (
        np.bincount(cells, weights * each, _CELLS**2).reshape(_CELLS, _CELLS)
        for each in (1, heights, heights**2, footprints)
    )
    count, *totals = (gaussian_filter(each, _RELIEF_SIGMA) for each in sums)
    mean, square, footprint = (total / count.clip(1e-30) for total in totals)
    noise = np.maximum(np.sqrt((square - mean**2).clip(0)), _MIN_RELIEF * footprint).clip(1e-30)
    significance = (np.abs(mean) / noise - 1).clip(0, 1)
    if (significance * count).sum() > _MIN_CURVED_SHARE * count.sum():  # Flattening the rest would make terraces.
        significance = 1
    return (mean * significance * count / (count + 0.1)).astype(np.float32)
