"""The focus point, where the optical axes of the cameras meet, and the depth of the scene from each camera."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nvs.geometry.camera import Camera
from nvs.geometry.epipolar import angles_between

_MAX_ANGLE = np.radians(22)  # between an inlier's optical axis and the direction to the focus point
_MIN_INLIER_RATIO = 0.5
_MIN_SPREAD = np.radians(9)  # RMS angle of the optical axes about their mean; less means forward-facing
_MAX_POINTS = 2000


@dataclass(frozen=True)
class Focus:
    point: np.ndarray  # [3]
    inliers: np.ndarray  # bool [N]: the cameras that look at it


def find_focus(poses: np.ndarray) -> Focus | None:
    """Intersect the optical axes of poses [N, 4, 4] by reweighted least squares. Return None if too few meet."""
    centre = poses[:, :3, 3].mean(0)
    positions, forwards = poses[:, :3, 3] - centre, -poses[:, :3, 2]
    projectors = np.eye(3) - forwards[:, :, None] * forwards[:, None, :]  # projects onto the plane across each axis
    weights = np.ones(len(poses))
    for _ in range(10):
        weighted = projectors * weights[:, None, None]
        point = np.linalg.lstsq(weighted.sum(0), np.einsum("nij,nj->i", weighted, positions))[0]
        offsets = point - positions
        angles = angles_between(forwards, offsets)
        weights = 1 / (1 + (2 * angles / _MAX_ANGLE) ** 2)
    # Cameras on a tripod meet at the tripod, where the angle to the point is all rounding.
    inliers = (angles < _MAX_ANGLE) & (np.linalg.norm(offsets, axis=1) > 1e-9 * np.abs(poses[:, :3, 3]).max())
    if inliers.mean() < _MIN_INLIER_RATIO or np.sqrt(forwards[inliers].var(0).sum()) < _MIN_SPREAD:
        return None
    return Focus(point + centre, inliers)


def typical_depths(cameras: Sequence[Camera], points: np.ndarray) -> np.ndarray:
    """Return the median depth [cameras] of the sparse `points` [N, 3], or else that of the focus point, or a guess."""
    poses = np.stack([camera.pose for camera in cameras])
    points = points[:: len(points) // _MAX_POINTS + 1]
    if not len(points) and (focus := find_focus(poses)) is not None:
        points = focus.point[None]
    seen = [camera.project(points[camera.sees(points)])[1] for camera in cameras]
    known = [np.median(depths) for depths in seen if len(depths)]
    fallback = np.median(known) if known else 4 * np.linalg.norm(poses[:, :3, 3].std(0)) or 1.0
    return np.array([np.median(depths) if len(depths) else fallback for depths in seen])
