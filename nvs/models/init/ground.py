"""This finds the ground below a camera by RANSAC, as the nearly level plane that the sparse points around it rest on.

A road or a plain floor has too few points of its own for a general search for planes. But the feet of walls and
objects lie on it, and nothing lies under it.
"""

import numpy as np

from nvs.geometry.planes import Plane

MIN_LEVEL = np.cos(np.radians(10))  # the Z of a level plane's normal

_HYPOTHESES, _SCORED_POINTS, _REFITS = 300, 1000, 3
_LOW_SHARE = 0.2  # A hypothesis goes through three of this share of the points, the lowest.
_BELOW_COST = 3.0  # A point under the plane counts against it as much as so many on it count for it.
_MIN_SUPPORT, _MIN_POINTS = 0.03, 12  # the share of the sample that lies on the plane, and the distinct points
_MIN_PEAK = 1.3  # the points on the plane over those in as thick a layer above it; a mere cut through walls has 1
# A plane is a table top if this share of all points lies under it by this share of their distance from the camera.
_MAX_LOWER_SHARE, _LOWER_LEVEL = 0.02, 0.08
_MIN_WIDTH = 6.0  # the inliers' deviation across their longest direction, in tolerances


def find_ground(
    position: np.ndarray, depth: float, points: np.ndarray, tolerances: np.ndarray, rng: np.random.Generator
) -> Plane | None:
    """Return the ground under a camera at `position` [3], whose scene lies at `depth`, or None if it does not show.

    The `points` [N, 3] count as on it within their `tolerances` [N]. Near ones are sampled more often, so that the
    plane follows a road that rises and falls. Its normal points up.
    """
    weights = 1 / (1 + (np.square(points - position).sum(1) / depth**2) ** 2)
    drawn = rng.choice(len(points), _SCORED_POINTS, p=weights / weights.sum())
    offsets, tolerances = points[drawn] - position, tolerances[drawn]
    a, b, c = rng.choice(offsets[offsets[:, 2].argsort()[: int(_LOW_SHARE * _SCORED_POINTS)]], (3, _HYPOTHESES))
    normals = _towards_origin(np.cross(b - a, c - a), a)
    level = normals[:, 2] > MIN_LEVEL
    if not level.any():
        return None
    heights = (normals[level] @ offsets.T - (a * normals)[level].sum(1, keepdims=True)) / tolerances
    heights = heights[((1 - heights**2).clip(0) - _BELOW_COST * (heights < -2)).sum(1).argmax()]
    for _ in range(_REFITS):
        on = np.abs(heights) < 1
        if len(np.unique(drawn[on])) < _MIN_POINTS:
            return None
        centroid = offsets[on].mean(0)
        _, spreads, axes = np.linalg.svd(offsets[on] - centroid, full_matrices=False)
        axes[2] = _towards_origin(axes[2], centroid)
        heights = (offsets - centroid) @ axes[2] / tolerances
    above, below = np.mean(np.abs(heights - 2) < 1), np.mean(heights < -2)
    wide = spreads[1] / np.sqrt(on.sum()) > _MIN_WIDTH * np.median(tolerances[on])
    if not wide or on.mean() < max(_MIN_SUPPORT, _MIN_PEAK * above, _BELOW_COST * below):
        return None
    ground = Plane(position + centroid, axes, np.unique(drawn[on]))
    lower = ground.signed_distance(points) < -_LOWER_LEVEL * np.linalg.norm(points - position, axis=1)
    return ground if lower.mean() < _MAX_LOWER_SHARE else None


def _towards_origin(normals: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the `normals` [..., 3] of planes through `points` [..., 3] as unit vectors that face the origin, or 0."""
    lengths = np.linalg.norm(normals, axis=-1, keepdims=True).clip(1e-30)
    return normals * -np.sign((normals * points).sum(-1, keepdims=True)) / lengths
