"""The method `warp`: no training. The model is the photos themselves, each with a depth from plane sweeping."""

from dataclasses import dataclass, replace
from typing import ClassVar, NoReturn

import numpy as np
import torch
from torch import Tensor

from nvs import progress
from nvs.errors import NvsError
from nvs.geometry.paths import most_varied
from nvs.models.image_based.photo_depths import sweep_photos
from nvs.models.image_based.rig import Extent
from nvs.models.image_based.warping import WarpModel
from nvs.models.learning import Finished, TrainingSet, Traits
from nvs.models.plane_sweep import small_picture


@dataclass(frozen=True)
class Warp:
    name: ClassVar[str] = "warp"
    purpose: ClassVar[str] = "no training: the nearest photos, warped by their depth; for views close to them"
    traits: ClassVar[Traits] = Traits(takes_steps=False)

    sweep_side: int = 512  # pixels
    most_photos: int = 200
    most_pixels: int = 150_000_000  # of all the photos that it keeps

    def for_surfaces(self) -> NoReturn:
        raise NvsError("warp does no training, so there is nothing for --surface to change. Leave it out.")

    def default_seconds(self, data: TrainingSet) -> float:
        return 0.0

    def start(self, data: TrainingSet, seed: int, parent: dict[str, Tensor] | None) -> Finished:
        if len(data.photos) < 3:
            raise NvsError("warp finds depth by comparing photos, and needs three or more to train on.")
        extent = Extent.of(data, seed)
        cameras = extent.photos.cameras
        most = max(3, min(self.most_photos, self.most_pixels // max(each.width * each.height for each in cameras)))
        kept = most_varied(np.array([each.pose for each in cameras]), extent.photos.depth, most)
        if len(kept) < len(cameras):
            progress.note(f"The model holds its photos, so it keeps only the {len(kept)} most varied of them.")
        nearness = sweep_photos([small_picture(data.photos, index, self.sweep_side) for index in kept], extent)
        planes = (photo.pixels for photo in data.photos.in_turn(kept))
        pictures = [torch.cat([each, torch.full_like(each[:1], 255)])[:4].clone() for each in planes]
        rig = replace(extent.photos, cameras=[cameras[index] for index in kept])
        model = WarpModel(rig, pictures, [torch.from_numpy(each).to(data.device) for each in nearness])
        return Finished(model, {"photos": len(kept)})

    def resume(self, data: TrainingSet, state: dict[str, Tensor]) -> Finished:
        model = self.load(state)
        return Finished(model, {"photos": len(model.pictures)})

    def load(self, tensors: dict[str, Tensor]) -> WarpModel:
        return WarpModel.from_tensors(tensors)
