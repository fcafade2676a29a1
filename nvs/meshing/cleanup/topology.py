"""How triangles join, and mending that. Vertices are [V, 3], faces int32 [F, 3].

Side 3 f + i of a mesh runs from corner i of face f to the next corner. Its twin runs back, in the neighbouring face.
"""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

Triangles = tuple[np.ndarray, np.ndarray]

BOUNDARY, NON_MANIFOLD = (
    -1,
    -2,
)  # in the place of a twin: there is none; or there are several, or one that runs the same way
_PARTING = 0.05  # of the way to its own faces, which a split vertex moves, so that readers do not join it again


def keep_vertices(vertices: np.ndarray, faces: np.ndarray, wanted: np.ndarray) -> Triangles:
    """The faces whose corners are all `wanted` (bool [V]), and the rows of `vertices` [V, ...] that they use."""
    faces = faces[wanted[faces].all(axis=1)]
    used = np.zeros(len(vertices), bool)
    used[faces] = True
    return vertices[used], (np.cumsum(used, dtype=np.int32) - 1)[faces]


def components(count: int, these: np.ndarray, those: np.ndarray) -> tuple[int, np.ndarray]:
    """How many groups `count` items form when each of `these` is linked to one of `those`, and each item's group."""
    graph = coo_array((np.ones(len(these), bool), (these, those)), shape=(count, count))
    return connected_components(graph, directed=False)


def find_pieces(faces: np.ndarray, vertex_count: int) -> tuple[int, np.ndarray]:
    """How many connected pieces there are, and which one [V] each vertex is in."""
    return components(vertex_count, faces[:, :2].ravel(), faces[:, 1:].ravel())


def find_twins(faces: np.ndarray) -> np.ndarray:
    """int32 [3 F]"""
    starts, ends = faces.ravel(), np.roll(faces, -1, axis=1).ravel()
    edges = np.minimum(starts, ends).astype(np.int64) << 32 | np.maximum(starts, ends)
    order = np.argsort(edges).astype(np.int32)
    edges = edges[order]
    same = np.pad(edges[1:] == edges[:-1], 1)  # between each two in that order, and at both ends
    twins = np.full(len(order), BOUNDARY, np.int32)
    twins[order[same[1:] | same[:-1]]] = NON_MANIFOLD
    pairs = np.flatnonzero(same[1:-1] & ~same[:-2] & ~same[2:])
    one, other = order[pairs], order[pairs + 1]
    opposed = starts[one] != starts[other]
    twins[one[opposed]], twins[other[opposed]] = other[opposed], one[opposed]
    return twins


def make_manifold(vertices: np.ndarray, faces: np.ndarray, largest_hole: float) -> Triangles:
    """Afterwards no edge has more than two faces, and the faces round each vertex are one fan.

    Holes with up to `largest_hole` edges are filled.
    """
    twins = find_twins(faces)
    if (twins == NON_MANIFOLD).any():
        wanted = np.ones(len(vertices), bool)
        wanted[faces.ravel()[twins == NON_MANIFOLD]] = False
        vertices, faces = keep_vertices(vertices, faces, wanted)
        twins = find_twins(faces)
    vertices, faces = _fans_parted(vertices, faces, twins)
    vertices, faces = _holes_filled(vertices, faces, np.flatnonzero(twins == BOUNDARY), largest_hole)
    return keep_vertices(vertices, faces, np.ones(len(vertices), bool))


def _following(sides: np.ndarray) -> np.ndarray:
    return sides + np.where(sides % 3 == 2, -2, 1)


def _fans_parted(vertices: np.ndarray, faces: np.ndarray, twins: np.ndarray) -> Triangles:
    """Where rims meet in a vertex, each fan of faces gets a vertex of its own."""
    starts = faces.ravel().copy()
    shared = np.flatnonzero((np.bincount(starts[twins == BOUNDARY], minlength=len(vertices)) > 1)[starts])
    inner = np.flatnonzero(twins[shared] != BOUNDARY)
    count, fans = components(len(shared), inner, np.searchsorted(shared, _following(twins[shared[inner]])))
    inside = (1 - _PARTING) * vertices[starts[shared]] + _PARTING * vertices[faces[shared // 3]].mean(1)
    starts[shared] = len(vertices) + fans
    return np.concatenate([vertices, _means(inside, fans, count)]), starts.reshape(-1, 3)


def _holes_filled(vertices: np.ndarray, faces: np.ndarray, rim: np.ndarray, largest: float) -> Triangles:
    """Each with a fan about a new vertex. `rim` lists the sides without a twin."""
    starts, ends = faces.ravel()[rim], faces.ravel()[_following(rim)]
    count, loops = components(len(vertices), starts, ends)
    loops = loops[starts]
    small = np.bincount(loops, minlength=count)[loops] <= largest
    numbers, holes = np.unique(loops[small], return_inverse=True)
    patches = np.column_stack([ends[small], starts[small], len(vertices) + holes]).astype(faces.dtype)
    centres = _means(vertices[starts[small]], holes, len(numbers))
    return np.concatenate([vertices, centres]), np.concatenate([faces, patches])


def _means(points: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    sums = np.column_stack([np.bincount(groups, axis, count) for axis in points.T])
    return sums / np.bincount(groups, minlength=count)[:, None]
