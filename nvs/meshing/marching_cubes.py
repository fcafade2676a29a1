"""A mesh of one level of a model's scalar field, within the space that the cameras vouch for.

Training says nothing of the inside of things, nor of space that no photo shows, and a field may hold anything there.
So fused depth marks out a band about the surface. In front of it all is empty, behind it all is solid, and within it
the field decides.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from nvs import progress
from nvs.errors import NvsError
from nvs.meshing.finishing import Reconstruction, finish_surface
from nvs.meshing.level import Level, settle_level, shortfall
from nvs.meshing.sightings import Sightings, Wishes, gather_sightings
from nvs.meshing.tsdf import fused_volume
from nvs.meshing.volume import BLOCK, Volume
from nvs.models.interface import Model, ScalarField, Volumetric
from nvs.project.views import View

# The band's reach, in truncations. It ends just behind where the level typically lies: fitted surfaces are thin crusts
# with gaps, and more room would let the mesh in through those, to line the crust's back.
_IN_FRONT, _BEHIND, _MOST_BEHIND = 0.85, 0.125, 0.6
_BLOCKS_AT_ONCE = 4096


def mesh_by_marching_cubes(
    model: Model,
    views: Sequence[View],
    wishes: Wishes,
    *,
    has_alpha: bool = False,
    level: float | None = None,
) -> Reconstruction:
    """Without a level, it is the field's own, or else the one that agrees best with rendered depth."""
    if not isinstance(model, Volumetric):
        raise NvsError("This run's model has no density or distance for marching cubes to follow. Use --method tsdf.")
    field = model.scalar_field()
    if level is not None and field.level is None and level <= 0:
        raise NvsError(f"--level is a density, so it must be above 0, not {level:g}. Leave it out to have one chosen.")
    sightings = gather_sightings(model, views, wishes, has_alpha)
    volume = fused_volume(sightings)
    with progress.task("Comparing levels with depth"):
        settled = settle_level(field, sightings, volume.truncation, level)
    _impose_field(volume, field, settled, sightings)
    return replace(finish_surface(volume, sightings, wishes), level=settled.value)


def _impose_field(volume: Volume, field: ScalarField, level: Level, sightings: Sightings) -> None:
    """Within the band, replaces the volume's distances by the field's shortfall from the level."""
    grid, on_device = sightings.grid, sightings.maps[0].on_device
    behind = min(_BEHIND + max(level.lag, 0), _MOST_BEHIND)
    within = on_device(np.indices((BLOCK,) * 3).reshape(3, -1).T * grid.voxel)
    for start in progress.track("Sampling the field", range(0, len(volume.blocks), _BLOCKS_AT_ONCE)):
        batch = slice(start, start + _BLOCKS_AT_ONCE)
        fused = on_device(volume.distances[batch]).view(-1, BLOCK**3)
        # The band, and the voxels next to it, between which the surface is interpolated.
        blocks, voxels = torch.nonzero((fused > -behind - 2 / volume.truncation) & (fused < 1), as_tuple=True)
        points = on_device(grid.to_world(volume.blocks[batch] * BLOCK))[blocks] + within[voxels]
        outside = fused.clone()
        values = field.values(points, grid.voxel) if len(points) else points[:, 0]
        outside[blocks, voxels] = shortfall(field, values, level.value, grid.voxel) / volume.truncation
        outside.clamp_(fused - _IN_FRONT, fused + behind)
        volume.distances[batch] = outside.view(-1, BLOCK, BLOCK, BLOCK).cpu().numpy()
