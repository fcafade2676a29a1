"""BARF (Lin et al. 2021): NeRF that starts blurred, so that the photos' poses can be found along with it."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch

from nvs.models.default_budget import default_budget_seconds
from nvs.models.fields.activations import Softplus
from nvs.models.fields.color import ViewDependentColor
from nvs.models.fields.density import DensityField
from nvs.models.fields.encodings.positional import CoarseToFineEncoding
from nvs.models.fields.encodings.sample_encoders import PointEncoder
from nvs.models.fields.methods.base import FieldParts
from nvs.models.fields.methods.nerf import MlpMethod, suited_space
from nvs.models.fields.networks import small_head
from nvs.models.fields.samplers.hierarchical import EvenSampler
from nvs.models.fields.scene_box import SceneInfo, unposed_scenery
from nvs.models.method import TrainingSet, Traits


@dataclass(frozen=True)
class Barf(MlpMethod):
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
        return default_budget_seconds(data, 0.3)

    def survey(self, data: TrainingSet, seed: int) -> SceneInfo:
        if data.has_poses:
            return super().survey(data, seed)
        return unposed_scenery([view.camera for view in data.photos.views], data.has_alpha)

    def compose(self, scene: SceneInfo, generator: torch.Generator) -> FieldParts:
        (warp, spacing), encoding = suited_space(scene), CoarseToFineEncoding(self.frequencies, self.rising)
        trunk = small_head(encoding.width, [self.width] * self.layers, self.colour_width // 2, generator)
        density = DensityField(PointEncoder(warp), encoding, trunk, Softplus(self.density_gain, -1.0))
        colour = ViewDependentColor.by_harmonics(self.colour_width // 2, (self.colour_width,), generator)
        return FieldParts(density, colour, EvenSampler(spacing, self.samples))
