"""TSDF fusion averages depth maps into a truncated signed distance field (Curless and Levoy 1996).

The volume is sparse: only the blocks of voxels near the surface are allocated. The inner loop is the kernel
`integrate_tsdf`.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.ndimage import maximum_filter

from nvs import progress
from nvs.errors import NvsError
from nvs.kernels.devices import meshing_device
from nvs.kernels.formulas.tsdf import BLOCK_SIDE, BLOCK_VOXELS
from nvs.kernels.ops.tsdf import integrate_tsdf
from nvs.meshing.fusion.depth_maps import DepthMap, DepthMaps
from nvs.meshing.options import MIN_RESOLUTION
from nvs.meshing.parallel import map_views
from nvs.resources import free_host_memory, free_memory

_MIN_TRUNCATION = 4.0  # in voxels; less leaves holes in surfaces that are seen at a slant
_TRUNCATION_PER_DISAGREEMENT = 3.2
# At the peak, a block needs its sums and means on the device, and its faces on the host while they are decimated.
_DEVICE_BYTES_PER_BLOCK, _HOST_BYTES_PER_BLOCK = 8_000, 20_000


@dataclass(frozen=True, eq=False)
class TsdfVolume:
    blocks: np.ndarray  # int [B, 3]; a block's first voxel is BLOCK_SIDE times this
    distances: np.ndarray  # float32 [B, *[BLOCK_SIDE] * 3] in truncations; negative inside, NaN where unobserved
    truncation: float  # in voxels


class VolumeTooLarge(NvsError):
    def __init__(self, max_resolution: int) -> None:
        remedy = f"Try --resolution {max_resolution}" if max_resolution >= MIN_RESOLUTION else "Close other programs"
        super().__init__(f"At that resolution, this scene has too much surface for the free memory. {remedy}.")
        self.max_resolution = max_resolution


def fuse_tsdf(depth_maps: DepthMaps) -> TsdfVolume:
    if depth_maps.grid.resolution > depth_maps.region.max_resolution:
        raise VolumeTooLarge(depth_maps.region.max_resolution)
    blocks, device = _allocate_blocks(depth_maps), depth_maps.device
    max_blocks = min(free_memory(device) / _DEVICE_BYTES_PER_BLOCK, free_host_memory() / _HOST_BYTES_PER_BLOCK)
    if len(blocks) > max_blocks:
        raise VolumeTooLarge(int(0.9 * depth_maps.grid.resolution * (max_blocks / len(blocks)) ** 0.5))
    depth_maps.check_not_empty(blocks)
    return integrate(depth_maps, blocks, _choose_truncation(depth_maps))


def integrate(depth_maps: DepthMaps, blocks: np.ndarray, truncation: float, stride: int = 1) -> TsdfVolume:
    """Take each voxel's weighted mean distance over the maps that see it. Its voxels are `stride` of the grid's."""
    grid, on_device = depth_maps.grid, depth_maps.maps[0].on_device
    to_grid = np.diag([stride] * 3 + [1.0])
    to_grid[:3, 3] = grid.center
    middles = grid.from_voxels((blocks * BLOCK_SIDE + (BLOCK_SIDE - 1) / 2) * stride)
    centers, radii = on_device(middles.T), on_device(stride * BLOCK_SIDE * 3**0.5 / 2 * grid.voxel_lengths(middles))
    device = meshing_device(centers.device)
    corners = on_device(blocks * BLOCK_SIDE - grid.center / stride).contiguous().to(device)
    sums = corners.new_zeros((len(blocks), 2, BLOCK_VOXELS))
    for each in progress.track("Fusing depth", depth_maps.maps):
        visible, projection = (
            each.in_frustum(centers, radii).nonzero()[:, 0],
            on_device(each.camera.projection() @ to_grid),
        )
        visible, projection, depth, weight, cosine = (
            part.to(device) for part in (visible, projection, each.depth, each.weight, each.cosine)
        )
        integrate_tsdf(sums, corners, visible, projection, depth, weight, cosine, truncation, grid.growth * stride**2)
    means = (sums[:, 0] / sums[:, 1]).masked_fill_(sums[:, 1] <= depth_maps.min_weight, torch.nan)
    return TsdfVolume(blocks, means.view(-1, *[BLOCK_SIDE] * 3).cpu().numpy(), truncation)


def _allocate_blocks(depth_maps: DepthMaps) -> np.ndarray:
    """Return the blocks [B, 3] within half a block of where at least `min_views` of the maps show a surface."""
    shape = np.ceil((depth_maps.grid.shape + 1) / BLOCK_SIDE).astype(int)
    votes, min_views = np.zeros(2 * shape, np.uint8), depth_maps.min_views  # Each half block has a count.

    def cells_of(depth_map: DepthMap) -> np.ndarray:
        voxels = depth_maps.grid.to_voxels(depth_maps.surface_points(depth_map, stride=2))
        return np.ravel_multi_index(tuple(np.floor(voxels / (BLOCK_SIDE // 2)).astype(int).T), votes.shape, mode="clip")

    for flat in map_views(cells_of, depth_maps.maps, depth_maps.device):
        votes.reshape(-1)[flat] = np.minimum(votes.reshape(-1)[flat], min_views) + 1  # A repeated index counts once.
    near = maximum_filter(votes >= min_views, 3)
    return np.argwhere(near.reshape(shape[0], 2, shape[1], 2, shape[2], 2).any(axis=(1, 3, 5)))


def _choose_truncation(depth_maps: DepthMaps) -> float:
    """The truncation, in voxels, must span the maps' disagreement, or one view would carve away what another shows."""
    maps, median_depth = depth_maps.maps, depth_maps.region.median_depth / depth_maps.grid.voxel_size
    points = np.concatenate([depth_maps.surface_points(depth_map, stride=32) for depth_map in maps])
    planar = maps[0].on_device(np.ascontiguousarray(points.T))
    distances = torch.stack([depth_map.signed_distance(planar) for depth_map in maps]).cpu().numpy()
    # Only views that see past a point count. One that stops short of it may just be occluded.
    past = (distances / depth_maps.grid.voxel_lengths(points))[(distances > 0) & (distances < 0.08 * median_depth)]
    # The wider errors that stereo leaves are outliers, which the votes remove.
    disagreement = np.percentile(past, 90 if depth_maps.matcher is None else 75) if len(past) else 0
    return max(_MIN_TRUNCATION, _TRUNCATION_PER_DISAGREEMENT * float(disagreement))
