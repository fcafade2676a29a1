"""From a volume to a clean surface: trimmed to what the cameras saw, manifold, and of the size asked for.

A mesh from any model: render its median depth from the photos' cameras, and fuse that.

A mesh of one level of a model's scalar field, within the space that the cameras vouch for.

Training says nothing of the inside of things, nor of space that no photo shows, and a field may hold anything there.
So fused depth marks out a band about the surface. In front of it all is empty, behind it all is solid, and within it
the field decides.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from nvs import progress
from nvs.errors import NvsError
from nvs.meshing.cleanup.floaters import in_cavities, in_real_pieces
from nvs.meshing.cleanup.quadric_decimation import decimate
from nvs.meshing.cleanup.topology import keep_vertices, make_manifold
from nvs.meshing.fusion.level_set import Level, settle_level, shortfall
from nvs.meshing.fusion.marching_cubes import extract_surface
from nvs.meshing.fusion.sightings import MIN_RESOLUTION, DepthMaps, MeshOptions, render_depth_maps
from nvs.meshing.fusion.tsdf import BLOCK, TsdfVolume, allocate_blocks, choose_truncation, integrate
from nvs.meshing.fusion.watertight import extract_watertight_surface
from nvs.models.base import Model, ScalarField, Volumetric
from nvs.project.views import View
from nvs.resources import free_host_memory, free_memory

_PINHOLE = 24  # edges
_EXACTLY = 1.5  # voxels


@dataclass(frozen=True, eq=False)
class Reconstruction:
    vertices: np.ndarray  # float64 [V, 3] in the project frame
    faces: np.ndarray  # int32 [F, 3]. There are more than was wished only if its tunnels and pieces need them.
    resolution: int  # voxels along the longest side of the region that was meshed
    voxel_size: float
    distance: float  # the median depth at which the cameras see it
    views: Sequence[View]  # those that it was made from
    level: float | None = None  # of the model's scalar field, if that was meshed


def finish_surface(volume: TsdfVolume, depth_maps: DepthMaps, options: MeshOptions) -> Reconstruction:
    grid, region = depth_maps.grid, depth_maps.region
    volume.distances[:] -= min(depth_maps.depth_bias / volume.truncation, 0.5)
    vertices, faces = extract_watertight_surface(volume, depth_maps) if options.watertight else extract_surface(volume)
    with progress.task("Cleaning the surface"):
        wanted = ~in_cavities(vertices, faces, np.array([depth_map.camera.position for depth_map in depth_maps.maps]))
        if not options.watertight:
            wanted &= region.contains(grid.to_world(vertices))
            wanted &= depth_maps.witnesses(vertices, 2 * volume.truncation) >= depth_maps.least_views
        vertices, faces = keep_vertices(vertices, faces, wanted)
        depth_maps.require_some(faces)
        vertices, faces = make_manifold(vertices, faces, np.inf if options.watertight else _PINHOLE)
        real = in_real_pieces(vertices, faces, partial(depth_maps.witnesses, reach=_EXACTLY))
        vertices, faces = keep_vertices(vertices, faces, real)
        depth_maps.require_some(faces)
    vertices, faces = decimate(vertices, faces, options.faces)
    return Reconstruction(
        grid.to_world(vertices), faces, depth_maps.resolution, grid.voxel, region.distance, depth_maps.views
    )


# For each block at the peak: on the device, its sums and means; on the host, its faces while they are decimated.
_DEVICE_BYTES, _HOST_BYTES = 8_000, 20_000


class VolumeTooLarge(NvsError):
    def __init__(self, fits: int) -> None:
        remedy = f"Try --resolution {fits}" if fits >= MIN_RESOLUTION else "Close other programs"
        super().__init__(f"At that resolution, this scene has too much surface for the free memory. {remedy}.")
        self.fits = fits


def mesh_by_tsdf(
    model: Model, views: Sequence[View], options: MeshOptions, *, has_alpha: bool = False
) -> Reconstruction:
    depth_maps = render_depth_maps(model, views, options, has_alpha)
    return finish_surface(fuse_tsdf(depth_maps), depth_maps, options)


def fuse_tsdf(depth_maps: DepthMaps) -> TsdfVolume:
    maps, region, grid = depth_maps.maps, depth_maps.region, depth_maps.grid
    blocks = allocate_blocks(maps, region, grid, depth_maps.least_views)
    most = min(free_memory(maps[0].depth.device) / _DEVICE_BYTES, free_host_memory() / _HOST_BYTES)
    if len(blocks) > most:
        raise VolumeTooLarge(int(0.9 * depth_maps.resolution * (most / len(blocks)) ** 0.5))
    depth_maps.require_some(blocks)
    return integrate(maps, blocks, choose_truncation(maps, region, grid))


# The band's reach, in truncations. It ends just behind where the level typically lies: fitted surfaces are thin crusts
# with gaps, and more room would let the mesh in through those, to line the crust's back.
_IN_FRONT, _BEHIND, _MOST_BEHIND = 0.85, 0.125, 0.6
_BLOCKS_AT_ONCE = 4096


def mesh_by_marching_cubes(
    model: Model,
    views: Sequence[View],
    options: MeshOptions,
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
    depth_maps = render_depth_maps(model, views, options, has_alpha)
    volume = fuse_tsdf(depth_maps)
    with progress.task("Comparing levels with depth"):
        settled = settle_level(field, depth_maps, volume.truncation, level)
    _impose_field(volume, field, settled, depth_maps)
    return replace(finish_surface(volume, depth_maps, options), level=settled.value)


def _impose_field(volume: TsdfVolume, field: ScalarField, level: Level, depth_maps: DepthMaps) -> None:
    """Within the band, replaces the volume's distances by the field's shortfall from the level."""
    grid, on_device = depth_maps.grid, depth_maps.maps[0].on_device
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
