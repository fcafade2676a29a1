"""A truncated signed distance volume (Curless and Levoy 1996), kept only in blocks near the surface. In grid space."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.ndimage import maximum_filter
from torch import Tensor

from nvs import progress
from nvs.meshing.depth_maps import DepthMap, Grid
from nvs.meshing.region import Region

BLOCK = 8  # voxels along a block's side

_HALF = BLOCK // 2
_LEAST_TRUNCATION = 4.0  # voxels; less leaves holes in surfaces that are seen at a slant
_TRUNCATION_PER_DISAGREEMENT = 3.2
_BLOCKS_AT_ONCE = {"cpu": 512, "cuda": 16384}  # to stay in the cache; to keep a GPU busy


@dataclass(frozen=True, eq=False)
class Volume:
    blocks: np.ndarray  # int [B, 3]; a block's first voxel is BLOCK times this
    distances: np.ndarray  # float32 [B, BLOCK, BLOCK, BLOCK] in truncations, negative inside, NaN where unseen
    truncation: float  # in voxels


def choose_truncation(maps: Sequence[DepthMap], region: Region, grid: Grid) -> float:
    """In voxels: wide enough to span the maps' disagreement, or one view would carve away what another shows."""
    distance = region.distance / grid.voxel
    points = torch.cat([depth_map.surface_points(region.far / grid.voxel, stride=32) for depth_map in maps], dim=1)
    points = points[:, torch.as_tensor(region.holds(grid.to_world(points.cpu().numpy().T)), device=points.device)]
    gaps = torch.cat([depth_map.look_up(depth_map.project(points))[1] for depth_map in maps])
    # Only where a view sees past a point: one that stops short of it may just have something in its way.
    past = gaps[(gaps > 0) & (gaps < 0.08 * distance)].cpu().numpy()
    return max(_LEAST_TRUNCATION, _TRUNCATION_PER_DISAGREEMENT * float(np.percentile(past, 90)) if len(past) else 0)


def find_blocks(maps: Sequence[DepthMap], region: Region, grid: Grid, least_views: int) -> np.ndarray:
    """int [B, 3]: the blocks within half a block of where at least `least_views` of the maps show a surface."""
    shape = np.ceil(grid.to_grid(region.high) / BLOCK).astype(int)
    votes = np.zeros(2 * shape, np.uint8)  # for each half block
    for depth_map in maps:
        points = depth_map.surface_points(region.far / grid.voxel, stride=2).cpu().numpy().T
        cells = (points[region.holds(grid.to_world(points))] // _HALF).astype(int)
        flat = np.ravel_multi_index(tuple(cells.T), votes.shape, mode="clip")
        votes.reshape(-1)[flat] = np.minimum(votes.reshape(-1)[flat], least_views) + 1  # once, however often listed
    near = maximum_filter(votes >= least_views, 3)
    return np.argwhere(near.reshape(shape[0], 2, shape[1], 2, shape[2], 2).any(axis=(1, 3, 5)))


def fuse(maps: Sequence[DepthMap], blocks: np.ndarray, truncation: float) -> Volume:
    """The mean, over the maps that see each voxel, of how far in front of the surface it lies."""
    corners = maps[0].on_device(blocks.T * BLOCK)
    within = maps[0].on_device(np.indices((BLOCK,) * 3).reshape(3, -1))
    sums, weights = corners.new_zeros((2, len(blocks), BLOCK**3))
    for depth_map in progress.track("Fusing depth", maps):
        in_view = depth_map.may_see(corners + (BLOCK - 1) / 2, BLOCK * 3**0.5 / 2).nonzero()[:, 0]
        steps = (depth_map.projection()[:, :3] @ within)[:, None]
        projected = depth_map.project(corners)[:, :, None]
        for batch in in_view.split(_BLOCKS_AT_ONCE[corners.device.type]):
            distance = depth_map.look_up(projected[:, batch] + steps)[1].div_(truncation).clamp_(max=1)
            weight = _trust(distance)
            sums.index_add_(0, batch, distance.mul_(weight))
            weights.index_add_(0, batch, weight)
    return Volume(blocks, sums.div_(weights).view(-1, BLOCK, BLOCK, BLOCK).cpu().numpy(), truncation)


def _trust(distance: Tensor) -> Tensor:
    """Space in front of a surface is known to be empty, but the deeper behind it, the less sure that it is solid."""
    return (distance + 1).mul_(2).clamp_(0, 1)
