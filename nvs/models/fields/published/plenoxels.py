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


@dataclass(frozen=True)
class Plenoxels(Plain, Gridded):
    name: ClassVar[str] = "plenoxels"
    purpose: ClassVar[str] = "sparse voxels of harmonics, with no network (Fridovich-Keil et al. 2022)"

    resolutions: tuple[int, ...] = (256, 512)
    milestones: tuple[float, ...] = (0.3,)  # of pruning and subdivision
    degree: int = 2
    variation: tuple[float, float] = (0.05, 0.2)  # the weights of total variation, for density and for colour
    density_gain: float = 1000.0  # for a unit of the cube; it stands in for the density's far larger step size
    pruned_below: float = 20.0  # density gained, for a unit of the cube
    base_gain: float = 14.0  # likewise, for the colour that does not depend on direction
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
        terms, densities = (
            (self.degree + 1) ** 2,
            (first_density / self.density_gain, self.pruned_below / self.density_gain),
        )
        voxels = SparseVoxels(self.resolutions, self.milestones, terms, self.variation, scenery.hull, *densities)
        opacity = Rectified(self.density_gain)
        colour = SeparateColour(reading, voxels.colours, nn.Identity(), HarmonicColour(self.base_gain))
        return Parts(Density(reading, voxels, nn.Identity(), opacity), colour, sampler)
