"""What the methods share whose encoding is a grid in the unit cube: a warp and a sampler to suit the capture."""

import math
from dataclasses import dataclass

import torch

from nvs.kernels.histograms import interlevel_loss
from nvs.models.fields import occupancy, warps
from nvs.models.fields.colours import ViewColour
from nvs.models.fields.composition import Composition, Parts
from nvs.models.fields.density import Density
from nvs.models.fields.encodings import HashGrid
from nvs.models.fields.heads import Mlp, small_head
from nvs.models.fields.occupancy import Marching, OccupancySampler
from nvs.models.fields.opacities import Exponential
from nvs.models.fields.proposals import ProposalSampler, Proposing, Supervision
from nvs.models.fields.readings import AtPoints, Reading
from nvs.models.fields.sampling import Sampler
from nvs.models.fields.spacings import whole_way
from nvs.models.fields.stage import Scenery, Stage


@dataclass(frozen=True)
class Gridded(Composition):
    # For marching through an occupancy grid
    pixels_per_step: float = 1.5
    shortest_step: float = 1 / 1024  # of the cube's side
    first_alpha: float = 0.05  # of a step
    faintest: float = 3e-3
    thinnest: float = 0.01
    object_distortion: float = 0.01

    # For proposals
    first_density: float = 0.5
    proposals: tuple[int, ...] = (48, 24)
    proposal_entries: int = 1 << 16
    proposal_finest: int = 256
    samples: int = 16
    padding: tuple[float, float] = (1.0, 0.2)
    distortion: float = 0.001
    proposal_rest: int = 4

    def suited_sampler(self, scenery: Scenery, generator: torch.Generator) -> tuple[Sampler, float]:
        """Marching for an object, and otherwise proposals. Also the density to start at, in the cube's units."""
        stage = scenery.stage
        if not stage.bounded:
            return self.proposal_sampler(stage, generator), self.first_density
        if scenery.hull is None:
            raise ValueError("the hull is missing")
        step = min(max(self.pixels_per_step * stage.footprint, 2 * self.shortest_step), 2 / occupancy.SIDE)
        marching = Marching(step, stage.near, self.faintest, self.thinnest, self.object_distortion)
        return OccupancySampler(marching, scenery.hull), 2 * self.first_alpha / step

    def proposal_sampler(
        self, stage: Stage, generator: torch.Generator, supervision: Supervision = interlevel_loss
    ) -> ProposalSampler:
        grid = HashGrid(4, 16, self.proposal_finest, self.proposal_entries, generator)
        head, opacity = Mlp((grid.width, 16, 16), 1, generator), Exponential(math.log(self.first_density))
        plan = Proposing(self.proposals, self.samples, self.padding, self.distortion, self.proposal_rest)
        proposal = Density(AtPoints(warp_of(stage)), grid, head, opacity)
        return ProposalSampler(plan, whole_way(stage), proposal, supervision)


@dataclass(frozen=True)
class Hashed(Gridded):
    levels: int = 8
    entries: int = 1 << 19  # in a level, at most
    coarsest: int = 16
    density_width: int = 64
    features: int = 16
    colour_widths: tuple[int, ...] = (64, 64)

    def hashed_field(
        self, reading: Reading, finest: int, sampler: Sampler, first_density: float, generator: torch.Generator
    ) -> Parts:
        """A hash grid with a head for the density and one for the colour. (Müller et al. 2022)"""
        grid = HashGrid(self.levels, self.coarsest, finest, self.entries, generator)
        head = small_head(grid.width, (self.density_width,), self.features, generator)
        density = Density(reading, grid, head, Exponential(math.log(first_density)))
        return Parts(density, ViewColour.by_harmonics(self.features, self.colour_widths, generator), sampler)


def warp_of(stage: Stage) -> warps.Warp:
    return warps.Scaled(1) if stage.bounded else warps.contraction
