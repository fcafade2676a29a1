"""TensoRF (Chen et al. 2022): grids of density and of appearance as sums of low-rank products."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch

from nvs.models.fields.activations import Softplus
from nvs.models.fields.color import SeparateColor, ViewDependentColor
from nvs.models.fields.density import DensityField
from nvs.models.fields.encodings.sample_encoders import PointEncoder
from nvs.models.fields.encodings.tensor_factors import CANDECOMP, VECTOR_MATRIX, Decomposition, TensorFactors
from nvs.models.fields.methods.base import FieldParts, PaperMethod
from nvs.models.fields.methods.grid_base import GridMethod, warp_of
from nvs.models.fields.networks import Total, small_head
from nvs.models.fields.scene_box import SceneInfo
from nvs.models.method import Traits


@dataclass(frozen=True)
class Tensorf(PaperMethod, GridMethod):
    name: ClassVar[str] = "tensorf"
    purpose: ClassVar[str] = "grids as products of planes and lines (Chen et al. 2022)"
    traits: ClassVar[Traits] = Traits(paper_steps=30_000, paper_hours=0.3)
    decomposition: ClassVar[Decomposition] = VECTOR_MATRIX

    density_components: int = 16  # of each product
    colour_components: int = 48
    features: int = 27
    colour_widths: tuple[int, ...] = (128, 128)
    resolutions: tuple[int, ...] = (128, 152, 180, 213, 253, 300)
    milestones: tuple[float, ...] = (0.07, 0.1, 0.13, 0.18, 0.23)  # of upsampling
    sparsity: float = 8e-5  # of the density's factors
    density_gain: float = 75.0  # for a unit of the cube
    head_rate: float = 1e-3
    pixels_per_step: float = 0.0
    shortest_step: float = 1 / 600
    object_distortion: float = 0.0
    distortion: float = 0.0
    samples: int = 48

    def small(self) -> Self:
        sizes = replace(self, density_components=self.density_components // 2, features=16, colour_widths=(64, 64))
        sizes = replace(sizes, colour_components=self.colour_components // 3, head_rate=5e-3, rays=1024)
        return replace(sizes, resolutions=(64, 128, 256), milestones=(0.1, 0.25), shortest_step=1 / 256, samples=24)

    def compose(self, scene: SceneInfo, generator: torch.Generator) -> FieldParts:
        reading, (sampler, first_density) = PointEncoder(warp_of(scene.box)), self.suited_sampler(scene, generator)
        shape, look = (
            TensorFactors(self.decomposition, components, self.resolutions, self.milestones, sparsity, generator)
            for components, sparsity in ((self.density_components, self.sparsity), (self.colour_components, 0))
        )
        opacity = Softplus(self.density_gain, math.log(first_density / self.density_gain))
        basis = small_head(look.width, (), self.features, generator)
        colouring = ViewDependentColor.by_harmonics(self.features, self.colour_widths, generator)
        return FieldParts(
            DensityField(reading, shape, Total(), opacity), SeparateColor(reading, look, basis, colouring), sampler
        )


@dataclass(frozen=True)
class TensorfCp(Tensorf):
    name: ClassVar[str] = "tensorf-cp"
    purpose: ClassVar[str] = "tensorf with lines alone: the smallest model, and slower"
    decomposition: ClassVar[Decomposition] = CANDECOMP

    density_components: int = 96
    colour_components: int = 288
    resolutions: tuple[int, ...] = (128, 168, 221, 290, 381, 500)
    sparsity: float = 1e-5
