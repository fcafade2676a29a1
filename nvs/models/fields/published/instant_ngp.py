"""Instant-NGP (Müller et al. 2022): a hash grid and two tiny networks, marched through an occupancy grid."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch

from nvs.models.fields.composition import Parts
from nvs.models.fields.gridded import Hashed, warp_of
from nvs.models.fields.published.plain import Plain
from nvs.models.fields.readings import AtPoints
from nvs.models.fields.stage import Scenery
from nvs.models.learning import Traits


@dataclass(frozen=True)
class InstantNgp(Plain, Hashed):
    name: ClassVar[str] = "instant-ngp"
    purpose: ClassVar[str] = "a hash grid and tiny networks; quick, best on objects (Müller et al. 2022)"
    traits: ClassVar[Traits] = Traits(paper_steps=35_000, paper_hours=0.1)

    finest: int = 2048
    rays: int | None = None  # as many as make 2**18 samples on a GPU
    effort_doubles_after: int = 10**9
    rate: float = 0.01
    head_rate: float = 0.01
    pixels_per_step: float = 0.0
    shortest_step: float = 3**0.5 / 1024
    object_distortion: float = 0.0
    distortion: float = 0.0

    def small(self) -> Self:
        return replace(self, finest=1024, entries=1 << 18, shortest_step=3**0.5 / 512, effort=1 << 15)

    def compose(self, scenery: Scenery, generator: torch.Generator) -> Parts:
        reading = AtPoints(warp_of(scenery.stage), blur=0)
        return self.hashed_field(reading, self.finest, *self.suited_sampler(scenery, generator), generator)
