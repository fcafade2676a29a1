"""Multiplane images (Zhou et al. 2018): stacks of RGBA planes that face a camera. Nearby stacks are blended.

The planes hold logits, which are interpolated before the sigmoid, so that an outline can be sharper than a texel.
All are rows of one table, which the hash grid's kernels read and train.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from nvs.geometry.camera import Camera
from nvs.kernels.field_layout import even_starts, image_level
from nvs.kernels.ops.compositing import ray_sums, ray_weights
from nvs.kernels.ops.hash_grid import hash_encode
from nvs.models.base import Model, Rendering, Viewpoint
from nvs.models.image_based.rig import CameraRig
from nvs.models.rays import Rays, camera_rays

HALVINGS = 3  # training starts at this many times half the full size

_BLENDED = 2  # stacks
_FRINGE = 0.03  # of a stack's side: beyond its edge, it fades out over this
_RAYS = {"cpu": 1 << 13, "cuda": 1 << 18}


@dataclass(frozen=True)
class Passage:
    """Of rays through one stack."""

    planes: Tensor  # [4, R]: colour times alpha, and alpha
    cover: Tensor  # [R] from 0 to 1: how much of each ray's light stops within the stack's frame
    logits: Tensor  # [R, P, 4]
    weights: Tensor  # [R, P]
    distances: Tensor  # [R, P] along the rays


class MultiplaneModel(nn.Module, Model):
    nearness: Tensor  # [stacks, P], nearest first

    def __init__(self, rig: CameraRig, nearness: Tensor, logits: Tensor) -> None:
        """The rig has a camera for each stack, all of one full size. `logits` [stacks, P, h, w, 4] may be smaller."""
        super().__init__()
        self.rig = rig
        self.register_buffer("nearness", nearness)
        self.hold(logits)

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "MultiplaneModel":
        rig, nearness, logits = CameraRig.from_tensors(tensors), tensors["nearness"].float(), tensors["logits"].float()
        if (
            logits.ndim != 5
            or logits.shape[:2] != nearness.shape
            or (len(logits), logits.shape[4]) != (len(rig.cameras), 4)
        ):
            raise ValueError("the planes do not fit their cameras and depths")
        if not (logits.numel() and logits.isfinite().all() and nearness.isfinite().all() and (nearness > 0).all()):
            raise ValueError("the planes and their depths must be finite")
        return cls(rig, nearness, logits)

    @property
    def device(self) -> torch.device:
        return self.nearness.device

    @property
    def logits(self) -> Tensor:
        return self.encoding.detach()[: self._shape[:4].numel()].view(self._shape)

    def tensors(self) -> dict[str, Tensor]:
        return self.rig.tensors() | {"nearness": self.nearness, "logits": self.logits.half()}

    def hold(self, logits: Tensor) -> None:
        stacks, planes, height, width, _ = logits.shape
        self.encoding = nn.Parameter(functional.pad(logits.reshape(-1, 4), (0, 0, 0, width + 1)))
        levels = [image_level(width, planes * height, stack * planes * height * width) for stack in range(stacks)]
        self._levels = torch.tensor([level for level, _ in levels], dtype=torch.int32, device=logits.device)
        self._shape, self._resolution = logits.shape, levels[0][1]
        self._tops = torch.arange(planes, device=logits.device) * float(height)
        matrices = [camera.resized(width, height).projection()[:, :3] for camera in self.rig.cameras]
        self._lenses = torch.stack([logits.new_tensor(matrix) for matrix in matrices])
        self._positions = torch.stack([logits.new_tensor(camera.position) for camera in self.rig.cameras])

    def pass_through(self, stack: int, rays: Rays) -> Passage:
        """Differentiable by the planes and by the rays, which are in the project frame."""
        (_, count, height, width, _), nearness = self._shape, self.nearness[stack]
        origins = self._lenses[stack] @ (rays.origins - self._positions[stack, :, None])
        directions = self._lenses[stack] @ rays.directions
        # The homography of each plane: a ray's place in it is that of its direction, and a shift times the nearness.
        ahead = directions[2].clamp(min=1e-3)
        at_infinity = directions[:2] / ahead
        x, y = torch.addcmul(
            at_infinity[..., None] - 0.5, (origins[:2] - origins[2] * at_infinity)[..., None], nearness
        )
        inside = x.clamp(0, width - 1), y.clamp(0, height - 1)
        points = torch.stack([inside[0], inside[1] + self._tops, torch.zeros_like(x)]).flatten(1) / self._resolution
        logits = hash_encode(self.encoding, self._levels[stack, None], points, points[2], self.encoding.grad)
        values = logits.sigmoid()

        distances = ((1 / nearness - origins[2, :, None]) / ahead[:, None]).detach()
        starts = even_starts(len(rays), count, self.device)
        weights = ray_weights(values[:, 3] * (distances > 0).flatten(), starts)
        planes = ray_sums(weights, values[:, :3], starts).T
        weights = weights.view_as(x)
        with torch.no_grad():
            beyond = torch.maximum((x - inside[0]).abs() / width, (y - inside[1]).abs() / height)
            outside = (weights * beyond).sum(1) / planes[3].clamp(min=1e-6)
            cover = (1 - outside / _FRINGE).clamp(min=0) * (directions[2] > 1e-3) * (distances[:, -1] > 0)
        return Passage(planes, cover, logits.view(*x.shape, 4), weights, distances)

    @torch.no_grad()
    def render(self, viewpoint: Viewpoint, *, geometry: bool = False) -> Rendering:
        camera, count = viewpoint.camera, _RAYS[self.device.type]
        rays, stacks = camera_rays(camera, self.device), self.rig.nearest(camera, _BLENDED)
        parts = [
            self._blend(stacks, rays[first : first + count], camera, geometry) for first in range(0, len(rays), count)
        ]
        sums = torch.cat(parts, 1).view(-1, camera.height, camera.width)
        nearness = sums[5::2] / sums[6::2].clamp(min=1e-12) if geometry else None
        return self.rig.rendering(viewpoint, sums[:4] / sums[4].clamp(min=1e-12), sums[4] == 0, nearness)

    def _blend(self, stacks: list[tuple[int, float]], rays: Rays, camera: Camera, geometry: bool) -> Tensor:
        """[5 or 9, R] weighted sums: colour, alpha and 1; then the rows of `_nearness`."""
        totals = []
        for stack, share in stacks:
            passage = self.pass_through(stack, rays)
            rows = [*passage.planes, torch.ones_like(passage.cover)]
            if geometry:
                rows += _nearness(passage, rays.directions.new_tensor(camera.forward) @ rays.directions)
            totals.append(torch.stack(rows) * (share * passage.cover))
        return torch.stack(totals).sum(0)


def _nearness(passage: Passage, slants: Tensor) -> list[Tensor]:
    """[R] each: the median and whether there is one; the mean times alpha, and alpha. `slants` turn distance to depth.

    A surface between two planes shows as a share of each, so the median is the mean of the middle half of the light.
    """
    nearness = 1 / (passage.distances * slants[:, None]).clamp(min=1e-9)
    spent = passage.weights.cumsum(1)
    middle = spent.clamp(0.25, 0.75) - (spent - passage.weights).clamp(0.25, 0.75)
    solid, before = (spent[:, -1] > 0.5).float(), passage.distances > 0
    median = (middle * nearness * before).sum(1) / middle.sum(1).clamp(min=1e-6) * solid
    return [median, solid, (passage.weights * nearness).sum(1), spent[:, -1]]
