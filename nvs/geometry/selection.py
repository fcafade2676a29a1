"""Taking some of many cameras, and telling how many are enough."""

from collections.abc import Sequence

import numpy as np

from nvs.geometry.camera import Camera

_FAR = 2.0  # times the usual depth: a camera further from a place adds little, if it sees it at all


def evenly(count: int, most: int) -> list[int]:
    """Up to `most` of the numbers below `count`, evenly spaced, with the first and the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()


def usual_witnesses(cameras: Sequence[Camera], points: np.ndarray, depth: float) -> float:
    """How many of the cameras show a typical one of `points` [N, 3], at least 1. `depth` is the scene's usual one."""
    showing = sum(camera.sees(points) & (camera.project(points)[1] < _FAR * depth) for camera in cameras)
    return max(float(np.median(showing)), 1)
