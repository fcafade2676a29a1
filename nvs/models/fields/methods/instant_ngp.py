"""Instant-NGP (Müller et al. 2022): a hash grid and two tiny networks, marched through an occupancy grid."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch

from nvs.models.fields.encodings.sample_encoders import PointEncoder
from nvs.models.fields.methods.base import FieldParts, PaperMethod
from nvs.models.fields.methods.grid_base import HashGridMethod, warp_of
from nvs.models.fields.scene_box import SceneInfo
from nvs.models.method import Traits


@dataclass(frozen=True)
class InstantNgp(PaperMethod, HashGridMethod):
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

    def compose(self, scene: SceneInfo, generator: torch.Generator) -> FieldParts:
        reading = PointEncoder(warp_of(scene.box), blur=0)
        return self.hashed_field(reading, self.finest, *self.suited_sampler(scene, generator), generator)
