"""Instant-NGP is a hash encoding with two tiny networks, marched through an occupancy grid (Müller et al. 2022)."""

from dataclasses import dataclass, replace
from typing import Self

import torch

from nvs.models.fields.encodings.sample_encoders import PointEncoder
from nvs.models.fields.methods.base import PaperMethod
from nvs.models.fields.methods.field import HashGridMethod
from nvs.models.fields.model import FieldParts
from nvs.models.fields.scene_box import SceneInfo
from nvs.models.fields.space_warps import default_warp
from nvs.models.method import Traits


@dataclass(frozen=True)
class InstantNgp(PaperMethod, HashGridMethod):
    name = "instant-ngp"
    purpose = "a hash grid and tiny networks; quick, best on objects (Müller et al. 2022)"
    traits = Traits(paper_steps=35_000, paper_hours=0.1)

    max_res: int | None = 2048
    num_rays: int | None = None  # as many as make 2**18 samples on a GPU
    samples_double_after: int = 10**9
    lr: float = 0.01
    mlp_lr: float = 0.01
    step_in_pixels: float = 0.0
    min_step: float = 3**0.5 / 1024
    marching_distortion_weight: float = 0.0
    distortion_weight: float = 0.0

    def small(self) -> Self:
        return replace(self, max_res=1024, table_size=1 << 18, min_step=3**0.5 / 512, samples_per_step=1 << 15)

    def compose(self, scene: SceneInfo, generator: torch.Generator) -> FieldParts:
        encoder = PointEncoder(default_warp(scene.box), blur=0)
        return self.hash_field(scene.box, encoder, *self.default_sampler(scene, generator), generator)
