"""D-NeRF (Pumarola et al. 2021), on the hash grid: one canonical field, and a deformation into it for each moment."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import torch

from nvs.errors import NvsError
from nvs.models.base import WHITE
from nvs.models.default_budget import default_budget_seconds
from nvs.models.fields.deformation import Deformation, Deformed, MovingField
from nvs.models.fields.encodings.sample_encoders import PointEncoder
from nvs.models.fields.methods.base import FieldParts
from nvs.models.fields.methods.field import Field
from nvs.models.fields.methods.grid_base import warp_of
from nvs.models.fields.model import FieldModel
from nvs.models.fields.scene_box import SceneInfo, object_stage
from nvs.models.fields.visual_hull import cube_of_motion
from nvs.models.method import TrainingSet


@dataclass(frozen=True)
class DNerf(Field):
    name: ClassVar[str] = "d-nerf"
    purpose: ClassVar[str] = "for a scene that moves, from frames that carry a time (Pumarola et al. 2021)"
    model_kind: ClassVar[type[FieldModel]] = MovingField

    motion_cells: tuple[int, int] = (4, 32)  # of the deformation's coarsest and finest level
    motion_widths: tuple[int, ...] = (32, 32)
    stiffness: float = 0.05
    unfolded_by: float = 0.4
    # Following motion takes many steps, so they are small and cheap.
    effort: int = 1 << 13
    proposals: tuple[int, ...] = (32,)
    samples: int = 12
    density_width: int = 32
    colour_widths: tuple[int, ...] = (32,)
    rate: float = 0.03

    def for_surfaces(self) -> Self:
        """Patches of other photos show other moments."""
        return replace(super().for_surfaces(), stereo_weight=0.0, swept_guides=False)

    def default_seconds(self, data: TrainingSet) -> float:
        return default_budget_seconds(data, 0.3)

    def survey(self, data: TrainingSet, seed: int) -> SceneInfo:
        times = [view.time for view in data.photos.views if view.time is not None]
        if len(times) < len(data.photos) or min(times) == max(times):
            raise NvsError(
                "d-nerf needs to know when each photo was taken, and these do not all have times that differ. "
                'Process a video, or a transforms.json that gives each frame a "time".'
            )
        # Times usually run from 0 to 1, and still should if the first or the last frame is held out.
        first, last, slack = min(times), max(times), 0.05 * (max(times) - min(times))
        time_range = 0.0 if 0 < first < slack else first, 1.0 if 0 < 1 - last < slack else last
        return replace(super().survey(data, seed), time_range=time_range)

    def about_an_object(self, data: TrainingSet, points: np.ndarray) -> SceneInfo | None:
        cameras, cube = [view.camera for view in data.photos.views], cube_of_motion(data.photos)
        return None if cube is None else SceneInfo(object_stage(cameras, *cube), WHITE)

    def compose(self, scene: SceneInfo, generator: torch.Generator) -> FieldParts:
        warp, sampler = warp_of(scene.box), self.proposal_sampler(scene.box, generator)
        still = self.hashed_field(PointEncoder(warp), self.finest(scene.box), sampler, self.first_density, generator)
        deformation = Deformation(warp, self.motion_cells, self.motion_widths, generator)
        sampler.proposal = Deformed(sampler.proposal, deformation, teaches=False)
        return still._replace(density=Deformed(still.density, deformation, teaches=True, stiffness=self.stiffness))
