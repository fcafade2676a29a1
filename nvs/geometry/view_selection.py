"""Choosing views by their cameras: even subsets, neighbours in pose space, and partners for stereo."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.spatial import KDTree

from nvs.geometry.camera import Camera

_NEIGHBOURS = 8
_LENGTH_SCALE = 3  # times the usual distance to the furthest of those
_NOISE_VARIANCES = 1e-4, 1e-3, 1e-2, 0.1, 1.0  # over the signal's
_CHANCE_VARIANCE = 8  # divided by the number of cameras, this is the share of the variance that luck might explain
_MAX_DEPTH = 2.0  # times the scene's depth; a camera that is further from a point adds little to it
_BEST_PARALLAX = np.radians(10)


def pose_embedding(poses: np.ndarray, depth: float) -> np.ndarray:
    """Embed poses [N, 4, 4] as [N, 12], so that similar views are close. A step of `depth` counts as one radian."""
    return np.hstack([poses[:, :3, 3] / depth, poses[:, :3, :3].reshape(-1, 9) / np.sqrt(2)])


def pose_distances(camera: Camera, others: Sequence[Camera], depth: float) -> np.ndarray:
    """Return the distances [N] from a camera to the `others`, in the space of `pose_embedding`."""
    embedded = pose_embedding(np.array([each.pose for each in (camera, *others)]), depth)
    return np.linalg.norm(embedded[1:] - embedded[0], axis=1)


def interpolate_from_neighbours(known: np.ndarray, values: np.ndarray, wanted: np.ndarray, depth: float) -> np.ndarray:
    """Interpolate zero-mean `values` [N, K] at the poses `known` [N, 4, 4] to the poses `wanted` [M, 4, 4].

    This is Gaussian process regression (kriging) on the nearest poses, with a Matern 3/2 kernel. Unlike weighting by
    inverse distance, it follows a trend, and does not count a cluster of poses many times. A leave-one-out test chooses
    the noise's variance and scales the result, so that independent noise gives zero.
    """
    zeros = np.zeros((len(wanted), values.shape[1]))
    if len(known) <= _CHANCE_VARIANCE or not len(wanted):
        return zeros
    tree = KDTree(pose_embedding(known, depth))
    distances, others = tree.query(tree.data, _NEIGHBOURS + 1)
    points = pose_embedding(wanted, depth)
    gaps, neighbours = tree.query(points, _NEIGHBOURS)
    # From a tripod, the known poses lie far closer to each other than to those that are wanted.
    length = _LENGTH_SCALE * max(np.median(distances[:, -1]), np.median(gaps[:, -1]), 1e-6)
    is_itself = others == np.arange(len(known))[:, None]  # Among equal poses, it need not come first, or at all.
    others = np.take_along_axis(others, is_itself.argsort(1, kind="stable")[:, :-1], 1)

    def covariance(offsets: np.ndarray) -> np.ndarray:
        scaled = np.linalg.norm(offsets, axis=-1) / length
        return (1 + scaled) * np.exp(-scaled)

    def predictor(at: np.ndarray, nearest: np.ndarray) -> Callable[[float], np.ndarray]:
        offsets, near = tree.data[nearest] - at[:, None], values[nearest]
        among, towards = covariance(offsets[:, None] - offsets[:, :, None]), covariance(offsets)[..., None]
        bounds = near.min(1).clip(max=0), near.max(1).clip(min=0)  # A trend may overshoot.
        return lambda noise: (np.linalg.solve(among + noise * np.eye(_NEIGHBOURS), towards) * near).sum(1).clip(*bounds)

    left_out = predictor(tree.data, others)
    tests = {noise: left_out(noise) for noise in _NOISE_VARIANCES}
    noise = min(tests, key=lambda each: np.abs(tests[each] - values).sum())
    correlation, power = np.sum(tests[noise] * values), np.sum(tests[noise] ** 2)
    if correlation <= np.sqrt(_CHANCE_VARIANCE / len(known) * power * np.sum(values**2)):
        return zeros
    return min(1, correlation / power) * predictor(points, neighbours)(noise)


def evenly_spaced(count: int, most: int) -> list[int]:
    """Return up to `most` evenly spaced indices below `count`, including the first and the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()


def median_view_count(cameras: Sequence[Camera], points: np.ndarray, depth: float) -> float:
    """Return how many cameras see a typical one of `points` [N, 3], and at least 1. `depth` is the scene's."""
    counts = sum(camera.sees(points) & (camera.project(points)[1] < _MAX_DEPTH * depth) for camera in cameras)
    return max(float(np.median(counts)), 1)


class StereoPartners:
    """This ranks views by their cameras alone, for stereo that runs before there is any surface.

    Meshing has a surface, and chooses by its points. Stored fields depend on this ranking: they sweep again to resume.
    """

    def __init__(self, cameras: Sequence[Camera], depths: np.ndarray) -> None:
        """`depths` [cameras] holds the typical depth of the scene from each camera."""
        self._positions = np.array([camera.position for camera in cameras])
        self._forwards = np.array([camera.forward for camera in cameras])
        self._depths = depths

    def of(self, view: int, count: int) -> np.ndarray:
        """Return up to `count` source views for stereo, ranked by their parallax, distance and viewing direction."""
        offsets = self._positions[view] + self._depths[view] * self._forwards[view] - self._positions
        ranges = np.linalg.norm(offsets, axis=1).clip(1e-12)
        parallax, off_axis = (
            np.arccos(((offsets * axis).sum(1) / ranges).clip(-1, 1)) for axis in (self._forwards[view], self._forwards)
        )
        costs = np.abs(np.log(parallax.clip(1e-6) / _BEST_PARALLAX)) + np.abs(np.log(ranges / self._depths[view]))
        order = np.argsort(costs + 2 * off_axis, kind="stable")
        return order[order != view][:count]
