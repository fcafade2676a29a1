"""This module finds a mesh's half-edge connectivity, and repairs the mesh into a manifold.

Vertices are [V, 3], and faces are int32 [F, 3]. Half-edge 3 f + i runs from corner i of face f to the next corner. Its
twin runs back, in the neighboring face.
"""

import numpy as np

from nvs.kernels.cpu.runtime.jit import Jobs, Kernel, inline
from nvs.kernels.cpu.runtime.memory import Memory

Triangles = tuple[np.ndarray, np.ndarray]

BOUNDARY = -1  # in place of a twin, where there is none
NON_MANIFOLD = -2  # in place of a twin, where there are several, or one that runs the same way
_SPLIT_OFFSET = 0.05  # A split vertex moves this share of the way to its own faces, so that readers do not weld it.


def touching(marked: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Return which faces [F] have one of the `marked` vertices, bool [V]."""
    return marked[faces[:, 0]] | marked[faces[:, 1]] | marked[faces[:, 2]]


def keep_vertices(vertices: np.ndarray, faces: np.ndarray, keep: np.ndarray) -> Triangles:
    """Return the faces whose corners are all in `keep` (bool [V]), and the rows of `vertices` [V, ...] they use."""
    faces = faces.compress(~touching(~keep, faces), axis=0)
    used = np.zeros(len(vertices), bool)
    used[faces] = True
    return vertices.compress(used, axis=0), (np.cumsum(used, dtype=np.int32) - 1)[faces]


def graph_components(count: int, starts: np.ndarray, ends: np.ndarray) -> tuple[int, np.ndarray]:
    """Return the number of connected components of a graph of `count` nodes, and the component of each node."""
    parents = np.arange(count, dtype=np.int32)
    _unite(np.ascontiguousarray(starts, np.int32), np.ascontiguousarray(ends, np.int32), parents, jobs=1)
    is_root = parents == np.arange(count)
    return int(is_root.sum()), (np.cumsum(is_root, dtype=np.int32) - 1)[parents]


@inline
def _root(parents: Memory, node: int) -> int:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@Kernel
def _unite(jobs: Jobs, starts: Memory, ends: Memory, parents: Memory) -> None:
    """This is union-find with path halving. Each node's parent ends as the lowest node of its component."""
    for _ in jobs:
        for edge in range(len(starts)):
            one, other = _root(parents, starts[edge]), _root(parents, ends[edge])
            parents[max(one, other)] = min(one, other)
        for node in range(len(parents)):
            parents[node] = parents[parents[node]]


def find_components(faces: np.ndarray, vertex_count: int) -> tuple[int, np.ndarray]:
    """Return the number of connected components, and the one [V] that each vertex is in."""
    return graph_components(vertex_count, faces[:, :2].ravel(), faces[:, 1:].ravel())


def find_twins(faces: np.ndarray) -> np.ndarray:
    """Return the twin of each half-edge, as int32 [3 F]."""
    starts, twins = np.array(faces, np.int32).ravel(), np.full(faces.size, BOUNDARY, np.int32)
    latest = np.full(faces.max(initial=0) + 1, -1, np.int32)
    _pair_edges(starts, starts.reshape(-1, 3)[:, [1, 2, 0]].ravel(), latest, np.empty_like(twins), twins, jobs=1)
    return twins


@Kernel
def _pair_edges(jobs: Jobs, starts: Memory, ends: Memory, latest: Memory, earlier: Memory, twins: Memory) -> None:
    """Each half-edge joins a list at its lower vertex, which is linked through `latest` [V] and `earlier` [3 F]."""
    for _ in jobs:
        for edge in range(len(starts)):
            low, high = min(starts[edge], ends[edge]), max(starts[edge], ends[edge])
            other = earlier[edge] = latest[low]
            latest[low] = edge
            while other >= 0:
                if max(starts[other], ends[other]) == high:
                    if twins[other] == BOUNDARY and starts[other] != starts[edge]:
                        twins[edge], twins[other] = other, edge
                    else:
                        twins[edge] = twins[other] = NON_MANIFOLD
                other = earlier[other]


def make_manifold(vertices: np.ndarray, faces: np.ndarray, max_hole_edges: float) -> Triangles:
    """Afterwards no edge has more than two faces, each vertex has one fan of faces, and small holes are filled."""
    twins = find_twins(faces)
    if (twins == NON_MANIFOLD).any():
        keep = np.ones(len(vertices), bool)
        keep[faces.ravel()[twins == NON_MANIFOLD]] = False
        vertices, faces = keep_vertices(vertices, faces, keep)
        twins = find_twins(faces)
    vertices, faces = _split_fans(vertices, faces, twins)
    vertices, faces = _fill_holes(vertices, faces, np.flatnonzero(twins == BOUNDARY), max_hole_edges)
    return keep_vertices(vertices, faces, np.ones(len(vertices), bool))


def _next(halfedges: np.ndarray) -> np.ndarray:
    return halfedges + np.where(halfedges % 3 == 2, -2, 1)


def _split_fans(vertices: np.ndarray, faces: np.ndarray, twins: np.ndarray) -> Triangles:
    """Where boundaries meet in a vertex, give each fan of faces a vertex of its own."""
    starts = faces.ravel().copy()
    shared = np.flatnonzero((np.bincount(starts[twins == BOUNDARY], minlength=len(vertices)) > 1)[starts])
    inner = np.flatnonzero(twins[shared] != BOUNDARY)
    count, fans = graph_components(len(shared), inner, np.searchsorted(shared, _next(twins[shared[inner]])))
    inside = (1 - _SPLIT_OFFSET) * vertices[starts[shared]] + _SPLIT_OFFSET * vertices[faces[shared // 3]].mean(1)
    starts[shared] = len(vertices) + fans
    return np.concatenate([vertices, _means(inside, fans, count)]), starts.reshape(-1, 3)


def _fill_holes(vertices: np.ndarray, faces: np.ndarray, boundary: np.ndarray, max_edges: float) -> Triangles:
    """Fill each small hole with a fan about a new vertex. `boundary` lists the half-edges without a twin."""
    starts, ends = faces.ravel()[boundary], faces.ravel()[_next(boundary)]
    count, loops = graph_components(len(vertices), starts, ends)
    loops = loops[starts]
    small = np.bincount(loops, minlength=count)[loops] <= max_edges
    numbers, holes = np.unique(loops[small], return_inverse=True)
    patches = np.column_stack([ends[small], starts[small], len(vertices) + holes]).astype(faces.dtype)
    centers = _means(vertices[starts[small]], holes, len(numbers))
    return np.concatenate([vertices, centers]), np.concatenate([faces, patches])


def _means(points: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    sums = np.column_stack([np.bincount(groups, axis, count) for axis in points.T])
    return sums / np.bincount(groups, minlength=count)[:, None]
