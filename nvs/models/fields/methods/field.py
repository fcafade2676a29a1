"""The method `field`: a damped hash grid with small heads, and a sampler to suit the capture."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from nvs.models.fields.encodings.sample_encoders import PointEncoder
from nvs.models.fields.methods.base import FieldParts
from nvs.models.fields.methods.grid_base import HashGridMethod, warp_of
from nvs.models.fields.scene_box import SceneBox, SceneInfo


@dataclass(frozen=True)
class Field(HashGridMethod):
    name: ClassVar[str] = "field"
    purpose: ClassVar[str] = "a neural field that is quick to train; for a continuous density"

    cells_per_pixel: float = 1.5  # in the finest level, at the typical distance

    def compose(self, scene: SceneInfo, generator: torch.Generator) -> FieldParts:
        warp, (sampler, first_density) = warp_of(scene.box), self.suited_sampler(scene, generator)
        return self.hashed_field(PointEncoder(warp), self.finest(scene.box), sampler, first_density, generator)

    def finest(self, box: SceneBox) -> int:
        """The cells along the side of the grid's finest level."""
        pixel = box.footprint * float(warp_of(box)(torch.zeros(3, device="cpu"))[1])
        return min(max(round(self.cells_per_pixel / pixel), 4 * self.coarsest), 8192)
