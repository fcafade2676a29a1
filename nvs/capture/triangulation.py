"""Sparse points are triangulated from feature tracks, for a source that has poses but no points."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array

from nvs import progress
from nvs.capture.features import TOLERANCE, Features, match_guided
from nvs.capture.pairs import choose_posed_pairs
from nvs.geometry.view_graph import component_labels
from nvs.geometry.view_selection import evenly_spaced
from nvs.project.views import View

_MAX_VIEWS = 600  # their features are all held at once, at half a megabyte each
_MIN_PARALLAX = np.radians(1.5)  # at a smaller triangulation angle, depth is mostly noise
_ITERATIONS = 8
_MAX_EMPTY_RATIO = 0.3  # the share of views that may show empty space at a point, for masks are never exact


@dataclass(frozen=True, eq=False)
class SparsePoints:
    positions: np.ndarray  # [N, 3] float64
    colors: np.ndarray  # [N, 3] uint8
    errors: np.ndarray  # [N], the mean reprojection error in pixels of the views


def views_to_triangulate(views: list[View]) -> list[int]:
    """Return the indices of the views to use. A dataset's own test and validation views take no part."""
    training = [index for index, view in enumerate(views) if view.split in (None, "train")]
    return [training[index] for index in evenly_spaced(len(training), _MAX_VIEWS)]


def triangulate(views: list[View], features: list[Features]) -> SparsePoints:
    """Return the points that the views agree on, which may be none. The cameras stay fixed."""
    pairs = choose_posed_pairs(np.array([view.camera.pose for view in views]).reshape(-1, 4, 4))
    if not pairs:
        return SparsePoints(np.empty((0, 3)), np.empty((0, 3), np.uint8), np.empty(0))

    # From here on, the features of all views are numbered in one sequence.
    counts = [len(each.pixels) for each in features]
    starts, view_of = np.cumsum([0, *counts]), np.repeat(np.arange(len(views)), counts)
    matches = [
        match_guided(features[first], features[second]) + starts[[first, second]]
        for first, second in progress.track("Matching photos", pairs)
    ]
    seen, tracks = _tracks(features, view_of, np.concatenate(matches))
    origins = np.array([view.camera.position for view in views])[view_of[seen]]
    focals = np.array([each.camera.fx for each in features])[view_of[seen]]
    rays = np.concatenate([each.rays for each in features])[seen]
    positions, inliers = intersect(origins, rays, focals, tracks)
    inliers &= _in_visual_hull(positions, features)[tracks]

    seen, (kept, tracks) = seen[inliers], np.unique(tracks[inliers], return_inverse=True)
    positions, errors = positions[kept], np.empty(len(seen))
    for number, (view, found) in enumerate(zip(views, features, strict=True)):
        own = slice(*np.searchsorted(seen, starts[number : number + 2]))
        residuals = found.camera.project(positions[tracks[own]])[0] - found.pixels[seen[own] - starts[number]]
        errors[own] = np.linalg.norm(residuals, axis=1) * view.camera.width / found.camera.width
    colors = _means(np.concatenate([each.colors for each in features])[seen], tracks, np.ones(len(seen)))
    return SparsePoints(positions, np.rint(colors).astype(np.uint8), _means(errors, tracks, np.ones(len(seen))))


def intersect(
    origins: np.ndarray, rays: np.ndarray, focals: np.ndarray, tracks: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Intersect the unit rays [K, 3] of each track by reweighted least squares. Return points [T, 3] and inliers [K].

    `tracks` [K] numbers the rays' tracks from 0, and `focals` [K] turns their angles into pixels. The rays of a point
    that is poorly determined are all outliers.
    """
    centres = _means(origins, tracks, np.ones(len(rays)))  # Centring keeps precision under large coordinates.
    origins = origins - centres[tracks]
    projectors = np.eye(3) - rays[:, :, None] * rays[:, None, :]  # [K, 3, 3], which drop the part along each ray
    rhs = np.einsum("kij,kj->ki", projectors, origins)
    weights, inliers = np.ones(len(rays)), np.ones(len(rays), bool)
    for rounds_left in reversed(range(_ITERATIONS)):
        hessians = _means(projectors, tracks, weights) + 1e-12 * np.eye(3)
        points = np.linalg.solve(hessians, _means(rhs, tracks, weights)[..., None])[..., 0]
        offsets = points[tracks] - origins
        distances = np.maximum(np.linalg.norm(offsets, axis=1), 1e-30)
        directions = offsets / distances[:, None]
        residuals = focals * np.linalg.norm(directions - rays, axis=1)  # These are huge behind the camera.
        if rounds_left < 2:  # By now, false matches have lost their weight.
            inliers &= residuals < TOLERANCE
        # Dividing by the distance minimizes the reprojection error instead of the distance in space.
        weights = inliers * (focals / distances) ** 2 / (1 + (2 * residuals / TOLERANCE) ** 2)
    deviations = np.sum((directions - _means(directions, tracks, inliers)[tracks]) ** 2, axis=1)
    parallax = 2 * np.sqrt(_means(deviations, tracks, inliers))
    # Two rays of a longer track may well meet where a false match put them.
    supported = _means(inliers, tracks, np.ones(len(rays))) > 0.7
    return points + centres, inliers & (supported & (parallax > _MIN_PARALLAX))[tracks]


def _tracks(features: list[Features], view_of: np.ndarray, matches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the features [K] that `matches` [M, 2] join, in ascending order, and the track [K] of each."""
    # SIFT gives a spot one feature for each of its orientations. The first stands for all.
    spots = np.column_stack([view_of, np.concatenate([each.pixels for each in features])])[matches.ravel()]
    _, firsts, same_spot = np.unique(spots, axis=0, return_index=True, return_inverse=True)
    seen, nodes = np.unique(matches.ravel()[firsts][same_spot.ravel()], return_inverse=True)
    return seen, component_labels(nodes.reshape(-1, 2), len(seen))


def _in_visual_hull(points: np.ndarray, features: list[Features]) -> np.ndarray:
    """Tell which points [N, 3] lie in the visual hull. A false match along an epipolar line mostly fails here."""
    visible, empty_counts = np.zeros((2, len(points)))
    for each in features:
        if each.empty is not None:
            camera = each.camera.resized(each.empty.shape[1], each.empty.shape[0])
            in_view = camera.sees(points)
            columns, rows = camera.project(points)[0][in_view].astype(int).T
            visible += in_view
            empty_counts[in_view] += each.empty[rows, columns]
    return empty_counts <= _MAX_EMPTY_RATIO * visible


def _means(values: np.ndarray, tracks: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted mean [T, ...] of `values` [K, ...] over each track, or zero for a track without weight."""
    totals = np.bincount(tracks, weights)
    shares = weights / np.where(totals > 0, totals, 1)[tracks]
    averaging = coo_array((shares, (tracks, np.arange(len(tracks)))), shape=(len(totals), len(tracks))).tocsr()
    return (averaging @ values.reshape(len(tracks), int(np.prod(values.shape[1:])))).reshape(-1, *values.shape[1:])
