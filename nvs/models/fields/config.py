"""How any field is trained."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch

from nvs.models.method import Batch, Step

_FIRST_HORIZON = 0.1
_GPU_EFFORT = 4  # times the CPU's: with less, a GPU would wait for its host


@runtime_checkable
class Annealed(Protocol):
    """A part that changes as training goes on. What that does to pictures must be among its tensors."""

    def anneal(self, fraction: float) -> None: ...


@dataclass(frozen=True)
class FieldConfig:
    """Times are fractions of the budget."""

    rays: int | None = None  # in a step; if None, see the next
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
    # Shares of the pixels that are means over squares of 2, 4 and 8, to teach damped levels the look from afar.
    squares: tuple[float, float, float] = (0.05, 0.02, 0.01)
    unfolded_by: float = 0.0  # until then, later moments of a scene that moves are still being let in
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

    def horizon(self, step: Step) -> float:
        """The last moment that is trained on. Motion that is followed from its start need never be searched for."""
        if step.fraction >= self.unfolded_by:
            return 1.0
        return _FIRST_HORIZON + (1 - _FIRST_HORIZON) * step.fraction / self.unfolded_by

    def rays_after(self, step: Step, effort_of_a_ray: float, device: torch.device) -> float:
        effort = self.effort * min(4.0, (1 + 3 * step.number / self.effort_doubles_after) ** 0.5)
        return self.rays or effort * (1 if device.type == "cpu" else _GPU_EFFORT) / effort_of_a_ray
