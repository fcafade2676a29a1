"""This module finds the planes in a point cloud, one after another, by RANSAC (Schnabel et al. 2007)."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

_HYPOTHESES = 200  # for each plane
_BATCHES = 25  # of hypotheses, whose residuals then stay in the cache
_SCORED_POINTS = 8000
_NEIGHBORHOODS = 16, 64, 256, 1024  # A hypothesis goes through a point and two of this many nearest to it.
_REFITS = 5
_MIN_NORMAL_COSINE = 0.7
_MIN_LENGTH = 8.0  # in tolerances: an upright plane's horizontal spread, which a post or a can lacks
_UPRIGHT_PRIOR = 0.05  # This much of the inliers' spread is added vertically, so that only a tall plane can lean.
_MAX_FAILURES = 10
# Of the points within _WIDE_BAND tolerances of a plane, nearly all are within one. Where a plane only touches a curved
# surface, that share is at most two thirds for a cylinder, and less for a sphere.
_WIDE_BAND, _MIN_SHARPNESS, _MIN_AMPLE_SHARPNESS = 4.0, 0.72, 0.5
# These are in tolerances: the inliers' spread across their longest direction, and the one from which a surface is so
# slightly curved, as a road is, that it counts as a plane in any case.
_MIN_WIDTH, _AMPLE_WIDTH = 5.0, 20.0


@dataclass(frozen=True, eq=False)
class Plane:
    point: np.ndarray  # [3] the inliers' centroid
    axes: np.ndarray  # [3, 3] orthonormal rows: the inliers' longest direction, the other one, and the normal
    inliers: np.ndarray  # int [M], of the points that it was found in

    @property
    def normal(self) -> np.ndarray:
        return self.axes[2]

    def signed_distance(self, points: np.ndarray) -> np.ndarray:
        return (points - self.point) @ self.normal


def find_planes(
    points: np.ndarray, tolerances: np.ndarray, min_points: int, normals: np.ndarray | None = None, most: int = 24
) -> list[Plane]:
    """Return planes that each hold at least `min_points` of the `points` [N, 3], roughly the largest first.

    A point is on a plane if it is within its tolerance [N] of it, and its unit normal [N, 3], if given, roughly agrees.
    The planes' normals then point the same way. No point is on two planes. A very wide plane is not tested for
    flatness, so one may pass through separate objects: check it against the photos.
    """
    rng, left = np.random.default_rng(0), np.arange(len(points))
    planes: list[Plane] = []
    failures = 0
    while len(planes) < most and failures < _MAX_FAILURES and len(left) >= max(min_points, 3):
        cloud = _Cloud(points[left], tolerances[left], None if normals is None else normals[left])
        plane = cloud.fit(rng)
        if len(plane.inliers) < max(min_points, 3):
            break
        if cloud.is_flat(plane):
            planes.append(Plane(plane.point, plane.axes, left[plane.inliers]))
            # The tails of its noise must not pass for a second plane beside it.
            left = left[cloud.residuals(plane.point, plane.normal) >= 2]
        else:
            failures += 1
            left = np.delete(left, plane.inliers)
    return planes


def find_upright_planes(
    points: np.ndarray, tolerances: np.ndarray, min_points: int, to_cameras: np.ndarray, most: int = 16
) -> list[Plane]:
    """Return vertical planes through the `points` [N, 3], facing along their directions `to_cameras` [N, 3].

    Of a plain cupboard only the edges have points, and their normals mean nothing. So these planes are not tested for
    flatness, and one level edge is enough for one. Z is up.
    """
    rng, left = np.random.default_rng(0), np.arange(len(points))
    planes: list[Plane] = []
    for _ in range(most):
        if len(left) < max(min_points, 3):
            break
        cloud = _Cloud(points[left], tolerances[left], None, upright=True)
        plane = cloud.fit(rng)
        if len(inliers := left[plane.inliers]) < max(min_points, 3):
            break
        sign = np.copysign(1, np.median(to_cameras[inliers] @ plane.normal))
        along = points[inliers] @ np.cross(plane.normal, (0, 0, 1))
        if np.median(np.abs(along - np.median(along))) > _MIN_LENGTH * np.median(tolerances[inliers]):
            planes.append(Plane(plane.point, plane.axes * sign, inliers))
        left = left[cloud.residuals(plane.point, plane.normal) >= 2]
    return planes


def refit_plane(plane: Plane, points: np.ndarray, tolerances: np.ndarray) -> Plane:
    """Fit a plane robustly to those of other `points` [N, 3] that are within about their `tolerances` [N] of it."""
    return _Cloud(points, tolerances, None).refit(plane.point, plane.normal)


@dataclass(frozen=True, eq=False)
class _Cloud:
    points: np.ndarray
    tolerances: np.ndarray
    normals: np.ndarray | None
    upright: bool = False

    def fit(self, rng: np.random.Generator) -> Plane:
        few = rng.permutation(len(self.points))[:_SCORED_POINTS]
        normals = None if self.normals is None else self.normals[few]
        return self.refit(*_Cloud(self.points[few], self.tolerances[few], normals, self.upright).best_hypothesis(rng))

    def residuals(self, point: np.ndarray, normal: np.ndarray) -> np.ndarray:
        """Return the distances [..., N] from planes [..., 3] in tolerances. They are infinite where normals differ."""
        distances = normal @ self.points.T
        distances -= (point * normal).sum(-1)[..., None]
        np.divide(np.abs(distances, out=distances), self.tolerances, out=distances)
        if self.normals is not None:
            np.putmask(distances, ~(normal @ self.normals.T > _MIN_NORMAL_COSINE), np.inf)
        return distances

    def best_hypothesis(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return the point and the normal of the sampled plane that has the best MSAC score."""
        count, seeds = len(self.points), rng.integers(len(self.points), size=_HYPOTHESES)
        sizes = rng.choice(_NEIGHBORHOODS, (_HYPOTHESES, 1)).clip(max=count)
        ranks, tree = rng.integers(1, sizes, (_HYPOTHESES, 2)), KDTree(self.points)
        others = np.empty_like(ranks)
        for size in np.unique(sizes):
            own = sizes[:, 0] == size
            others[own] = np.take_along_axis(tree.query(self.points[seeds[own]], size)[1], ranks[own], 1)
        spans = self.points[others] - self.points[seeds, None]
        normals = np.cross(spans[:, 0], (0, 0, 1) if self.upright else spans[:, 1])
        lengths = np.linalg.norm(normals, axis=1, keepdims=True)
        normals = np.divide(normals, lengths, out=np.tile([1.0, 0, 0], (_HYPOTHESES, 1)), where=lengths > 0)
        if self.normals is not None:
            normals *= np.copysign(1, (normals * self.normals[seeds]).sum(1, keepdims=True))
        batches = (np.split(each, _BATCHES) for each in (self.points[seeds], normals))
        costs = [np.square(each.clip(max=1, out=each), out=each).sum(1) for each in map(self.residuals, *batches)]
        best = np.argmin(costs)
        return self.points[seeds[best]], normals[best]

    def refit(self, point: np.ndarray, normal: np.ndarray) -> Plane:
        """Fit a plane by iteratively reweighted least squares with Tukey's biweight, from the one given."""
        axes = np.eye(3)
        for _ in range(_REFITS):
            residuals = self.residuals(point, normal) / 1.5
            near = np.flatnonzero(residuals < 1)
            if len(near) < 3:
                return Plane(point, axes, near[:0])
            weights = ((1 - residuals[near] ** 2) / self.tolerances[near]) ** 2
            point = weights @ self.points[near] / weights.sum()
            centered = self.points[near] - point
            scatter = centered.T * weights @ centered
            scatter[2, 2] += self.upright * _UPRIGHT_PRIOR * scatter.trace()
            axes = np.linalg.eigh(scatter)[1].T[::-1].copy()
            axes[2] = normal = axes[2] * np.copysign(1, axes[2] @ normal)
        return Plane(point, axes, np.flatnonzero(self.residuals(point, normal) < 1))

    def is_flat(self, plane: Plane) -> bool:
        width = np.median(np.abs((self.points[plane.inliers] - plane.point) @ plane.axes[1]))
        nearby = np.count_nonzero(self.residuals(plane.point, plane.normal) < _WIDE_BAND)
        width /= np.median(self.tolerances[plane.inliers])
        sharpness = len(plane.inliers) / nearby
        # Without normals, a slice through clutter is wide too.
        ample = width > _AMPLE_WIDTH and (self.normals is not None or sharpness > _MIN_AMPLE_SHARPNESS)
        return bool(ample or (width > _MIN_WIDTH and sharpness > _MIN_SHARPNESS))
