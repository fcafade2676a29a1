"""SIFT features are found in a project's views, and matched either unguided or guided by epipolar geometry."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from nvs import progress
from nvs.capture.shots import thread_pool
from nvs.capture.sift import detect_sift, fundamental_inliers, match_descriptors, mutual_matches, root_sift
from nvs.geometry.camera import Camera
from nvs.geometry.epipolar import unit
from nvs.project.views import View

TOLERANCE = 2.0  # the largest reprojection error, in pixels of the image that was searched

# The long side of the image, which OpenCV doubles, and the number of features: to triangulate, and to check poses.
_FINE, _COARSE = (800, 4096), (400, 700)
_SEARCH_BYTES = 200e6  # for the features of one view
_CONTRAST = 0.015
_MARGIN = 2  # pixels; a feature on the outline of a mask, or of the object, is not a point of the scene
_BLOCK = 128  # features that are matched at once
_MIN_MATCHES, _MIN_INLIER_RATIO = 8, 0.5
_MIN_UNGUIDED_MATCHES = 16  # a fundamental matrix fits any seven


@dataclass(frozen=True, eq=False)
class Features:
    camera: Camera  # of the image that was searched
    pixels: np.ndarray  # [K, 2], the strongest first
    colors: np.ndarray  # uint8 [K, 3]
    descriptors: np.ndarray  # uint8 [K, 128]
    empty: np.ndarray | None  # bool, a coarse map of where the view shows nothing but empty space

    @property
    def strongest_descriptors(self) -> np.ndarray:
        return self.descriptors[: _COARSE[1]]

    @property
    def rays(self) -> np.ndarray:
        """Return unit directions in the world, [K, 3]."""
        return unit(self.camera.directions(self.pixels))


def find_all_features(views: Sequence[View], fine: Container[int]) -> list[Features]:
    """The views whose indices are in `fine` get enough features for triangulation."""
    with thread_pool(_SEARCH_BYTES) as pool:
        searches = [pool.submit(find_features, view, fine=index in fine) for index, view in enumerate(views)]
        return [search.result() for search in progress.track("Finding features", searches)]


def find_features(view: View, *, fine: bool) -> Features:
    """Find features where the view is neither masked nor empty."""
    size, max_features = _FINE if fine else _COARSE
    image, mask = view.read_picture(), view.read_mask()
    usable = np.ones(image.shape[:2], bool) if mask is None else mask
    camera, empty = view.camera.fitted(size), None
    if image.shape[-1] == 4:
        coarse, maybe_solid = camera.scaled(1 / 4), (~usable | (image[..., 3] > 0)).astype(np.uint8) * 255
        empty = cv2.resize(maybe_solid, (coarse.width, coarse.height), interpolation=cv2.INTER_AREA) == 0
        usable = usable & (image[..., 3] > 127)
    color = np.ascontiguousarray(image[..., :3])
    color[~usable] = 128  # What is hidden must neither use up the features nor affect their descriptors.
    color, coverage = (
        cv2.resize(layer, (camera.width, camera.height), interpolation=cv2.INTER_AREA)
        for layer in (color, usable.astype(np.uint8) * 255)
    )
    inside = cv2.erode((coverage == 255).astype(np.uint8), np.ones((2 * _MARGIN + 1,) * 2, np.uint8))
    pixels, descriptors = detect_sift(cv2.cvtColor(color, cv2.COLOR_RGB2GRAY), inside, max_features, _CONTRAST)
    columns, rows = pixels.astype(int).T
    return Features(camera, pixels, color[rows, columns], descriptors, empty)


def match_unguided(first: Features, second: Features) -> np.ndarray:
    """Return the indices [M, 2] of the strongest features that match, have moved, and fit one fundamental matrix."""
    matches = match_descriptors(first.strongest_descriptors, second.strongest_descriptors)
    # A stationary match is a watermark, or the background of a turntable.
    shifts = first.pixels[matches[:, 0]] / first.camera.width - second.pixels[matches[:, 1]] / second.camera.width
    matches = matches[np.linalg.norm(shifts, axis=1) * first.camera.width > 1]
    pixels = first.pixels[matches[:, 0]], second.pixels[matches[:, 1]]
    return matches[fundamental_inliers(*pixels, TOLERANCE, _MIN_UNGUIDED_MATCHES, iterations=200)]


def match_guided(first: Features, second: Features) -> np.ndarray:
    """Return the indices [M, 2] of features that match and whose rays meet. The cameras must stand apart.

    Rays that meet lie in one epipolar half-plane. So features are sorted by their angle about the baseline, and each
    block is compared only with the other image's features of about the same angle.
    """
    baseline = second.camera.position - first.camera.position
    across = np.linalg.svd(baseline[None])[2][1:]  # [2, 3]
    (angles, tolerances), (other_angles, other_tolerances) = (
        _epipolar_angles(first, across),
        _epipolar_angles(second, across),
    )
    descriptors, other_descriptors = root_sift(first.descriptors), root_sift(second.descriptors)
    order, found = np.argsort(angles), [np.empty((0, 2), int)]
    for start in range(0, len(order), _BLOCK):
        block = order[start : start + _BLOCK]
        low, high = angles[block[[0, -1]]]
        # The band is wider than the tolerance, so that most chance matches can be told by missing it.
        band = np.flatnonzero(
            _angle_difference(other_angles, (low + high) / 2) < (high - low) / 2 + 6 * other_tolerances
        )
        if len(band) > 1:
            rows, columns = mutual_matches(descriptors[block] @ other_descriptors[band].T)
            found.append(np.column_stack([block[rows], band[columns]]))
    matches = np.concatenate(found)
    own, other = matches.T
    inliers = _angle_difference(angles[own], other_angles[other]) < np.hypot(tolerances[own], other_tolerances[other])
    # Otherwise the images do not overlap, or their poses are wrong, and the rays that meet do so by chance.
    return matches[inliers] if inliers.sum() >= max(_MIN_MATCHES, _MIN_INLIER_RATIO * len(inliers)) else matches[:0]


def _epipolar_angles(features: Features, across: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each ray's angle about the baseline [K], and the tolerance as such an angle [K]."""
    x, y = across @ features.rays.T
    return np.arctan2(y, x), TOLERANCE / features.camera.fx / np.maximum(np.hypot(x, y), 1e-6)


def _angle_difference(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.abs((first - second + np.pi) % (2 * np.pi) - np.pi)
