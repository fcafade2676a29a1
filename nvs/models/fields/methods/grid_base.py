"""What the methods share whose encoding is a grid in the unit cube: a warp and a sampler to suit the capture."""

import math
from dataclasses import dataclass

import torch

from nvs.kernels.ops.proposal import interlevel_loss
from nvs.models.fields import space_warps
from nvs.models.fields.activations import TruncExp
from nvs.models.fields.color import ViewDependentColor
from nvs.models.fields.density import DensityField
from nvs.models.fields.encodings.positional import HashEncoding
from nvs.models.fields.encodings.sample_encoders import PointEncoder, SampleEncoder
from nvs.models.fields.methods.base import FieldMethod, FieldParts
from nvs.models.fields.networks import FusedMlp, small_head
from nvs.models.fields.samplers import occupancy_grid
from nvs.models.fields.samplers.base import Sampler, whole_way
from nvs.models.fields.samplers.occupancy_grid import MarchingOptions, OccupancySampler
from nvs.models.fields.samplers.proposal import ProposalOptions, ProposalSampler, Supervision
from nvs.models.fields.scene_box import SceneBox, SceneInfo


@dataclass(frozen=True)
class GridMethod(FieldMethod):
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

    def suited_sampler(self, scene: SceneInfo, generator: torch.Generator) -> tuple[Sampler, float]:
        """Marching for an object, and otherwise proposals. Also the density to start at, in the cube's units."""
        box = scene.box
        if not box.bounded:
            return self.proposal_sampler(box, generator), self.first_density
        if scene.hull is None:
            raise ValueError("the hull is missing")
        step = min(max(self.pixels_per_step * box.footprint, 2 * self.shortest_step), 2 / occupancy_grid.SIDE)
        marching = MarchingOptions(step, box.near, self.faintest, self.thinnest, self.object_distortion)
        return OccupancySampler(marching, scene.hull), 2 * self.first_alpha / step

    def proposal_sampler(
        self, box: SceneBox, generator: torch.Generator, supervision: Supervision = interlevel_loss
    ) -> ProposalSampler:
        grid = HashEncoding(4, 16, self.proposal_finest, self.proposal_entries, generator)
        head, opacity = FusedMlp((grid.width, 16, 16), 1, generator), TruncExp(math.log(self.first_density))
        plan = ProposalOptions(self.proposals, self.samples, self.padding, self.distortion, self.proposal_rest)
        proposal = DensityField(PointEncoder(warp_of(box)), grid, head, opacity)
        return ProposalSampler(plan, whole_way(box), proposal, supervision)


@dataclass(frozen=True)
class HashGridMethod(GridMethod):
    levels: int = 8
    entries: int = 1 << 19  # in a level, at most
    coarsest: int = 16
    density_width: int = 64
    features: int = 16
    colour_widths: tuple[int, ...] = (64, 64)

    def hashed_field(
        self, reading: SampleEncoder, finest: int, sampler: Sampler, first_density: float, generator: torch.Generator
    ) -> FieldParts:
        """A hash grid with a head for the density and one for the colour. (Müller et al. 2022)"""
        grid = HashEncoding(self.levels, self.coarsest, finest, self.entries, generator)
        head = small_head(grid.width, (self.density_width,), self.features, generator)
        density = DensityField(reading, grid, head, TruncExp(math.log(first_density)))
        return FieldParts(
            density, ViewDependentColor.by_harmonics(self.features, self.colour_widths, generator), sampler
        )


def warp_of(box: SceneBox) -> space_warps.SpaceWarp:
    return space_warps.LinearWarp(1) if box.bounded else space_warps.contract_linf
