"""A closed surface, from a volume that knows only what the cameras saw. In grid space.

Unseen space takes the smoothest values that join what is known: solid behind surfaces, and empty where a camera looked
through. So a hole gets a skin like a soap film, and a wall or the ground is solid up to where the region ends.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from scipy.ndimage import maximum_filter
from torch import Tensor
from torch.nn import functional

from nvs.meshing.cleanup.topology import Triangles
from nvs.meshing.fusion.marching_cubes import TILE, extract_filled_surface
from nvs.meshing.fusion.sightings import DepthMaps
from nvs.meshing.fusion.tsdf import BLOCK, TsdfVolume, integrate

_MOST_CELLS = 4e6
_SWEEPS = 30, 300  # at each size of the grid: the small ones are cheap, and must settle what is far from anything known
_UPDATES = 5e7  # of cells, which decide between the two
_CORNERS = np.array(list(product((0, TILE), repeat=3)))


def extract_watertight_surface(volume: TsdfVolume, depth_maps: DepthMaps) -> Triangles:
    tiles = np.ceil((depth_maps.grid.to_grid(depth_maps.region.high) + 2) / TILE).astype(int)
    step = BLOCK // 2 if np.prod(tiles * TILE / (BLOCK // 2)) <= _MOST_CELLS else BLOCK
    guess = _relaxed(torch.from_numpy(_known(volume, depth_maps, tiles * TILE // step, step))[None, None])
    has_solid = functional.max_pool3d(-guess, TILE // step + 1, TILE // step)[0, 0].numpy() > 0
    return extract_filled_surface(volume, np.argwhere(has_solid), _Filling(depth_maps, guess, step, volume.truncation))


def _known(volume: TsdfVolume, depth_maps: DepthMaps, cells: np.ndarray, step: int) -> np.ndarray:
    """float32 [cells + 1]: at every `step`th voxel, from -1 for solid to 1 for empty; NaN where nothing is known."""
    blocks = cells // BLOCK + 1
    coarse = integrate(depth_maps.maps, np.argwhere(np.ones(blocks)), volume.truncation, step).distances
    dense = coarse.reshape(*blocks, *coarse.shape[1:]).transpose(0, 3, 1, 4, 2, 5).reshape(blocks * BLOCK)
    known = np.where(dense > 0.5, 1, np.nan).astype(np.float32)
    crust = np.zeros(known.shape, bool)
    for x, y, z in product(range(0, BLOCK, step), repeat=3):
        places = tuple(((volume.blocks * BLOCK + (x, y, z)) // step).T)
        cell = volume.distances[:, x : x + step, y : y + step, z : z + step]
        known[places], crust[places] = np.sign(cell[:, 0, 0, 0]), (cell < 0).any((1, 2, 3))
    # The known solid is thinner than a cell, so emptiness would leak through it, unless its cells' corners stop that.
    known[maximum_filter(crust, 2) & np.isnan(known)] = -1
    return known[: cells[0] + 1, : cells[1] + 1, : cells[2] + 1]


def _relaxed(known: Tensor) -> Tensor:
    """[1, 1, X, Y, Z], with each NaN replaced by the mean of its neighbours. A smaller grid gives the first guess."""
    unknown, values = known.isnan(), known.nan_to_num(0)
    if min(known.shape[2:]) > 4:
        sums, counts = (functional.avg_pool3d(each, 2, ceil_mode=True) for each in (values, (~unknown).float()))
        smaller = functional.interpolate(_relaxed(sums / counts), known.shape[2:], mode="trilinear")
        values = torch.where(unknown, smaller, values)
    for _ in range(int(np.clip(_UPDATES / known.numel(), *_SWEEPS))):
        grid = functional.pad(values, (1,) * 6, "replicate")[0, 0]
        total = grid[2:, 1:-1, 1:-1] + grid[:-2, 1:-1, 1:-1] + grid[1:-1, 2:, 1:-1] + grid[1:-1, :-2, 1:-1]
        values = torch.where(unknown, (total + grid[1:-1, 1:-1, 2:] + grid[1:-1, 1:-1, :-2] + values) / 7, values)
    return values


@dataclass(frozen=True)
class _Filling:
    depth_maps: DepthMaps
    guess: Tensor
    step: int
    truncation: float

    def __call__(self, first: np.ndarray, distances: np.ndarray) -> np.ndarray:
        part = self.guess[:, :, *(slice(start, start + TILE // self.step + 1) for start in first // self.step)]
        guessed = functional.interpolate(part, distances.shape, mode="trilinear", align_corners=True)[0, 0].numpy()
        distances = np.where(np.isnan(distances), guessed, distances)
        region, grid = self.depth_maps.region, self.depth_maps.grid
        if (
            region.signed_distance(grid.to_world(first + _CORNERS)).max() < -self.truncation * grid.voxel
        ):  # it is convex
            return distances
        voxels = first + np.indices(distances.shape).reshape(3, -1).T
        outside = region.signed_distance(grid.to_world(voxels)).reshape(distances.shape) / (
            grid.voxel * self.truncation
        )
        return np.maximum(distances, outside.astype(np.float32))
