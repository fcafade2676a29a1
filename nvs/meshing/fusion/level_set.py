"""Which level of a scalar field to mesh, judged along rays by where the model's rendered depth lies."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nvs import progress
from nvs.errors import NvsError
from nvs.meshing.fusion.sightings import DepthMaps
from nvs.models.base import ScalarField

_RAYS = 6000
_STEPS = 25  # along each ray, from a truncation before the rendered depth to one behind it
_CANDIDATES = np.geomspace(1e-3, 1e2, 101)  # optical depth across a voxel: from a haze to far beyond opaque
_STEEPEST = 4.0  # the logarithm's limit, so that a density of zero has one
_LEAST_MET, _POORLY_MET = 0.05, 0.5  # shares of the rays


@dataclass(frozen=True)
class Level:
    value: float
    lag: float  # in truncations: how far behind the rendered depth rays typically reach it


def shortfall(field: ScalarField, values: Tensor, level: float, voxel: float) -> Tensor:
    """How far `values` are below the level, on a scale that changes by about one a voxel. NaN counts as empty."""
    if field.level is not None:
        return ((level - values) / voxel).nan_to_num_(_STEEPEST)
    # A density rises about exponentially at a surface, so it is its logarithm that interpolates well.
    return (values / level).log_().neg_().nan_to_num_(_STEEPEST).clamp_(-_STEEPEST, _STEEPEST)


def settle_level(field: ScalarField, depth_maps: DepthMaps, truncation: float, asked: float | None) -> Level:
    """The level asked for, or the field's own, or the one that rays reach nearest to their rendered depth."""
    grid = depth_maps.grid
    hits, directions = _sample_rays(depth_maps)
    offsets = np.linspace(-truncation, truncation, _STEPS)[:, None]
    points = depth_maps.maps[0].on_device(grid.to_world(hits[:, None] + offsets * directions[:, None]))
    values = field.values(points.view(-1, 3), grid.voxel).view(-1, _STEPS)

    def lags_at(level: float) -> Tensor:
        return _lags(shortfall(field, values, level, grid.voxel))

    if (best := field.level) is None:
        levels = (_CANDIDATES / grid.voxel).tolist()
        errors = torch.stack([lags_at(level).abs().mean() for level in levels])
        best = float(f"{levels[int(errors.argmin())]:.3g}")  # as it is shown, so that --level repeats it exactly
    level = best if asked is None else asked
    lags = lags_at(level)
    lags = lags[lags.abs() < 1]
    met = len(lags) / len(values)
    remedy = "Train for longer, or use --method tsdf." if level == best else f"Try --level {best:g}, the default here."
    if met < _LEAST_MET:
        raise NvsError(f"There is nothing to mesh: level {level:g} is not near the surface that is rendered. {remedy}")
    if met < _POORLY_MET:
        progress.note(f"Only {met:.0%} of the surface is near level {level:g}; the rest follows depth. {remedy}")
    return Level(level, float(lags.median()))


def _sample_rays(depth_maps: DepthMaps) -> tuple[np.ndarray, np.ndarray]:
    """In grid space: points [N, 3] of the rendered surface, and the unit directions [N, 3] in which they were seen."""
    random, grid = np.random.default_rng(0), depth_maps.grid
    hits, rays = [], []
    for depth_map in depth_maps.maps:
        points = depth_map.surface_points(depth_maps.region.far / grid.voxel, stride=4).cpu().numpy().T
        points = points[depth_maps.region.contains(grid.to_world(points))]
        hits.append(points[random.permutation(len(points))[: _RAYS // len(depth_maps.maps)]])
        rays.append(hits[-1] - depth_map.camera.position)
    directions = np.concatenate(rays)
    depth_maps.require_some(directions)
    return np.concatenate(hits), directions / np.linalg.norm(directions, axis=1, keepdims=True)


def _lags(shortfalls: Tensor) -> Tensor:
    """[rays, _STEPS] to [rays, 1]: where each ray first reaches the level, from -1 to 1. 1 if it never does."""
    reached, first = (shortfalls <= 0).max(1, keepdim=True)
    before, after = shortfalls.gather(1, (first - 1).clamp(min=0)), shortfalls.gather(1, first)
    crossing = first - after / (after - before)
    return torch.where(reached, torch.where(first > 0, crossing * 2 / (_STEPS - 1) - 1, -1), 1)
