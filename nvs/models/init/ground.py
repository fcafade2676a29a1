"""This finds the ground below a camera, as the nearly level plane that the sparse points around it rest on.

A road or a plain floor has few points of its own, too few for a general search for planes. But the feet of walls and
objects lie on it, and nothing lies under it.
"""

import numpy as np

from nvs.geometry.planes import Plane

_HYPOTHESES, _SCORED_POINTS = 300, 1000
_LOW_SHARE = 0.2  # hypotheses go through three of this share of the points, the lowest
_MAX_SLOPE = np.tan(np.radians(10))
_BELOW_COST = 3.0  # a point under the plane counts against it as much as so many on it count for it
_MIN_SUPPORT, _MIN_POINTS = 0.03, 12  # the share of the weight that lies on the plane, and the number of points
_MIN_PEAK = 1.3  # the weight on the plane over that in as thick a layer above it, which a mere cut through walls lacks
_MIN_WIDTH = 6.0  # the inliers' deviation across their longest direction, in tolerances


def find_ground(
    position: np.ndarray, depth: float, points: np.ndarray, tolerances: np.ndarray, rng: np.random.Generator
) -> Plane | None:
    """Return the ground under a camera at `position` [3], whose scene lies at `depth`, or None if it does not show.

    The `points` [N, 3] count as on it within their `tolerances` [N]. Near ones weigh more, so that the plane follows a
    road that rises and falls.
    """
    weights = 1 / (1 + (np.square(points - position).sum(1) / depth**2) ** 2)
    drawn = rng.choice(len(points), _SCORED_POINTS, p=weights / weights.sum())
    x, y, z = (points[drawn] - position).T
    design = np.column_stack([x, y, np.ones_like(x)])  # A plane is z = design @ (slope x, slope y, height).
    triples = rng.choice(z.argsort()[: int(_LOW_SHARE * len(z))], (_HYPOTHESES, 3))
    planes = (np.linalg.pinv(design[triples]) @ z[triples, None])[..., 0]
    planes = planes[(np.hypot(planes[:, 0], planes[:, 1]) < _MAX_SLOPE) & (planes[:, 2] < 0)]
    if not len(planes):
        return None
    heights = (z - planes @ design.T) / tolerances[drawn]
    best = planes[((1 - heights**2).clip(0) - _BELOW_COST * (heights < -2)).sum(1).argmax()]
    for _ in range(3):
        on = np.abs(z - design @ best) < tolerances[drawn]
        best = np.linalg.lstsq(design[on], z[on])[0]

    heights = (z - design @ best) / tolerances[drawn]
    on, above, below = (np.mean(each) for each in (np.abs(heights) < 1, np.abs(heights - 2) < 1, heights < -2))
    inliers = np.unique(drawn[np.abs(heights) < 1])
    if on < max(_MIN_SUPPORT, _MIN_PEAK * above, _BELOW_COST * below) or len(inliers) < _MIN_POINTS:
        return None
    centroid = points[inliers].mean(0)
    centroid[2] = position[2] + best @ [*(centroid - position)[:2], 1]
    normal = np.array([-best[0], -best[1], 1]) / np.linalg.norm([best[0], best[1], 1])
    offsets = points[inliers] - centroid
    _, spreads, axes = np.linalg.svd(offsets - np.outer(offsets @ normal, normal), full_matrices=False)
    if spreads[1] / np.sqrt(len(inliers)) < _MIN_WIDTH * np.median(tolerances[inliers]):
        return None
    return Plane(centroid, np.stack([axes[0], axes[1], normal]), inliers)
