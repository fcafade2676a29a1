"""BARF (Lin et al. 2021): NeRF that starts blurred, so that the photos' poses can be found along with it."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch

from nvs.models.fields.colours import ViewColour
from nvs.models.fields.composition import Parts
from nvs.models.fields.density import Density
from nvs.models.fields.encodings import RisingFrequencies
from nvs.models.fields.heads import small_head
from nvs.models.fields.hierarchy import EvenSampler
from nvs.models.fields.opacities import Softplus
from nvs.models.fields.published.nerf import Deep, suited_space
from nvs.models.fields.readings import AtPoints
from nvs.models.fields.stage import Scenery, unposed_scenery
from nvs.models.learning import TrainingSet, Traits
from nvs.models.usual_time import usual_seconds


@dataclass(frozen=True)
class Barf(Deep):
    name: ClassVar[str] = "barf"
    purpose: ClassVar[str] = "finds the poses too, for photos that face one way (Lin et al. 2021)"
    traits: ClassVar[Traits] = Traits(finds_poses=True, paper_steps=200_000, paper_hours=10)

    rays: int | None = 2048
    samples: int = 128
    rising: tuple[float, float] = (0.1, 0.5)  # the fractions of the budget between which the frequencies come in
    head_rate: float = 1e-3
    patience_for_poses: float = 1.0  # the frequencies see to that

    def small(self) -> Self:
        return replace(super().small(), layers=3, frequencies=7, samples=24, rising=(0.05, 0.7))

    def default_seconds(self, data: TrainingSet) -> float:
        return usual_seconds(data, 0.3)

    def survey(self, data: TrainingSet, seed: int) -> Scenery:
        if data.has_poses:
            return super().survey(data, seed)
        return unposed_scenery([view.camera for view in data.photos.views], data.has_alpha)

    def compose(self, scenery: Scenery, generator: torch.Generator) -> Parts:
        (warp, spacing), encoding = suited_space(scenery), RisingFrequencies(self.frequencies, self.rising)
        trunk = small_head(encoding.width, [self.width] * self.layers, self.colour_width // 2, generator)
        density = Density(AtPoints(warp), encoding, trunk, Softplus(self.density_gain, -1.0))
        colour = ViewColour.by_harmonics(self.colour_width // 2, (self.colour_width,), generator)
        return Parts(density, colour, EvenSampler(spacing, self.samples))
