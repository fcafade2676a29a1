"""This is the multi-view NCC loss of PGSR (Chen et al. 2024), which `ncc_weight` adds to splats and fields.

A patch of a photo, warped through the model's local tangent plane, should correlate with the neighbouring photos. A
radiance field can match every photo with a wrong surface, by coloring it differently from each side. Patches cannot,
and normalized cross-correlation (NCC) makes as much of faint texture as of bold.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nvs.geometry.focus import typical_depths
from nvs.geometry.view_selection import StereoPartners
from nvs.models.method import Step, TrainingSet
from nvs.models.rays import image_plane_coords
from nvs.project.photos import Photo

_PATCH_SIDE = 5  # in samples
_BILATERAL_SIGMA = 0.1  # samples whose grey differs this much from the centre's count less: they may lie across an edge
_NOISE_VARIANCE = (0.7 / 255) ** 2  # patches with less variance say little
_MAX_COST = 0.7  # of 1 - NCC: from here a patch is taken to be occluded in that photo
_STRIDES = 1, 2, 4  # pixels between the samples: plain surfaces need large patches, and fine detail small ones
_NEIGHBOURS, _CANDIDATES = 4, 8  # photos in a step, and how many each photo draws those from
_MIN_COSINE = 0.15  # between the ray and the normal


def sample_pixels(step: Step, image: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the columns and rows [count] of uniformly drawn pixels of `image` [C, H, W]."""
    sides = [[image.shape[2]], [image.shape[1]]]
    x, y = torch.from_numpy(step.rng.integers(0, sides, (2, count))).to(image.device)
    return x, y


class MultiviewNcc:
    def __init__(self, data: TrainingSet) -> None:
        self._photos = data.photos
        cameras = [view.camera for view in data.photos.views]
        self._partners = StereoPartners(cameras, typical_depths(cameras, data.points))
        steps = torch.arange(_PATCH_SIDE, device=data.device) - _PATCH_SIDE // 2
        self._dy, self._dx = torch.cartesian_prod(steps, steps).T[..., None]  # [samples, 1] each

    def neighbours(self, number: int, view: int) -> list[int]:
        """Return the photos that a step compares its own with. They are known in advance, for prefetching."""
        return np.random.default_rng(number).permutation(self._partners.of(view, _CANDIDATES))[:_NEIGHBOURS].tolist()

    def prefetch(self, upcoming: Sequence[tuple[int, int]], scale: float = 1.0) -> None:
        """Prefetch the photos of the steps with these numbers and views, and their neighbours."""
        for number, view in upcoming:
            for index in [view, *self.neighbours(number, view)]:
                self._photos.prefetch(index, scale)

    def ncc_loss(
        self,
        step: Step,
        scale: float,
        photo: Photo,
        x: Tensor,
        y: Tensor,
        inv_depth: Tensor,
        normals: Tensor,
        solid: Tensor,
    ) -> Tensor:
        """Return the mean, over the pixels (x, y) [N] of the step's `photo`, of 1 - NCC with its neighbours.

        All photos are read at `scale`. The result is differentiable by the surface's `inv_depth` [N] and `normals`
        [3, N], which face the camera, in its axes, and have any length. Only pixels that are `solid` [N] count.
        """
        camera, stride = photo.camera, int(step.rng.choice(_STRIDES))
        columns = (x + stride * self._dx).clamp(0, camera.width - 1)  # [samples, N]
        rows = (y + stride * self._dy).clamp(0, camera.height - 1)
        reference = _grey(photo).flatten()[rows * camera.width + columns]
        weights = (reference - reference[_PATCH_SIDE**2 // 2]).abs_().mul_(-1 / _BILATERAL_SIGMA).exp_()
        weights /= weights.sum(0)
        reference = _normalized(reference, weights) * weights
        right, up = image_plane_coords(camera, columns + 0.5, rows + 0.5)
        rays = torch.stack([right, up, torch.full_like(up, -1)])  # [3, samples, N]
        facing = -(rays * normals[:, None]).sum(0)
        central = facing[_PATCH_SIDE**2 // 2]
        valid = solid & (central > _MIN_COSINE * normals.norm(dim=0)) & (inv_depth > 0)
        if photo.mask is not None:
            valid &= photo.mask[rows, columns].all(0)
        # The points are homogeneous, so that no depth is infinite.
        points = torch.cat([rays, (facing * (inv_depth / torch.where(valid, central, 1)))[None]]).flatten(1)

        costs = []
        for index in self.neighbours(step.number, step.view):
            other = self._photos.get(index, scale)
            poses = (photo.pose, other.pose) if step.poses is None else step.poses.detach()[[step.view, index]]
            warped, inside = _sample_grey(other, _relative_pose(*poses) @ points)
            cost = 1 - (reference * _normalized(warped.view_as(reference), weights)).sum(0)
            costs.append(torch.where(inside.view_as(reference).all(0), cost.clamp(max=_MAX_COST), _MAX_COST))
        if not costs:
            return inv_depth.new_zeros(())
        # Only the better half counts, since a correct surface may still be occluded in some neighbours.
        best = torch.stack(costs).topk(-(-len(costs) // 2), dim=0, largest=False).values
        return (best * valid).mean()


def _grey(photo: Photo) -> Tensor:
    """Return [H, W] from 0 to 1. Empty space is black."""
    grey = photo.pixels[0].float().add_(photo.pixels[1]).add_(photo.pixels[2]).div_(3 * 255)
    return grey.mul_(photo.pixels[3]).div_(255) if len(photo.pixels) == 4 else grey


def _normalized(patches: Tensor, weights: Tensor) -> Tensor:
    """Give each of the `patches` [samples, N] a mean of 0, and a variance of 1 unless it is too plain to trust."""
    centred = patches - (patches * weights).sum(0)
    return centred * ((centred.square() * weights).sum(0) + _NOISE_VARIANCE).rsqrt()


def _relative_pose(pose: Tensor, other: Tensor) -> Tensor:
    """Return [3, 4], from the first camera's axes to the other's."""
    return other[:3, :3].T @ torch.cat([pose[:3, :3], pose[:3, 3:] - other[:3, 3:]], 1)


def _sample_grey(photo: Photo, points: Tensor) -> tuple[Tensor, Tensor]:
    """Return the photo's grey [M] at `points` [3, M] in its camera's axes, and whether it shows them."""
    camera, inverse = photo.camera, 1 / (-points[2]).clamp(min=1e-3)
    x = points[0] * inverse * (2 * camera.fx / camera.width) + (2 * camera.cx / camera.width - 1)
    y = points[1] * inverse * (-2 * camera.fy / camera.height) + (2 * camera.cy / camera.height - 1)
    grid = torch.stack([x, y], -1)[None, None]
    inside = (torch.maximum(x.abs(), y.abs()) < 1) & (points[2] < 0)
    if photo.mask is not None:
        kept = functional.grid_sample(photo.mask[None, None].float(), grid.detach(), align_corners=False)
        inside &= kept.flatten() > 0.99
    return functional.grid_sample(_grey(photo)[None, None], grid, align_corners=False).flatten(), inside
