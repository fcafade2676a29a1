"""This module gives a model of the object alone. Splats are sorted by what they draw, and get an underside.

A box or a volume is not enough for splats: one whose center lies at the object's foot may paint its shadow. So each is
kept by the share of its blending weight that falls on the object's pixels, as in FlashSplat (Shen et al. 2024).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.ndimage import binary_erosion, gaussian_filter
from scipy.spatial import KDTree

from nvs import progress
from nvs.formats.meshes.mesh import normalized
from nvs.formats.splats.arrays import SplatArrays, logits, rgb_to_sh
from nvs.geometry.camera import Camera
from nvs.geometry.paths import UP
from nvs.geometry.poses import quaternion_to_rotation, transform_points
from nvs.geometry.scene_object import SceneObject
from nvs.geometry.selection import Selection
from nvs.kernels import splat_layout as layout
from nvs.kernels.ops.projection import project_splats
from nvs.kernels.ops.rasterize import bin_splats, rasterize
from nvs.meshing.objects.finding import object_of_run
from nvs.meshing.objects.surface_points import views_of_box
from nvs.meshing.texturing.spreading import spread_colors
from nvs.models.base import Model, Viewpoint
from nvs.models.plane_sweep import project_to_pixels
from nvs.models.splats.io import model_to_splats, splats_to_model
from nvs.models.splats.model import SplatModel
from nvs.project.runs import Run
from nvs.project.views import View
from nvs.rendering.depth import CoarseDepthMap, surface_depth

_PIXELS_PER_VOXEL = 2.5
_MIN_OWN_SHARE, _MIN_OWN_SHARE_AT_FOOT = 0.3, 0.75
_REACH, _MIN_SHRINK = 2.0, 0.2  # A splat shows out to this many standard deviations.
_MIN_WEIGHT = 0.05  # in pixels, over all views: a splat with less is hidden
_MIN_EXPOSURE = 0.005  # of the weight that a splat would have if all views faced it and nothing hid it
_MAX_HIDDEN_SCALE = 1.0  # in voxels; a larger hidden splat may reach out where the support had covered it
_MIN_CARVING_VIEWS = 2
_SEEN, _THINNING = 3.0, 4  # What lies this many voxels from one in so many of the object's pixels needs no disc.
_DISC_SCALES, _DISC_OPACITY = (0.8, 0.8, 0.1), 0.98  # The former are in voxels.


@dataclass(frozen=True, eq=False)
class _ObjectRendering:
    depth: CoarseDepthMap
    is_own: np.ndarray  # bool [H, W]: whether the pixel shows the object
    points: np.ndarray  # [N, 3] that those pixels show
    colors: np.ndarray  # [N, 3]


def isolate_object(run: Run, model: Model, selection: Selection) -> tuple[SceneObject, Model]:
    """Return the run's object within the `selection`, and a model that shows nothing else, in the project frame."""
    found = object_of_run(run, model, selection)
    if isinstance(model, SplatModel):
        erased = model.restricted_to(Selection(erased=selection.erased))
        assert isinstance(erased, SplatModel)
        return found, isolate_splats(erased, run.training_views, found, faint=not run.project.has_alpha)
    return found, model.restricted_to(replace(selection, box=found.bound, volume=found))


def isolate_splats(model: SplatModel, views: Sequence[View], found: SceneObject, faint: bool) -> SplatModel:
    splats = model_to_splats(model)
    scene = splats_to_model(splats, model.near, model.background, model.device)
    weights, renderings = np.zeros((len(splats), 2)), []
    cameras = views_of_box(views, found.bound, found.voxel_size / _PIXELS_PER_VOXEL)
    for _, camera in progress.track("Isolating the object", cameras):
        renderings.append(_render_object(model, camera, found, faint))
        weights += _blending_weights(scene, camera, renderings[-1].is_own)[: len(splats)]
    own, total = weights.T
    at_foot = found.has_support & (found.elevation(splats.positions) < found.foot + found.voxel_size)
    is_small = np.exp(splats.log_scales.max(1)) < _MAX_HIDDEN_SCALE * found.voxel_size
    draws_it = own > np.where(at_foot, _MIN_OWN_SHARE_AT_FOOT, _MIN_OWN_SHARE) * total
    lowest = 0 if found.has_support else -np.inf  # Masks have left nothing below that could be a support.
    inside = found.signed_distance(splats.positions, lowest) <= 0
    keep = inside & np.where(total > _MIN_WEIGHT, draws_it, is_small & ~at_foot)
    kept = splats[keep]
    known = np.concatenate([each.points for each in renderings]), np.concatenate([each.colors for each in renderings])
    # Training has not tamed the colors of a splat that the photos hardly show, but new views may expose it.
    areas = 2 * np.pi * np.exp(np.sort(kept.log_scales)[:, 1:].sum(1)) * (_PIXELS_PER_VOXEL / found.voxel_size) ** 2
    untamed = total[keep] < _MIN_EXPOSURE * len(cameras) * kept.opacities * areas
    kept.harmonics[untamed] = 0
    kept.harmonics[untamed, :1] = rgb_to_sh(spread_colors(*known, kept.positions[untamed]))
    parts = [_trimmed(kept, found, lowest), _underside(found, renderings, known)]
    return splats_to_model(SplatArrays.joined(parts), model.near, (1.0, 1.0, 1.0), model.device)


