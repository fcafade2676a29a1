"""What a model shows the photos' cameras: the region worth a mesh, a grid on it, and depth maps to suit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from nvs import progress
from nvs.errors import NvsError
from nvs.geometry.box import OrientedBox
from nvs.geometry.camera import Camera
from nvs.meshing.fusion.depth_maps import DepthMap, VoxelGrid, render_depth_map
from nvs.meshing.fusion.region import NOTHING_IN_BOUNDS, Region, find_region
from nvs.meshing.fusion.view_selection import choose_views, window_on
from nvs.models.base import Model, Sunken
from nvs.project.views import View
from nvs.rendering.pictures import viewpoint_of
from nvs.rendering.survey import survey

MIN_RESOLUTION, MAX_RESOLUTION = 32, 1024

_PIXELS_PER_VOXEL = 1.25
_MOST_CELLS = 1e6  # of the surface, by default: squares of a voxel's side, each of which makes two or three faces
_CELLS_PER_FACE = 20  # finer voxels would only add small tunnels, on which decimation must spend faces
_FEWEST_GLANCES = 60
# Of all depth maps together, for that many cells. A field takes microseconds to draw each, and among many views, four
# times as many hardly change the mesh.
_MOST_PIXELS = 24e6
_MOST_PIXELS_EACH = 2e6
_TRAIN_LONGER = "Train for longer with `nvs train --time`"


@dataclass(frozen=True)
class MeshOptions:
    """What the user asks of a surface."""

    resolution: int | None = None  # by default, voxels are as fine as the photos can tell apart
    crop: OrientedBox | None = None
    faces: int | None = None  # at most
    watertight: bool = False


@dataclass(frozen=True, eq=False)
class DepthMaps:
    views: Sequence[View]
    maps: Sequence[DepthMap]
    region: Region
    grid: VoxelGrid
    resolution: int  # voxels along the region's longest side
    depth_bias: float  # voxels by which the maps typically lie behind the true surface

    @property
    def least_views(self) -> int:
        """What only one or two of many views show is a floater, or too poorly placed to keep."""
        return min(1 + len(self.maps) // 8, 3)

    def require_some(self, found: np.ndarray) -> None:
        if not len(found) and self.region.crop is not None:
            raise NvsError(NOTHING_IN_BOUNDS)
        if not len(found):
            raise NvsError(
                "There is nothing to mesh: the model's views do not agree on any surface outside the masks. "
                f"{_TRAIN_LONGER}, or try a lower --resolution."
            )

    def witnesses(self, points: np.ndarray, reach: float) -> np.ndarray:
        """[N]: how many maps have a surface within `reach` of points [N, 3]. In grid space."""
        planar = self.maps[0].on_device(np.ascontiguousarray(points.T))
        counts = torch.zeros_like(planar[0], dtype=torch.int16)
        for depth_map in self.maps:
            counts += depth_map.gaps(planar).abs_() < reach
        return counts.cpu().numpy()


def render_depth_maps(model: Model, views: Sequence[View], options: MeshOptions, has_alpha: bool) -> DepthMaps:
    """`has_alpha` is the project's."""
    faint, crop = not has_alpha, options.crop
    with progress.task("Finding the scene's bounds"):
        windows = {view.name: window for view in views if (window := window_on(crop, view.camera)) is not None}
        if not windows:
            raise NvsError(NOTHING_IN_BOUNDS)
        views = choose_views(model, [view for view in views if view.name in windows], faint)
        cameras = [view.camera.cut(windows[view.name]) for view in views]
        viewpoints = [replace(viewpoint_of(view), camera=camera) for view, camera in zip(views, cameras, strict=True)]
        glances = survey(model, viewpoints, max(_FEWEST_GLANCES, len(views) // 2), faint=faint)
        if crop is None and not any((glance.depth > 0).any() for glance in glances):
            raise NvsError(f"There is nothing to mesh: the model is not opaque anywhere. {_TRAIN_LONGER}.")
        region = find_region(glances, crop, options.watertight)
    pixel = region.distance / float(np.median([view.camera.fx for view in views]))
    resolution = options.resolution or _usual_resolution(region, pixel, options.faces)
    voxel = region.longest_side / resolution
    grid = VoxelGrid(region.low - 1.5 * voxel, voxel)  # so that a closed surface has voxels outside it
    scales = [_map_scale(camera, len(views), region, grid) for camera in cameras]
    maps = [
        render_depth_map(model, view, windows[view.name], scale, grid, faint)
        for view, scale in progress.track("Rendering depth", list(zip(views, scales, strict=True)))
    ]
    depth_bias = model.depth_bias * pixel / voxel if isinstance(model, Sunken) else 0
    return DepthMaps(views, maps, region, grid, resolution, depth_bias)


def _usual_resolution(region: Region, pixel: float, faces: int | None) -> int:
    cells = min(_MOST_CELLS, _CELLS_PER_FACE * (faces or np.inf))
    voxel = max(_PIXELS_PER_VOXEL * pixel, (region.area / cells) ** 0.5)
    return int(np.clip(region.longest_side / voxel, MIN_RESOLUTION, MAX_RESOLUTION))


def _map_scale(camera: Camera, view_count: int, region: Region, grid: VoxelGrid) -> float:
    """Of a depth map against its photo. More pixels than the voxels can use would cost time and add nothing."""
    wanted = _PIXELS_PER_VOXEL * region.distance / (grid.voxel * camera.fx)
    in_all = _MOST_PIXELS * float(np.clip(region.area / grid.voxel**2 / _MOST_CELLS, 1, 3))
    affordable = min(in_all / view_count, _MOST_PIXELS_EACH) / (camera.width * camera.height)
    return min(wanted, affordable**0.5)
