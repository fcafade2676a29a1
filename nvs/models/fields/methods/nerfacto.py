"""Nerfacto is Instant-NGP's field with mip-NeRF 360's contraction, proposals and losses (Tancik et al. 2023)."""

from dataclasses import dataclass, replace
from typing import Self

import torch

from nvs.models.fields.encodings.sample_encoders import PointEncoder
from nvs.models.fields.methods.base import PaperMethod
from nvs.models.fields.methods.field import MARCHING_SETTINGS, HashGridMethod
from nvs.models.fields.model import FieldParts
from nvs.models.fields.scene_box import SceneInfo
from nvs.models.fields.space_warps import default_warp
from nvs.models.method import Traits


@dataclass(frozen=True)
class Nerfacto(PaperMethod, HashGridMethod):
    name = "nerfacto"
    purpose = "a hash grid with proposals; quick, for real scenes (Tancik et al. 2023)"
    traits = Traits(paper_steps=30_000, paper_hours=0.5)
    unused_settings = MARCHING_SETTINGS

    max_res: int | None = 2048
    proposal_samples: tuple[int, ...] = (256, 96)
    proposal_table_size: int = 1 << 17
    proposal_period: int = 5
    num_samples: int = 48
    distortion_weight: float = 0.002
    lr: float = 0.01
    mlp_lr: float = 0.01

    def small(self) -> Self:
        return replace(self, table_size=1 << 18, proposal_samples=(48, 24), num_samples=16, num_rays=1024)

    def compose(self, scene: SceneInfo, generator: torch.Generator) -> FieldParts:
        encoder, sampler = PointEncoder(default_warp(scene.box), blur=0), self.proposal_sampler(scene.box, generator)
        return self.hash_field(scene.box, encoder, sampler, self.init_density, generator)
