"""Marching cubes (Lorensen and Cline 1987) extracts the zero level of a TSDF as triangles.

scikit-image does so for one dense tile at a time, and the tiles are then welded. Vertices are [V, 3] in voxels, and
faces are int [F, 3].
"""

from collections.abc import Callable, Iterator

import numpy as np

from nvs import progress
from nvs.kernels.formulas.tsdf import BLOCK_SIDE
from nvs.meshing.cleanup.topology import Triangles, keep_vertices
from nvs.meshing.fusion.tsdf import TsdfVolume
from nvs.meshing.parallel import map_views

_TILE_BLOCKS = 8  # along the side of the dense tiles that marching cubes is given
_MIN_DISTANCE = 4e-3  # This keeps vertices off the voxels themselves, so that each has a grid edge of its own.

TILE_SIDE = _TILE_BLOCKS * BLOCK_SIDE  # in voxels

# This takes a tile's first voxel [3] and its distances [TILE_SIDE + 1] * 3, and replaces the NaN of unobserved voxels.
TileFiller = Callable[[np.ndarray, np.ndarray], np.ndarray]


def extract_surface(volume: TsdfVolume) -> Triangles:
    """Mesh where the distance changes sign between two observed voxels. Faces look towards empty space."""
    return _march_tiles(_dense_tiles(volume, np.unique(volume.blocks // _TILE_BLOCKS, axis=0)))


def extract_filled_surface(volume: TsdfVolume, tiles: np.ndarray, fill: TileFiller) -> Triangles:
    """Mesh the `tiles` [T, 3] and those that have blocks, with the unobserved voxels filled in."""
    tiles = np.unique(np.concatenate([tiles, volume.blocks // _TILE_BLOCKS]), axis=0)
    return _march_tiles((first, fill(first, distances)) for first, distances in _dense_tiles(volume, tiles))


def extract_dense_surface(distances: np.ndarray) -> Triangles:
    """Mesh a grid of `distances` [X, Y, Z] that are all known."""
    return _march_tiles(iter([(np.zeros(3), distances)]))


def _dense_tiles(volume: TsdfVolume, tiles: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    index = np.full((tiles.max(0) + 1) * _TILE_BLOCKS + 1, -1, np.int32)
    index[*volume.blocks.T] = np.arange(len(volume.blocks))
    for tile in progress.track("Finding the surface", list(tiles)):
        members = index[*(slice(start, start + _TILE_BLOCKS + 1) for start in tile * _TILE_BLOCKS)]
        blocks = np.full((*members.shape, BLOCK_SIDE, BLOCK_SIDE, BLOCK_SIDE), np.nan, np.float32)
        blocks[members >= 0] = volume.distances[members[members >= 0]]
        dense = blocks.transpose(0, 3, 1, 4, 2, 5).reshape((TILE_SIDE + BLOCK_SIDE,) * 3)
        yield tile * TILE_SIDE, dense[: TILE_SIDE + 1, : TILE_SIDE + 1, : TILE_SIDE + 1]


def _march_tiles(tiles: Iterator[tuple[np.ndarray, np.ndarray]]) -> Triangles:
    vertices, faces, count = [np.empty((0, 3))], [np.empty((0, 3), np.int32)], 0
    for first, part in map_views(lambda tile: (tile[0], _march_tile(tile[1])), tiles):
        if part is not None:
            vertices.append(part[0] + first)
            faces.append(part[1] + count)
            count += len(part[0])
    return _weld(np.concatenate(vertices), np.concatenate(faces))


def _march_tile(distances: np.ndarray) -> Triangles | None:
    from skimage.measure import marching_cubes

    crossed = _at_any_corner(np.signbit(distances) & (observed := ~np.isnan(distances)))
    if not (crossed := crossed & _at_any_corner(observed & ~np.signbit(distances))).any():
        return None
    values = np.where(observed, np.copysign(np.maximum(np.abs(distances), _MIN_DISTANCE), distances), 1)
    vertices, faces, _, _ = marching_cubes(values, 0.0, mask=crossed)
    # The sign also changes where the observed inside meets unobserved space, which would give a false inner shell.
    keep = observed[*np.floor(vertices).astype(int).T] & observed[*np.ceil(vertices).astype(int).T]
    return keep_vertices(vertices, faces, keep)


def _at_any_corner(flags: np.ndarray) -> np.ndarray:
    """Tell which cubes [X, Y, Z] have a flagged voxel. As in scikit-image's mask, a cube is named by its last one."""
    flags = flags.copy()
    flags[1:] |= flags[:-1]
    flags[:, 1:] |= flags[:, :-1]
    flags[:, :, 1:] |= flags[:, :, :-1]
    flags[0] = flags[:, 0] = flags[:, :, 0] = False
    return flags


def _weld(vertices: np.ndarray, faces: np.ndarray) -> Triangles:
    """Merge the vertices that lie on the same edge of the grid."""
    edges = (np.floor(vertices) + np.ceil(vertices)).astype(np.int64)
    _, first, inverse = np.unique(edges @ (1 << np.array([40, 20, 0])), return_index=True, return_inverse=True)
    return vertices[first], inverse.astype(np.int32)[faces]
