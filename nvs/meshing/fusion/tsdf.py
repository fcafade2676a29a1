"""A truncated signed distance volume (Curless and Levoy 1996), kept only in blocks near the surface. In grid space."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.ndimage import maximum_filter

from nvs import progress
from nvs.kernels.devices import tsdf_device
from nvs.kernels.formulas.tsdf import BLOCK_SIDE as BLOCK
from nvs.kernels.formulas.tsdf import BLOCK_VOXELS
from nvs.kernels.ops.tsdf import integrate_tsdf
from nvs.meshing.fusion.depth_maps import DepthMap, VoxelGrid
from nvs.meshing.fusion.region import Region

_HALF = BLOCK // 2
_LEAST_TRUNCATION = 4.0  # voxels; less leaves holes in surfaces that are seen at a slant
_TRUNCATION_PER_DISAGREEMENT = 3.2


@dataclass(frozen=True, eq=False)
class TsdfVolume:
    blocks: np.ndarray  # int [B, 3]; a block's first voxel is BLOCK times this
    distances: np.ndarray  # float32 [B, BLOCK, BLOCK, BLOCK] in truncations, negative inside, NaN where unseen
    truncation: float  # in voxels


def choose_truncation(maps: Sequence[DepthMap], region: Region, grid: VoxelGrid) -> float:
    """In voxels: wide enough to span the maps' disagreement, or one view would carve away what another shows."""
    distance = region.distance / grid.voxel
    points = torch.cat([depth_map.surface_points(region.far / grid.voxel, stride=32) for depth_map in maps], dim=1)
    points = points[:, torch.as_tensor(region.contains(grid.to_world(points.cpu().numpy().T)), device=points.device)]
    gaps = torch.cat([depth_map.gaps(points) for depth_map in maps])
    # Only where a view sees past a point: one that stops short of it may just have something in its way.
    past = gaps[(gaps > 0) & (gaps < 0.08 * distance)].cpu().numpy()
    return max(_LEAST_TRUNCATION, _TRUNCATION_PER_DISAGREEMENT * float(np.percentile(past, 90)) if len(past) else 0)


def allocate_blocks(maps: Sequence[DepthMap], region: Region, grid: VoxelGrid, least_views: int) -> np.ndarray:
    """int [B, 3]: the blocks within half a block of where at least `least_views` of the maps show a surface."""
    shape = np.ceil((grid.to_grid(region.high) + 2) / BLOCK).astype(int)
    votes = np.zeros(2 * shape, np.uint8)  # for each half block
    for depth_map in maps:
        points = depth_map.surface_points(region.far / grid.voxel, stride=2).cpu().numpy().T
        cells = (points[region.contains(grid.to_world(points))] // _HALF).astype(int)
        flat = np.ravel_multi_index(tuple(cells.T), votes.shape, mode="clip")
        votes.reshape(-1)[flat] = np.minimum(votes.reshape(-1)[flat], least_views) + 1  # once, however often listed
    near = maximum_filter(votes >= least_views, 3)
    return np.argwhere(near.reshape(shape[0], 2, shape[1], 2, shape[2], 2).any(axis=(1, 3, 5)))


def integrate(maps: Sequence[DepthMap], blocks: np.ndarray, truncation: float, step: int = 1) -> TsdfVolume:
    """The mean, over the maps that see each voxel, of how far in front of the surface it lies.

    With a `step`, the volume's voxels are that many of the grid's apart.
    """
    corners, stretch = maps[0].on_device(blocks * BLOCK).contiguous(), maps[0].on_device(np.array([step] * 3 + [1]))
    centres = (corners.T + (BLOCK - 1) / 2) * step
    device = tsdf_device(corners.device)
    totals = corners.new_zeros((len(blocks), 2, BLOCK_VOXELS), device=device)
    for each in progress.track("Fusing depth", maps):
        in_view = each.may_see(centres, step * BLOCK * 3**0.5 / 2).nonzero()[:, 0]
        projection, depth, trust = (part.to(device) for part in (each.projection() * stretch, each.depth, each.trust))
        integrate_tsdf(totals, corners.to(device), in_view.to(device), projection, depth, trust, truncation)
    return TsdfVolume(blocks, (totals[:, 0] / totals[:, 1]).view(-1, BLOCK, BLOCK, BLOCK).cpu().numpy(), truncation)
