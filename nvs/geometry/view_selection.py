"""Guessing a quantity at one camera from its values at the cameras nearby.

Taking some of many cameras, and telling how many are enough.

Which photos to compare with one, to tell depth.
"""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from nvs.geometry.camera import Camera

_NEIGHBOURS = 4
_CHANCE = 8  # over the number of cameras: the share of the variance that neighbours might explain by luck


def pose_embedding(poses: np.ndarray, depth: float) -> np.ndarray:
    """[N, 12], close together for poses [N, 4, 4] that see alike. A step of the scene's `depth` counts as a radian."""
    return np.hstack([poses[:, :3, 3] / depth, poses[:, :3, :3].reshape(-1, 9) / np.sqrt(2)])


def interpolate_from_neighbours(known: np.ndarray, values: np.ndarray, wanted: np.ndarray, depth: float) -> np.ndarray:
    """[M, K] at the poses `wanted` [M, 4, 4], from `values` [N, K] about zero at the poses `known` [N, 4, 4].

    Neighbours are trusted only as far as they predict the known values themselves, so independent noise gives zero.
    """

    def blend(distances: np.ndarray, indices: np.ndarray) -> np.ndarray:
        weights = 1 / (distances**2 + 1e-12)
        return np.einsum("mn,mnk->mk", weights / weights.sum(1, keepdims=True), values[indices])

    nothing = np.zeros((len(wanted), values.shape[1]))
    if len(known) <= _CHANCE or not len(wanted):
        return nothing
    tree = KDTree(pose_embedding(known, depth))
    distances, indices = tree.query(tree.data, _NEIGHBOURS + 1)
    distances[indices == np.arange(len(known))[:, None]] = np.inf
    trial = blend(distances, indices)
    agreement, power = np.sum(trial * values), np.sum(trial**2)
    if agreement <= np.sqrt(_CHANCE / len(known) * power * np.sum(values**2)):
        return nothing
    return min(1, agreement / power) * blend(*tree.query(pose_embedding(wanted, depth), _NEIGHBOURS))


_FAR = 2.0  # times the usual depth: a camera further from a place adds little, if it sees it at all


def evenly_spaced(count: int, most: int) -> list[int]:
    """Up to `most` of the numbers below `count`, evenly spaced, with the first and the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()


def median_view_count(cameras: Sequence[Camera], points: np.ndarray, depth: float) -> float:
    """How many of the cameras show a typical one of `points` [N, 3], at least 1. `depth` is the scene's usual one."""
    showing = sum(camera.sees(points) & (camera.project(points)[1] < _FAR * depth) for camera in cameras)
    return max(float(np.median(showing)), 1)


_BEST_PARALLAX = np.radians(10)


class StereoPartners:
    def __init__(self, cameras: Sequence[Camera], depths: np.ndarray) -> None:
        """`depths` [cameras] say about how far the scene is from each."""
        self._positions = np.array([camera.position for camera in cameras])
        self._forwards = np.array([camera.forward for camera in cameras])
        self._depths = depths

    def of(self, view: int, count: int) -> np.ndarray:
        """Up to `count` others, best first: they look at the same place from far enough aside, and no further."""
        sights = self._positions[view] + self._depths[view] * self._forwards[view] - self._positions
        ranges = np.linalg.norm(sights, axis=1).clip(1e-12)
        parallax, aside = (
            np.arccos(((sights * way).sum(1) / ranges).clip(-1, 1)) for way in (self._forwards[view], self._forwards)
        )
        flaws = np.abs(np.log(parallax.clip(1e-6) / _BEST_PARALLAX)) + np.abs(np.log(ranges / self._depths[view]))
        order = np.argsort(flaws + 2 * aside, kind="stable")
        return order[order != view][:count]
