"""This module renders the depth maps for fusion, and has stereo and a phone's measured depth correct them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nvs import progress
from nvs.errors import NvsError
from nvs.geometry.camera import Camera, Window
from nvs.geometry.scene_object import SceneObject
from nvs.geometry.selection import Selection
from nvs.geometry.view_selection import evenly_spaced
from nvs.meshing.fusion.depth_maps import EMPTY, TRAIN_LONGER, UNKNOWN, DepthMap, DepthMaps
from nvs.meshing.fusion.grid import PIXELS_PER_VOXEL, VoxelGrid, choose_grid
from nvs.meshing.fusion.region import NOTHING_IN_BOUNDS, Region, crop_window, find_region, select_views, varied_views
from nvs.meshing.options import MeshOptions
from nvs.meshing.stereo.completion import MEASURED
from nvs.meshing.stereo.pipeline import Stereo, stereo_depth
from nvs.meshing.stereo.views import render_inv_depth
from nvs.models.base import Model, Rendering
from nvs.models.rays import inverse
from nvs.project.measured_depth import interpolate_inv_depth, measured_inv_depth, resample_map
from nvs.project.views import View
from nvs.rendering.channels import viewpoint_of
from nvs.rendering.depth import CoarseDepthMap, render_coarse_depth

_MIN_COARSE_VIEWS = 60
# All maps together have this many pixels, or more for a surface of very many voxel faces. A field takes microseconds to
# render each, and among many views, four times as many hardly change the mesh.
_TOTAL_PIXELS, _PIXELS_PER_CELL = 24e6, 24
_MAX_MAP_PIXELS = 2e6
_MIN_WEIGHT = 0.02  # A surface that no view shows well is still fused from the views that there are.
_SILHOUETTE_WEIGHT = 0.3  # of an empty pixel next to a solid one
_HAZE_FOOTPRINTS = 4.0  # A pixel counts half if its mean and median depth differ by this many pixel footprints.
_NEAR = 1.5  # What is this many times as near as the typical depth has the full weight.
_MIN_COSINE = 0.25
_UNMEASURED_CONFIDENCE = 0.2
_MAX_OBJECT_VIEWS = 50
_MIN_SOLID_VIEW_SHARE = 0.015  # of the views, at their usual full weight
_MAX_SMOOTH_STEP = 10.0  # in footprints; a greater step between two pixels is an edge
_SENSOR_TOLERANCE = 0.03  # relative; within this of the measured depth, the photos resolve finer detail


class DepthSource:
    """This holds what does not depend on the resolution: the views, their depth by stereo, and the region to mesh."""

    def __init__(
        self, model: Model, views: Sequence[View], options: MeshOptions, has_alpha: bool, points: np.ndarray | None
    ) -> None:
        """`has_alpha` and the sparse `points` [N, 3] are the project's. Stereo runs only if it is given those."""
        self._faint, self._object, crop = not has_alpha, options.object, options.crop
        # An erased floater must not hide the surface behind it. What lies outside the box stays, as in the photos.
        self._model = model = model.restricted_to(Selection(erased=crop.erased))
        with progress.task("Finding the scene's bounds"):
            windows = {
                view.name: window for view in views if (window := crop_window(crop.box, view.camera)) is not None
            }
            if not windows:
                raise NvsError(NOTHING_IN_BOUNDS)
            views = [view for view in views if view.name in windows]
            if options.object is not None:  # It is all in each view, so a few varied ones cover it.
                views = varied_views(views, options.object.bound, _MAX_OBJECT_VIEWS)
            self._views = views = select_views(model, views, self._faint)
            self._windows = [windows[view.name] for view in views]
            self._cameras = [view.camera.cut(windows[view.name]) for view in views]
            viewpoints = [
                replace(viewpoint_of(view), camera=each) for view, each in zip(views, self._cameras, strict=True)
            ]
            count = max(_MIN_COARSE_VIEWS, len(views) // 2)
            coarse_maps = render_coarse_depth(model, viewpoints, count, faint=self._faint)
            if not crop and not any((coarse.depth > 0).any() for coarse in coarse_maps):
                raise NvsError(f"There is nothing to mesh: the model is not opaque anywhere. {TRAIN_LONGER}.")
        self._stereo, close_up = None, self._object is not None
        if points is not None:
            self._stereo = stereo_depth(model, views, self._windows, has_alpha, points, close_up, options.fill)
        known = [coarse.depth > 0 for coarse in coarse_maps]
        for number, index in enumerate(evenly_spaced(len(views), count)):
            coarse = coarse_maps[number]
            if self._stereo is not None:
                inv_depth = _resampled(self._stereo, index, coarse.camera, torch.device("cpu"))[0].numpy()
                coarse, known[number] = _corrected(coarse, inv_depth), inv_depth > 0
            if (sensed := measured_inv_depth(views[index], coarse.camera)) is not None:
                coarse, known[number] = _corrected(coarse, sensed), known[number] | (sensed > 0)
            coarse_maps[number] = coarse
        self._region = find_region(coarse_maps, known, crop, options.watertight)

    def depth_maps(self, options: MeshOptions, may_contract: bool) -> DepthMaps:
        """Lay a grid on the region, and render depth at a matching size."""
        views, region = self._views, self._region
        grid = choose_grid(region, float(np.median([view.camera.fx for view in views])), options, may_contract)
        maps = [self._depth_map(index, grid) for index in progress.track("Rendering depth", range(len(views)))]
        # No view has a say deep inside a solid, so one that wrongly sees into it would bore a tunnel.
        is_solid = options.object is not None and options.watertight
        min_weight = is_solid * _MIN_SOLID_VIEW_SHARE * len(views) * 255 / _NEAR**2
        return DepthMaps(views, maps, region, grid, None if self._stereo is None else self._stereo.matcher, min_weight)

    def _depth_map(self, index: int, grid: VoxelGrid) -> DepthMap:
        view, camera = self._views[index], self._cameras[index]
        least = 0 if self._stereo is None else self._stereo.matcher.views[index].camera.fx / camera.fx
        camera = camera.scaled(max(least, _map_scale(camera, len(self._views), self._region, grid)))
        inv_depth, rendering = render_inv_depth(self._model, view, camera, self._faint)
        weight, confidence = _opacity_weight(rendering, inv_depth, camera), torch.ones_like(inv_depth)
        is_planar = torch.zeros_like(inv_depth, dtype=torch.bool)
        if self._stereo is not None:
            measured, confidence, is_prior, is_planar = _resampled(self._stereo, index, camera, inv_depth.device)
            if self._object is not None:  # An object must be whole, so the model fills in where stereo has nothing.
                doubtful = _is_doubtful(measured, is_planar, inv_depth, camera, self._object) | (confidence == 0)
                is_planar = is_planar & ~doubtful
                is_prior, confidence = is_prior | doubtful, confidence.masked_fill(doubtful, _UNMEASURED_CONFIDENCE)
            own = is_prior | ((inv_depth == 0) & (confidence == 0))  # Where the model is empty, it still carves space.
            inv_depth, weight = torch.where(own, inv_depth, measured), torch.where(own, weight, 1)
            confidence = torch.where(own & (inv_depth == 0), 1, confidence)
        if (sensor := measured_inv_depth(view, camera)) is not None:
            sensed = torch.from_numpy(sensor).to(inv_depth.device)
            agrees = ((inv_depth - sensed).abs() < _SENSOR_TOLERANCE * sensed) & (confidence >= MEASURED)
            kept = agrees | (sensed == 0)
            inv_depth, weight = torch.where(kept, inv_depth, sensed), torch.where(kept, weight, 1)
            confidence = torch.where(kept, confidence, MEASURED)
        if self._object is not None and self._object.has_support:
            # The support counts as empty space, which carves the object's outline as a mask would.
            inv_depth = inv_depth * _is_above(inv_depth, camera, self._object, self._object.clearance)
        cosine, at_silhouette = _cosines(inv_depth, camera)
        weight = torch.where(at_silhouette, _SILHOUETTE_WEIGHT, weight * cosine * confidence).clamp_(_MIN_WEIGHT, 1)
        # The error of a depth grows with the depth, so near views count for more.
        relative = torch.where(inv_depth > 0, inv_depth * self._region.median_depth, 1) / _NEAR
        weight = weight.mul_(relative.square_()).clamp_(1.5 / 255, 1)
        depth = torch.where(inv_depth > 0, inverse(inv_depth * grid.voxel_size), EMPTY).clamp_(max=EMPTY)
        depth = torch.where(confidence > 0, depth, UNKNOWN)
        if (mask := view.read_mask()) is not None:  # Like the border, a masked pixel casts no doubt on any surface.
            masked = ~_unmasked(mask, self._windows[index], depth)
            depth, confidence = depth.masked_fill_(masked, UNKNOWN), confidence.masked_fill_(masked, 1)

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


def _is_doubtful(measured: Tensor, is_planar: Tensor, prior: Tensor, camera: Camera, found: SceneObject) -> Tensor:
    """Return where [H, W] stereo has carried the support, or a plane further back, across what the model shows."""
    is_behind = is_planar & (measured < prior * (1 - _MAX_SMOOTH_STEP / 2 / camera.fx))
    return _is_above(prior, camera, found, found.foot) & (
        is_behind | ~_is_above(measured, camera, found, found.clearance)
    )


def _is_above(inv_depth: Tensor, camera: Camera, found: SceneObject, level: float) -> Tensor:
    """Return where [H, W] a map shows a surface that is more than `level` above the object's base."""
    slopes = inv_depth.new_tensor(camera.directions(camera.pixel_centres()) @ found.base[:3])
    return (inv_depth > 0) & (slopes > inv_depth * float(level - found.elevation(camera.position)))


def _corrected(coarse: CoarseDepthMap, inv_depth: np.ndarray) -> CoarseDepthMap:
    """Return the map with the depth that `inv_depth` [H, W] gives, wherever that is above 0."""
    return replace(coarse, depth=np.divide(1, inv_depth, out=coarse.depth.copy(), where=inv_depth > 0))


def _resampled(stereo: Stereo, index: int, camera: Camera, device: torch.device) -> list[Tensor]:
    """Return a view's four maps for a camera of part of it. Inverse depth is interpolated, except across edges."""
    found, own = stereo.maps[index], stereo.matcher.views[index].camera
    maps = found.inv_depth, found.confidence, found.is_prior.view(np.uint8), found.is_planar.view(np.uint8)
    nearest, confidence, is_prior, is_planar = (resample_map(each, own, camera) for each in maps)
    smooth = interpolate_inv_depth(found.inv_depth, own, camera, 2 * _MAX_SMOOTH_STEP / own.fx)
    inv_depth = np.where(smooth > 0, smooth, nearest)
    return [torch.from_numpy(each).to(device) for each in (inv_depth, confidence, is_prior > 0, is_planar > 0)]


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
