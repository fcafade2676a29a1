"""This module finds the scale from square fiducial markers (ArUco; Garrido-Jurado et al. 2014) of a known side.

Their corners are detected in the photos and triangulated with the project's cameras, so it needs no trained model.
"""

from collections import defaultdict
from collections.abc import Sequence

import cv2
import numpy as np
from scipy.spatial.distance import pdist

from nvs import progress
from nvs.capture.triangulation import intersect
from nvs.errors import NvsError
from nvs.geometry.epipolar import unit
from nvs.geometry.poses import fit_similarity, transform_points
from nvs.geometry.view_selection import evenly_spaced
from nvs.measuring import sheet
from nvs.measuring.places import CAMERA_ERROR
from nvs.project.scale import Scale
from nvs.project.views import View

# Each of OpenCV's smaller dictionaries is the start of one of these.
_DICTIONARIES = (
    sheet.DICTIONARY,
    cv2.aruco.DICT_6X6_1000,
    cv2.aruco.DICT_7X7_1000,
    cv2.aruco.DICT_APRILTAG_36h11,
    cv2.aruco.DICT_ARUCO_MIP_36h12,
    cv2.aruco.DICT_4X4_1000,
    cv2.aruco.DICT_ARUCO_ORIGINAL,
)
_MAX_VIEWS, _TRIAL_VIEWS = 60, 6  # The trial chooses the dictionary.
_MIN_VIEWS = 3  # of each corner
_MAX_LONG_SIDE = 1600  # The corners' tolerance is in pixels of a photo that is no larger.
_TOLERANCE = 0.05  # the share by which a marker may differ from a square, or from the others' size
_EDGE_BIAS = 0.5  # in pixels: blur and glare make a black square's side seem about this much shorter
_SQUARE = np.sqrt([1, 2, 1, 1, 2, 1])  # the distances between a unit square's corners, in the order of `pdist`


def scale_from_markers(views: Sequence[View], side: float) -> tuple[Scale, int]:
    """Return the scale at which the markers' black squares have a `side` in metres, and how many markers gave it."""
    views = [views[index] for index in evenly_spaced(len(views), _MAX_VIEWS)]
    dictionary, sightings = _choose_dictionary(views), defaultdict(list)
    for view in progress.track("Finding markers", views):
        for number, corners in _detect(_grey(view), dictionary).items():
            sightings[number].append((view, corners))
    if not sightings:
        raise NvsError(
            "No photo shows an ArUco marker. One must be sharp, whole and 30 pixels wide. Print a sheet with "
            "`nvs scale --sheet markers.pdf`, or use --distance or --object-height."
        )
    markers = {number: found for number, seen in sightings.items() if (found := _triangulate(seen)) is not None}
    if not markers:
        raise NvsError(
            f"The photos show markers, but none is in one place in {_MIN_VIEWS} photos from different sides. Markers "
            "must stay still beside the object, or turn with it, and no two may be alike."
        )
    sides = np.array([_side(corners) for corners, _ in markers.values()])
    agree = np.abs(sides / np.median(sides) - 1) < _TOLERANCE
    if agree.mean() < 0.75:
        raise NvsError("The markers are not all of one size, so --markers cannot name theirs. Use --distance.")
    markers = {number: found for (number, found), kept in zip(markers.items(), agree, strict=True) if kept}

    measured, widths = float(sides[agree].mean()), [width for _, width in markers.values()]
    scatter = sides[agree].std(ddof=1) / measured / np.sqrt(len(markers)) if len(markers) > 1 else 0
    error = float(np.hypot(scatter, _EDGE_BIAS / np.mean(widths)))
    centres = {number: corners.mean(0) for number, (corners, _) in markers.items() if number in sheet.CENTRES}
    if dictionary == sheet.DICTIONARY and len(centres) >= 4:
        by_layout, layout_error = _fit_sheet(centres)
        if abs(by_layout / measured - 1) < _TOLERANCE and layout_error < error:  # Otherwise it was cut up, or is bent.
            measured, error = by_layout, layout_error
    return Scale(side / measured, "markers", float(np.hypot(error, CAMERA_ERROR))), len(markers)


def _fit_sheet(centres: dict[int, np.ndarray]) -> tuple[float, float]:
    """Return a marker's side by the distances between the `centres` [3] on nvs's sheet, and its relative error.

    Those distances are several times a side, and blur does not shorten them. The residuals come from the cameras and
    the paper, which the markers share, so the error is not taken to shrink with their number.
    """
    printed = np.array([(*sheet.CENTRES[number], 0) for number in centres]) / sheet.MARKER_SIDE
    found = np.array(list(centres.values()))
    fitted = transform_points(fit_similarity(printed, found), printed)
    spread = fitted.var(0).sum()
    residual = ((fitted - found) ** 2).sum() / (3 * len(found) - 7)
    return float(np.sqrt(spread / printed.var(0).sum())), float(np.sqrt(residual / spread))


def _choose_dictionary(views: Sequence[View]) -> int:
    """Choose the one that finds most markers in a few photos, or that of nvs's sheet if none finds any."""
    pictures = [_grey(views[index]) for index in evenly_spaced(len(views), _TRIAL_VIEWS)]
    return max(_DICTIONARIES, key=lambda dictionary: sum(len(_detect(picture, dictionary)) for picture in pictures))


def _grey(view: View) -> np.ndarray:
    return cv2.cvtColor(view.read_unmasked(), cv2.COLOR_RGB2GRAY)


def _detect(picture: np.ndarray, dictionary: int) -> dict[int, np.ndarray]:
    """Return the corners [4, 2] of each marker that the grey picture shows once."""
    parameters = cv2.aruco.DetectorParameters()
    parameters.cornerRefinementMethod = cv2.aruco.CORNER_REFINE_SUBPIX
    detector = cv2.aruco.ArucoDetector(cv2.aruco.getPredefinedDictionary(dictionary), parameters)
    quads, found, _ = detector.detectMarkers(picture)
    numbers = [] if found is None else list(map(int, found.ravel()))
    return {  # OpenCV's pixel centres are at whole numbers.
        number: quad.reshape(4, 2) + 0.5
        for number, quad in zip(numbers, quads, strict=True)
        if numbers.count(number) == 1
    }


def _triangulate(seen: list[tuple[View, np.ndarray]]) -> tuple[np.ndarray, float] | None:
    """Return a marker's corners [4, 3] and its typical side in pixels, or None unless its sightings make a square."""
    origins = np.array([view.camera.position for view, _ in seen]).repeat(4, axis=0)
    focals = np.array([view.camera.fitted(_MAX_LONG_SIDE).fx for view, _ in seen]).repeat(4)
    rays = unit(np.concatenate([view.camera.directions(corners) for view, corners in seen]))
    corners, inliers = intersect(origins, rays, focals, np.tile(np.arange(4), len(seen)))
    if inliers.reshape(-1, 4).sum(0).min() < _MIN_VIEWS:
        return None
    if np.abs(pdist(corners) / _SQUARE / _side(corners) - 1).max() > _TOLERANCE:
        return None
    return corners, float(np.median([_side(pixels) for _, pixels in seen]))


def _side(corners: np.ndarray) -> float:
    """Return the side of the square whose corners [4, 2 or 3] these are, from its edges and its diagonals."""
    return float(pdist(corners) @ _SQUARE / (_SQUARE @ _SQUARE))
