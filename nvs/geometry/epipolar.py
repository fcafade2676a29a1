"""Epipolar geometry on unit rays, which holds for every camera model. Leading axes broadcast."""

import numpy as np

from nvs.geometry.poses import nearest_rotation

_FOCAL_LENGTHS = np.geomspace(0.3, 4, 60)  # in long sides


def epipolar_errors(first: np.ndarray, second: np.ndarray, baseline: np.ndarray) -> np.ndarray:
    """Return the angle [...] in radians by which two unit rays [..., 3] fail to meet in front of their cameras.

    `baseline` [..., 3] leads from the first camera to the second. Rays that meet lie in one half-plane through it, and
    do not diverge. Unlike the Sampson error, this includes cheirality, so it also tells a camera that is turned half
    round the baseline, or that stands on the wrong side of its partner. Without a baseline the rays must be parallel.
    """
    length = np.linalg.norm(baseline, axis=-1, keepdims=True)
    axis = baseline / np.where(length > 0, length, 1)
    along, other_along = np.sum(first * axis, -1), np.sum(second * axis, -1)
    across, other_across = first - along[..., None] * axis, second - other_along[..., None] * axis
    sine, other_sine = np.linalg.norm(across, axis=-1), np.linalg.norm(other_across, axis=-1)
    twist = angles_between(across, other_across)
    divergence = np.maximum(np.arctan2(sine, along) - np.arctan2(other_sine, other_along), 0)
    return np.hypot(np.minimum(sine, other_sine) * twist, divergence)


def is_pure_rotation(first: np.ndarray, second: np.ndarray, tolerance: float) -> bool:
    """Tell whether a rotation alone, with some focal length, explains the matched pixels [M, 2] of two images.

    The pixels are measured from the centre. They and the `tolerance` are in long sides.
    """
    focals = np.broadcast_to(_FOCAL_LENGTHS[:, None, None], (len(_FOCAL_LENGTHS), len(first), 1))
    rays, other_rays = (
        unit(np.concatenate([np.broadcast_to(pixels, (*focals.shape[:2], 2)), focals], -1))
        for pixels in (first, second)
    )
    weights = np.ones_like(focals)
    for _ in range(5):  # Kabsch's method for each focal length, reweighted against false matches
        rotations = nearest_rotation((weights * rays).transpose(0, 2, 1) @ other_rays)
        residuals = angles_between(rays @ rotations, other_rays) * focals[..., 0]
        weights = 1 / (1 + (residuals[..., None] / tolerance) ** 2)
    return bool(np.quantile(residuals, 0.8, axis=1).min() < tolerance)


def angles_between(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the angles [...] in radians between vectors [..., 3] of any length."""
    return np.arctan2(np.linalg.norm(np.cross(first, second), axis=-1), np.sum(first * second, -1))


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
