"""BARF is NeRF with a coarse-to-fine positional encoding, so that the poses can be found with it (Lin et al. 2021)."""

from dataclasses import dataclass, replace
from typing import Self

import torch

from nvs.models.fields.color import ViewDependentColor
from nvs.models.fields.density import DensityField, Softplus
from nvs.models.fields.encodings.positional import CoarseToFineEncoding
from nvs.models.fields.encodings.sample_encoders import PointEncoder
from nvs.models.fields.methods.base import BLUR_SETTINGS
from nvs.models.fields.methods.nerf import MlpMethod, ndc_or_linear_space
from nvs.models.fields.model import FieldParts
from nvs.models.fields.networks import make_mlp
from nvs.models.fields.samplers.hierarchical import StratifiedSampler
from nvs.models.fields.scene_box import SceneInfo, unposed_scene
from nvs.models.method import TrainingSet, Traits
from nvs.models.settings import setting


@dataclass(frozen=True)
class Barf(MlpMethod):
    name = "barf"
    purpose = "finds the poses too, for photos that face one way (Lin et al. 2021)"
    traits = Traits(finds_poses=True, paper_steps=200_000, paper_hours=10)
    budget_scale = 0.3
    unused_settings = (*BLUR_SETTINGS, "direction_frequencies")

    num_samples: int = setting(128, "[2, 1024]", "Stratified samples on a ray.")
    coarse_to_fine: tuple[float, float] = setting((0.1, 0.5), "[0, 1]", "Octaves fade in between these fractions.")
    num_rays: int | None = 2048
    lr: float = 1e-3

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.coarse_to_fine[0] >= self.coarse_to_fine[1]:
            raise ValueError("coarse_to_fine must start before it ends")

    def small(self) -> Self:
        return replace(super().small(), layers=3, frequencies=7, num_samples=24, coarse_to_fine=(0.05, 0.7))

    def fit_scene_box(self, data: TrainingSet, seed: int) -> SceneInfo:
        if data.has_poses:
            return super().fit_scene_box(data, seed)
        return unposed_scene([view.camera for view in data.photos.views], data.has_alpha)

    def compose(self, scene: SceneInfo, generator: torch.Generator) -> FieldParts:
        warp, spacing = ndc_or_linear_space(scene)
        encoding = CoarseToFineEncoding(self.frequencies, self.coarse_to_fine)
        trunk = make_mlp(encoding.width, [self.width] * self.layers, self.color_width // 2, generator)
        density = DensityField(PointEncoder(warp), encoding, trunk, Softplus(self.density_gain, -1.0))
        color = ViewDependentColor.with_sh(self.color_width // 2, (self.color_width,), generator)
        return FieldParts(density, color, StratifiedSampler(spacing, self.num_samples), anneal=encoding.anneal)
