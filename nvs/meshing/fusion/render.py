"""This module renders the depth maps for fusion, and has stereo correct them."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nvs import progress
from nvs.errors import NvsError
from nvs.geometry.camera import Camera, Window
from nvs.geometry.view_selection import evenly_spaced
from nvs.meshing.fusion.depth_maps import EMPTY, TRAIN_LONGER, UNKNOWN, DepthMap, DepthMaps
from nvs.meshing.fusion.grid import PIXELS_PER_VOXEL, VoxelGrid, choose_grid
from nvs.meshing.fusion.region import NOTHING_IN_BOUNDS, Region, crop_window, find_region, select_views
from nvs.meshing.options import MeshOptions
from nvs.meshing.stereo.completion import CompletedDepth
from nvs.meshing.stereo.pipeline import stereo_depth
from nvs.meshing.stereo.views import inverse, render_inv_depth
from nvs.models.base import Model, Rendering
from nvs.project.views import View
from nvs.rendering.channels import viewpoint_of
from nvs.rendering.depth import CoarseDepthMap, render_coarse_depth

_MIN_COARSE_VIEWS = 60
# This limits all maps together, for that many cells. A field takes microseconds to render each pixel, and among many
# views, four times as many hardly change the mesh.
_TOTAL_PIXELS, _PIXELS_PER_CELL = 24e6, 24  # of all maps; a surface of very many voxel faces gets more
_MAX_MAP_PIXELS = 2e6
_MIN_WEIGHT = 0.02  # A surface that no view shows well is still fused from the views that there are.
_SILHOUETTE_WEIGHT = 0.3  # of an empty pixel next to a solid one
_HAZE_FOOTPRINTS = 4.0  # A pixel counts half if its mean and median depth differ by this many pixel footprints.
_NEAR = 1.5  # What is this many times as near as the typical depth has the full weight.
_MIN_COSINE = 0.25
_MAX_SMOOTH_STEP = 10.0  # in footprints; a greater step between two pixels is an edge


class DepthSource:
    """This holds what does not depend on the resolution: the views, their depth by stereo, and the region to mesh."""

    def __init__(
        self, model: Model, views: Sequence[View], options: MeshOptions, has_alpha: bool, points: np.ndarray | None
    ) -> None:
        """`has_alpha` and the sparse `points` [N, 3] are the project's. Without those, the model's depth is trusted."""
        self._model, self._faint, crop = model, not has_alpha, options.crop
        with progress.task("Finding the scene's bounds"):
            windows = {view.name: window for view in views if (window := crop_window(crop, view.camera)) is not None}
            if not windows:
                raise NvsError(NOTHING_IN_BOUNDS)
            self._views = views = select_views(model, [view for view in views if view.name in windows], self._faint)
            self._windows = [windows[view.name] for view in views]
            self._cameras = [view.camera.cut(windows[view.name]) for view in views]
            viewpoints = [
                replace(viewpoint_of(view), camera=each) for view, each in zip(views, self._cameras, strict=True)
            ]
            count = max(_MIN_COARSE_VIEWS, len(views) // 2)
            coarse_maps = render_coarse_depth(model, viewpoints, count, faint=self._faint)
            if crop is None and not any((coarse.depth > 0).any() for coarse in coarse_maps):
                raise NvsError(f"There is nothing to mesh: the model is not opaque anywhere. {TRAIN_LONGER}.")
        self._stereo = None if points is None else stereo_depth(model, views, self._windows, has_alpha, points)
        known = [coarse.depth > 0 for coarse in coarse_maps]
        if self._stereo is not None:
            pairs = zip(coarse_maps, evenly_spaced(len(views), count), strict=True)
            coarse_maps, known = map(
                list, zip(*(_corrected(each, self._stereo.maps[i]) for each, i in pairs), strict=True)
            )
        self._region = find_region(coarse_maps, known, crop, options.watertight)

    def depth_maps(self, options: MeshOptions, may_contract: bool) -> DepthMaps:
        """Lay a grid on the region, and render depth at a matching size."""
        views, region = self._views, self._region
        grid = choose_grid(region, float(np.median([view.camera.fx for view in views])), options, may_contract)
        maps = [self._depth_map(index, grid) for index in progress.track("Rendering depth", range(len(views)))]
        return DepthMaps(views, maps, region, grid, None if self._stereo is None else self._stereo.matcher)

    def _depth_map(self, index: int, grid: VoxelGrid) -> DepthMap:
        view, camera = self._views[index], self._cameras[index]
        least = 0 if self._stereo is None else self._stereo.maps[index].inv_depth.shape[1] / camera.width
        camera = camera.scaled(max(least, _map_scale(camera, len(self._views), self._region, grid)))
        inv_depth, rendering = render_inv_depth(self._model, view, camera, self._faint)
        weight, confidence = _opacity_weight(rendering, inv_depth, camera), torch.ones_like(inv_depth)
        is_planar = torch.zeros_like(inv_depth, dtype=torch.bool)
        if self._stereo is not None:
            measured, confidence, is_prior, is_planar = _resized(self._stereo.maps[index], camera, inv_depth.device)
            own = is_prior | ((inv_depth == 0) & (confidence == 0))  # Where the model is empty, it still carves space.
            inv_depth, weight = torch.where(own, inv_depth, measured), torch.where(own, weight, 1)
            confidence = torch.where(own & (inv_depth == 0), 1, confidence)
        if (mask := view.read_mask()) is not None:
            confidence = confidence * _unmasked(mask, self._windows[index], inv_depth)
        cosine, at_silhouette = _cosines(inv_depth, camera)
        weight = torch.where(at_silhouette, _SILHOUETTE_WEIGHT, weight * cosine * confidence).clamp_(_MIN_WEIGHT, 1)
        # The error of a depth grows with the depth, so near views count for more.
        relative = torch.where(inv_depth > 0, inv_depth * self._region.median_depth, 1) / _NEAR
        weight = weight.mul_(relative.square_()).clamp_(1.5 / 255, 1)
        depth = torch.where(inv_depth > 0, inverse(inv_depth * grid.voxel_size), EMPTY).clamp_(max=EMPTY)
        depth = torch.where(confidence > 0, depth, UNKNOWN)

        pose = camera.pose.copy()
        pose[:3, 3] = grid.to_grid(camera.position)
        padded = Camera(camera.width + 2, camera.height + 2, camera.fx, camera.fy, camera.cx + 1, camera.cy + 1, pose)
        border, shares = (1, 1, 1, 1), (weight, _broad_cosines(cosine), confidence)
        weight, cosine, confidence = (functional.pad(share.mul_(255).byte(), border, value=1) for share in shares)
        depth, is_planar = functional.pad(depth, border, value=UNKNOWN), functional.pad(is_planar, border)
        return DepthMap(padded, depth, weight, cosine, confidence, is_planar)


def _map_scale(camera: Camera, view_count: int, region: Region, grid: VoxelGrid) -> float:
    """Return a depth map's size relative to its photo. More pixels than the voxels can use would only cost time."""
    depth = region.subject[1] if region.subject and grid.growth else region.median_depth
    useful = PIXELS_PER_VOXEL * depth / (grid.voxel_size * camera.fx)
    cells = 0 if grid.growth else region.areas.sum() / grid.voxel_size**2
    total_pixels = np.clip(_PIXELS_PER_CELL * cells, _TOTAL_PIXELS, 3 * _TOTAL_PIXELS)
    affordable = min(total_pixels / view_count, _MAX_MAP_PIXELS) / (camera.width * camera.height)
    return min(useful, affordable**0.5)


