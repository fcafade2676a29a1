"""A field in training."""

from dataclasses import replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from nvs import progress
from nvs.distributed import Communicator
from nvs.kernels.ops.compositing import ray_sums
from nvs.models.exposure import apply_gains
from nvs.models.fields.config import Annealed, FieldConfig
from nvs.models.fields.deformation import MovingField
from nvs.models.fields.encodings.growing_grid import GrowingGrid
from nvs.models.fields.model import FieldModel, Trace
from nvs.models.fields.networks import FusedMlp
from nvs.models.fields.pixel_pool import PixelBatch, PixelPool
from nvs.models.fields.surface_losses import surface_losses
from nvs.models.method import Batch, Step, StepLoss, TrainingSet
from nvs.models.multiview_ncc import MultiviewNcc
from nvs.models.optimizer import Optimizer
from nvs.models.rays import generate_rays

_FEWEST_RAYS = 256
_MOST_RAYS = 1 << 17
_GUIDE_WIDTH = 0.05  # of a sparse point's distance
_GUIDE_DOUBT = 0.05  # bounds what a wrong point can cost


class FieldTrainer:
    def __init__(self, schedule: FieldConfig, data: TrainingSet, model: FieldModel, pool: PixelPool) -> None:
        self.schedule, self.data, self.model, self.pool = schedule, data, model, pool
        self.optimizer, self._grids = Optimizer(model), list(model.grids().values())
        self._annealed = [part for part in model.modules() if isinstance(part, Annealed)]
        for head in model.modules():
            if isinstance(head, FusedMlp):
                head.warm_up()
        self.num_rays = _FEWEST_RAYS  # of the next step
        self.samples = 0  # of the latest
        self._first = 0  # the number of the batch's first step
        self._effort = 0  # spent by this rank in the batch
        self._most_rays, self._may_grow = _MOST_RAYS, True  # until memory runs out
        poses = [torch.from_numpy(view.camera.pose) for view in data.photos.views]
        self._poses = torch.stack(poses).to(data.device, torch.float32)
        self._moments = self._poses.new_tensor([model.scene.moment(view.time) for view in data.photos.views])

    def restored(self, state: dict[str, Tensor]) -> Self:
        """The model and the pool are to be made from the `state` too."""
        self.num_rays, self.samples = state["counts"].tolist()
        self.optimizer.moments = {name: state[f"moments.{name}"] for name in self.optimizer.moments}
        return self

    @cached_property
    def _stereo(self) -> MultiviewNcc:
        return MultiviewNcc(self.data)

    def state(self) -> dict[str, Tensor]:
        moments = {f"moments.{name}": both for name, both in self.optimizer.moments.items()}
        counts, pool = (torch.tensor(each, device="cpu") for each in ([self.num_rays, self.samples], self.pool.state()))
        return self.model.tensors() | moments | {"counts": counts, "pool": pool}

    def summary(self) -> dict[str, int]:
        return {"rays a step": self.num_rays, "samples a step": self.samples}

    def prepare(self, batch: Batch) -> None:
        self._first, self._effort = batch.first.number, 0
        for part in self._annealed:
            part.anneal(batch.first.fraction)
        if isinstance(self.model, MovingField):
            self.model.horizon.clamp_(min=self.schedule.horizon(batch.first))
        self.model.sampler.prepare(batch, self.model.density)
        self.pool.deal(self.num_rays, len(batch.steps), [step.number - self._first for step in batch.local_steps])
        if self.schedule.stereo_weight:
            self._stereo.prefetch(batch.upcoming)

    def loss(self, step: Step) -> StepLoss:
        schedule, model = self.schedule, self.model
        pixels = self.pool.pixels(step.number - self._first)
        if isinstance(model, MovingField) and schedule.horizon(step) < 1:
            taken = self._moments.index_select(0, pixels.views)
            pixels = pixels.only((taken <= taken.min().clamp(min=model.horizon)).nonzero()[:, 0])
        poses = (self._poses if step.poses is None else step.poses).index_select(0, pixels.views)
        num_rays = generate_rays(
            poses.permute(1, 2, 0).contiguous(), pixels.slopes, pixels.pixel_angles * schedule.blur(step)
        )
        generator = torch.Generator(poses.device).manual_seed(int(step.random.integers(2**62)))
        noise = torch.rand(4, len(num_rays), generator=generator, device=poses.device)
        moments = self._moments.index_select(0, pixels.views) if isinstance(model, MovingField) else None
        num_rays = replace(model.box.normalize_rays(num_rays), dice=generator, views=pixels.views, moments=moments)
        trace = model.trace(num_rays, noise[3])

        # Over a random background, only true emptiness and solidity match every colour. Without alpha the randomness
        # comes in slowly, or fog before the cameras would be the quickest way to comply.
        background = noise[:3] if self.data.has_alpha else 0.5 + (noise[:3] - 0.5) * step.fraction
        wanted = pixels.colour + (1 - pixels.alpha) * background

        def as_photographed(colour: Tensor, alpha: Tensor) -> Tensor:
            if step.appearance is not None:
                colour = apply_gains(colour, step.appearance.gains(pixels.views, pixels.squared_radii))
            return colour + (1 - alpha) * background

        shown = as_photographed(trace.colour, trace.alpha)
        total = model.judge(shown, wanted, pixels) + trace.sampling.penalty(trace.weights) / len(num_rays)
        for weight, draft in trace.sampling.drafts:
            total = total + weight * model.judge(as_photographed(draft[:3], draft[3]), wanted, pixels)
        total = total + model.density.penalty(num_rays, trace.sampling.samples, trace.weights)
        total = sum((grid.penalty(generator) for grid in self._grids), total)
        if schedule.guidance and (guided := min(self.pool.guides_left, 1 - step.fraction / schedule.guided_until)) > 0:
            total = total + schedule.guidance * guided * self._straying(pixels, trace)
        if (schedule.normal_weight or schedule.stereo_weight) and step.fraction >= schedule.surface_from:
            photo, time = self.data.photos.get(step.view), self.data.photos.views[step.view].time
            inconsistency, mismatch = surface_losses(model, self._stereo, step, photo, time)
            total = total + schedule.normal_weight * inconsistency + schedule.stereo_weight * mismatch

        squared = (shown.detach() - wanted).square().mean(0) * pixels.kept
        self._effort, self.samples = self._effort + trace.sampling.effort, len(trace.weights)
        return StepLoss(total, squared.mean() / pixels.kept.mean().clamp(min=1e-6), (pixels.views, squared))

    def apply_gradients(self, batch: Batch) -> None:
        """One step of Adam for the whole batch: every step's rays come from all over the scene anyway."""
        schedule, pace, steps = self.schedule, self.schedule.pace(batch), len(batch.steps)
        spent = max(batch.comm.sum_scalars(self._effort)[0] / steps, 1)
        self.optimizer.all_reduce_grads(batch.comm, steps)
        self.optimizer.step(schedule.rate * pace, schedule.head_rate * pace, schedule.decay)
        wanted = schedule.rays_after(batch.first, spent / self.pool.hand, self.data.device)
        self.num_rays = max(_FEWEST_RAYS, int(min(wanted, 2 * self.pool.hand, self._most_rays)))
        for grid in self._grids:
            if self._may_grow and grid.is_due(batch.first.fraction):
                self._grow(grid, batch.comm)

    def _grow(self, grid: GrowingGrid, comm: Communicator) -> None:
        comm.broadcast(*grid.parameters())  # unlike processors could prune differently
        earlier = grid.state_dict()
        try:
            with comm.sharing_oom():
                grid.grow()
                self.optimizer.adopt()
        except MemoryError:
            grid.go_back(earlier)
            self.optimizer.adopt()
            self._may_grow = False
            progress.note(f"Memory ran out, so the grid stays at {grid.cells} cells a side.")

    def recover_from_oom(self, comm: Communicator) -> str:
        if self.num_rays <= _FEWEST_RAYS:
            raise MemoryError
        self.data.photos.release()
        self.optimizer.zero_grad()
        self.num_rays = self._most_rays = max(_FEWEST_RAYS, self.num_rays // 2)
        return f"Going on with at most {self.num_rays:,} rays a step."

    def _straying(self, pixels: PixelBatch, trace: Trace) -> Tensor:
        """How unlikely the rays are to end at the sparse points that their pixels show."""
        samples = trace.sampling.samples
        wanted = samples.spread(pixels.guides / self.model.box.radius)
        misses = (samples.distances - wanted) / (_GUIDE_WIDTH * wanted + samples.lengths)
        nearness = (-misses.square().clamp(max=20)).exp()
        found = ray_sums(trace.weights, nearness.view(-1, 1), trace.sampling.starts)[:, 0]
        return (-((found + _GUIDE_DOUBT) / (1 + _GUIDE_DOUBT)).log() * (pixels.guides > 0) * pixels.kept).mean()
