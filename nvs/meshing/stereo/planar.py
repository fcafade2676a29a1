"""This module finds the scene's planes among the measured points, and how far each one reaches.

A plane covers the convex hull of its points, except where the cameras see through it. So it bridges the plain parts of
a floor or a wall, but neither a doorway nor the sky above a roof. Where its points lie to one side of it by more than
their noise, as on a cambered road or a lawn, it has a smooth relief that follows them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
from scipy.ndimage import distance_transform_edt, gaussian_filter

from nvs.geometry.camera import Camera
from nvs.geometry.planes import Plane, find_planes
from nvs.meshing.stereo.measurement import Measurement
from nvs.meshing.stereo.views import StereoView

# Planes are sought with each of these tolerances in turn, since faint or distant ones are measured less exactly. They
# are in the footprints of a map's pixels, along the plane's normal.
_TOLERANCES = 1.0, 3.0
_NOISE_BAND = 6.0  # in footprints: what is this near a plane that has been found is no part of another
_SAMPLES = 300_000
_FITTED_SAMPLES = 60_000
_MIN_SHARE, _MIN_POINTS = 0.004, 100
_CELLS = 96  # along each side of a plane's grid
_MARGIN = 0.05  # of its points' extent
_SEEN_THROUGH = 4.0  # in tolerances: how far behind a plane a point must be to show that the plane is not there
_MIN_SHARE_THROUGH = 0.2  # of the rays that reach a cell; reflections and false matches are fewer
_MIN_COSINE = 0.5
_MIN_LEAD = 0.25  # in support
_MIN_RELIEF = 0.5  # in footprints
_RIVAL_COSINE, _RIVAL_GAP = 0.97, 0.08  # The gap is relative to the typical depth.


@dataclass(frozen=True, eq=False)
class PlanarRegion:
    plane: Plane
    tolerance: float
    to_cells: np.ndarray  # [2, 3] from an offset from the plane's point to a (column, row) of `covered`
    corner: np.ndarray  # [2] the (column, row) of that point
    covered: np.ndarray  # uint8 [_CELLS, _CELLS]: 1 where the plane is part of the scene
    support: np.ndarray  # [_CELLS, _CELLS]: the share of the pixels thereabouts that measure it
    relief: np.ndarray  # float32 [_CELLS, _CELLS]: the surface's height above the plane

    @property
    def area(self) -> float:
        return float(self.covered.sum() / np.prod(np.linalg.norm(self.to_cells, axis=1)))

    def at(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows and columns [...] of the cells that lie straight above or below `points` [..., 3]."""
        cells = ((points - self.plane.point) @ self.to_cells.T + self.corner).clip(0, _CELLS - 1).astype(int)
        return cells[..., 1], cells[..., 0]

    def cell_centers(self) -> np.ndarray:
        cells = np.moveaxis(np.indices((_CELLS, _CELLS))[::-1], 0, -1) + 0.5
        return self.plane.point + (cells - self.corner) @ np.linalg.pinv(self.to_cells).T

    def inv_depth(self, camera: Camera) -> np.ndarray | None:
        """Return the region's inverse depth [H, W], or 0 where it is not. It is None if the camera is behind it."""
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
        return (np.float32(across) + np.float32(down)[:, None]).clip(0) * covered / (1 - relief / height).clip(0.5)


@dataclass(frozen=True, eq=False)
class _Rays:
    """These are random pixels of all the views."""

    origins: np.ndarray  # [N, 3]
    directions: np.ndarray  # [N, 3] for a depth of 1
    inv_depths: np.ndarray  # [N]; 0 where nothing is measured
    normals: np.ndarray  # [N, 3]
    focals: np.ndarray  # [N]

    @classmethod
    def sample(cls, views: Sequence[StereoView], measurements: Sequence[Measurement]) -> "_Rays":
        rng, rows = np.random.default_rng(0), []
        share = _SAMPLES / max(1, sum(np.count_nonzero(view.valid) for view in views))
        for view, measured in zip(views, measurements, strict=True):
            y, x = np.nonzero(view.valid & (rng.random(view.valid.shape, np.float32) < share))
            directions = view.camera.directions(np.column_stack([x, y]) + 0.5)
            camera = np.tile([*view.camera.position, view.camera.fx], (len(x), 1))
            rows.append(np.column_stack([camera, directions, measured.normal[:, y, x].T, measured.inv_depth[y, x]]))
        table = np.concatenate(rows)
        table = table[rng.permutation(len(table))]
        return cls(*(np.ascontiguousarray(table[:, part]) for part in np.s_[:3, 4:7, 10, 7:10, 3]))