def _corrected(coarse: CoarseDepthMap, stereo: CompletedDepth) -> tuple[CoarseDepthMap, np.ndarray]:
    """Return the map with stereo's depth wherever that is known, and where that is, as bool [H, W]."""
    inv_depth = cv2.resize(stereo.inv_depth, coarse.depth.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    return replace(coarse, depth=np.divide(1, inv_depth, out=coarse.depth.copy(), where=inv_depth > 0)), inv_depth > 0


def _resized(stereo: CompletedDepth, camera: Camera, device: torch.device) -> list[Tensor]:
    """Return stereo's four maps at the camera's size. Inverse depth is interpolated, except across edges."""
    size, square = (camera.width, camera.height), np.ones((3, 3), np.uint8)
    spread = cv2.morphologyEx(stereo.inv_depth, cv2.MORPH_GRADIENT, square)
    smooth = spread < stereo.inv_depth * (2 * _MAX_SMOOTH_STEP * camera.width / (camera.fx * spread.shape[1]))
    maps = [
        stereo.inv_depth,
        stereo.confidence,
        *(each.view(np.uint8) for each in (stereo.is_prior, stereo.is_planar, smooth)),
    ]
    nearest, confidence, *flags, smooth = (
        cv2.resize(each, size, interpolation=cv2.INTER_NEAREST_EXACT) for each in maps
    )
    inv_depth = np.where(smooth, cv2.resize(stereo.inv_depth, size), nearest)
    return [torch.from_numpy(each).to(device) for each in (inv_depth, confidence, *(flag > 0 for flag in flags))]


def _unmasked(mask: np.ndarray, window: Window, like: Tensor) -> Tensor:
    """Return a window of the mask at the size of another image. Training never looked at what is masked."""
    left, top, right, bottom = window
    return (
        functional.adaptive_avg_pool2d(like.new_tensor(mask[None, top:bottom, left:right]), (len(like), like.shape[1]))[
            0
        ]
        >= 0.5
    )


def _opacity_weight(rendering: Rendering, inv_depth: Tensor, camera: Camera) -> Tensor:
    """Return weights [H, W] from 0 to 1, low where the model is faint or hazy. The sky is opaque, yet empty."""
    assert rendering.geometry is not None
    haze = (rendering.geometry.mean_depth * inv_depth - 1) * (camera.fx / _HAZE_FOOTPRINTS)
    return torch.where(
        inv_depth > 0, rendering.alpha.square() / (1 + haze.abs_()), (2 * rendering.alpha - 1).abs_()
    ).nan_to_num_(0)


def _cosines(inv_depth: Tensor, camera: Camera) -> tuple[Tensor, Tensor]:
    """Return the cosine [H, W] of the surface's angle with the image, and the empty pixels beside solid ones."""
    padded = functional.pad(inv_depth[None], (1, 1, 1, 1), "replicate")[0]
    dx = (padded[1:-1, 2:] - padded[1:-1, :-2]) * (camera.fx / 2)
    dy = (padded[2:, 1:-1] - padded[:-2, 1:-1]) * (camera.fy / 2)
    slopes, empty = dx.square_().add_(dy.square_()), inv_depth == 0
    return torch.where(empty, 1, inv_depth * (inv_depth.square() + slopes).rsqrt_()), empty & (slopes > 0)


def _broad_cosines(cosine: Tensor) -> Tensor:
    """Return the greatest of the cosines [H, W] thereabouts, by which fusion lengthens the truncation along a ray.

    A road or a floor needs that, but a rounded object would be thickened behind its silhouette.
    """
    pooled = functional.max_pool2d(functional.max_pool2d(cosine[None, None], 4, ceil_mode=True), 3, 1, 1)
    return functional.interpolate(pooled.clamp_(min=_MIN_COSINE), cosine.shape, mode="bilinear")[0, 0]
