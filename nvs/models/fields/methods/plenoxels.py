"""Plenoxels (Fridovich-Keil et al. 2022): sparse voxels of density and harmonics, and no network."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import nn

from nvs.models.fields.activations import Relu
from nvs.models.fields.color import SeparateColor, ShColor
from nvs.models.fields.density import DensityField
from nvs.models.fields.encodings.sample_encoders import PointEncoder
from nvs.models.fields.encodings.sparse_voxels import SparseVoxels
from nvs.models.fields.methods.base import FieldParts, PaperMethod
from nvs.models.fields.methods.grid_base import GridMethod, warp_of
from nvs.models.fields.scene_box import SceneInfo
from nvs.models.method import Traits


@dataclass(frozen=True)
class Plenoxels(PaperMethod, GridMethod):
    name: ClassVar[str] = "plenoxels"
    purpose: ClassVar[str] = "sparse voxels of harmonics, with no network (Fridovich-Keil et al. 2022)"
    traits: ClassVar[Traits] = Traits(paper_steps=128_000, paper_hours=0.2)

    resolutions: tuple[int, ...] = (256, 512)
    milestones: tuple[float, ...] = (0.3,)  # of pruning and subdivision
    degree: int = 2
    variation: tuple[float, float] = (0.05, 0.2)  # the weights of total variation, for density and for colour
    # Densities are kept in units in which they start at this. Then a step is a modest share of them in any scene, where
    # a larger one would take them below zero, from where nothing brings them back.
    first_value: float = 0.0128
    pruned_below: float = 0.02  # gained since the start
    first_density: float = 3.0
    base_gain: float = 14.0  # how much faster the constant harmonic learns than the others
    rays: int | None = 5000
    rate: float = 0.003
    pixels_per_step: float = 0.0
    shortest_step: float = 1 / 1024
    samples: int = 48

    def small(self) -> Self:
        grid = replace(self, resolutions=(64, 160), milestones=(0.25,))
        return replace(grid, shortest_step=1 / 256, samples=24, rays=2048)

    def compose(self, scene: SceneInfo, generator: torch.Generator) -> FieldParts:
        reading, (sampler, first_density) = PointEncoder(warp_of(scene.box)), self.suited_sampler(scene, generator)
        terms, values = (self.degree + 1) ** 2, (self.first_value, self.pruned_below)
        voxels = SparseVoxels(self.resolutions, self.milestones, terms, self.variation, scene.hull, *values)
        opacity = Relu(first_density / self.first_value)
        colour = SeparateColor(reading, voxels.colours, nn.Identity(), ShColor(self.base_gain))
        return FieldParts(DensityField(reading, voxels, nn.Identity(), opacity), colour, sampler)
