"""Multiplane images in training: each step matches one stack to a band of one photo."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nvs import progress
from nvs.geometry.camera import Camera
from nvs.kernels.compositing import distortion_loss
from nvs.kernels.field_layout import even_starts
from nvs.models.image_based.planes import HALVINGS, MultiplaneModel, Passage
from nvs.models.learning import Batch, Step, StepLoss, TrainingSet
from nvs.models.looks import exposed, squared_radii
from nvs.models.optimiser import Optimiser
from nvs.models.rays import pixel_grid, pixel_slopes, rays_through
from nvs.models.team import Team

_GPU_EFFORT = 8
_LAST_RATE = 0.05  # of the first
_FEWEST_RAYS = 1024


@dataclass(frozen=True)
class PlaneSchedule:
    rays: int = 1 << 14  # in a step
    rate: float = 0.4  # at the start
    doublings: tuple[float, float, float] = (0.05, 0.15, 0.4)  # fractions of the budget at which the planes grow
    taught: int = 3  # a photo teaches this many of the nearest stacks
    distortion: float = 0.002  # this and the next are weights in the loss
    roughness: float = 0.004


class PlaneLearner:
    def __init__(self, schedule: PlaneSchedule, data: TrainingSet, model: MultiplaneModel) -> None:
        self.schedule, self.data, self.model, self.optimiser = schedule, data, model, Optimiser(model)
        self._rays = schedule.rays * (1 if data.device.type == "cpu" else _GPU_EFFORT)
        self._may_grow = True
        self._focal = float(np.median([view.camera.fx for view in data.photos.views]))

    def state(self) -> dict[str, Tensor]:
        return self.model.tensors() | {"logits": self.model.logits, "moments": self.optimiser.moments["encoding"]}

    def summary(self) -> dict[str, int]:
        return {"stacks": len(self.model.nearness), "texels": self.model.logits.numel() // 4}

    @property
    def _scale(self) -> float:
        """Of the photos, to suit the texels."""
        full = self.model.rig.cameras[0]
        return min(1.0, full.fx * self.model.logits.shape[3] / full.width / self._focal)

    def prepare(self, batch: Batch) -> None:
        for _, view in batch.coming:
            self.data.photos.expect(view, self._scale)

    def loss(self, step: Step) -> StepLoss:
        photo, random = self.data.photos.get(step.view, self._scale), step.random
        camera = photo.camera
        stacks, shares = zip(*self.model.rig.nearest(camera, self.schedule.taught), strict=True)
        chances = np.sqrt(shares)
        stack = int(random.choice(stacks, p=chances / chances.sum()))
        bands = min(-(-camera.width * camera.height // self._rays), camera.height)
        band = int(random.integers(bands))
        rows = slice(band * camera.height // bands, (band + 1) * camera.height // bands)

        x, y, _ = pixel_grid(camera, self.data.device)[:, rows].flatten(1)
        pose = photo.pose if step.poses is None else step.poses[step.view]
        rays = rays_through(pose[..., None], pixel_slopes(camera, x, y), torch.zeros_like(x))
        passage = self.model.pass_through(stack, rays)
        colour, wanted = passage.planes[:3], photo.pixels[:, rows].flatten(1) / 255
        if step.appearance is not None:
            radii = squared_radii(camera, x.device)[rows].flatten()
            colour = exposed(colour, step.appearance.gains(torch.full((1,), step.view, device=x.device), radii))
        alpha = wanted[3] if len(wanted) == 4 else 1.0
        generator = torch.Generator(x.device).manual_seed(int(random.integers(2**62)))
        background = torch.rand(colour.shape, generator=generator, device=x.device)  # only solidity matches every one
        kept = (passage.cover > 0.5) if photo.mask is None else (passage.cover > 0.5) & photo.mask[rows].flatten()
        squared = ((colour - wanted[:3] * alpha + (alpha - passage.planes[3]) * background).square() * kept).mean()
        total = squared + self._penalty(passage, camera.width)
        return StepLoss(total, squared.detach() / kept.float().mean().clamp(min=1e-6))

    def _penalty(self, passage: Passage, width: int) -> Tensor:
        """Free planes would match each photo with a haze of its own. This asks for thin surfaces, and smooth ones."""
        (rays, planes), device = passage.weights.shape, passage.weights.device
        starts = even_starts(rays, planes, device)
        middles = (torch.arange(planes, device=device) / planes).repeat(rays)
        spread = distortion_loss(passage.weights.flatten(), middles, torch.zeros_like(middles), starts) / rays
        roughness = _Roughness.apply(passage.logits.view(-1, width, planes * 4))
        return self.schedule.distortion * spread + self.schedule.roughness * roughness

    def advance(self, batch: Batch) -> None:
        fraction = batch.first.fraction
        self.optimiser.average(batch.team, len(batch.steps))
        self.optimiser.step(self.schedule.rate * _LAST_RATE**fraction, 0, 0)
        size = plane_size(self.model.rig.cameras[0], sum(fraction >= each for each in self.schedule.doublings))
        if self._may_grow and size > self.model.logits.shape[2:4]:
            self._grow(size, batch.team)

    def _grow(self, size: tuple[int, int], team: Team) -> None:
        logits = self.model.logits
        try:
            with team.together():
                larger = functional.interpolate(logits.flatten(0, 1).permute(0, 3, 1, 2), size, mode="bilinear")
                self.model.hold(larger.permute(0, 2, 3, 1).unflatten(0, logits.shape[:2]))
                self.optimiser.adopt()
        except MemoryError:
            self.model.hold(logits)
            self.optimiser.adopt()
            self._may_grow = False
            progress.note(f"Memory ran out, so the planes stay {logits.shape[3]} texels wide.")

    def make_room(self, team: Team) -> str:
        if self._rays <= _FEWEST_RAYS:
            raise MemoryError
        self.data.photos.release()
        self.optimiser.forget()
        self._rays //= 2
        return f"Going on with at most {self._rays:,} rays a step."


class _Roughness(torch.autograd.Function):
    """The mean squared step between neighbours down and across [H, W, C]. Autograd would keep far more."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        slopes = torch.zeros_like(values)
        for axis in (0, 1):
            steps, count = values.diff(dim=axis), values.shape[axis] - 1
            slopes.narrow(axis, 1, count).add_(steps)
            slopes.narrow(axis, 0, count).sub_(steps)
        ctx.save_for_backward(slopes)
        return slopes.flatten() @ values.flatten() / values.numel()

    @staticmethod
    def backward(ctx: Any, d_mean: Tensor) -> Tensor:
        (slopes,) = ctx.saved_tensors
        return slopes.mul_(2 * d_mean / slopes.numel())


def plane_size(full: Camera, doublings: int) -> tuple[int, int]:
    """The height and width after so many."""
    camera = full.scaled(0.5 ** (HALVINGS - doublings))
    return camera.height, camera.width
