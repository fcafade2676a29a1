"""TensoRF stores its density and appearance grids as low-rank tensor decompositions (Chen et al. 2022)."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch

from nvs.models.fields.color import SeparateColor, ViewDependentColor
from nvs.models.fields.density import DensityField, Softplus
from nvs.models.fields.encodings.growing_grid import GrowthConfig
from nvs.models.fields.encodings.sample_encoders import PointEncoder
from nvs.models.fields.encodings.tensor_factors import CANDECOMP, VECTOR_MATRIX, Decomposition, TensorFactors
from nvs.models.fields.methods.base import PaperMethod
from nvs.models.fields.methods.field import GridMethod
from nvs.models.fields.model import FieldParts
from nvs.models.fields.networks import FeatureSum, make_mlp
from nvs.models.fields.scene_box import SceneInfo
from nvs.models.fields.space_warps import default_warp
from nvs.models.method import Traits
from nvs.models.settings import setting


@dataclass(frozen=True)
class Tensorf(PaperMethod, GridMethod, GrowthConfig):
    name = "tensorf"
    purpose = "grids as products of planes and lines (Chen et al. 2022)"
    traits = Traits(paper_steps=30_000, paper_hours=0.3)
    decomposition: ClassVar[Decomposition] = VECTOR_MATRIX

    density_components: int = setting(16, "[1, 1024]", "Components of each product, for the density.", fixed=True)
    color_components: int = setting(48, "[1, 1024]", "Components of each product, for the colour.", fixed=True)
    num_features: int = setting(27, "[1, 1024]", "Features that those are projected to.", fixed=True)
    color_widths: tuple[int, ...] = setting((128, 128), "[1, 1024]", "The colour network's hidden layers.", fixed=True)
    l1_weight: float = setting(8e-5, "[0, 10]", "The weight of the L1 loss on the density's factors.")
    density_gain: float = setting(75.0, "[1e-3, 1000]", "A factor on the density.", fixed=True)
    resolutions: tuple[int, ...] = (128, 152, 180, 213, 253, 300)
    milestones: tuple[float, ...] = (0.07, 0.1, 0.13, 0.18, 0.23)
    mlp_lr: float = 1e-3
    step_in_pixels: float = 0.0
    min_step: float = 1 / 600
    marching_distortion_weight: float = 0.0
    distortion_weight: float = 0.0
    num_samples: int = 48

    def small(self) -> Self:
        sizes = replace(self, density_components=self.density_components // 2, num_features=16, color_widths=(64, 64))
        sizes = replace(sizes, color_components=self.color_components // 3, mlp_lr=5e-3, num_rays=1024)
        return replace(sizes, resolutions=(64, 128, 256), milestones=(0.1, 0.25), min_step=1 / 256, num_samples=24)

    def compose(self, scene: SceneInfo, generator: torch.Generator) -> FieldParts:
        encoder, (sampler, init_density) = PointEncoder(default_warp(scene.box)), self.default_sampler(scene, generator)
        density_grid = TensorFactors(self, self.decomposition, self.density_components, self.l1_weight, generator)
        color_grid = TensorFactors(self, self.decomposition, self.color_components, 0, generator)
        activation = Softplus(self.density_gain, math.log(init_density / self.density_gain))
        basis = make_mlp(color_grid.width, (), self.num_features, generator)
        decoder = ViewDependentColor.with_sh(self.num_features, self.color_widths, generator)
        density = DensityField(encoder, density_grid, FeatureSum(), activation)
        return FieldParts(density, SeparateColor(encoder, color_grid, basis, decoder), sampler)


@dataclass(frozen=True)
class TensorfCp(Tensorf):
    name = "tensorf-cp"
    purpose = "tensorf with lines alone: the smallest model, and slower"
    decomposition: ClassVar[Decomposition] = CANDECOMP

    density_components: int = 96
    color_components: int = 288
    resolutions: tuple[int, ...] = (128, 168, 221, 290, 381, 500)
    l1_weight: float = 1e-5
