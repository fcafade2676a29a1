"""NeuS (Wang et al. 2021), on the hash grid: a signed distance in place of a density, so that there is one surface."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from nvs.models.default_budget import default_budget_seconds
from nvs.models.fields.color import ViewDependentColor
from nvs.models.fields.encodings.positional import HashEncoding
from nvs.models.fields.methods.base import FieldParts
from nvs.models.fields.methods.field import Field
from nvs.models.fields.model import FieldModel
from nvs.models.fields.networks import FusedMlp
from nvs.models.fields.scene_box import SceneInfo
from nvs.models.fields.sdf import DistanceField, Shaping, SignedDistance
from nvs.models.fields.space_warps import LinearWarp, contract_l2
from nvs.models.method import TrainingSet


@dataclass(frozen=True)
class Neus(Field):
    name: ClassVar[str] = "neus"
    purpose: ClassVar[str] = "a signed distance field; for a smooth, true surface (Wang et al. 2021)"
    model_kind: ClassVar[type[FieldModel]] = DistanceField

    first_sharpness: float = 30.0
    most_sharpness: float = 800.0  # it ends at one over a pixel's footprint, or at this
    eikonal: float = 0.0005
    curvature: float = 0.002
    # A surface only moves, and cannot condense out of fog. So it is led to its place, and refined late.
    swept_guides: bool = True
    guidance: float = 0.06
    guided_until: float = 1.0
    first_blur: float = 8.0
    sharp_from: float = 0.4
    padding: tuple[float, float] = (1.0, 0.5)
    distortion: float = 0.004
    rate: float = 0.015
    inner_share: float = 0.95
    effort: int = 1 << 15

    def default_seconds(self, data: TrainingSet) -> float:
        return default_budget_seconds(data, 0.12)

    def compose(self, scene: SceneInfo, generator: torch.Generator) -> FieldParts:
        box = scene.box
        grid = HashEncoding(self.levels, self.coarsest, self.finest(box), self.entries, generator)
        head = FusedMlp((grid.width, self.density_width, self.features), self.features, generator, exact=True)
        sharpness = self.first_sharpness, min(1 / box.footprint, self.most_sharpness)
        warp = LinearWarp(1) if box.bounded else contract_l2
        distance = SignedDistance(warp, box.bounded, grid, head, Shaping(sharpness, self.eikonal, self.curvature))
        colour = ViewDependentColor.by_harmonics(self.features, self.colour_widths, generator)
        return FieldParts(distance, colour, self.proposal_sampler(box, generator))
