"""What a capture is of: the point that its cameras turn towards, if there is one.

About how far the scene is from each camera, before there is a model to ask.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nvs.geometry.camera import Camera

_AIMED = np.radians(22)  # a camera that points this near to the subject is looking at it
_LEAST_SHARE = 0.5
_LEAST_SPREAD = np.radians(9)  # the RMS angle between viewing directions and their mean; less is forward-facing


@dataclass(frozen=True)
class Focus:
    point: np.ndarray  # [3]
    inliers: np.ndarray  # bool [N]: the cameras that look at it


def find_focus(poses: np.ndarray) -> Focus | None:
    """Where most optical axes of poses [N, 4, 4] meet, in front of their cameras. None if they do not."""
    centre = poses[:, :3, 3].mean(0)
    positions, forwards = poses[:, :3, 3] - centre, -poses[:, :3, 2]
    across = np.eye(3) - forwards[:, :, None] * forwards[:, None, :]  # projects onto the plane across each axis
    weights = np.ones(len(poses))
    for _ in range(10):
        weighted = across * weights[:, None, None]
        point = np.linalg.lstsq(weighted.sum(0), np.einsum("nij,nj->i", weighted, positions))[0]
        offsets = point - positions
        misses = np.arctan2(np.linalg.norm(np.cross(forwards, offsets), axis=1), (forwards * offsets).sum(1))
        weights = 1 / (1 + (2 * misses / _AIMED) ** 2)
    # Cameras on a tripod meet at the tripod, where the angle to the point is all rounding.
    inliers = (misses < _AIMED) & (np.linalg.norm(offsets, axis=1) > 1e-9 * np.abs(poses[:, :3, 3]).max())
    if inliers.mean() < _LEAST_SHARE or np.sqrt(forwards[inliers].var(0).sum()) < _LEAST_SPREAD:
        return None
    return Focus(point + centre, inliers)


_MOST_POINTS = 2000


def typical_depths(cameras: Sequence[Camera], points: np.ndarray) -> np.ndarray:
    """[cameras], by the sparse `points` [N, 3]; failing those, by the subject; failing that, by the cameras' spread."""
    poses = np.stack([camera.pose for camera in cameras])
    points = points[:: len(points) // _MOST_POINTS + 1]
    if not len(points) and (subject := find_focus(poses)) is not None:
        points = subject.point[None]
    seen = [camera.project(points[camera.sees(points)])[1] for camera in cameras]
    known = [np.median(depths) for depths in seen if len(depths)]
    usual = np.median(known) if known else 4 * np.linalg.norm(poses[:, :3, 3].std(0)) or 1.0
    return np.array([np.median(depths) if len(depths) else usual for depths in seen])
