"""These are the losses of fields: colour, distortion, the proposal loss, depth, normal consistency and NCC.

Regularisers that belong to one part stand beside it: the eikonal loss in sdf.py, and total variation with its grid.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from nvs.kernels.formulas.depth_normal import MIN_FACING_COSINE
from nvs.kernels.formulas.volume_rendering import charbonnier, depth_closeness, robust_depth_loss
from nvs.kernels.ops.compositing import distortion_loss, ray_sums
from nvs.models.fields.pixel_pool import PixelBatch
from nvs.models.method import Step
from nvs.models.multiview_ncc import MultiviewNcc, sample_pixels
from nvs.models.rays import RaySamples, generate_rays, image_plane_coords, pixel_angle
from nvs.project.photos import Photo

if TYPE_CHECKING:
    from nvs.models.fields.model import FieldModel

# A colour loss takes the rendered and the target colours [3, R] over one background. Masked pixels must not count.
ColorLoss = Callable[[Tensor, Tensor, PixelBatch], Tensor]
# An interlevel loss takes the field's edges [R, S + 1] and weights [R, S], then a proposal's, and sums over the rays.
InterlevelLoss = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

_SURFACE_PIXELS = 512
_OFFSET = 3.0  # in pixels, between the three rays whose depths give a normal


@dataclass(frozen=True)
class Charbonnier:
    """The Charbonnier loss is scaled here to equal the mean squared error well below `eps`. Above, it is linear."""

    eps: float

    def __call__(self, rendered: Tensor, target: Tensor, pixels: PixelBatch) -> Tensor:
        return charbonnier((rendered - target).square() * pixels.mask, self.eps)[0].mean()


def mean_distortion_loss(weights: Tensor, samples: RaySamples, starts: Tensor, weight: float) -> Tensor:
    """Return mip-NeRF 360's distortion loss, which gathers each ray's weight in one place (Barron et al. 2022)."""
    total = distortion_loss(weights, samples.distances.flatten(), samples.lengths.flatten(), starts)
    return weight * total / (len(starts) - 1)


def proposal_loss(
    interlevel: InterlevelLoss, edges: Tensor, weights: Tensor, proposals: Sequence[tuple[Tensor, Tensor]]
) -> Tensor:
    """Return the proposal loss, which teaches the `proposals` (edges, weights) to bound the field's `weights` [N].

    The `interlevel` loss is mip-NeRF 360's, which is a kernel (Barron et al. 2022), or Zip-NeRF's below.
    """
    first, *others = (interlevel(edges, weights.view(len(edges), -1), *proposal) for proposal in proposals)
    return sum(others, first) / len(edges)


@dataclass(frozen=True)
class AntiAliasedInterlevelLoss:
    """Zip-NeRF's interlevel loss changes smoothly as a surface moves along the ray (Barron et al. 2023)."""

    pulse_width: float

    def __call__(self, edges: Tensor, weights: Tensor, proposal_edges: Tensor, proposal_weights: Tensor) -> Tensor:
        target = blurred_weights(edges, weights.detach(), self.pulse_width, proposal_edges)
        return ((target - proposal_weights).relu().square() / (proposal_weights + 1e-5)).sum()


def blurred_weights(edges: Tensor, weights: Tensor, radius: float, new_edges: Tensor) -> Tensor:
    """Blur a histogram with a box filter of that `radius`, and return its weights between `new_edges` [R, T + 1].

    The blurred cumulative weight is the mean of the plain one over the box, which is a difference of its integral.
    """
    widths, totals = edges.diff(), functional.pad(weights.cumsum(1), (1, 0))
    integrals = functional.pad((widths * (totals[:, :-1] + weights / 2)).cumsum(1), (1, 0))
    heights = functional.pad(weights / widths.clamp(min=1e-12), (0, 1))  # Nothing lies beyond the last edge.

    def integral(limits: Tensor) -> Tensor:
        bins = (torch.searchsorted(edges, limits, right=True) - 1).clamp(min=0)
        into = (limits - edges.gather(1, bins)).clamp(min=0)
        return integrals.gather(1, bins) + into * (totals.gather(1, bins) + into * heights.gather(1, bins) / 2)

    return ((integral(new_edges + radius) - integral(new_edges - radius)).diff() / (2 * radius)).clamp(min=0)


def depth_loss(weights: Tensor, samples: RaySamples, starts: Tensor, sparse_depth: Tensor, mask: Tensor) -> Tensor:
    """Return a robust negative log likelihood that the rays end at their `sparse_depth` [R], where that is above 0."""
    closeness = depth_closeness(samples.distances, samples.lengths, samples.broadcast(sparse_depth))
    loss, _ = robust_depth_loss(ray_sums(weights, closeness.view(-1, 1), starts)[:, 0])
    return (loss * (sparse_depth > 0) * mask).mean()


def surface_losses(
    model: "FieldModel", ncc: MultiviewNcc, step: Step, photo: Photo, time: float | None
) -> tuple[Tensor, Tensor]:
    """Return the depth-normal consistency and multi-view NCC losses at random pixels (Chen et al. 2024, PGSR)."""
    x, y = sample_pixels(step, photo.pixels, _SURFACE_PIXELS)
    pose = photo.pose if step.poses is None else step.poses[step.view].detach()
    columns, rows = torch.cat([x, x, x + _OFFSET]), torch.cat([y, y + _OFFSET, y])
    coords = image_plane_coords(photo.camera, columns + 0.5, rows + 0.5)
    rays = generate_rays(pose[..., None], coords, torch.full_like(coords[0], pixel_angle(photo.camera)))
    rays = replace(model.box.normalize_rays(rays), times=model.times(time, rays.pixel_angles))
    trace = model.trace(rays, torch.full_like(rays.pixel_angles, step.rng.random()))
    sums = ray_sums(trace.weights, 1 / trace.sampling.samples.distances.view(-1, 1), trace.sampling.starts)
    solid = (trace.alpha.detach() > 0.5).view(3, -1).all(0)
    distances = (sums[:, 1] + 1e-6) / (sums[:, 0] + 1e-6)

    normals = model.normals(rays[:_SURFACE_PIXELS], distances[:_SURFACE_PIXELS].detach())
    here, below, right = (rays.directions * distances).split(_SURFACE_PIXELS, 1)
    depth_normals = functional.normalize(torch.linalg.cross(below - here, right - here, dim=0), dim=0)
    smooth = solid & (-(depth_normals * rays.directions[:, :_SURFACE_PIXELS]).sum(0) > MIN_FACING_COSINE)
    consistency = ((1 - (depth_normals * normals).sum(0)) * smooth).mean()
    inv_depth = 1 / (model.box.radius * (-pose[:3, 2] @ here))
    return consistency, ncc.ncc_loss(step, 1.0, photo, x, y, inv_depth, pose[:3, :3].T @ normals, solid)
