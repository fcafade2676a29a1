"""Gravity alignment estimates the up vector and the scene's centre from poses [N, 4, 4] and sparse points [M, 3]."""

import numpy as np

from nvs.geometry.epipolar import unit
from nvs.geometry.poses import rigid

_CAUCHY_SCALE = 0.1  # radians; a cue that is off by much more than this counts as an outlier
_MAX_POINTS = 5000


def gravity_alignment(poses: np.ndarray, points: np.ndarray, up: np.ndarray) -> np.ndarray:
    """Return the rigid [4, 4] motion that centres the scene, puts `up` along +Z, and faces the cameras along +Y."""
    rights = poses[:, :3, 0] - np.outer(poses[:, :3, 0] @ up, up)
    if np.abs(rights).max() < 0.1:  # Every camera lies on its side.
        rights = np.cross(up, poses[:, :3, 2])
    right = rights.mean(0)
    if np.linalg.norm(right) < 0.3:  # The cameras face every way, so take the first that is held level.
        lengths = np.linalg.norm(rights, axis=1)
        right = rights[np.argmax(lengths > 0.9 * lengths.max())]
    right = right / np.linalg.norm(right)
    rotation = np.stack([right, np.cross(up, right), up])
    return rigid(rotation, -rotation @ estimate_centre(poses, points))


def estimate_up(poses: np.ndarray, points: np.ndarray, pitches: np.ndarray | None = None) -> np.ndarray:
    """Return the unit vector against gravity. `pitches` [N] are recorded elevations in radians, or NaN.

    People and gimbals pitch a camera freely but keep its x axis level, which settles the matter once the cameras
    face several ways. Weaker cues decide the pitch that is left open when they all face one way.
    """
    rights, tops, forwards = poses[:, :3, 0], poses[:, :3, 1], -poses[:, :3, 2]
    offsets = poses[:, :3, 3] - poses[:, :3, 3].mean(0)
    (thin, middle, long), axes = np.linalg.eigh(offsets.T @ offsets)
    straight_path = axes[:, 2] if middle < 0.02 * long else None
    structure_axes = [axis for axis in (_dominant_normal(_subsample(points)), straight_path) if axis is not None]
    # Cameras that are more coplanar than a hand can hold are probably a survey flight, which ignores the horizon.
    horizon_weight = 0.0005 if len(poses) >= 8 and thin < 0.03**2 * middle and straight_path is None else 0.005
    pitches = np.full(len(poses), np.nan) if pitches is None else pitches
    recorded = np.isfinite(pitches)

    def cost(ups: np.ndarray) -> np.ndarray:  # [K, 3] to [K]
        uprightness, rise = ups @ tops.T, ups @ forwards.T
        total = _cauchy(ups @ rights.T).mean(1)
        total += _cauchy(np.minimum(uprightness, 0)).mean(1)  # Cameras are not upside down.
        total += 0.05 * (np.maximum(rise - 0.8, 0) ** 2).mean(1)  # Straight down is likelier than straight up.
        # All else equal, they look at the horizon, and sooner below it than above.
        total += horizon_weight * (1 - uprightness + 1.2 * np.maximum(rise, 0) ** 2).mean(1)
        for axis in structure_axes:  # floors, walls and straight paths tend to be level or plumb
            cosine = ups @ axis
            total += 0.12 * _cauchy(cosine * np.sqrt(np.maximum(1 - cosine**2, 0)))
        if recorded.any():
            total += _cauchy(np.arcsin(rise[:, recorded].clip(-1, 1)) - pitches[recorded]).mean(1)
        return total

    # The cost has several minima: search the whole sphere, then ever closer around the best direction.
    directions = fibonacci_sphere(2000)
    up = directions[np.argmin(cost(directions))]
    for radius in 0.15 * 0.3 ** np.arange(8):
        nearby = unit(up + radius * directions[::5])
        up = nearby[np.argmin(cost(nearby))]
    return up


def first_round(poses: np.ndarray) -> np.ndarray:
    """Tell which [N] cameras were taken before the object that registered them was turned over, if it was.

    In the object's frame, the later ones lie on their side or upside down under the gravity of the first few.
    """
    up = estimate_up(poses[: max(3, len(poses) // 3)], np.empty((0, 3)))
    is_upright = (np.abs(poses[:, :3, 0] @ up) < 0.3) & (poses[:, :3, 1] @ up > -0.1)
    return is_upright if 0.2 < is_upright.mean() < 0.8 else np.ones(len(poses), bool)


def estimate_centre(poses: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Intersect the optical axes, with the median of the points that they aim at as a prior."""
    positions, forwards = poses[:, :3, 3], -poses[:, :3, 2]
    points = _subsample(points)
    spread = np.linalg.norm(positions - positions.mean(0), axis=1).mean()
    targets = []
    for position, forward in zip(positions, forwards, strict=True):
        depths = (points - position) @ forward
        central = depths > np.cos(np.radians(15)) * np.linalg.norm(points - position, axis=1)
        if central.any():
            targets.append(position + np.median(depths[central]) * forward)
    prior = np.median(targets or positions + spread * forwards, axis=0)
    projectors = (
        np.eye(3) - forwards[:, :, None] * forwards[:, None, :]
    )  # [N, 3, 3], which drop the part along each axis
    rhs = (projectors @ (positions - prior)[:, :, None]).mean(0)[:, 0]
    hessian = projectors.mean(0)  # damped least squares: axes within ten degrees or so say little about distance
    intersection = prior + np.linalg.solve(hessian @ hessian + 0.02**2 * np.eye(3), hessian @ rhs)
    in_front = np.einsum("ni,ni->n", intersection - positions, forwards) > 0
    return intersection if in_front.mean() > 0.8 else prior


def _cauchy(residual: np.ndarray) -> np.ndarray:
    return _CAUCHY_SCALE**2 * np.log1p((residual / _CAUCHY_SCALE) ** 2)


def _subsample(points: np.ndarray) -> np.ndarray:
    return points[:: len(points) // _MAX_POINTS + 1]


def fibonacci_sphere(count: int) -> np.ndarray:
    """Return a Fibonacci lattice on the sphere, [count, 3]."""
    index = np.arange(count)
    height, turn = 1 - (2 * index + 1) / count, np.pi * (3 - np.sqrt(5)) * index
    radius = np.sqrt(1 - height**2)
    return np.stack([radius * np.cos(turn), radius * np.sin(turn), height], axis=1)


def _dominant_normal(points: np.ndarray) -> np.ndarray | None:
    """Return the normal of a plane that holds a quarter of the points, if RANSAC finds one."""
    if len(points) < 50:
        return None
    points = points - np.median(points, axis=0)
    thickness = 0.03 * np.median(np.linalg.norm(points, axis=1))
    first, second, third = points[np.random.default_rng(0).integers(len(points), size=(3, 500))]
    normals = np.cross(second - first, third - first)
    distances = np.abs(points @ normals.T - np.einsum("ki,ki->k", first, normals))  # times each normal's length
    inliers = distances < thickness * np.linalg.norm(normals, axis=1)
    plane = points[inliers[:, np.argmax(inliers.sum(0))]]
    if len(plane) < len(points) / 4:
        return None
    return np.linalg.eigh(np.cov(plane.T))[1][:, 0]
