"""NeuS (Wang et al. 2021), on the hash grid: a signed distance in place of a density, so that there is one surface."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from nvs.models.fields.colours import ViewColour
from nvs.models.fields.composition import Parts
from nvs.models.fields.distances import DistanceField, Shaping, SignedDistance
from nvs.models.fields.encodings import HashGrid
from nvs.models.fields.heads import Mlp
from nvs.models.fields.method import Field
from nvs.models.fields.model import FieldModel
from nvs.models.fields.stage import Scenery
from nvs.models.fields.warps import Scaled, round_contraction
from nvs.models.learning import TrainingSet
from nvs.models.usual_time import usual_seconds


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
        return usual_seconds(data, 0.12)

    def compose(self, scenery: Scenery, generator: torch.Generator) -> Parts:
        stage = scenery.stage
        grid = HashGrid(self.levels, self.coarsest, self.finest(stage), self.entries, generator)
        head = Mlp((grid.width, self.density_width, self.features), self.features, generator, exact=True)
        sharpness = self.first_sharpness, min(1 / stage.footprint, self.most_sharpness)
        warp = Scaled(1) if stage.bounded else round_contraction
        distance = SignedDistance(warp, stage.bounded, grid, head, Shaping(sharpness, self.eikonal, self.curvature))
        colour = ViewColour.by_harmonics(self.features, self.colour_widths, generator)
        return Parts(distance, colour, self.proposal_sampler(stage, generator))
