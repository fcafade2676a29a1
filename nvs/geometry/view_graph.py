"""The view graph has images as its nodes, and the pairs that match as its edges. It exposes misplaced cameras."""

import numpy as np
from scipy.sparse import coo_array, eye_array
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree

_JUMP_FACTOR = 6.0


def spanning_tree(pairs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Tell which [P] of the `pairs` [P, 2] form the maximum spanning forest under the positive `weights` [P]."""
    if not len(pairs):
        return np.zeros(0, bool)
    # SciPy 1.13 needs int32 indices here.
    tree = minimum_spanning_tree(coo_array((1 / weights, pairs.T.astype(np.int32)), shape=(pairs.max() + 1,) * 2))
    return np.asarray((tree + tree.T).tocsr()[pairs[:, 0], pairs[:, 1]]).ravel() > 0


def displaced_blocks(pairs: np.ndarray, in_tree: np.ndarray, matches: np.ndarray, inliers: np.ndarray) -> set[int]:
    """Return the images of groups that fit together, but contradict most of their matches with the rest.

    The `pairs` [P, 2] have `matches` [P], of which `inliers` [P] fit the cameras. The groups are what is left of the
    spanning tree `in_tree` [P] without its contradicted pairs, so that false matches cannot keep a group attached.
    """
    if not len(pairs):
        return set()
    groups = component_labels(pairs[in_tree & (2 * inliers >= matches)], pairs.max() + 1)
    sides, sizes = groups[pairs], np.bincount(groups)
    crossing = sides[:, 0] != sides[:, 1]
    balance = np.bincount(sides[crossing].ravel(), np.repeat((2 * inliers - matches)[crossing], 2), len(sizes))
    displaced = (balance < 0) & (sizes > 1) & (np.arange(len(sizes)) != sizes.argmax())
    return set(np.flatnonzero(displaced[groups]).tolist())


def detached_groups(pairs: np.ndarray, matches: np.ndarray, fits: np.ndarray, contradicts: np.ndarray) -> list[int]:
    """Return the images of groups whose best pairs with the largest group contradict the cameras.

    The `pairs` [P, 2] have `matches` [P], and each `fits` [P], `contradicts` [P] or does neither. This is stricter than
    `displaced_blocks`, for cameras that cannot be resected: one good pair outweighs any number of false ones.
    """
    strong = spanning_tree(pairs, matches) | (matches > np.median(matches))
    groups = component_labels(pairs[strong & fits], pairs.max() + 1)
    sides, sizes = groups[pairs], np.bincount(groups)
    found = []
    for group in np.flatnonzero((sizes > 1) & (np.arange(len(sizes)) != sizes.argmax())):
        ends = (sides == group).sum(1)
        against = matches[(ends == 1) & (sides == sizes.argmax()).any(1) & contradicts]
        # A false match between two parts of a scene is weaker than the pairs within either.
        support = max(2 * matches[(ends == 1) & fits].max(initial=0), np.median(matches[ends == 2]) / 2)
        if len(against) > 1 and against.max() > support:
            found.append(group)
    return np.flatnonzero(np.isin(groups, found)).tolist()


def largest_component(pairs: np.ndarray) -> set[int]:
    """Return the largest connected component of the ids in `pairs` [P, 2]."""
    groups = component_labels(pairs, pairs.max(initial=0) + 1)
    return set(np.flatnonzero(groups == np.bincount(groups).argmax()).tolist())


def near_on_tree(pairs: np.ndarray, in_tree: np.ndarray, hops: int) -> np.ndarray:
    """Tell which [P] of the `pairs` [P, 2] are at most `hops` apart along those that are `in_tree` [P]."""
    if not len(pairs):
        return in_tree
    size = pairs.max() + 1
    tree = coo_array((np.ones(in_tree.sum(), bool), pairs[in_tree].T), shape=(size, size))
    reach = step = (tree + tree.T + eye_array(size, dtype=bool)).tocsr()
    for _ in range(hops - 1):
        reach = reach @ step
    return np.asarray(reach[pairs[:, 0], pairs[:, 1]]).ravel()


def trajectory_outliers(positions: np.ndarray) -> np.ndarray:
    """Tell which [N] of a sequence of `positions` [N, 3] lie far from two neighbours that are near each other."""
    if len(positions) < 5:
        return np.zeros(len(positions), bool)
    steps = np.linalg.norm(np.diff(positions, axis=0), axis=1)
    # An end has one neighbour, so the step after that stands in for the distance between two.
    detours = np.concatenate([steps[:1], np.minimum(steps[:-1], steps[1:]), steps[-1:]])
    bypasses = np.concatenate([steps[1:2], np.linalg.norm(positions[2:] - positions[:-2], axis=1), steps[-2:-1]])
    return detours > _JUMP_FACTOR * np.maximum(bypasses, np.quantile(steps, 0.75, method="lower"))


def component_labels(pairs: np.ndarray, size: int) -> np.ndarray:
    """Label each of `size` nodes with its connected component under the edges `pairs` [P, 2]."""
    graph = coo_array((np.ones(len(pairs)), pairs.T), shape=(size, size))
    return connected_components(graph, directed=False)[1]
