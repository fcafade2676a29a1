"""The method `field`: a damped hash grid with small heads, and a sampler to suit the capture."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from nvs.models.fields.composition import Parts
from nvs.models.fields.gridded import Hashed, warp_of
from nvs.models.fields.readings import AtPoints
from nvs.models.fields.stage import Scenery, Stage


@dataclass(frozen=True)
class Field(Hashed):
    name: ClassVar[str] = "field"
    purpose: ClassVar[str] = "a neural field that is quick to train; for a continuous density"

    cells_per_pixel: float = 1.5  # in the finest level, at the typical distance

    def compose(self, scenery: Scenery, generator: torch.Generator) -> Parts:
        warp, (sampler, first_density) = warp_of(scenery.stage), self.suited_sampler(scenery, generator)
        return self.hashed_field(AtPoints(warp), self.finest(scenery.stage), sampler, first_density, generator)

    def finest(self, stage: Stage) -> int:
        """The cells along the side of the grid's finest level."""
        pixel = stage.footprint * float(warp_of(stage)(torch.zeros(3, device="cpu"))[1])
        return min(max(round(self.cells_per_pixel / pixel), 4 * self.coarsest), 8192)