def find_planar_regions(views: Sequence[StereoView], measurements: Sequence[Measurement]) -> list[PlanarRegion]:
    rays = _Rays.sample(views, measurements)
    chosen = np.flatnonzero(rays.inv_depths)[:_FITTED_SAMPLES]
    points = rays.origins[chosen] + rays.directions[chosen] / rays.inv_depths[chosen, None]
    normals, footprints = rays.normals[chosen], 1 / (rays.focals * rays.inv_depths)[chosen]
    least, regions = max(_MIN_POINTS, int(_MIN_SHARE * len(points))), []
    for tolerance in _TOLERANCES:
        planes = find_planes(points, tolerance * footprints, least, normals)
        regions += [_bound(plane, tolerance, points, rays) for plane in planes]
        left = np.ones(len(points), bool)
        for region in regions:
            left &= (np.abs(region.plane.signed_distance(points)) > _NOISE_BAND * footprints) | (
                region.covered[region.at(points)] == 0
            )
        points, normals, footprints = points[left], normals[left], footprints[left]
    gap = _RIVAL_GAP * float(np.median(1 / rays.inv_depths[chosen]))
    return [_without_rivals(region, regions, gap) for region in regions]


def _without_rivals(region: PlanarRegion, regions: Sequence[PlanarRegion], gap: float) -> PlanarRegion:
    """Of two nearly parallel planes within `gap` of each other, the smaller stays only where it is well measured.

    So a picture does not lend its depth to the plain wall about it.
    """
    centers, covered = region.cell_centers(), region.covered.copy()
    for other in regions:
        if other is not region and other.plane.normal @ region.plane.normal > _RIVAL_COSINE:
            cells = other.at(centers)
            lead = other.support[cells] - region.support + np.copysign(_MIN_LEAD, other.area - region.area)
            covered[(lead > 0) & (other.covered[cells] > 0) & (np.abs(other.plane.signed_distance(centers)) < gap)] = 0
    return replace(region, covered=covered)


def _bound(plane: Plane, tolerance: float, points: np.ndarray, rays: _Rays) -> PlanarRegion:
    """Let each cell of a grid on the plane follow the nearest cell in which it is measured, or seen through."""
    low, high = np.percentile((points[plane.inliers] - plane.point) @ plane.axes[:2].T, [0.2, 99.8], axis=0)
    cell = (high - low) * (1 + 2 * _MARGIN) / _CELLS
    to_cells, corner = plane.axes[:2] / cell[:, None], (_MARGIN * (high - low) - low) / cell

    heights, descents = plane.signed_distance(rays.origins), -rays.directions @ plane.normal
    with np.errstate(divide="ignore", invalid="ignore"):
        crossings = (rays.origins - plane.point) @ to_cells.T + rays.directions @ to_cells.T * (heights / descents)[
            :, None
        ]
    crossings += corner
    reach = (heights > 0) & (descents > 0) & ((crossings >= 0) & (crossings < _CELLS)).all(1)
    cells, inv_depths = crossings[reach].astype(int) @ (1, _CELLS), rays.inv_depths[reach]
    above = (heights[reach] * inv_depths - descents[reach]) * rays.focals[reach] / tolerance  # in tolerances
    facing = rays.normals[reach] @ plane.normal > _MIN_COSINE
    kinds = (
        (inv_depths > 0) & (np.abs(above) < 1) & facing,
        (inv_depths > 0) & (above < -_SEEN_THROUGH),
        above < 1,
    )
    on, through, unhidden = (np.bincount(cells, kind, _CELLS**2).reshape(_CELLS, _CELLS) for kind in kinds)
    through *= cv2.blur(through, (5, 5)) > _MIN_SHARE_THROUGH * cv2.blur(unhidden, (5, 5))
    solid = on > through
    nearest = distance_transform_edt(on + through == 0, cell[::-1], return_distances=False, return_indices=True)
    covered = cv2.medianBlur(solid[*nearest].view(np.uint8), 3)
    hull = np.zeros_like(covered)
    if (corners := cv2.findNonZero(covered & solid)) is not None:
        cv2.fillConvexPoly(hull, cv2.convexHull(corners), 1)
    covered &= cv2.dilate(hull, np.ones((3, 3), np.uint8))
    support = gaussian_filter(on, 1.5) / gaussian_filter(unhidden, 1.5).clip(1e-6)
    near = (inv_depths > 0) & (np.abs(above) * tolerance < _NOISE_BAND) & facing
    footprints = 1 / (inv_depths[near] * rays.focals[reach][near])
    relief = _relief(cells[near], above[near] * tolerance * footprints, footprints)
    return PlanarRegion(plane, tolerance, to_cells, corner, covered, support, relief)


def _relief(cells: np.ndarray, heights: np.ndarray, footprints: np.ndarray) -> np.ndarray:
    """Return the local mean [_CELLS, _CELLS] of points' `heights` [N], or 0 where it is within their noise."""
    weights = (np.median(footprints) / footprints) ** 2 if len(cells) else footprints
    sums = (
        np.bincount(cells, weights * each, _CELLS**2).reshape(_CELLS, _CELLS)
        for each in (1, heights, heights**2, footprints)
    )
    count, *totals = (gaussian_filter(each, 1) + 0.1 * gaussian_filter(each, 4) for each in sums)
    mean, square, footprint = (total / count.clip(1e-30) for total in totals)
    noise = np.maximum(np.sqrt((square - mean**2).clip(0)), _MIN_RELIEF * footprint).clip(1e-30)
    return (mean * (np.abs(mean) / noise - 1).clip(0, 1) * count / (count + 0.1)).astype(np.float32)
