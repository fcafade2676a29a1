"""Which part of a scene is worth a mesh, judged by what the cameras saw."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nvs.errors import NvsError
from nvs.geometry.box import OrientedBox
from nvs.geometry.focus import find_focus
from nvs.rendering.survey import Glance

NOTHING_IN_BOUNDS = (
    "There is nothing to mesh: the photos show too little surface within the bounds. Widen --bounds, or the box in "
    "`nvs view`; --no-crop ignores that box."
)

_SAMPLES = 40_000
_FAR = 2.5  # times the median depth; what lies beyond is background
_AGREEMENT = 0.04  # of the depth
_MARGIN = 0.08  # of the longest side, for thin parts that a glance misses
_MOST_MARGIN = 0.5
_SEVERAL = 3  # cameras
_ENCLOSED = 0.88  # if this share of a subject's surroundings is seen well, they are a room, and belong to the scene
_SLANT = 1.5  # a surface's area, over what it shows to a typical camera


@dataclass(frozen=True, eq=False)
class Region:
    """What lies between two corners, within `radius` of `centre`, in any `crop`, and nearer than `far` to a camera."""

    low: np.ndarray  # [3]
    high: np.ndarray  # [3]
    centre: np.ndarray  # [3]
    radius: float
    crop: OrientedBox | None
    far: float
    distance: float  # the median depth of its surfaces
    area: float  # of its surfaces, roughly

    @property
    def longest_side(self) -> float:
        return float((self.high - self.low).max())

    def signed_distance(self, points: np.ndarray) -> np.ndarray:
        """[N]: about how far points [N, 3] are outside it; negative inside."""
        beyond = OrientedBox.between(self.low, self.high).signed_distance(points)
        if np.isfinite(self.radius):
            beyond = np.maximum(beyond, np.linalg.norm(points - self.centre, axis=1) - self.radius)
        return beyond if self.crop is None else np.maximum(beyond, self.crop.signed_distance(points))

    def contains(self, points: np.ndarray) -> np.ndarray:
        return self.signed_distance(points) <= 0


def find_region(glances: Sequence[Glance], crop: OrientedBox | None, solid_base: bool) -> Region:
    """What several cameras saw well, or else all that they saw within `crop`. Some glance shows a surface.

    With `solid_base`, it reaches further beyond the surface if `crop` does.
    """
    points, depths, areas = _sample_surfaces(glances, crop)
    if not len(points):
        raise NvsError(NOTHING_IN_BOUNDS)
    found, missed = _sightings(points, glances)
    solid = missed <= 2 * found  # or it is a floater, which far more cameras look straight through
    well_seen = solid & (found >= min(_SEVERAL, len(glances) // 4))
    centre, radius, far = points.mean(0), np.inf, np.inf
    if crop is None:
        far = _FAR * float(np.median(depths))
        if (ball := _ball_about_subject(glances, points, well_seen & (depths < far))) is not None:
            (centre, radius), far = ball, np.inf
    near = (np.linalg.norm(points - centre, axis=1) < radius) & (depths < far)
    kept = next(choice for choice in (near & well_seen, near & solid, near) if choice.any())
    low, high = np.percentile(points[kept], [0.05, 99.95], axis=0)
    distance = float(np.median(depths[kept]))
    margin = max((_MOST_MARGIN if solid_base and crop is not None else _MARGIN) * (high - low).max(), 0.01 * distance)
    low, high = np.maximum(low - margin, centre - radius), np.minimum(high + margin, centre + radius)
    if crop is not None:
        low, high = np.maximum(low, crop.corners().min(0)), np.minimum(high, crop.corners().max(0))
    return Region(low, high, centre, radius, crop, far, distance, _SLANT * (areas / found.clip(1))[kept].sum())


def _ball_about_subject(
    glances: Sequence[Glance], points: np.ndarray, well_seen: np.ndarray
) -> tuple[np.ndarray, float] | None:
    """Where the cameras turn towards a subject in the open: its centre, and how far away they are."""
    poses = np.array([glance.camera.pose for glance in glances])
    if (subject := find_focus(poses)) is None:
        return None
    reach = float(np.percentile(np.linalg.norm(poses[:, :3, 3] - subject.point, axis=1), 90))
    outside = np.linalg.norm(points - subject.point, axis=1) >= reach
    # Cameras along the walls of a room also meet, but in thin air.
    if outside.mean() > 0.6 or well_seen[outside].sum() > _ENCLOSED * outside.sum():
        return None
    return subject.point, reach


def _sample_surfaces(glances: Sequence[Glance], crop: OrientedBox | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Points [N, 3], the depths [N] at which they were seen, and the area [N] that each stands for in its glance."""
    rows = []
    for glance in glances:
        camera, (points, depths) = glance.camera, glance.surface()
        seen = np.column_stack([points, depths, depths**2 / (camera.fx * camera.fy)])
        rows.append(seen if crop is None else seen[crop.contains(points)])
    total = sum(map(len, rows))
    chosen = np.concatenate(rows)[np.random.default_rng(0).permutation(total)[:_SAMPLES]]
    return chosen[:, :3], chosen[:, 3], chosen[:, 4] * max(1, total / _SAMPLES)


def _sightings(points: np.ndarray, glances: Sequence[Glance]) -> tuple[np.ndarray, np.ndarray]:
    """How many cameras [N] find a surface at each point, and how many look straight through it."""
    found, missed = np.zeros((2, len(points)), int)
    for glance in glances:
        in_view = glance.camera.sees(points)
        pixels, depths = glance.camera.project(points[in_view])
        x, y = pixels.astype(int).T
        ratios = np.where(glance.depth[y, x] > 0, glance.depth[y, x] / depths, np.inf)
        found[in_view] += np.abs(ratios - 1) <= _AGREEMENT
        missed[in_view] += ratios > 1 + _AGREEMENT
    return found, missed
