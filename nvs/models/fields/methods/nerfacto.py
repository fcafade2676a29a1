"""Nerfacto (Tancik et al. 2023): Instant-NGP's field with mip-NeRF 360's contraction, proposals and losses."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch

from nvs.models.fields.encodings.sample_encoders import PointEncoder
from nvs.models.fields.methods.base import FieldParts, PaperMethod
from nvs.models.fields.methods.grid_base import HashGridMethod, warp_of
from nvs.models.fields.scene_box import SceneInfo
from nvs.models.method import Traits


@dataclass(frozen=True)
class Nerfacto(PaperMethod, HashGridMethod):
    name: ClassVar[str] = "nerfacto"
    purpose: ClassVar[str] = "a hash grid with proposals; quick, for real scenes (Tancik et al. 2023)"
    traits: ClassVar[Traits] = Traits(paper_steps=30_000, paper_hours=0.5)

    finest: int = 2048
    proposals: tuple[int, ...] = (256, 96)
    proposal_entries: int = 1 << 17
    proposal_rest: int = 5
    samples: int = 48
    distortion: float = 0.002
    rate: float = 0.01
    head_rate: float = 0.01

    def small(self) -> Self:
        return replace(self, entries=1 << 18, proposals=(48, 24), samples=16, rays=1024)

    def compose(self, scene: SceneInfo, generator: torch.Generator) -> FieldParts:
        reading, sampler = PointEncoder(warp_of(scene.box), blur=0), self.proposal_sampler(scene.box, generator)
        return self.hashed_field(reading, self.finest, sampler, self.first_density, generator)
