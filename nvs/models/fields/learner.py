"""A field in training."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from nvs.kernels.compositing import ray_sums
from nvs.models.fields.model import FieldModel, Trace
from nvs.models.fields.optimiser import Optimiser
from nvs.models.fields.pixels import PixelPool, Pixels
from nvs.models.fields.rays import rays_through
from nvs.models.fields.surface import surface_losses
from nvs.models.learning import Batch, Step, StepLoss, TrainingSet
from nvs.models.looks import exposed
from nvs.models.stereo import Stereo

_FEWEST_RAYS = 256
_MOST_RAYS = 1 << 17
_GPU_EFFORT = 4  # times the CPU's: with less, a GPU would wait for its host
_GUIDE_WIDTH = 0.05  # of a sparse point's distance
_GUIDE_DOUBT = 0.05  # bounds what a wrong point can cost


@dataclass(frozen=True)
class Schedule:
    """How any field is trained. Times are fractions of the budget."""

    effort: int = 1 << 16  # a step has as many rays as cost this many samples
    effort_doubles_after: int = 1500  # steps; it goes on growing with their root, since large steps waste less
    rate: float = 0.02  # of the encodings
    head_rate: float = 0.005
    warm_up_steps: int = 20
    cooling_from: float = 0.4
    decay: float = 0.0  # of the encodings' entries, for each unit of the rate
    first_blur: float = 4.0  # footprints start this many times too wide, so that the coarse levels settle first
    sharp_from: float = 0.15
    patience_for_poses: float = 2.0  # both of those grow by this while poses are fitted, which need the coarse view
    guidance: float = 0.03  # the pull of the sparse points on the depth
    guided_until: float = 0.5
    soft_error: float = 0.5  # the loss is squared below this, and linear above
    normal_weight: float = 0.0  # this and the next: see surface_losses
    stereo_weight: float = 0.0
    surface_from: float = 0.15

    def pace(self, batch: Batch) -> float:
        cooled = max(0.0, batch.first.fraction - self.cooling_from) / (1 - self.cooling_from)
        return min(1.0, (batch.number + 1) / self.warm_up_steps) * (1 - 0.98 * cooled)

    def blur(self, step: Step) -> float:
        factor = 1.0 if step.poses is None else self.patience_for_poses
        return (factor * self.first_blur) ** max(0.0, 1 - step.fraction / (factor * self.sharp_from))

    def effort_at(self, step: Step) -> float:
        return self.effort * min(4.0, (1 + 3 * step.number / self.effort_doubles_after) ** 0.5)


class FieldLearner:
    def __init__(self, schedule: Schedule, data: TrainingSet, model: FieldModel, pool: PixelPool) -> None:
        self.schedule, self.data, self.model, self.pool = schedule, data, model, pool
        self.optimiser = Optimiser(model)
        self.rays = _FEWEST_RAYS  # of the next step
        self.samples = 0  # of the latest
        self._first = 0  # the number of the batch's first step
        self._effort = 0  # spent by this rank in the batch
        self._most_rays = _MOST_RAYS
        poses = [torch.from_numpy(view.camera.pose) for view in data.photos.views]
        self._poses = torch.stack(poses).to(data.device, torch.float32)

    @classmethod
    def from_state(
        cls, schedule: Schedule, data: TrainingSet, model: FieldModel, state: dict[str, Tensor]
    ) -> "FieldLearner":
        rays, samples, *pool = state["counts"].tolist()
        learner = cls(schedule, data, model, PixelPool(data, *pool))
        learner.rays, learner.samples = rays, samples
        learner.optimiser.moments = {name: state[f"moments.{name}"] for name in learner.optimiser.moments}
        return learner

    @cached_property
    def _stereo(self) -> Stereo:
        return Stereo(self.data)

    def state(self) -> dict[str, Tensor]:
        moments = {f"moments.{name}": both for name, both in self.optimiser.moments.items()}
        counts = torch.tensor([self.rays, self.samples, *self.pool.state()], device="cpu")
        return self.model.tensors() | moments | {"counts": counts}

    def summary(self) -> dict[str, int]:
        return {"rays a step": self.rays, "samples a step": self.samples}

    def prepare(self, batch: Batch) -> None:
        self._first, self._effort = batch.first.number, 0
        self.model.sampler.prepare(batch, self.model.density)
        self.pool.deal(self.rays)
        for number, view in batch.coming if self.schedule.stereo_weight else ():
            for index in [view, *self._stereo.neighbours(number, view)]:
                self.data.photos.expect(index)

    def loss(self, step: Step) -> StepLoss:
        schedule, model = self.schedule, self.model
        pixels = self.pool.pixels(step.number - self._first)
        poses = (self._poses if step.poses is None else step.poses).index_select(0, pixels.views)
        rays = rays_through(poses.permute(1, 2, 0).contiguous(), pixels.slopes, pixels.spreads * schedule.blur(step))
        generator = torch.Generator(poses.device).manual_seed(int(step.random.integers(2**62)))
        noise = torch.rand(4, len(rays), generator=generator, device=poses.device)
        trace = model.trace(model.stage.enter(rays), noise[3])

        squared = self._errors(step, pixels, trace, noise[:3]).square()
        soft = schedule.soft_error
        total = 2 * soft * ((squared + soft**2).sqrt().mean() - soft)
        total = total + trace.sampling.penalty(trace.weights) / len(rays)
        if (guided := min(self.pool.guides_left, 1 - step.fraction / schedule.guided_until)) > 0:
            total = total + schedule.guidance * guided * self._straying(pixels, trace)
        if (schedule.normal_weight or schedule.stereo_weight) and step.fraction >= schedule.surface_from:
            inconsistency, mismatch = surface_losses(model, self._stereo, step, self.data.photos.get(step.view))
            total = total + schedule.normal_weight * inconsistency + schedule.stereo_weight * mismatch

        self._effort, self.samples = self._effort + trace.sampling.effort, len(trace.weights)
        return StepLoss(total, squared.detach().mean() / pixels.kept.mean().clamp(min=1e-6))

    def advance(self, batch: Batch) -> None:
        """One step of Adam for the whole batch: every step's rays come from all over the scene anyway."""
        schedule, pace, steps = self.schedule, self.schedule.pace(batch), len(batch.steps)
        spent = max(batch.team.totals(self._effort)[0] / steps, 1)
        self.optimiser.average(batch.team, steps)
        self.optimiser.step(schedule.rate * pace, schedule.head_rate * pace, schedule.decay)
        effort = schedule.effort_at(batch.first) * (1 if self.data.device.type == "cpu" else _GPU_EFFORT)
        self.rays = max(_FEWEST_RAYS, int(min(self.pool.hand * min(effort / spent, 2), self._most_rays)))

    def make_room(self) -> str:
        if self.rays <= _FEWEST_RAYS:
            raise MemoryError
        self.data.photos.release()
        self.optimiser.forget()
        self.rays = self._most_rays = max(_FEWEST_RAYS, self.rays // 2)
        return f"Going on with at most {self.rays:,} rays a step."

    def _errors(self, step: Step, pixels: Pixels, trace: Trace, noise: Tensor) -> Tensor:
        """[3, R], over a random background: only true emptiness and solidity match every colour.

        Without alpha the randomness comes in slowly, or fog before the cameras would be the quickest way to comply.
        """
        colour = trace.colour
        if step.appearance is not None:
            colour = exposed(colour, step.appearance.gains(pixels.views, pixels.squared_radii))
        background = noise if self.data.has_alpha else 0.5 + (noise - 0.5) * step.fraction
        return (colour - pixels.colour + (pixels.alpha - trace.alpha) * background) * pixels.kept

    def _straying(self, pixels: Pixels, trace: Trace) -> Tensor:
        """How unlikely the rays are to end at the sparse points that their pixels show."""
        samples = trace.sampling.samples
        wanted = samples.spread(pixels.guides / self.model.stage.radius)
        misses = (samples.distances - wanted) / (_GUIDE_WIDTH * wanted + samples.lengths)
        nearness = (-misses.square().clamp(max=20)).exp()
        found = ray_sums(trace.weights, nearness.view(-1, 1), trace.sampling.starts)[:, 0]
        return (-((found + _GUIDE_DOUBT) / (1 + _GUIDE_DOUBT)).log() * (pixels.guides > 0) * pixels.kept).mean()