def _trimmed(splats: SplatArrays, found: SceneObject, lowest: float) -> SplatArrays:
    """Shorten each axis that reaches out of the object's voxels, or below the `lowest` elevation."""
    reaches = _REACH * np.exp(splats.log_scales)
    arms = (quaternion_to_rotation(splats.unit_quaternions) * reaches[:, None]).transpose(0, 2, 1)  # [N, axis, 3]
    excess = np.max([found.signed_distance(splats.positions[:, None] + side * arms, lowest) for side in (-1, 1)], 0)
    shrink = (1 - excess / reaches.clip(1e-30)).clip(_MIN_SHRINK, 1)
    return replace(splats, log_scales=splats.log_scales + np.log(shrink).astype(np.float32))


def _render_object(model: Model, camera: Camera, found: SceneObject, faint: bool) -> _ObjectRendering:
    rendering = model.render(Viewpoint(camera), geometry=True)
    depth = CoarseDepthMap(camera, surface_depth(rendering, faint).cpu().numpy())
    points, is_own = depth.surface()[0], depth.depth > 0
    is_own[depth.depth > 0] = inside = found.contains(points)
    return _ObjectRendering(depth, is_own, points[inside], rendering.color.permute(1, 2, 0).cpu().numpy()[is_own])


def _blending_weights(model: SplatModel, camera: Camera, is_own: np.ndarray) -> np.ndarray:
    """Return each splat's weight [N, 2] in the pixels that are `is_own` (bool [H, W]), and in all of them.

    The image is linear in the splats' colors, so these are the gradients of two sums over it.
    """
    pose = torch.from_numpy(camera.pose.astype("float32")).to(model.device)
    projected = project_splats(model.table, pose, model.intrinsics(camera), 0)
    with torch.enable_grad():
        records = projected.records.requires_grad_()
        image = rasterize(projected, bin_splats(projected), model.background)
        sums = (image[0] * torch.from_numpy(is_own).to(model.device)).sum() + image[1].sum()
        weights = torch.autograd.grad(sums, records)[0][:, layout.COLOR : layout.COLOR + 2]
    return torch.where(projected.boxes[2, :, None] > 0, weights, 0).cpu().numpy()


def _underside(
    found: SceneObject, renderings: Sequence[_ObjectRendering], known: tuple[np.ndarray, np.ndarray]
) -> SplatArrays:
    """Return opaque discs just within the surface that no view shows, of the solid that space carving leaves.

    They take their colors from the `known` points [K, 3] and colors [K, 3].
    """
    size, to_project = found.voxel_size, np.linalg.inv(found.to_frame)
    cells = np.argwhere(found.voxels)
    points = transform_points(to_project, found.origin + size * cells)
    carved = np.zeros(len(cells), int)
    for each in renderings:
        pixels, in_view, inv_depth = project_to_pixels(each.depth.camera, points.T)
        surface, depths = each.depth.depth.ravel()[pixels], 1 / inv_depth
        carved += in_view & ((surface > depths - size / 2) | (surface == 0))
    solid = np.zeros_like(found.voxels)
    solid[*cells.T] = ((carved < _MIN_CARVING_VIEWS) | found.core[*cells.T]) & (found.elevation(points) > 0)
    density = gaussian_filter(solid.astype(np.float32), 1.0)
    solid &= density > 0.5
    on_base = found.elevation(points) < size
    chosen = (solid & ~binary_erosion(solid))[*cells.T]
    gaps = KDTree(known[0][::_THINNING]).query(points[chosen], distance_upper_bound=_SEEN * size)[0]
    chosen[chosen] = np.isinf(gaps) | on_base[chosen]
    normals = normalized(np.stack([axis[*cells[chosen].T] for axis in np.gradient(density)], 1)) @ to_project[:3, :3].T
    points, on_base = points[chosen], on_base[chosen]
    points[on_base] -= found.elevation(points[on_base])[:, None] * found.base[:3]
    normals[on_base] = found.base[:3]
    normals *= np.copysign(1, normals[:, 2:])  # A disc has two like sides, so the turn from Z is never a half one.
    quaternions = np.column_stack([1 + normals[:, 2], np.cross(UP, normals)])
    return SplatArrays(
        points,
        np.tile(np.log(np.multiply(_DISC_SCALES, size)), (len(points), 1)).astype(np.float32),
        quaternions.astype(np.float32),
        logits(np.full(len(points), _DISC_OPACITY)),
        rgb_to_sh(spread_colors(*known, points)),
    )
