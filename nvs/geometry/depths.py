"""About how far the scene is from each camera, before there is a model to ask."""

from collections.abc import Sequence

import numpy as np

from nvs.geometry.camera import Camera
from nvs.geometry.subject import find_subject

_MOST_POINTS = 2000


def typical_depths(cameras: Sequence[Camera], points: np.ndarray) -> np.ndarray:
    """[cameras], by the sparse `points` [N, 3]; failing those, by the subject; failing that, by the cameras' spread."""
    poses = np.stack([camera.pose for camera in cameras])
    points = points[:: len(points) // _MOST_POINTS + 1]
    if not len(points) and (subject := find_subject(poses)) is not None:
        points = subject.point[None]
    seen = [camera.project(points[camera.sees(points)])[1] for camera in cameras]
    known = [np.median(depths) for depths in seen if len(depths)]
    usual = np.median(known) if known else 4 * np.linalg.norm(poses[:, :3, 3].std(0)) or 1.0
    return np.array([np.median(depths) if len(depths) else usual for depths in seen])
