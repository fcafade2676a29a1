"""Plenoxels (Fridovich-Keil et al. 2022): sparse voxels of density and harmonics, and no network."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import nn

from nvs.models.fields.colours import HarmonicColour, SeparateColour
from nvs.models.fields.composition import Parts
from nvs.models.fields.density import Density
from nvs.models.fields.gridded import Gridded, warp_of
from nvs.models.fields.opacities import Rectified
from nvs.models.fields.published.plain import Plain
from nvs.models.fields.readings import AtPoints
from nvs.models.fields.stage import Scenery
from nvs.models.fields.voxels import SparseVoxels
from nvs.models.learning import Traits


@dataclass(frozen=True)
class Plenoxels(Plain, Gridded):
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

    def compose(self, scenery: Scenery, generator: torch.Generator) -> Parts:
        reading, (sampler, first_density) = AtPoints(warp_of(scenery.stage)), self.suited_sampler(scenery, generator)
        terms, values = (self.degree + 1) ** 2, (self.first_value, self.pruned_below)
        voxels = SparseVoxels(self.resolutions, self.milestones, terms, self.variation, scenery.hull, *values)
        opacity = Rectified(first_density / self.first_value)
        colour = SeparateColour(reading, voxels.colours, nn.Identity(), HarmonicColour(self.base_gain))
        return Parts(Density(reading, voxels, nn.Identity(), opacity), colour, sampler)
