"""Multi-view consistency (Chen et al. 2024, PGSR): a patch of a photo, laid on the model's surface, should look the
same in the neighbouring photos.

A radiance field can match every photo with a wrong surface, by painting it differently from each side. Patches cannot,
and their correlation makes as much of faint texture as of bold.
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

_SIDE = 5  # samples along a patch's side
_OTHER_THING = 0.1  # samples this unlike the centre's grey count less: they may lie across an outline
_NOISE = (0.7 / 255) ** 2  # a variance: patches with less say little
_UNLIKE = 0.7  # of 1 - correlation: from here a patch is taken to be hidden in that photo
_STRIDES = 1, 2, 4  # pixels between the samples: plain surfaces need large patches, and fine detail small ones
_NEIGHBOURS, _CANDIDATES = 4, 8  # photos in a step, and how many each photo draws those from
_LEAST_FACING = 0.15  # a cosine


def sample_pixels(step: Step, photo: Photo, count: int) -> tuple[Tensor, Tensor]:
    """Columns and rows [count]."""
    sides = [[photo.camera.width], [photo.camera.height]]
    x, y = torch.from_numpy(step.random.integers(0, sides, (2, count))).to(photo.pose.device)
    return x, y


class MultiviewNcc:
    def __init__(self, data: TrainingSet) -> None:
        self._photos = data.photos
        cameras = [view.camera for view in data.photos.views]
        self._partners = StereoPartners(cameras, typical_depths(cameras, data.points))
        steps = torch.arange(_SIDE, device=data.device) - _SIDE // 2
        self._patch = steps.repeat(_SIDE)[:, None], steps.repeat_interleave(_SIDE)[:, None]  # x and y, [samples, 1]

    def neighbours(self, number: int, view: int) -> list[int]:
        """The photos that a step compares its own with. They are known in advance, so they can be read ahead."""
        return np.random.default_rng(number).permutation(self._partners.of(view, _CANDIDATES))[:_NEIGHBOURS].tolist()

    def prefetch(self, upcoming: Sequence[tuple[int, int]], scale: float = 1.0) -> None:
        """Read ahead for the steps with these numbers and views."""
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
        nearness: Tensor,
        normals: Tensor,
        solid: Tensor,
    ) -> Tensor:
        """The mean, over the pixels (x, y) [N] of the step's `photo`, of 1 - correlation with its neighbours.

        They are read at `scale`, as it was. The result is differentiable by `nearness` [N], one over the surface's
        depth, and by its `normals` [3, N], which face the camera, in its axes, and have any length. Only pixels that
        are `solid` [N] count.
        """
        camera, stride = photo.camera, int(step.random.choice(_STRIDES))
        columns = (x + stride * self._patch[0]).clamp(0, camera.width - 1)  # [samples, N]
        rows = (y + stride * self._patch[1]).clamp(0, camera.height - 1)
        own = _grey(photo).flatten()[rows * camera.width + columns]
        weights = (own - own[_SIDE**2 // 2]).abs_().mul_(-1 / _OTHER_THING).exp_()
        weights /= weights.sum(0)
        own = _standardised(own, weights) * weights
        right, up = image_plane_coords(camera, columns + 0.5, rows + 0.5)
        rays = torch.stack([right, up, torch.full_like(up, -1)])  # [3, samples, N]
        facing = -(rays * normals[:, None]).sum(0)
        central = facing[_SIDE**2 // 2]
        counts = solid & (central > _LEAST_FACING * normals.norm(dim=0)) & (nearness > 0)
        if photo.mask is not None:
            counts &= photo.mask[rows, columns].all(0)
        # As homogeneous points, so that no depth is infinite.
        points = torch.cat([rays, (facing * (nearness / torch.where(counts, central, 1)))[None]]).flatten(1)

        costs = []
        for index in self.neighbours(step.number, step.view):
            other = self._photos.get(index, scale)
            poses = (photo.pose, other.pose) if step.poses is None else step.poses.detach()[[step.view, index]]
            seen, inside = _look(other, _relative(*poses) @ points)
            cost = 1 - (own * _standardised(seen.view_as(own), weights)).sum(0)
            costs.append(torch.where(inside.view_as(own).all(0), cost.clamp(max=_UNLIKE), _UNLIKE))
        if not costs:
            return nearness.new_zeros(())
        # The better half: a surface that is right may still be hidden from some of them.
        best = torch.stack(costs).topk(-(-len(costs) // 2), dim=0, largest=False).values
        return (best * counts).mean()


def _grey(photo: Photo) -> Tensor:
    """[H, W] from 0 to 1; empty space is black."""
    grey = photo.pixels[0].float().add_(photo.pixels[1]).add_(photo.pixels[2]).div_(3 * 255)
    return grey.mul_(photo.pixels[3]).div_(255) if len(photo.pixels) == 4 else grey


def _standardised(patches: Tensor, weights: Tensor) -> Tensor:
    """[samples, N], each with a mean of 0, and a variance of 1 unless it is too plain to trust."""
    centred = patches - (patches * weights).sum(0)
    return centred * ((centred.square() * weights).sum(0) + _NOISE).rsqrt()


def _relative(pose: Tensor, other: Tensor) -> Tensor:
    """[3, 4], from the first camera's axes to the other's."""
    return other[:3, :3].T @ torch.cat([pose[:3, :3], pose[:3, 3:] - other[:3, 3:]], 1)


def _look(photo: Photo, points: Tensor) -> tuple[Tensor, Tensor]:
    """The photo's grey [M] at `points` [3, M] in its camera's axes, and whether it shows them."""
    camera, inverse = photo.camera, 1 / (-points[2]).clamp(min=1e-3)
    x = points[0] * inverse * (2 * camera.fx / camera.width) + (2 * camera.cx / camera.width - 1)
    y = points[1] * inverse * (-2 * camera.fy / camera.height) + (2 * camera.cy / camera.height - 1)
    places = torch.stack([x, y], -1)[None, None]
    inside = (torch.maximum(x.abs(), y.abs()) < 1) & (points[2] < 0)
    if photo.mask is not None:
        kept = functional.grid_sample(photo.mask[None, None].float(), places.detach(), align_corners=False)
        inside &= kept.flatten() > 0.99
    return functional.grid_sample(_grey(photo)[None, None], places, align_corners=False).flatten(), inside
