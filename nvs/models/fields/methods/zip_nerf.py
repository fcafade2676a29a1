"""Zip-NeRF is a multisampled, damped hash grid with an anti-aliased interlevel loss (Barron et al. 2023)."""

from dataclasses import dataclass, replace
from typing import Self

import torch

from nvs.models.fields.encodings.sample_encoders import MultisampleEncoder
from nvs.models.fields.losses import AntiAliasedInterlevelLoss
from nvs.models.fields.methods.base import PaperMethod
from nvs.models.fields.methods.field import MARCHING_SETTINGS, HashGridMethod
from nvs.models.fields.model import FieldParts
from nvs.models.fields.scene_box import SceneInfo
from nvs.models.fields.space_warps import default_warp
from nvs.models.method import Traits
from nvs.models.settings import setting


@dataclass(frozen=True)
class ZipNerf(PaperMethod, HashGridMethod):
    name = "zip-nerf"
    purpose = "a hash grid without aliasing, for pictures at several scales (Barron et al. 2023)"
    traits = Traits(paper_steps=25_000, paper_hours=7)
    unused_settings = MARCHING_SETTINGS

    pulse_width: float = setting(0.01, "[1e-4, 0.5]", "The radius of the interlevel loss's blur, as a share of a ray.")
    levels: int = 10
    max_res: int | None = 8192
    table_size: int = 1 << 21
    num_features: int = 256
    color_widths: tuple[int, ...] = (256, 256, 256)
    proposal_samples: tuple[int, ...] = (64, 64)
    proposal_table_size: int = 1 << 21
    proposal_max_res: int = 2048
    proposal_period: int = 1
    num_samples: int = 32
    distortion_weight: float = 0.005
    lr: float = 0.01
    mlp_lr: float = 0.01
    weight_decay: float = 0.01
    num_rays: int | None = 1 << 16
    chunk_size: int = 1024

    def small(self) -> Self:
        sizes = replace(self, levels=8, max_res=2048, table_size=1 << 18, num_features=16, color_widths=(64, 64))
        sizes = replace(sizes, proposal_samples=(48, 24), proposal_table_size=1 << 17, proposal_max_res=256)
        return replace(sizes, num_samples=16, distortion_weight=0.002, num_rays=1024)

    def compose(self, scene: SceneInfo, generator: torch.Generator) -> FieldParts:
        encoder = MultisampleEncoder(default_warp(scene.box))
        sampler = self.proposal_sampler(scene.box, generator, AntiAliasedInterlevelLoss(self.pulse_width))
        return self.hash_field(scene.box, encoder, sampler, self.init_density, generator)
