"""Which part of a scene is worth a mesh, judged by what the cameras saw."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nvs.geometry.subject import find_subject
from nvs.rendering.survey import Glance

_SAMPLES = 40_000
_FAR = 2.5  # times the median depth; without a subject, what lies beyond is background
_AGREEMENT = 0.04  # of the depth
_MARGIN = 0.08  # of the longest side, for thin parts that a glance misses


@dataclass(frozen=True, eq=False)
class Region:
    """What lies in a box, within `radius` of `centre`, and nearer than `far` to a camera that shows it."""

    low: np.ndarray  # [3]
    high: np.ndarray  # [3]
    centre: np.ndarray  # [3]
    radius: float
    far: float
    distance: float  # the median depth of its surfaces

    @property
    def longest_side(self) -> float:
        return float((self.high - self.low).max())

    def holds(self, points: np.ndarray) -> np.ndarray:
        """bool [N], for points [N, 3]."""
        in_box = ((points >= self.low) & (points <= self.high)).all(axis=1)
        return in_box & (np.linalg.norm(points - self.centre, axis=1) <= self.radius)


def find_region(glances: Sequence[Glance]) -> Region:
    """Where the cameras turn towards a subject, all that is nearer to it than they are. Some glance shows a surface."""
    points, depths = _sample_surfaces(glances)
    poses = np.array([glance.camera.pose for glance in glances])
    centre, radius, far = points.mean(0), np.inf, _FAR * float(np.median(depths))
    if (subject := find_subject(poses)) is not None:
        reach = float(np.percentile(np.linalg.norm(poses[:, :3, 3] - subject.point, axis=1), 90))
        # Cameras along the walls of a room also meet, but in thin air.
        if np.mean(np.linalg.norm(points - subject.point, axis=1) < reach) > 0.4:
            centre, radius, far = subject.point, reach, np.inf
    near = (np.linalg.norm(points - centre, axis=1) < radius) & (depths < far)
    solid = near & ~_seen_through(points, glances)
    kept = solid if solid.any() else near
    low, high = np.percentile(points[kept], [0.05, 99.95], axis=0)
    distance = float(np.median(depths[kept]))
    margin = max(_MARGIN * (high - low).max(), 0.01 * distance)
    low, high = np.maximum(low - margin, centre - radius), np.minimum(high + margin, centre + radius)
    return Region(low, high, centre, radius, far, distance)


def _sample_surfaces(glances: Sequence[Glance]) -> tuple[np.ndarray, np.ndarray]:
    """Points [N, 3], and the depths [N] at which they were seen."""
    points, depths = [], []
    for glance in glances:
        camera, hit = glance.camera, glance.depth > 0
        depths.append(glance.depth[hit])
        points.append(camera.position + camera.directions(camera.pixel_centres()[hit]) * depths[-1][:, None])
    chosen = np.random.default_rng(0).permutation(sum(map(len, depths)))[:_SAMPLES]
    return np.concatenate(points)[chosen], np.concatenate(depths)[chosen]


def _seen_through(points: np.ndarray, glances: Sequence[Glance]) -> np.ndarray:
    """bool [N]: floaters, which far more cameras look straight through than find a surface at."""
    found, missed = np.zeros((2, len(points)), int)
    for glance in glances:
        in_view = glance.camera.sees(points)
        pixels, depths = glance.camera.project(points[in_view])
        x, y = pixels.astype(int).T
        ratios = np.where(glance.depth[y, x] > 0, glance.depth[y, x] / depths, np.inf)
        found[in_view] += np.abs(ratios - 1) <= _AGREEMENT
        missed[in_view] += ratios > 1 + _AGREEMENT
    return missed > 2 * found
