"""The settings of splat training, and the schedules that follow from them.

How many splats the device has room to train.
"""

import math
from dataclasses import dataclass

from nvs.kernels.splat_layout import LearningRates, NormalConsistency
from nvs.models.method import Step, TrainingSet
from nvs.models.splats.model import MAX_SH_DEGREE
from nvs.resources import free_memory

_SHORT_RUN = 1000  # steps


@dataclass(frozen=True)
class SplatConfig:
    """Times are fractions of the budget."""

    ssim_weight: float = 0.2

    # Step sizes for a short run, which needs far larger ones than the published 30,000-step schedule.
    position_rate: float = 0.35  # over the root of the number of splats: about their spacing, seen from a camera
    scale_rate: float = 0.07
    rotation_rate: float = 0.025
    opacity_rate: float = 0.12
    colour_rate: float = 0.012
    harmonics_rate: float = 7e-4
    patience: float = 0.4  # a run n times as long moves its shapes n ** patience times as gently
    position_decay: float = 0.03  # what is left of that rate at the end
    cooling_from: float = 0.8  # from here the other rates fall, to a tenth

    quarter_size_until: float = 0.06
    half_size_until: float = 0.35
    full_degree_from: float = 0.2

    splat_density: float = 0.7  # the cap, over the root of (pixels in the capture x steps in the run)
    max_splats: int | None = None  # the cap, in place of that and of what memory allows
    growth_until: float = 0.7
    growth_rounds: int = 14
    growth_power: float = 1.3
    fading: float = 0.96  # of all opacities, in each round

    # Geometry. A step that renders depth and normals takes half as long again.
    smoothing_from: float = 0.35
    smoothing_every: int = 4  # steps
    normal_weight: float = 0.1  # of depth-normal consistency
    median_share: float = 0.6  # of the depth that the losses see; the rest is the mean, which reaches more splats
    stereo_weight: float = 0.0  # of multi-view consistency

    def smoothing(self, step: Step, fraction: float) -> NormalConsistency | None:
        if fraction < self.smoothing_from or not self.smoothing_every or step.number % self.smoothing_every:
            return None
        return NormalConsistency(self.normal_weight, self.median_share)

    def rates(self, step: Step, splats: int) -> LearningRates:
        gentle = min(1.0, (_SHORT_RUN / step.expected_steps) ** self.patience)
        cooled = 1 - 0.9 * max(0.0, step.fraction - self.cooling_from) / (1 - self.cooling_from)
        return LearningRates(
            position=self.position_rate / math.sqrt(max(splats, 1)) * gentle * self.position_decay**step.fraction,
            log_scale=self.scale_rate * gentle * cooled,
            quaternion=self.rotation_rate * gentle * cooled,
            opacity_logit=self.opacity_rate * gentle * cooled,
            color=self.colour_rate * cooled,
            harmonics=self.harmonics_rate * cooled,
        )

    def cap(self, data: TrainingSet, steps: float) -> int:
        """More splats repay their cost only when there is both detail to show and time to fit them."""
        return self.max_splats or int(self.splat_density * math.sqrt(data.useful_pixels(steps) * steps))

    def picture_scale(self, fraction: float) -> float:
        return 0.25 if fraction < self.quarter_size_until else 0.5 if fraction < self.half_size_until else 1.0

    def degree(self, fraction: float) -> int:
        return min(MAX_SH_DEGREE, int(MAX_SH_DEGREE * fraction / self.full_degree_from))


# At the peak; docs/scaling.md has the sums.
_BYTES_A_SPLAT = 1800
_BYTES_A_PIXEL = 200
_SHARE = 0.8  # of what is free
MIN_SPLATS = 1000  # fewer would save nothing worth having


def max_splats_in_memory(data: TrainingSet, held: int = 0) -> int:
    """`held` is the bytes that the model and its moments take already."""
    pixels = max(view.camera.width * view.camera.height for view in data.photos.views)
    room = _SHARE * (free_memory(data.device) + held) - data.photos.limit - _BYTES_A_PIXEL * pixels
    return max(MIN_SPLATS, int(room / _BYTES_A_SPLAT))
