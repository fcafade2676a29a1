"""The settings of splat training, and the schedules that follow from them."""

from dataclasses import dataclass

from nvs.kernels.splat_layout import Rates
from nvs.models.splats.model import MAX_DEGREE


@dataclass(frozen=True)
class Recipe:
    """Times are fractions of the budget."""

    max_splats: int = 40000
    ssim_weight: float = 0.2

    position_rate: float = 6e-4
    position_decay: float = 0.02  # what is left of that rate at the end
    scale_rate: float = 0.012
    rotation_rate: float = 0.003
    opacity_rate: float = 0.05
    colour_rate: float = 0.01
    harmonics_rate: float = 6e-4
    cooling_from: float = 0.7  # from here the other rates fall, to a tenth

    quarter_size_until: float = 0.1
    half_size_until: float = 0.45
    full_degree_from: float = 0.45

    growth_until: float = 0.7
    growth_rounds: int = 14
    growth_power: float = 1.3
    fading: float = 0.96  # of opacities, in each round
    random_background: bool = True

    def rates(self, fraction: float) -> Rates:
        cooled = 1 - 0.9 * max(0.0, fraction - self.cooling_from) / (1 - self.cooling_from)
        others = (self.scale_rate, self.rotation_rate, self.opacity_rate, self.colour_rate, self.harmonics_rate)
        return Rates(self.position_rate * self.position_decay**fraction, *(rate * cooled for rate in others))

    def picture_scale(self, fraction: float) -> float:
        return 0.25 if fraction < self.quarter_size_until else 0.5 if fraction < self.half_size_until else 1.0

    def degree(self, fraction: float) -> int:
        return min(MAX_DEGREE, int(MAX_DEGREE * fraction / self.full_degree_from))
