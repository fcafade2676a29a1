"""This module renders the depth maps that TSDF fusion takes, and chooses the voxel grid that they are fused into.

The maps are in grid space, and the points that they are queried at are planar: [3, N].
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nvs import progress
from nvs.errors import NvsError
from nvs.geometry.camera import Camera, Window
from nvs.meshing.fusion.region import NOTHING_IN_BOUNDS, Region, crop_window, find_region, select_views
from nvs.meshing.options import MAX_RESOLUTION, MIN_RESOLUTION, MeshOptions
from nvs.models.base import Model, Rendering
from nvs.project.views import View
from nvs.rendering.channels import viewpoint_of
from nvs.rendering.depth import render_coarse_depth, surface_depth

EMPTY = 1e9  # the depth of a ray that meets nothing
UNKNOWN = -1e9  # the depth of a masked pixel or of the border, which hides every point

_PIXELS_PER_VOXEL = 1.25
_MAX_SURFACE_CELLS = 1e6  # the default limit on the surface's area in voxel faces, each of two or three triangles
_CELLS_PER_FACE = 20  # Finer voxels would only add small handles, on which decimation must spend faces.
_MIN_COARSE_VIEWS = 60
# This limits all maps together, for that many cells. A field takes microseconds to render each pixel, and among many
# views, four times as many hardly change the mesh.
_MAX_TOTAL_PIXELS = 24e6
_MAX_MAP_PIXELS = 2e6
_MIN_WEIGHT = 0.02  # A surface that no view shows well is still fused from the views that there are.
_SILHOUETTE_WEIGHT = 0.3  # of an empty pixel next to a solid one
_HAZE_FOOTPRINTS = 4.0  # A pixel counts half if its mean and median depth differ by this many pixel footprints.
_TRAIN_LONGER = "Train for longer with `nvs train --time`"


@dataclass(frozen=True, eq=False)
class VoxelGrid:
    origin: np.ndarray  # [3] where voxel (0, 0, 0) lies in the project frame
    voxel_size: float

    def to_grid(self, points: np.ndarray) -> np.ndarray:
        return (points - self.origin) / self.voxel_size

    def to_world(self, points: np.ndarray) -> np.ndarray:
        return points * self.voxel_size + self.origin


@dataclass(frozen=True, eq=False)
class DepthMap:
    """The images have a border of one UNKNOWN pixel, which the camera includes."""

    camera: Camera  # in grid space
    depth: Tensor  # [H, W] in voxels
    weight: Tensor  # uint8 [H, W]: how much each pixel counts in fusion

    def on_device(self, values: np.ndarray) -> Tensor:
        return torch.as_tensor(values, dtype=torch.float32, device=self.depth.device)

    def projection(self) -> Tensor:
        """Return the matrix [3, 4] from a point to (x depth, y depth, depth)."""
        return self.on_device(self.camera.projection())

    def signed_distance(self, points: Tensor) -> Tensor:
        """Return the projective distance [N] of points [3, N], which is positive in front of the surface."""
        height, width = self.depth.shape
        matrix = self.projection()
        x, y, depth = torch.addmm(matrix[:, 3:], matrix[:, :3], points)
        inv_depth = depth.reciprocal().clamp_(0, 1e6)  # 0 sends what is behind the camera to the border.
        columns, rows = (x * inv_depth).clamp_(0, width - 1).int(), (y * inv_depth).clamp_(0, height - 1).int()
        return self.depth.view(-1).index_select(0, columns.add_(rows, alpha=width)).sub_(depth)

    def in_frustum(self, centers: Tensor, radius: float) -> Tensor:
        """Return whether spheres about the centers [3, N] reach into the view frustum, as bool [N]."""
        x, y, depth = self.camera.projection()
        sides = np.stack([x, y, self.camera.width * depth - x, self.camera.height * depth - y])
        planes = self.on_device(sides / np.linalg.norm(sides[:, :3], axis=1, keepdims=True))
        return torch.addmm(planes[:, 3:], planes[:, :3], centers).amin(0) > -radius

    def unproject(self, far: float, stride: int) -> Tensor:
        """Return the surface points [3, N] of every `stride`th row and column, where the depth is below `far`."""
        depth = self.depth[::stride, ::stride]
        rows, columns = torch.nonzero((depth > 0) & (depth < min(far, EMPTY)), as_tuple=True)
        pixels = torch.stack([columns * stride + 0.5, rows * stride + 0.5, torch.ones_like(rows)])
        inverse = self.on_device(np.linalg.inv(self.camera.projection()[:, :3]))
        return inverse @ pixels * depth[rows, columns] + self.on_device(self.camera.position)[:, None]


@dataclass(frozen=True, eq=False)
class DepthMaps:
    """This holds a depth map for each selected view, with the region and the grid that they were rendered for."""

    views: Sequence[View]
    maps: Sequence[DepthMap]
    region: Region
    grid: VoxelGrid
    resolution: int  # voxels along the region's longest side
    depth_bias: float  # voxels by which the maps typically lie behind the true surface

    @property
    def min_views(self) -> int:
        """A surface that only one or two of many views show is a floater, or too poorly constrained to keep."""
        return min(1 + len(self.maps) // 8, 3)

    def surface_points(self, depth_map: DepthMap, stride: int) -> np.ndarray:
        """Return the points [N, 3] of every `stride`th row and column of one map that lie within the region."""
        points = depth_map.unproject(self.region.far / self.grid.voxel_size, stride).cpu().numpy().T
        return points[self.region.contains(self.grid.to_world(points))]

    def count_consistent(self, points: np.ndarray, tolerance: float) -> np.ndarray:
        """Count, for each of the points [N, 3], the maps that have a surface within `tolerance` voxels of it."""
        planar = self.maps[0].on_device(np.ascontiguousarray(points.T))
        counts = torch.zeros_like(planar[0], dtype=torch.int16)
        for depth_map in self.maps:
            counts += depth_map.signed_distance(planar).abs_() < tolerance
        return counts.cpu().numpy()

    def check_not_empty(self, found: np.ndarray) -> None:
        if not len(found) and self.region.crop is not None:
            raise NvsError(NOTHING_IN_BOUNDS)
        if not len(found):
            raise NvsError(
                "There is nothing to mesh: the model's views do not agree on any surface outside the masks. "
                f"{_TRAIN_LONGER}, or try a lower --resolution."
            )


def render_depth_maps(model: Model, views: Sequence[View], options: MeshOptions, has_alpha: bool) -> DepthMaps:
    """Find the region to mesh, lay a grid on it, and render depth at a matching size. `has_alpha` is the project's."""
    faint, crop = not has_alpha, options.crop
    with progress.task("Finding the scene's bounds"):
        windows = {view.name: window for view in views if (window := crop_window(crop, view.camera)) is not None}
        if not windows:
            raise NvsError(NOTHING_IN_BOUNDS)
        views = select_views(model, [view for view in views if view.name in windows], faint)
        cameras = [view.camera.cut(windows[view.name]) for view in views]
        viewpoints = [replace(viewpoint_of(view), camera=camera) for view, camera in zip(views, cameras, strict=True)]
        coarse_maps = render_coarse_depth(model, viewpoints, max(_MIN_COARSE_VIEWS, len(views) // 2), faint=faint)
        if crop is None and not any((coarse.depth > 0).any() for coarse in coarse_maps):
            raise NvsError(f"There is nothing to mesh: the model is not opaque anywhere. {_TRAIN_LONGER}.")
        region = find_region(coarse_maps, crop, options.watertight)
    footprint = region.median_depth / float(np.median([view.camera.fx for view in views]))
    resolution = options.resolution or _default_resolution(region, footprint, options.faces)
    voxel_size = region.longest_side / resolution
    grid = VoxelGrid(region.low - 1.5 * voxel_size, voxel_size)  # A closed surface needs voxels outside it.
    scales = [_map_scale(camera, len(views), region, voxel_size) for camera in cameras]
    maps = [
        _render_depth_map(model, view, windows[view.name], scale, grid, faint)
        for view, scale in progress.track("Rendering depth", list(zip(views, scales, strict=True)))
    ]
    return DepthMaps(views, maps, region, grid, resolution, model.depth_bias * footprint / voxel_size)


def _default_resolution(region: Region, footprint: float, faces: int | None) -> int:
    cells = min(_MAX_SURFACE_CELLS, _CELLS_PER_FACE * (faces or np.inf))
    voxel_size = max(_PIXELS_PER_VOXEL * footprint, (region.area / cells) ** 0.5)
    return int(np.clip(region.longest_side / voxel_size, MIN_RESOLUTION, MAX_RESOLUTION))


def _map_scale(camera: Camera, view_count: int, region: Region, voxel_size: float) -> float:
    """Return a depth map's size relative to its photo. More pixels than the voxels can use would only cost time."""
    useful = _PIXELS_PER_VOXEL * region.median_depth / (voxel_size * camera.fx)
    total_pixels = _MAX_TOTAL_PIXELS * float(np.clip(region.area / voxel_size**2 / _MAX_SURFACE_CELLS, 1, 3))
    affordable = min(total_pixels / view_count, _MAX_MAP_PIXELS) / (camera.width * camera.height)
    return min(useful, affordable**0.5)


def _render_depth_map(model: Model, view: View, window: Window, scale: float, grid: VoxelGrid, faint: bool) -> DepthMap:
    """Render a `window` of the photo at `scale` times its size. `faint` is as for `surface_depth`."""
    camera = view.camera.cut(window).scaled(scale)
    rendering = model.render(replace(viewpoint_of(view), camera=camera), geometry=True)
    depth = surface_depth(rendering, faint)
    weight = _fusion_weight(rendering, depth, camera).clamp_(_MIN_WEIGHT, 1).mul_(255).byte()
    depth = torch.where(depth > 0, depth / grid.voxel_size, EMPTY).clamp(max=EMPTY)
    if (mask := view.read_mask()) is not None:
        # Training never looked at these pixels, so the model may show anything there.
        left, top, right, bottom = window
        valid = torch.as_tensor(mask[top:bottom, left:right], dtype=torch.float32, device=depth.device)
        depth[functional.adaptive_avg_pool2d(valid[None], (camera.height, camera.width))[0] < 0.5] = UNKNOWN
    pose = camera.pose.copy()
    pose[:3, 3] = grid.to_grid(camera.position)
    padded = Camera(camera.width + 2, camera.height + 2, camera.fx, camera.fy, camera.cx + 1, camera.cy + 1, pose)
    border = (1, 1, 1, 1)
    return DepthMap(padded, functional.pad(depth, border, value=UNKNOWN), functional.pad(weight, border))


def _fusion_weight(rendering: Rendering, depth: Tensor, camera: Camera) -> Tensor:
    """Return weights [H, W] from 0 to 1, low at grazing angles, at silhouettes, and on faint or hazy surfaces."""
    assert rendering.geometry is not None
    inv_depth = torch.where(depth > 0, depth.reciprocal(), 0)
    padded = functional.pad(inv_depth[None], (1, 1, 1, 1), "replicate")[0]
    dx = (padded[1:-1, 2:] - padded[1:-1, :-2]) * (camera.fx / 2)
    dy = (padded[2:, 1:-1] - padded[:-2, 1:-1]) * (camera.fy / 2)
    slopes = dx.square_().add_(dy.square_())
    cosines = inv_depth * (inv_depth.square() + slopes).rsqrt_()
    haze = (rendering.geometry.mean_depth * inv_depth - 1) * (camera.fx / _HAZE_FOOTPRINTS)
    solid = cosines * rendering.alpha.square() / (1 + haze.abs_())
    empty = torch.where(slopes > 0, _SILHOUETTE_WEIGHT, 1 - rendering.alpha)
    return torch.where(depth > 0, solid, empty).nan_to_num_(0)
