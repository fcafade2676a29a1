"""The method `warp` takes no training steps: its model is the photos, each with a depth map from a plane sweep.

The maps come from depth_maps.py, and the model is in depth_image_warping.py.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from nvs.models.image_based.depth_image_warping import WarpModel
from nvs.models.image_based.depth_maps import estimate_depth_maps
from nvs.models.image_based.photos import SourcePhotoMethod, SourcePhotos
from nvs.models.image_based.rig import SceneExtent
from nvs.models.method import NoOpTrainer, TrainingSet, Traits
from nvs.models.plane_sweep import small_photo
from nvs.models.settings import Renames, setting


@dataclass(frozen=True)
class Warp(SourcePhotoMethod):
    name: ClassVar[str] = "warp"
    purpose: ClassVar[str] = "no training: the nearest photos, warped by their depth; for views close to them"
    traits: ClassVar[Traits] = Traits(takes_steps=False)
    renamed_tensors: ClassVar[Renames] = {"nearness": "inv_depth", "picture": "image"}
    renamed_settings: ClassVar[Renames] = {
        "sweep_side": "sweep_size",
        "most_photos": "max_photos",
        "most_pixels": "max_pixels",
    }

    sweep_size: int = setting(512, "[16, 2048]", "The longest side of the depth maps, in pixels.", fixed=True)

    def start(self, data: TrainingSet, seed: int, parent: dict[str, Tensor] | None) -> NoOpTrainer:
        extent = SceneExtent.estimate(data, seed)
        kept = self.kept_photos(extent.rig)
        inv_depth = estimate_depth_maps([small_photo(data.photos, index, self.sweep_size) for index in kept], extent)
        photos = SourcePhotos.read(data.photos, extent.rig, kept)
        model = WarpModel(photos.rig, photos.images, [torch.from_numpy(each).to(data.device) for each in inv_depth])
        return NoOpTrainer(model, {"photos": len(kept)})

    def resume(self, data: TrainingSet, state: dict[str, Tensor]) -> NoOpTrainer:
        model = self.load(state)
        return NoOpTrainer(model, {"photos": len(model.images)})

    def load(self, tensors: dict[str, Tensor]) -> WarpModel:
        return WarpModel.from_tensors(tensors)
