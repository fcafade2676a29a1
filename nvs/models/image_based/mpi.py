"""Multiplane images in training: each step matches one stack to a band of one photo.

The method `mpi`: a few multiplane images among the photos, fitted to them. (Mildenhall et al. 2019 blend such.)
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nvs import progress
from nvs.distributed import Communicator
from nvs.errors import NvsError
from nvs.geometry.camera import Camera
from nvs.geometry.paths import farthest_point_sample
from nvs.geometry.poses import nearest_rotation, rigid
from nvs.geometry.view_selection import pose_embedding
from nvs.kernels.field_layout import even_starts
from nvs.kernels.ops.compositing import distortion_loss
from nvs.kernels.selftest.fields import run_field_kernels
from nvs.models.default_budget import default_budget_seconds
from nvs.models.exposure import apply_gains, squared_radii
from nvs.models.image_based.multiplane_image import HALVINGS, MultiplaneModel, Passage
from nvs.models.image_based.rig import SceneExtent
from nvs.models.method import Batch, Method, Step, StepLoss, TrainingSet, Traits
from nvs.models.optimizer import Optimizer
from nvs.models.rays import generate_rays, image_plane_coords, pixel_grid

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


class MpiTrainer:
    def __init__(self, schedule: PlaneSchedule, data: TrainingSet, model: MultiplaneModel) -> None:
        self.schedule, self.data, self.model, self.optimizer = schedule, data, model, Optimizer(model)
        self._rays = schedule.rays * (1 if data.device.type == "cpu" else _GPU_EFFORT)
        self._may_grow = True
        self._focal = float(np.median([view.camera.fx for view in data.photos.views]))

    def state(self) -> dict[str, Tensor]:
        return self.model.tensors() | {"logits": self.model.logits, "moments": self.optimizer.moments["encoding"]}

    def summary(self) -> dict[str, int]:
        return {"stacks": len(self.model.nearness), "texels": self.model.logits.numel() // 4}

    @property
    def _scale(self) -> float:
        """Of the photos, to suit the texels."""
        full = self.model.rig.cameras[0]
        return min(1.0, full.fx * self.model.logits.shape[3] / full.width / self._focal)

    def prepare(self, batch: Batch) -> None:
        for _, view in batch.upcoming:
            self.data.photos.prefetch(view, self._scale)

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
        rays = generate_rays(pose[..., None], image_plane_coords(camera, x, y), torch.zeros_like(x))
        passage = self.model.pass_through(stack, rays)
        colour, wanted = passage.planes[:3], photo.pixels[:, rows].flatten(1) / 255
        if step.appearance is not None:
            radii = squared_radii(camera, x.device)[rows].flatten()
            colour = apply_gains(colour, step.appearance.gains(torch.full((1,), step.view, device=x.device), radii))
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
        roughness = _SmoothnessLoss.apply(passage.logits.view(-1, width, planes * 4))
        return self.schedule.distortion * spread + self.schedule.roughness * roughness

    def apply_gradients(self, batch: Batch) -> None:
        fraction = batch.first.fraction
        self.optimizer.all_reduce_grads(batch.comm, len(batch.steps))
        self.optimizer.step(self.schedule.rate * _LAST_RATE**fraction, 0, 0)
        size = plane_size(self.model.rig.cameras[0], sum(fraction >= each for each in self.schedule.doublings))
        if self._may_grow and size > self.model.logits.shape[2:4]:
            self._grow(size, batch.comm)

    def _grow(self, size: tuple[int, int], comm: Communicator) -> None:
        logits = self.model.logits
        try:
            with comm.sharing_oom():
                larger = functional.interpolate(logits.flatten(0, 1).permute(0, 3, 1, 2), size, mode="bilinear")
                self.model.hold(larger.permute(0, 2, 3, 1).unflatten(0, logits.shape[:2]))
                self.optimizer.adopt()
        except MemoryError:
            self.model.hold(logits)
            self.optimizer.adopt()
            self._may_grow = False
            progress.note(f"Memory ran out, so the planes stay {logits.shape[3]} texels wide.")

    def recover_from_oom(self, comm: Communicator) -> str:
        if self._rays <= _FEWEST_RAYS:
            raise MemoryError
        self.data.photos.release()
        self.optimizer.zero_grad()
        self._rays //= 2
        return f"Going on with at most {self._rays:,} rays a step."


class _SmoothnessLoss(torch.autograd.Function):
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


_GPU_TEXELS = 3  # times as many; a checkpoint takes 56 bytes for each
_PHOTOS_A_STACK = 4  # at least
_MARGIN = 1.35  # how many times as wide as a photo a stack is


@dataclass(frozen=True)
class Mpi(PlaneSchedule, Method):
    name: ClassVar[str] = "mpi"
    purpose: ClassVar[str] = "stacks of see-through planes; for photos that face one way (Zhou et al. 2018)"
    traits: ClassVar[Traits] = Traits()

    planes: int = 32
    texels: int = 12_000_000  # of all planes together, at most
    reach: float = 0.15  # from a stack to its farthest photo, in about radians
    most_stacks: int = 12

    def for_surfaces(self) -> NoReturn:
        raise NvsError(
            "mpi's planes lie at fixed depths, so there is no surface for --surface to refine. Leave it out."
        )

    def default_seconds(self, data: TrainingSet) -> float:
        return default_budget_seconds(data, 0.05)

    def start(self, data: TrainingSet, seed: int, parent: dict[str, Tensor] | None) -> MpiTrainer:
        run_field_kernels(data.device)
        return MpiTrainer(self, data, self._foggy(data, seed) if parent is None else self.load(parent))

    def resume(self, data: TrainingSet, state: dict[str, Tensor]) -> MpiTrainer:
        run_field_kernels(data.device)
        trainer = MpiTrainer(self, data, self.load(state))
        trainer.optimizer.moments["encoding"] = state["moments"]
        return trainer

    def load(self, tensors: dict[str, Tensor]) -> MultiplaneModel:
        return MultiplaneModel.from_tensors(tensors)

    def _foggy(self, data: TrainingSet, seed: int) -> MultiplaneModel:
        """Grey, with every plane stopping an equal share of the light."""
        extent = SceneExtent.of(data, seed)
        photos, poses = extent.photos.cameras, np.array([each.pose for each in extent.photos.cameras])
        centres = self._centres(poses, extent.photos.depth)
        focal = float(np.median([each.fx for each in photos]))
        spans = np.median([(each.width / each.fx, each.height / each.fy) for each in photos], 0)
        width, height = (_MARGIN * focal * spans).tolist()
        texels = self.texels * (1 if data.device.type == "cpu" else _GPU_TEXELS) / (self.planes * len(centres))
        full = Camera(round(width), round(height), focal, focal, round(width) / 2, round(height) / 2, centres[0])
        cameras = [full.scaled(min(1, (texels / (width * height)) ** 0.5)).at(pose) for pose in centres]
        nearness = np.array([np.linspace(*extent.nearness_range(camera)[::-1], self.planes) for camera in cameras])
        logits = torch.zeros(len(cameras), self.planes, *plane_size(cameras[0], 0), 4, device=data.device)
        logits[..., 3] = torch.logit(1 / torch.arange(self.planes, 0, -1, device=data.device), 0.01)[:, None, None]
        return MultiplaneModel(replace(extent.photos, cameras=cameras), logits.new_tensor(nearness), logits)

    def _centres(self, poses: np.ndarray, depth: float) -> np.ndarray:
        """[stacks, 4, 4]: the means of as few groups of the `poses` [N, 4, 4] as keep all within reach."""
        spots = pose_embedding(poses, depth)
        for count in range(1, max(1, min(self.most_stacks, len(poses) // _PHOTOS_A_STACK)) + 1):
            means = spots[farthest_point_sample(poses, depth, count)]
            for _ in range(10):
                gaps = np.linalg.norm(spots[:, None] - means, axis=2)
                groups = [gaps.argmin(1) == group for group in np.unique(gaps.argmin(1))]
                means = np.array([spots[group].mean(0) for group in groups])
            if gaps.min(1).max() < self.reach:
                break
        if gaps.min(1).max() > 3 * self.reach:
            progress.note("These photos look in many directions, and mpi suits those that face one way. Try splat.")
        return np.array(
            [rigid(nearest_rotation(poses[group, :3, :3].mean(0)), poses[group, :3, 3].mean(0)) for group in groups]
        )
