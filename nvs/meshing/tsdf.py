"""A mesh from any model: render its median depth from the photos' cameras, and fuse that."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nvs import progress
from nvs.errors import NvsError
from nvs.formats.mesh import Mesh, vertex_normals
from nvs.geometry.paths import most_varied
from nvs.meshing.colours import colour_vertices
from nvs.meshing.depth_maps import DepthMap, Grid, render_depth_map
from nvs.meshing.region import Region, find_region
from nvs.meshing.surface import extract_surface, in_large_pieces, keep_vertices
from nvs.meshing.volume import choose_truncation, find_blocks, fuse
from nvs.models.interface import Model
from nvs.project.views import View
from nvs.rendering.pictures import viewpoint_of
from nvs.rendering.survey import depth_percentile, survey

MIN_RESOLUTION, MAX_RESOLUTION = 32, 1024

_MOST_BY_DEFAULT = 512
_PIXELS_PER_VOXEL = 2
_MOST_VIEWS = 120
_MOST_PIXELS = 40e6  # of all depth maps together, at 7 bytes each
_MOST_PIXELS_EACH = 2e6
_MOST_BLOCKS = 262_144  # all of a 512^3 grid, at 4 kB each
_TRAIN_LONGER = "Train for longer with `nvs train --time`"


@dataclass(frozen=True)
class Reconstruction:
    mesh: Mesh  # in the project frame
    resolution: int  # voxels along the longest side of the region that was meshed
    voxel_size: float


def mesh_by_tsdf(
    model: Model, views: Sequence[View], resolution: int | None = None, *, has_alpha: bool = False
) -> Reconstruction:
    """Without a resolution, voxels are as fine as the photos can tell apart. `has_alpha` is the project's."""
    faint = not has_alpha
    with progress.task("Finding the scene's bounds"):
        distance = depth_percentile(survey(model, [viewpoint_of(view) for view in views], faint=faint), 50)
        if distance is not None:
            poses = np.array([view.camera.pose for view in views])
            views = [views[index] for index in most_varied(poses, distance, _MOST_VIEWS)]
        glances = survey(model, [viewpoint_of(view) for view in views], _MOST_VIEWS // 2, faint=faint)
        if not any((glance.depth > 0).any() for glance in glances):
            raise NvsError(f"There is nothing to mesh: the model is not opaque anywhere. {_TRAIN_LONGER}.")
        region = find_region(glances)
    if resolution is None:
        pixel = region.distance / np.median([view.camera.fx for view in views])
        resolution = int(np.clip(region.longest_side / (_PIXELS_PER_VOXEL * pixel), MIN_RESOLUTION, _MOST_BY_DEFAULT))
    grid = Grid(region.low, region.longest_side / resolution)
    maps = [
        render_depth_map(model, view, _map_scale(view, len(views), region, grid), grid, faint)
        for view in progress.track("Rendering depth", views)
    ]
    return Reconstruction(_mesh_from_maps(maps, region, grid), resolution, grid.voxel)


def _map_scale(view: View, view_count: int, region: Region, grid: Grid) -> float:
    """Of a depth map against its photo. More pixels than the voxels can use would cost time and add nothing."""
    camera = view.camera
    wanted = _PIXELS_PER_VOXEL * region.distance / (grid.voxel * camera.fx)
    affordable = min(_MOST_PIXELS / view_count, _MOST_PIXELS_EACH) / (camera.width * camera.height)
    return min(wanted, affordable**0.5)


def _mesh_from_maps(maps: Sequence[DepthMap], region: Region, grid: Grid) -> Mesh:
    # What only one of many views shows is a floater, or too poorly placed to keep.
    least_views = 2 if len(maps) >= 8 else 1
    blocks = find_blocks(maps, region, grid, least_views)
    if len(blocks) > _MOST_BLOCKS:
        fits = int(0.9 * region.longest_side / grid.voxel * (_MOST_BLOCKS / len(blocks)) ** 0.5)
        raise NvsError(f"This scene has too much surface for that resolution. Try --resolution {fits}.")
    _require_some(blocks)
    truncation = choose_truncation(maps, region, grid)
    vertices, faces = extract_surface(fuse(maps, blocks, truncation))
    vertices, faces = keep_vertices(vertices, faces, region.holds(grid.to_world(vertices)))
    _require_some(faces)
    colours, witnesses = colour_vertices(maps, vertices, vertex_normals(vertices, faces), 2 * truncation)
    kept, faces = keep_vertices(np.arange(len(vertices)), faces, witnesses >= least_views)
    _require_some(faces)
    kept, faces = keep_vertices(kept, faces, in_large_pieces(faces, len(kept)))
    return Mesh(grid.to_world(vertices[kept]), faces, colours[kept])


def _require_some(found: np.ndarray) -> None:
    if not len(found):
        raise NvsError(
            "There is nothing to mesh: the model's views do not agree on any surface outside the masks. "
            f"{_TRAIN_LONGER}, or try a lower --resolution."
        )
