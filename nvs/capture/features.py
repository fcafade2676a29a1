"""SIFT features of views, and matches between two views: with their cameras' help, or without."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from nvs import progress
from nvs.capture.shots import thread_pool
from nvs.geometry.camera import Camera
from nvs.project.views import View

TOLERANCE = 2.0  # how far a feature may lie from where the cameras put it, in pixels of the picture that was searched

# The long side that features are sought at, which OpenCV doubles, and their number: to triangulate, and to check poses.
_FINE, _COARSE = (800, 4096), (400, 700)
_SEARCH_BYTES = 200e6  # for the features of one view
_CONTRAST = 0.015
_MARGIN = 2  # pixels; a feature on the outline of a mask, or of the object, is not a point of the scene
_RATIO = 0.75  # a match's descriptor distance, at most, over that of the runner-up
_BLOCK = 128  # features that are matched at once
_FEWEST_MATCHES, _LEAST_AGREEMENT = 8, 0.5
_FEWEST_FREE_MATCHES = 16  # a fundamental matrix fits any seven


@dataclass(frozen=True, eq=False)
class Features:
    camera: Camera  # of the picture that was searched
    pixels: np.ndarray  # [K, 2], the strongest first
    colors: np.ndarray  # uint8 [K, 3]
    descriptors: np.ndarray  # uint8 [K, 128]
    empty: np.ndarray | None  # bool, a coarse picture of where the view shows nothing but empty space

    @property
    def strongest_descriptors(self) -> np.ndarray:
        return self.descriptors[: _COARSE[1]]

    @property
    def rays(self) -> np.ndarray:
        """Unit directions in the world, [K, 3]."""
        directions = self.camera.directions(self.pixels)
        return directions / np.linalg.norm(directions, axis=1, keepdims=True)


def find_all_features(views: Sequence[View], fine: Container[int]) -> list[Features]:
    """Those of the views with the indices `fine` serve for triangulation."""
    with thread_pool(_SEARCH_BYTES) as pool:
        searches = [pool.submit(find_features, view, fine=index in fine) for index, view in enumerate(views)]
        return [search.result() for search in progress.track("Finding features", searches)]


def find_features(view: View, *, fine: bool) -> Features:
    """Features where the view is neither masked nor empty."""
    size, most = _FINE if fine else _COARSE
    picture, mask = view.read_picture(), view.read_mask()
    usable = np.ones(picture.shape[:2], bool) if mask is None else mask
    camera, empty = view.camera.scaled(min(1, size / max(usable.shape))), None
    if picture.shape[-1] == 4:
        coarse, maybe_solid = camera.scaled(1 / 4), (~usable | (picture[..., 3] > 0)).astype(np.uint8) * 255
        empty = cv2.resize(maybe_solid, (coarse.width, coarse.height), interpolation=cv2.INTER_AREA) == 0
        usable = usable & (picture[..., 3] > 127)
    colour = np.ascontiguousarray(picture[..., :3])
    colour[~usable] = 128  # so that what is hidden neither takes features' places nor shapes their descriptors
    colour, coverage = (
        cv2.resize(layer, (camera.width, camera.height), interpolation=cv2.INTER_AREA)
        for layer in (colour, usable.astype(np.uint8) * 255)
    )
    inside = cv2.erode((coverage == 255).astype(np.uint8), np.ones((2 * _MARGIN + 1,) * 2, np.uint8))
    # Without the precise upscale, every feature lies a quarter of a pixel off.
    sift = cv2.SIFT.create(most, contrastThreshold=_CONTRAST, enable_precise_upscale=True)
    found, descriptors = sift.detectAndCompute(cv2.cvtColor(colour, cv2.COLOR_RGB2GRAY), inside)
    if not found:
        return Features(camera, np.empty((0, 2)), np.empty((0, 3), np.uint8), np.empty((0, 128), np.uint8), empty)
    order = np.argsort([-feature.response for feature in found], kind="stable")
    pixels, descriptors = np.array([feature.pt for feature in found])[order] + 0.5, descriptors[order]
    columns, rows = pixels.astype(int).T
    return Features(camera, pixels, colour[rows, columns], descriptors.astype(np.uint8), empty)


def match_freely(first: Features, second: Features) -> np.ndarray:
    """Indices [M, 2] of the strongest features that look alike, have moved, and fit one fundamental matrix."""
    descriptors = _root_sift(first.strongest_descriptors), _root_sift(second.strongest_descriptors)
    if min(map(len, descriptors)) < _FEWEST_FREE_MATCHES:
        return np.empty((0, 2), int)
    matches = np.column_stack(_distinct_likenesses(descriptors[0] @ descriptors[1].T))
    # What stays in its place is a watermark, or the background of a turntable.
    places = first.pixels[matches[:, 0]] / first.camera.width, second.pixels[matches[:, 1]] / second.camera.width
    matches = matches[np.linalg.norm(places[0] - places[1], axis=1) * first.camera.width > 1]
    if len(matches) < _FEWEST_FREE_MATCHES:
        return matches[:0]
    pixels = first.pixels[matches[:, 0]], second.pixels[matches[:, 1]]
    fundamental, inliers = cv2.findFundamentalMat(*pixels, cv2.FM_RANSAC, TOLERANCE, 0.99, 200)
    if fundamental is None or inliers.sum() < max(_FEWEST_FREE_MATCHES, _LEAST_AGREEMENT * len(matches)):
        return matches[:0]
    return matches[inliers.ravel() > 0]


def match_features(first: Features, second: Features) -> np.ndarray:
    """Indices [M, 2] of features that look alike and whose rays meet. The cameras must stand apart.

    Rays that meet lie in one half-plane through the baseline. So features are sorted by their turn about it, and
    each block is compared only with the other picture's features of about the same turn.
    """
    baseline = second.camera.position - first.camera.position
    across = np.linalg.svd(baseline[None])[2][1:]  # [2, 3]
    (turns, slack), (other_turns, other_slack) = _turns(first, across), _turns(second, across)
    descriptors, other_descriptors = _root_sift(first.descriptors), _root_sift(second.descriptors)
    order, found = np.argsort(turns), [np.empty((0, 2), int)]
    for start in range(0, len(order), _BLOCK):
        block = order[start : start + _BLOCK]
        low, high = turns[block[[0, -1]]]
        # The band is wider than the tolerance, so that most chance matches can be told by missing it.
        band = np.flatnonzero(_apart(other_turns, (low + high) / 2) < (high - low) / 2 + 6 * other_slack)
        if len(band) > 1:
            rows, columns = _distinct_likenesses(descriptors[block] @ other_descriptors[band].T)
            found.append(np.column_stack([block[rows], band[columns]]))
    matches = np.concatenate(found)
    own, other = matches.T
    meet = _apart(turns[own], other_turns[other]) < np.hypot(slack[own], other_slack[other])
    # Otherwise the pictures do not overlap, or their poses are wrong, and the rays that meet do so by chance.
    return matches[meet] if meet.sum() >= max(_FEWEST_MATCHES, _LEAST_AGREEMENT * len(meet)) else matches[:0]


def _turns(features: Features, across: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each ray's angle about the baseline [K], and how much of that angle the tolerance is [K]."""
    x, y = across @ features.rays.T
    return np.arctan2(y, x), TOLERANCE / features.camera.fx / np.maximum(np.hypot(x, y), 1e-6)


def _apart(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.abs((first - second + np.pi) % (2 * np.pi) - np.pi)


def _root_sift(descriptors: np.ndarray) -> np.ndarray:
    """Unit vectors [K, 128] whose dot product is the Hellinger kernel, which tells SIFT histograms apart best."""
    histograms = descriptors.astype(np.float32)
    return np.sqrt(histograms / np.maximum(histograms.sum(1, keepdims=True), 1))


def _distinct_likenesses(likeness: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows and columns of dot products [A, B] that lead their column, and lead their row by far."""
    rows, columns = np.arange(len(likeness)), likeness.argmax(1)
    best = likeness[rows, columns]
    mutual = best == likeness.max(0)[columns]
    likeness[rows, columns] = -1
    distinct = mutual & (np.maximum(1 - best, 1e-5) < _RATIO**2 * (1 - likeness.max(1)))
    return rows[distinct], columns[distinct]
