"""This trainer serves every field: it draws rays from all photos, sums the named losses and takes a step."""

from dataclasses import replace
from functools import cached_property, partial, reduce

import torch
from torch import Tensor

from nvs import progress
from nvs.distributed import Communicator
from nvs.models.exposure import apply_gains
from nvs.models.fields.config import MAX_RAYS, MIN_RAYS, FieldConfig
from nvs.models.fields.encodings.growing_grid import GrowingGrid
from nvs.models.fields.losses import depth_loss, surface_losses
from nvs.models.fields.model import FieldModel
from nvs.models.fields.networks import FusedMlp
from nvs.models.fields.pixel_pool import PixelBatch, PixelPool
from nvs.models.method import Batch, Step, StepLoss, TrainingSet
from nvs.models.multiview_ncc import MultiviewNcc
from nvs.models.oom import halve_rays, try_to_grow
from nvs.models.optimizer import Optimizer
from nvs.models.rays import Rays, generate_rays


class FieldTrainer:
    def __init__(self, config: FieldConfig, data: TrainingSet, model: FieldModel, pool: PixelPool) -> None:
        self.config, self.data, self.model, self.pool = config, data, model, pool
        self.optimizer, self._grids = Optimizer(model, config.param_groups(model)), list(model.grids().values())
        for module in model.modules():
            if isinstance(module, FusedMlp):
                module.warm_up()
        self.num_rays = MIN_RAYS  # of the next step
        self.num_samples = 0  # of the latest step
        self._first_step = 0  # of the batch
        self._cost = 0  # in samples, of this rank's steps in the batch
        self._max_rays, self._rays_per_pass, self._may_grow = MAX_RAYS, MAX_RAYS, True  # until memory runs out
        poses = [torch.from_numpy(view.camera.pose) for view in data.photos.views]
        self._poses = torch.stack(poses).to(data.device, torch.float32)

    @cached_property
    def _ncc(self) -> MultiviewNcc:
        return MultiviewNcc(self.data)

    def state(self) -> dict[str, Tensor]:
        moments = {f"moments.{name}": both for name, both in self.optimizer.moments.items()}
        counts = torch.tensor([self.num_rays, self.num_samples], device="cpu")
        return self.model.tensors() | moments | {"counts": counts, "pool": self.pool.state()}

    def load_state(self, state: dict[str, Tensor]) -> None:
        """Restore all but the model and the pool, which the caller makes from the same `state`."""
        self.num_rays, self.num_samples = state["counts"].tolist()
        self.optimizer.moments = {name: state[f"moments.{name}"] for name in self.optimizer.moments}

    def summary(self) -> dict[str, int]:
        return {"rays a step": self.num_rays, "samples a step": self.num_samples}

    def prepare(self, batch: Batch) -> None:
        self._first_step, self._cost = batch.first.number, 0
        self.model.anneal(batch.first.fraction)
        self.model.sampler.prepare(batch, self.model.density)
        local_slots = [step.number - self._first_step for step in batch.local_steps]
        self.pool.next_batch(self.num_rays, len(batch.steps), local_slots)
        if self.config.ncc_weight:
            self._ncc.prefetch(batch.upcoming)

    def loss(self, step: Step) -> StepLoss:
        """If the rays take several passes, the gradients of all but the last are accumulated here."""
        pixels, generator = self._pixels(step), self._generator(step)
        count, terms, errors = len(pixels.views), dict[str, Tensor](), []
        passes = -(-count // self._rays_per_pass)
        self.num_samples = 0
        for number in range(passes):
            part = pixels.select(slice(count * number // passes, count * (number + 1) // passes))
            own, squared = self._ray_losses(step, part, generator)
            if passes > 1:
                own = {name: term * (len(part.views) / count) for name, term in own.items()}
            if number < passes - 1:
                reduce(torch.add, own.values()).backward()
                own = {name: term.detach() for name, term in own.items()}
            terms |= {name: terms[name] + term if name in terms else term for name, term in own.items()}
            errors.append(squared)
        for grid in self._grids:
            terms |= grid.losses(generator)
        terms |= self._surface_losses(step)
        squared = torch.cat(errors)
        return StepLoss.from_terms(terms, squared.mean() / pixels.mask.mean().clamp(min=1e-6), (pixels.views, squared))

    def _ray_losses(
        self, step: Step, pixels: PixelBatch, generator: torch.Generator
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Return the terms that are means over the rays, and each ray's squared error [R]."""
        model, rays = self.model, self._rays(step, pixels, generator)
        noise = torch.rand(4, len(rays), generator=generator, device=self.data.device)
        trace = model.trace(rays, noise[3])
        background = 0.5 + (noise[:3] - 0.5) * self._background_randomness(step)
        target, sampling = pixels.color + (1 - pixels.alpha) * background, trace.sampling

        def as_photographed(color: Tensor, alpha: Tensor) -> Tensor:
            if step.exposure is not None:
                color = apply_gains(color, step.exposure.gains(pixels.views, pixels.squared_radii))
            return color + (1 - alpha) * background

        rendered = as_photographed(trace.color, trace.alpha)
        terms = {"color": model.color_loss(rendered, target, pixels)} | sampling.losses(trace.weights)
        if sampling.coarse is not None:
            weight, rgba = sampling.coarse
            terms["coarse_color"] = weight * model.color_loss(as_photographed(rgba[:3], rgba[3]), target, pixels)
        terms |= model.density.losses(rays, sampling.samples, trace.weights)
        if weight := self._depth_weight(step):
            depth = pixels.sparse_depth / model.box.radius
            terms["depth"] = weight * depth_loss(trace.weights, sampling.samples, sampling.starts, depth, pixels.mask)
        self._cost, self.num_samples = self._cost + sampling.cost, self.num_samples + len(trace.weights)
        return terms, (rendered.detach() - target).square().mean(0) * pixels.mask

    def _generator(self, step: Step) -> torch.Generator:
        return torch.Generator(self.data.device).manual_seed(int(step.rng.integers(2**62)))

    def _pixels(self, step: Step) -> PixelBatch:
        return self.pool.pixels(step.number - self._first_step)

    def _rays(self, step: Step, pixels: PixelBatch, generator: torch.Generator) -> Rays:
        poses = (self._poses if step.poses is None else step.poses).index_select(0, pixels.views).permute(1, 2, 0)
        rays = generate_rays(poses.contiguous(), pixels.coords, pixels.pixel_angles * self.config.blur(step))
        return replace(self.model.box.normalize_rays(rays), generator=generator, views=pixels.views)

    def _background_randomness(self, step: Step) -> float:
        """Over a random background, only truly empty or opaque rays match every colour.

        Without alpha the randomness comes in slowly, or fog before the cameras would be the quickest way to comply.
        """
        return 1.0 if self.data.has_alpha else step.fraction

    def _depth_weight(self, step: Step) -> float:
        fade = min(self.pool.sparse_depth_left, 1 - step.fraction / self.config.depth_until)
        return self.config.depth_weight * max(fade, 0.0)

    def _surface_losses(self, step: Step) -> dict[str, Tensor]:
        config = self.config
        if not (config.normal_weight or config.ncc_weight) or step.fraction < config.geometry_loss_from:
            return {}
        photo, time = self.data.photos.get(step.view), self.data.photos.views[step.view].time
        normal, ncc = surface_losses(self.model, self._ncc, step, photo, time)
        return {"normal_consistency": config.normal_weight * normal, "multiview_ncc": config.ncc_weight * ncc}

    def apply_gradients(self, batch: Batch) -> None:
        """Step the optimizer once for the whole batch, since every step's rays come from all over the scene anyway."""
        steps, rays = len(batch.steps), self.pool.batch_size
        cost = max(batch.comm.sum_scalars(self._cost)[0] / steps, 1)
        self.optimizer.all_reduce_grads(batch.comm, steps)
        self.optimizer.step(self.config.lr_scale(batch))
        wanted = self.config.rays_after(batch.first, cost / rays, self.data.device)
        self.num_rays = max(MIN_RAYS, int(min(wanted, 2 * rays, self._max_rays)))
        for grid in self._grids:
            if self._may_grow and grid.is_due(batch.first.fraction):
                self._grow(grid, batch.comm)

    def _grow(self, grid: GrowingGrid, comm: Communicator) -> None:
        comm.broadcast(*grid.parameters())  # Different processors could otherwise prune differently.
        self._may_grow = try_to_grow(grid.grow, partial(grid.restore, grid.state_dict()), self.optimizer, comm)
        if not self._may_grow:
            progress.note(f"Memory ran out, so the grid stays at {grid.cells} cells a side.")

    @property
    def _accumulates(self) -> bool:
        """A fixed number of rays is a part of the method's recipe, so a lack of memory does not change it."""
        return self.config.num_rays is not None

    def recover_from_oom(self, comm: Communicator) -> str:
        rays, sentence = halve_rays(min(self.num_rays, self._rays_per_pass), MIN_RAYS, self.optimizer, self.data)
        if self._accumulates:
            self._rays_per_pass = rays
            return f"Going on with the same steps, accumulating their gradients over passes of at most {rays:,} rays."
        self.num_rays = self._max_rays = rays
        return sentence
