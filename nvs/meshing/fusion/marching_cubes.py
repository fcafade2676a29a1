"""From a volume to triangles. Vertices are [V, 3] in grid space, faces int [F, 3]."""

from collections.abc import Callable, Iterator

import numpy as np

from nvs import progress
from nvs.meshing.cleanup.topology import Triangles, keep_vertices
from nvs.meshing.fusion.tsdf import BLOCK, TsdfVolume

_TILE = 8  # blocks along the side of the dense pieces that marching cubes is given
_CLEAR_OF_ZERO = 4e-3  # keeps vertices off the voxels themselves, so that each has an edge of its own

TILE = _TILE * BLOCK  # voxels

# From a tile's first voxel [3] and its distances [TILE + 1] * 3, with NaN where unseen, to distances without NaN.
Filling = Callable[[np.ndarray, np.ndarray], np.ndarray]


def extract_surface(volume: TsdfVolume) -> Triangles:
    """Where the distance changes sign between voxels that were both seen. Faces look towards empty space."""
    return _joined(_tiles(volume, np.unique(volume.blocks // _TILE, axis=0)))


def extract_filled_surface(volume: TsdfVolume, tiles: np.ndarray, filling: Filling) -> Triangles:
    """Over the `tiles` [T, 3], and those that have blocks."""
    tiles = np.unique(np.concatenate([tiles, volume.blocks // _TILE]), axis=0)
    return _joined((first, filling(first, distances)) for first, distances in _tiles(volume, tiles))


def _tiles(volume: TsdfVolume, tiles: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    index = np.full((tiles.max(0) + 1) * _TILE + 1, -1, np.int32)
    index[*volume.blocks.T] = np.arange(len(volume.blocks))
    for tile in progress.track("Finding the surface", list(tiles)):
        members = index[*(slice(start, start + _TILE + 1) for start in tile * _TILE)]
        blocks = np.full((*members.shape, BLOCK, BLOCK, BLOCK), np.nan, np.float32)
        blocks[members >= 0] = volume.distances[members[members >= 0]]
        dense = blocks.transpose(0, 3, 1, 4, 2, 5).reshape((TILE + BLOCK,) * 3)
        yield tile * TILE, dense[: TILE + 1, : TILE + 1, : TILE + 1]


def _joined(tiles: Iterator[tuple[np.ndarray, np.ndarray]]) -> Triangles:
    vertices, faces, count = [np.empty((0, 3))], [np.empty((0, 3), np.int32)], 0
    for first, distances in tiles:
        if (piece := _march(distances)) is not None:
            vertices.append(piece[0] + first)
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
