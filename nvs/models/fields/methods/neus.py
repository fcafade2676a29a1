"""NeuS learns a signed distance field (SDF) in place of a density (Wang et al. 2021), here on a hash grid."""

from dataclasses import dataclass

import torch

from nvs.models.fields.color import ViewDependentColor
from nvs.models.fields.methods.field import MARCHING_SETTINGS, HashGridMethod
from nvs.models.fields.model import FieldParts
from nvs.models.fields.networks import make_mlp
from nvs.models.fields.scene_box import SceneInfo
from nvs.models.fields.sdf import SdfConfig, SdfModel, SignedDistanceField


@dataclass(frozen=True)
class Neus(HashGridMethod, SdfConfig):
    name = "neus"
    purpose = "a signed distance field; for a smooth, true surface (Wang et al. 2021)"
    model_class = SdfModel
    budget_scale = 0.12
    unused_settings = MARCHING_SETTINGS

    # A surface can only move, and cannot condense out of fog. So depth leads it into place, and it is refined late.
    dense_depth: bool = True
    depth_weight: float = 0.06
    depth_until: float = 1.0
    init_blur: float = 8.0
    blur_until: float = 0.4
    proposal_padding: tuple[float, float] = (1.0, 0.5)
    distortion_weight: float = 0.004
    lr: float = 0.015
    box_share: float = 0.95
    samples_per_step: int = 1 << 15

    def compose(self, scene: SceneInfo, generator: torch.Generator) -> FieldParts:
        grid = self.hash_encoding(scene.box, generator)
        # The steps of bfloat16 would show in a distance.
        head = make_mlp(grid.width, (self.density_width,), self.num_features, generator, mixed=False)
        sdf = SignedDistanceField(self, scene.box, grid, head)
        color = ViewDependentColor.with_sh(self.num_features, self.color_widths, generator)
        return FieldParts(sdf, color, self.proposal_sampler(scene.box, generator), anneal=sdf.anneal)
