"""Guessing a quantity at one camera from its values at the cameras nearby."""

import numpy as np
from scipy.spatial import KDTree

_NEIGHBOURS = 4
_CHANCE = 8  # over the number of cameras: the share of the variance that neighbours might explain by luck


def places(poses: np.ndarray, depth: float) -> np.ndarray:
    """[N, 12], close together for poses [N, 4, 4] that see alike. A step of the scene's `depth` counts as a radian."""
    return np.hstack([poses[:, :3, 3] / depth, poses[:, :3, :3].reshape(-1, 9) / np.sqrt(2)])


def guess_from_neighbours(known: np.ndarray, values: np.ndarray, wanted: np.ndarray, depth: float) -> np.ndarray:
    """[M, K] at the poses `wanted` [M, 4, 4], from `values` [N, K] about zero at the poses `known` [N, 4, 4].

    Neighbours are trusted only as far as they predict the known values themselves, so independent noise gives zero.
    """

    def blend(distances: np.ndarray, indices: np.ndarray) -> np.ndarray:
        weights = 1 / (distances**2 + 1e-12)
        return np.einsum("mn,mnk->mk", weights / weights.sum(1, keepdims=True), values[indices])

    nothing = np.zeros((len(wanted), values.shape[1]))
    if len(known) <= _CHANCE or not len(wanted):
        return nothing
    tree = KDTree(places(known, depth))
    distances, indices = tree.query(tree.data, _NEIGHBOURS + 1)
    distances[indices == np.arange(len(known))[:, None]] = np.inf
    trial = blend(distances, indices)
    agreement, power = np.sum(trial * values), np.sum(trial**2)
    if agreement <= np.sqrt(_CHANCE / len(known) * power * np.sum(values**2)):
        return nothing
    return min(1, agreement / power) * blend(*tree.query(places(wanted, depth), _NEIGHBOURS))
