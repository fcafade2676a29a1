"""A field in training."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nvs.kernels.adam import sparse_adam_step
from nvs.models.fields.model import FieldModel
from nvs.models.fields.pixels import PixelPool
from nvs.models.fields.rays import rays_through
from nvs.models.learning import Step, StepLoss, TrainingSet

_FEWEST_RAYS = 256
_MOST_RAYS = 1 << 17


@dataclass(frozen=True)
class Schedule:
    """How any field is trained. Times are fractions of the budget."""

    effort: int = 1 << 16  # of a step, in samples: it has as many rays as cost that much
    effort_growth: float = 1.0
    rate: float = 0.02
    head_rate: float = 0.005
    warm_up_steps: int = 20
    cooling_from: float = 0.4
    decay: float = 0.0  # of the encodings' entries, for each unit of the rate
    huber: float = 0.1

    def pace(self, step: Step) -> float:
        cooled = max(0.0, step.fraction - self.cooling_from) / (1 - self.cooling_from)
        return min(1.0, (step.number + 1) / self.warm_up_steps) * (1 - 0.98 * cooled)


class FieldLearner:
    def __init__(self, schedule: Schedule, data: TrainingSet, model: FieldModel, pool: PixelPool) -> None:
        self.schedule, self.data, self.model, self.pool = schedule, data, model, pool
        self.rays = _FEWEST_RAYS
        self.samples = 0  # in the latest step
        self.moments = {name: values.new_zeros(2, *values.shape) for name, values in model.named_parameters()}
        for values in model.parameters():
            values.grad = torch.zeros_like(values)
        poses = [torch.from_numpy(view.camera.pose) for view in data.photos.views]
        self._poses = torch.stack(poses).to(data.device, torch.float32)

    @classmethod
    def from_state(
        cls, schedule: Schedule, data: TrainingSet, model: FieldModel, state: dict[str, Tensor]
    ) -> "FieldLearner":
        rays, samples, *pool = state["counts"].tolist()
        learner = cls(schedule, data, model, PixelPool(data.photos, *pool))
        learner.rays, learner.samples = rays, samples
        learner.moments = {name: state[f"moments.{name}"] for name in learner.moments}
        return learner

    def state(self) -> dict[str, Tensor]:
        counts = torch.tensor([self.rays, self.samples, *self.pool.state()], device="cpu")
        return (
            self.model.tensors() | {f"moments.{name}": both for name, both in self.moments.items()} | {"counts": counts}
        )

    def summary(self) -> dict[str, int]:
        return {"rays a step": self.rays, "samples a step": self.samples}

    def loss(self, step: Step) -> StepLoss:
        pixels = self.pool.deal(self.rays)
        poses = (self._poses if step.poses is None else step.poses).index_select(0, pixels.views)
        rays = self.model.stage.enter(rays_through(poses.permute(1, 2, 0).contiguous(), pixels.slopes, pixels.spreads))
        generator = torch.Generator(poses.device).manual_seed(int(step.random.integers(2**62)))
        noise = torch.rand(4, len(rays), generator=generator, device=poses.device)
        trace = self.model.trace(rays, noise[3])

        colour = trace.colour
        if step.appearance is not None:
            colour = colour * step.appearance.gains(pixels.views, pixels.squared_radii)
        # Only true emptiness and solidity match every background.
        errors = (colour - pixels.colour + (pixels.alpha - trace.alpha) * noise[:3]) * pixels.kept
        squared = errors.square()
        mismatch = (squared + self.schedule.huber**2).sqrt().mean() * (2 * self.schedule.huber)
        total = mismatch - 2 * self.schedule.huber**2 + trace.sampling.penalty(trace.weights) / len(rays)

        effort = self.schedule.effort * self.schedule.effort_growth**step.fraction
        affordable = min(len(rays) * effort / max(trace.sampling.effort, 1), 2 * len(rays), _MOST_RAYS)
        self.rays, self.samples = max(_FEWEST_RAYS, int(affordable)), len(trace.weights)
        return StepLoss(total, squared.detach().mean())

    def advance(self, step: Step) -> None:
        schedule, pace = self.schedule, self.schedule.pace(step)
        for name, values in self.model.named_parameters():
            assert values.grad is not None
            rate, decay = (schedule.rate, schedule.decay) if ".encoding." in name else (schedule.head_rate, 0.0)
            first, second = self.moments[name]
            sparse_adam_step(values, values.grad, first, second, rate * pace, decay)
        self.model.sampler.advance(step, self.model.density)
