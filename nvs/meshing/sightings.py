"""What a model shows the photos' cameras: the region worth a mesh, a grid on it, and depth maps to suit."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nvs import progress
from nvs.errors import NvsError
from nvs.geometry.paths import most_varied
from nvs.meshing.depth_maps import DepthMap, Grid, render_depth_map
from nvs.meshing.region import Region, find_region
from nvs.models.interface import Model
from nvs.project.views import View
from nvs.rendering.pictures import viewpoint_of
from nvs.rendering.survey import depth_percentile, survey

MIN_RESOLUTION, MAX_RESOLUTION = 32, 1024

_MOST_BY_DEFAULT = 512
_PIXELS_PER_VOXEL = 2
_MOST_VIEWS = 120
# Of all depth maps together, up to the largest default resolution. A field takes microseconds to draw each, and among
# many views, four times as many hardly change the mesh.
_MOST_PIXELS = 10e6
_MOST_PIXELS_EACH = 2e6
_TRAIN_LONGER = "Train for longer with `nvs train --time`"


@dataclass(frozen=True, eq=False)
class Sightings:
    maps: Sequence[DepthMap]
    region: Region
    grid: Grid
    resolution: int  # voxels along the region's longest side

    @property
    def least_views(self) -> int:
        """What only one of many views shows is a floater, or too poorly placed to keep."""
        return 2 if len(self.maps) >= 8 else 1


def gather_sightings(model: Model, views: Sequence[View], resolution: int | None, has_alpha: bool) -> Sightings:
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
    return Sightings(maps, region, grid, resolution)


def _map_scale(view: View, view_count: int, region: Region, grid: Grid) -> float:
    """Of a depth map against its photo. More pixels than the voxels can use would cost time and add nothing."""
    camera = view.camera
    wanted = _PIXELS_PER_VOXEL * region.distance / (grid.voxel * camera.fx)
    in_all = _MOST_PIXELS * max(1, region.longest_side / grid.voxel / _MOST_BY_DEFAULT) ** 2
    affordable = min(in_all / view_count, _MOST_PIXELS_EACH) / (camera.width * camera.height)
    return min(wanted, affordable**0.5)


def require_some(found: np.ndarray) -> None:
    if not len(found):
        raise NvsError(
            "There is nothing to mesh: the model's views do not agree on any surface outside the masks. "
            f"{_TRAIN_LONGER}, or try a lower --resolution."
        )
