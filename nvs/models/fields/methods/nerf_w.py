"""NeRF in the Wild (Martin-Brualla et al. 2021), on the hash grid: each photo has its own light and its own clutter."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from nvs.models.fields.appearance import LitColour, RelightableField
from nvs.models.fields.methods.base import FieldParts
from nvs.models.fields.methods.field import Field
from nvs.models.fields.model import FieldModel
from nvs.models.fields.scene_box import SceneInfo
from nvs.models.fields.transient import TransientLoss
from nvs.models.method import Traits


@dataclass(frozen=True)
class NerfW(Field):
    name: ClassVar[str] = "nerf-w"
    purpose: ClassVar[str] = "for photos in changing light, with things in the way (Martin-Brualla et al. 2021)"
    traits: ClassVar[Traits] = Traits(has_own_appearance=True)
    model_kind: ClassVar[type[FieldModel]] = RelightableField

    appearance_width: int = 16
    appearance_noise: float = 0.05
    transient_cells: int = 48
    transient_entries: int = 1 << 18
    effort: int = 24_000
    least_doubt: float = 0.06
    transient_prices: tuple[float, float] = (0.015, 0.3)

    def compose(self, scene: SceneInfo, generator: torch.Generator) -> FieldParts:
        sizes = self.features, self.colour_widths, scene.photos, self.appearance_width
        colour = LitColour(*sizes, self.appearance_noise, generator)
        judge = TransientLoss(
            self.transient_cells, self.transient_entries, self.least_doubt, self.transient_prices, generator
        )
        return super().compose(scene, generator)._replace(colour=colour, judge=judge)
