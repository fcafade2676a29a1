"""This module writes a level set of the model's density or SDF into the TSDF, for `--method marching-cubes`.

Training does not constrain the inside of objects, or space that no photo shows, so a field may hold anything there.
The fused depth therefore marks out a narrow band about the surface. Space in front of the band is empty, space behind
it is solid, and within it the field decides.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nvs import progress
from nvs.errors import NvsError
from nvs.kernels.formulas.tsdf import BLOCK_SIDE, BLOCK_VOXELS
from nvs.meshing.fusion.depth_maps import DepthMaps
from nvs.meshing.fusion.tsdf import TsdfVolume
from nvs.models.base import ScalarField

_NUM_RAYS = 6000
_SAMPLES_PER_RAY = 25  # from a truncation before the rendered depth to a truncation behind it
_CANDIDATE_LEVELS = np.geomspace(1e-3, 1e2, 101)  # optical depth across a voxel, from a haze to far beyond opaque
_MAX_LOG_RATIO = 4.0  # This keeps the logarithm finite where the density is zero.
_MIN_HIT_RATE, _LOW_HIT_RATE = 0.05, 0.5  # shares of the rays that reach the level
# The band's extent is in truncations. It ends just behind where the level typically lies: fitted surfaces are thin
# shells with gaps, and a wider band would let the mesh in through those, to line the shell's back.
_BAND_FRONT, _BAND_BACK, _MAX_BAND_BACK = 0.85, 0.125, 0.6
_BLOCKS_PER_CHUNK = 4096


@dataclass(frozen=True)
class Level:
    value: float
    offset: float  # in truncations: how far behind the rendered depth rays typically reach it


def choose_level(field: ScalarField, depth_maps: DepthMaps, truncation: float, requested: float | None) -> Level:
    """Take the level requested, or the field's own, or else the one that rays reach nearest to their rendered depth."""
    grid = depth_maps.grid
    hits, directions = _sample_rays(depth_maps)
    steps = np.linspace(-truncation, truncation, _SAMPLES_PER_RAY)[:, None]
    points = depth_maps.maps[0].on_device(grid.to_world(hits[:, None] + steps * directions[:, None]))
    values = field.values(points.view(-1, 3), grid.voxel_size).view(-1, _SAMPLES_PER_RAY)

    def offsets_at(level: float) -> Tensor:
        return _first_crossings(_pseudo_distance(field, values, level, grid.voxel_size))

    if (best := field.level) is None:
        levels = (_CANDIDATE_LEVELS / grid.voxel_size).tolist()
        errors = torch.stack([offsets_at(level).abs().mean() for level in levels])
        best = float(f"{levels[int(errors.argmin())]:.3g}")  # It is rounded as printed, so that --level can repeat it.
    level = best if requested is None else requested
    offsets = offsets_at(level)
    offsets = offsets[offsets.abs() < 1]
    hit_rate = len(offsets) / len(values)
    remedy = "Train for longer, or use --method tsdf." if level == best else f"Try --level {best:g}, the default here."
    if hit_rate < _MIN_HIT_RATE:
        raise NvsError(f"There is nothing to mesh: level {level:g} is not near the surface that is rendered. {remedy}")
    if hit_rate < _LOW_HIT_RATE:
        progress.note(f"Only {hit_rate:.0%} of the surface is near level {level:g}; the rest follows depth. {remedy}")
    return Level(level, float(offsets.median()))


def apply_level_set(volume: TsdfVolume, field: ScalarField, level: Level, depth_maps: DepthMaps) -> None:
    """Within the band, replace the volume's distances by the field's distance from the level."""
    grid, on_device = depth_maps.grid, depth_maps.maps[0].on_device
    back = min(_BAND_BACK + max(level.offset, 0), _MAX_BAND_BACK)
    voxel_offsets = on_device(np.indices((BLOCK_SIDE,) * 3).reshape(3, -1).T * grid.voxel_size)
    for start in progress.track("Sampling the field", range(0, len(volume.blocks), _BLOCKS_PER_CHUNK)):
        chunk = slice(start, start + _BLOCKS_PER_CHUNK)
        fused = on_device(volume.distances[chunk]).view(-1, BLOCK_VOXELS)
        # The voxels next to the band are sampled too, because the surface is interpolated between them.
        blocks, voxels = torch.nonzero((fused > -back - 2 / volume.truncation) & (fused < 1), as_tuple=True)
        points = on_device(grid.to_world(volume.blocks[chunk] * BLOCK_SIDE))[blocks] + voxel_offsets[voxels]
        distances = fused.clone()
        values = field.values(points, grid.voxel_size) if len(points) else points[:, 0]
        distances[blocks, voxels] = _pseudo_distance(field, values, level.value, grid.voxel_size) / volume.truncation
        distances.clamp_(fused - _BAND_FRONT, fused + back)
        volume.distances[chunk] = distances.view(-1, *[BLOCK_SIDE] * 3).cpu().numpy()


def _pseudo_distance(field: ScalarField, values: Tensor, level: float, voxel_size: float) -> Tensor:
    """Measure how far `values` are below the level, on a scale that changes by about 1 a voxel. NaN counts as empty."""
    if field.level is not None:
        return ((level - values) / voxel_size).nan_to_num_(_MAX_LOG_RATIO)
    # A density rises about exponentially at a surface, so it is its logarithm that interpolates well.
    return (values / level).log_().neg_().nan_to_num_(_MAX_LOG_RATIO).clamp_(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)


def _sample_rays(depth_maps: DepthMaps) -> tuple[np.ndarray, np.ndarray]:
    """Return points [N, 3] of the rendered surface, and the unit directions [N, 3] in which they were seen."""
    rng, hits, rays = np.random.default_rng(0), [], []
    for depth_map in depth_maps.maps:
        points = depth_maps.surface_points(depth_map, stride=4)
        hits.append(points[rng.permutation(len(points))[: _NUM_RAYS // len(depth_maps.maps)]])
        rays.append(hits[-1] - depth_map.camera.position)
    directions = np.concatenate(rays)
    depth_maps.check_not_empty(directions)
    return np.concatenate(hits), directions / np.linalg.norm(directions, axis=1, keepdims=True)


def _first_crossings(distances: Tensor) -> Tensor:
    """Return where [R, 1] the `distances` [R, samples] first reach 0, from -1 to 1. It is 1 if they never do."""
    reached, first = (distances <= 0).max(1, keepdim=True)
    before, after = distances.gather(1, (first - 1).clamp(min=0)), distances.gather(1, first)
    crossing = first - after / (after - before)
    return torch.where(reached, torch.where(first > 0, crossing * 2 / (_SAMPLES_PER_RAY - 1) - 1, -1), 1)
