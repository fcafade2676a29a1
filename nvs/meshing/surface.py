"""From a volume to triangles, and tidying them. Vertices are [V, 3] in grid space, faces int [F, 3]."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from nvs import progress
from nvs.meshing.volume import BLOCK, Volume

Triangles = tuple[np.ndarray, np.ndarray]

_TILE = 8  # blocks along the side of the dense pieces that marching cubes is given
_CLEAR_OF_ZERO = 4e-3  # keeps vertices off the voxels themselves, so that each has an edge of its own
_FRAGMENT_SHARE = 0.01  # of the largest piece's faces
_FRAGMENT_FACES = 5000  # a piece with more is a thing in its own right, however large the rest


def extract_surface(volume: Volume) -> Triangles:
    """Where the distance changes sign between voxels that were both seen. Faces look towards empty space."""
    size = _TILE * BLOCK
    tiles = np.unique(volume.blocks // _TILE, axis=0)
    index = np.full((tiles.max(0) + 1) * _TILE + 1, -1, np.int32)
    index[*volume.blocks.T] = np.arange(len(volume.blocks))
    vertices, faces, count = [np.empty((0, 3))], [np.empty((0, 3), np.int32)], 0
    for tile in progress.track("Finding the surface", list(tiles)):
        members = index[*(slice(start, start + _TILE + 1) for start in tile * _TILE)]
        blocks = np.full((*members.shape, BLOCK, BLOCK, BLOCK), np.nan, np.float32)
        blocks[members >= 0] = volume.distances[members[members >= 0]]
        dense = blocks.transpose(0, 3, 1, 4, 2, 5).reshape((size + BLOCK,) * 3)
        if (piece := _march(dense[: size + 1, : size + 1, : size + 1])) is not None:
            vertices.append(piece[0] + tile * size)
            faces.append(piece[1] + count)
            count += len(piece[0])
    return _welded(np.concatenate(vertices), np.concatenate(faces))


def _march(distances: np.ndarray) -> Triangles | None:
    from skimage.measure import marching_cubes

    if not (distances < 0).any() or not (distances > 0).any():
        return None
    seen = ~np.isnan(distances)
    values = np.where(seen, np.copysign(np.maximum(np.abs(distances), _CLEAR_OF_ZERO), distances), 1)
    vertices, faces, _, _ = marching_cubes(values, 0.0)
    # The sign also changes where the seen inside meets the unseen: that would be a false shell behind the surface.
    real = seen[*np.floor(vertices).astype(int).T] & seen[*np.ceil(vertices).astype(int).T]
    return keep_vertices(vertices, faces, real)


def _welded(vertices: np.ndarray, faces: np.ndarray) -> Triangles:
    """Joins the tiles: vertices on the same edge of the grid become one."""
    edges = (np.floor(vertices) + np.ceil(vertices)).astype(np.int64)
    _, first, inverse = np.unique(edges @ (1 << np.array([40, 20, 0])), return_index=True, return_inverse=True)
    return vertices[first], inverse.astype(np.int32)[faces]


def keep_vertices(vertices: np.ndarray, faces: np.ndarray, wanted: np.ndarray) -> Triangles:
    """The faces whose corners are all `wanted` (bool [V]), and the rows of `vertices` [V, ...] that they use."""
    faces = faces[wanted[faces].all(axis=1)]
    used = np.zeros(len(vertices), bool)
    used[faces] = True
    return vertices[used], (np.cumsum(used, dtype=np.int32) - 1)[faces]


def in_large_pieces(faces: np.ndarray, vertex_count: int) -> np.ndarray:
    """bool [V]: false for the vertices of floating fragments."""
    count, pieces = _pieces(faces, vertex_count)
    sizes = np.bincount(pieces[faces[:, 0]], minlength=count)
    return sizes[pieces] > min(_FRAGMENT_SHARE * sizes.max(initial=0), _FRAGMENT_FACES)


def in_cavities(vertices: np.ndarray, faces: np.ndarray, eyes: np.ndarray) -> np.ndarray:
    """bool [V]: on a closed piece that faces inwards, unless it is a room about one of the `eyes` [N, 3]."""
    count, pieces = _pieces(faces, len(vertices))
    a, b, c = (vertices[corner] for corner in faces.T)
    inward = np.bincount(pieces[faces[:, 0]], (a * np.cross(b - a, c - a)).sum(1), count) < 0
    # Around a vertex that is not on a rim, each neighbour comes once before it in a face and once after.
    turns = np.roll(faces, 1, axis=1) - np.roll(faces, -1, axis=1)
    inward[pieces[np.bincount(faces.ravel(), turns.ravel(), len(vertices)) != 0]] = False
    low, high = np.full((count, 3), np.inf), np.full((count, 3), -np.inf)
    suspects = inward[pieces]
    np.minimum.at(low, pieces[suspects], vertices[suspects])
    np.maximum.at(high, pieces[suspects], vertices[suspects])
    rooms = ((low < eyes[:, None]) & (eyes[:, None] < high)).all(2).any(0)
    return (inward & ~rooms)[pieces]


def _pieces(faces: np.ndarray, vertex_count: int) -> tuple[int, np.ndarray]:
    """How many connected pieces there are, and which one [V] each vertex is in."""
    links = (faces[:, :2].ravel(), faces[:, 1:].ravel())
    graph = coo_array((np.ones(len(links[0]), bool), links), shape=(vertex_count, vertex_count))
    return connected_components(graph, directed=False)
