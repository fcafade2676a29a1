"""Plenoxels are sparse voxels of density and spherical harmonics, with no network (Fridovich-Keil et al. 2022)."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import nn

from nvs.models.fields.color import SeparateColor, ShColor
from nvs.models.fields.density import DensityField, Relu
from nvs.models.fields.encodings.sample_encoders import PointEncoder
from nvs.models.fields.encodings.sparse_voxels import SparseVoxels, VoxelConfig
from nvs.models.fields.methods.base import PaperMethod
from nvs.models.fields.methods.field import GridMethod
from nvs.models.fields.model import FieldParts
from nvs.models.fields.scene_box import SceneInfo
from nvs.models.fields.space_warps import default_warp
from nvs.models.method import Traits


@dataclass(frozen=True)
class Plenoxels(PaperMethod, GridMethod, VoxelConfig):
    name = "plenoxels"
    purpose = "sparse voxels of harmonics, with no network (Fridovich-Keil et al. 2022)"
    traits = Traits(paper_steps=128_000, paper_hours=0.2)
    unused_in_marching = (*GridMethod.unused_in_marching, "mlp_lr")

    init_density: float = 3.0
    num_rays: int | None = 5000
    lr: float = 0.003
    step_in_pixels: float = 0.0
    num_samples: int = 48

    def small(self) -> Self:
        return replace(self, resolutions=(64, 160), milestones=(0.25,), min_step=1 / 256, num_samples=24, num_rays=2048)

    def compose(self, scene: SceneInfo, generator: torch.Generator) -> FieldParts:
        encoder, (sampler, init_density) = PointEncoder(default_warp(scene.box)), self.default_sampler(scene, generator)
        voxels = SparseVoxels(self, scene.hull)
        density = DensityField(encoder, voxels, nn.Identity(), Relu(init_density / self.init_value))
        color = SeparateColor(encoder, voxels.sh_features, nn.Identity(), ShColor(self.dc_gain))
        return FieldParts(density, color, sampler)
