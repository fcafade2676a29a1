"""Sparse points for a source that has poses but no points. The cameras are taken as they are."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from nvs import progress
from nvs.capture.features import TOLERANCE, Features, match_features
from nvs.capture.pairs import choose_posed_pairs
from nvs.geometry.view_selection import evenly_spaced
from nvs.project.views import View

_MOST_VIEWS = 600  # their features are all held at once, at half a megabyte each
_LEAST_PARALLAX = np.radians(1.5)  # between rays that are closer, depth is mostly noise
_ROUNDS = 8
_MOST_EMPTY = 0.3  # the share of views that may show empty space at a point, for masks are never exact


@dataclass(frozen=True, eq=False)
class SparsePoints:
    positions: np.ndarray  # [N, 3] float64
    colors: np.ndarray  # [N, 3] uint8
    errors: np.ndarray  # [N], the mean reprojection error in pixels of the views


def views_to_triangulate(views: list[View]) -> list[int]:
    """Their indices. A dataset's own test and validation views take no part."""
    training = [index for index, view in enumerate(views) if view.split in (None, "train")]
    return [training[index] for index in evenly_spaced(len(training), _MOST_VIEWS)]


def triangulate(views: list[View], features: list[Features]) -> SparsePoints:
    """Points that the views agree on; possibly none."""
    pairs = choose_posed_pairs(np.array([view.camera.pose for view in views]).reshape(-1, 4, 4))
    if not pairs:
        return SparsePoints(np.empty((0, 3)), np.empty((0, 3), np.uint8), np.empty(0))

    # From here on, the features of all views are numbered in one sequence.
    counts = [len(each.pixels) for each in features]
    starts, owners = np.cumsum([0, *counts]), np.repeat(np.arange(len(views)), counts)
    links = [
        match_features(features[first], features[second]) + starts[[first, second]]
        for first, second in progress.track("Matching photos", pairs)
    ]
    seen, tracks = _tracks(features, owners, np.concatenate(links))
    origins = np.array([view.camera.position for view in views])[owners[seen]]
    focals = np.array([each.camera.fx for each in features])[owners[seen]]
    rays = np.concatenate([each.rays for each in features])[seen]
    positions, agrees = intersect(origins, rays, focals, tracks)
    agrees &= _solid(positions, features)[tracks]

    seen, (kept, tracks) = seen[agrees], np.unique(tracks[agrees], return_inverse=True)
    positions, errors = positions[kept], np.empty(len(seen))
    for number, (view, found) in enumerate(zip(views, features, strict=True)):
        own = slice(*np.searchsorted(seen, starts[number : number + 2]))
        misses = found.camera.project(positions[tracks[own]])[0] - found.pixels[seen[own] - starts[number]]
        errors[own] = np.linalg.norm(misses, axis=1) * view.camera.width / found.camera.width
    colors = _means(np.concatenate([each.colors for each in features])[seen], tracks, np.ones(len(seen)))
    return SparsePoints(positions, np.rint(colors).astype(np.uint8), _means(errors, tracks, np.ones(len(seen))))


def intersect(
    origins: np.ndarray, rays: np.ndarray, focals: np.ndarray, tracks: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Where the unit rays [K, 3] of each track meet, [T, 3], and which rays [K] pass through a point that is certain.

    `tracks` [K] numbers the rays' tracks from 0, and `focals` [K] turns their angles into pixels.
    """
    centres = _means(origins, tracks, np.ones(len(rays)))  # map coordinates would swamp the rest
    origins = origins - centres[tracks]
    across = np.eye(3) - rays[:, :, None] * rays[:, None, :]  # [K, 3, 3], drops the part along each ray
    pulls = np.einsum("kij,kj->ki", across, origins)
    weights, agrees = np.ones(len(rays)), np.ones(len(rays), bool)
    for rounds_left in reversed(range(_ROUNDS)):
        stiffness = _means(across, tracks, weights) + 1e-12 * np.eye(3)
        points = np.linalg.solve(stiffness, _means(pulls, tracks, weights)[..., None])[..., 0]
        offsets = points[tracks] - origins
        distances = np.maximum(np.linalg.norm(offsets, axis=1), 1e-30)
        sights = offsets / distances[:, None]
        misses = focals * np.linalg.norm(sights - rays, axis=1)  # huge behind the camera
        if rounds_left < 2:  # by now, false matches have lost their pull
            agrees &= misses < TOLERANCE
        # Dividing by the distance makes it the misses in the pictures that are least, not those in space.
        weights = agrees * (focals / distances) ** 2 / (1 + (2 * misses / TOLERANCE) ** 2)
    deviations = np.sum((sights - _means(sights, tracks, agrees)[tracks]) ** 2, axis=1)
    parallax = 2 * np.sqrt(_means(deviations, tracks, agrees))
    # Two rays of a longer track may well meet where a false match put them.
    supported = _means(agrees, tracks, np.ones(len(rays))) > 0.7
    return points + centres, agrees & (supported & (parallax > _LEAST_PARALLAX))[tracks]


def _tracks(features: list[Features], owners: np.ndarray, links: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The features [K] that `links` [M, 2] join, in ascending order, and the number of each one's track [K]."""
    # SIFT gives a spot one feature for each of its orientations. The first stands for all.
    spots = np.column_stack([owners, np.concatenate([each.pixels for each in features])])[links.ravel()]
    _, firsts, same_spot = np.unique(spots, axis=0, return_index=True, return_inverse=True)
    seen, nodes = np.unique(links.ravel()[firsts][same_spot.ravel()], return_inverse=True)
    graph = coo_array((np.ones(len(links)), (nodes[::2], nodes[1::2])), shape=(len(seen), len(seen)))
    return seen, connected_components(graph, directed=False)[1]


def _solid(points: np.ndarray, features: list[Features]) -> np.ndarray:
    """Whether the views' alpha allows each point [N, 3]. A false match along the epipolar line mostly fails here."""
    watchers, objectors = np.zeros((2, len(points)))
    for each in features:
        if each.empty is not None:
            camera = each.camera.resized(each.empty.shape[1], each.empty.shape[0])
            in_view = camera.sees(points)
            columns, rows = camera.project(points)[0][in_view].astype(int).T
            watchers += in_view
            objectors[in_view] += each.empty[rows, columns]
    return objectors <= _MOST_EMPTY * watchers


def _means(values: np.ndarray, tracks: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weighted mean [T, ...] of `values` [K, ...] over each track; zero for one without weight."""
    totals = np.bincount(tracks, weights)
    shares = weights / np.where(totals > 0, totals, 1)[tracks]
    averaging = coo_array((shares, (tracks, np.arange(len(tracks)))), shape=(len(totals), len(tracks))).tocsr()
    return (averaging @ values.reshape(len(tracks), int(np.prod(values.shape[1:])))).reshape(-1, *values.shape[1:])
