"""Losses that pull a field's density into one surface, in the right place."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from nvs.kernels.ops.compositing import ray_sums
from nvs.models.fields.model import FieldModel
from nvs.models.method import Step
from nvs.models.multiview_ncc import MultiviewNcc, sample_pixels
from nvs.models.rays import generate_rays, image_plane_coords, pixel_angle
from nvs.project.photos import Photo

_PIXELS = 512
_REACH = 3.0  # pixels between the three rays that feel the surface at each
_OUTLINE = 0.1  # a cosine: depth that falls away more steeply is a step, and must stay one


def surface_losses(
    model: FieldModel, stereo: MultiviewNcc, step: Step, photo: Photo, time: float | None
) -> tuple[Tensor, Tensor]:
    """At some pixels of the step's `photo`: how far the density's normal is from the depth's; and the mismatch."""
    x, y = sample_pixels(step, photo, _PIXELS)
    pose = photo.pose if step.poses is None else step.poses[step.view].detach()
    slopes = image_plane_coords(photo.camera, torch.cat([x, x, x + _REACH]) + 0.5, torch.cat([y, y + _REACH, y]) + 0.5)
    rays = generate_rays(pose[..., None], slopes, torch.full_like(slopes[0], pixel_angle(photo.camera)))
    rays = replace(model.box.normalize_rays(rays), moments=model.moments(time, rays.pixel_angles))
    trace = model.trace(rays, torch.full_like(rays.pixel_angles, step.random.random()))
    sums = ray_sums(trace.weights, 1 / trace.sampling.samples.distances.view(-1, 1), trace.sampling.starts)
    solid = (trace.alpha.detach() > 0.5).view(3, -1).all(0)
    distances = (sums[:, 1] + 1e-6) / (sums[:, 0] + 1e-6)

    normals = model.normals(rays[:_PIXELS], distances[:_PIXELS].detach())
    here, below, right = (rays.directions * distances).split(_PIXELS, 1)
    of_depth = functional.normalize(torch.linalg.cross(below - here, right - here, dim=0), dim=0)
    smooth = solid & (-(of_depth * rays.directions[:, :_PIXELS]).sum(0) > _OUTLINE)
    inconsistency = ((1 - (of_depth * normals).sum(0)) * smooth).mean()
    nearness = 1 / (model.box.radius * (-pose[:3, 2] @ here))
    return inconsistency, stereo.ncc_loss(step, 1.0, photo, x, y, nearness, pose[:3, :3].T @ normals, solid)
