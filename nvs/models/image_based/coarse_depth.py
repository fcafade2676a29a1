"""This module gives a light field or a lumigraph a rough depth for any view, from `warp` on small copies of photos."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nvs.geometry.camera import Camera
from nvs.models.base import Viewpoint
from nvs.models.image_based.depth_image_warping import WarpModel
from nvs.models.image_based.rig import SceneExtent
from nvs.models.image_based.warp import estimate_depth_maps, pull_push
from nvs.models.method import TrainingSet
from nvs.models.plane_sweep import small_photo
from nvs.models.rays import inverse

_SIDE = 256  # pixels, on the long side
_PREFIX = "coarse."  # of its tensors' names
_FILL_POWER = 4  # of the depths that are averaged


@dataclass(frozen=True, eq=False)
class CoarseDepth:
    model: WarpModel

    @classmethod
    def estimate(cls, data: TrainingSet, extent: SceneExtent, kept: Sequence[int]) -> "CoarseDepth":
        photos = [small_photo(data.photos, index, _SIDE) for index in kept]
        images = [np.rint(255 * np.nan_to_num(image)).astype(np.uint8).transpose(2, 0, 1).copy() for _, image in photos]
        on_device = (
            [torch.from_numpy(each).to(data.device) for each in arrays]
            for arrays in (images, estimate_depth_maps(photos, extent))
        )
        return cls(WarpModel(replace(extent.rig, cameras=[camera for camera, _ in photos]), *on_device))

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "CoarseDepth":
        own = {name.removeprefix(_PREFIX): each for name, each in tensors.items() if name.startswith(_PREFIX)}
        return cls(WarpModel.from_tensors(own))

    def tensors(self) -> dict[str, Tensor]:
        return {_PREFIX + name: each for name, each in self.model.tensors().items()}

    def inv_depth(self, camera: Camera) -> Tensor:
        """Return [H, W], which is 0 where nothing is known. It is rendered no finer than the photos' copies."""
        small = camera.scaled(min(1, self.model.rig.cameras[0].fx / camera.fx))
        geometry = self.model.render(Viewpoint(small), geometry=True).geometry
        assert geometry is not None
        size = camera.height, camera.width
        return functional.interpolate(inverse(geometry.mean_depth)[None, None], size, mode="nearest-exact")[0, 0]


def filled_inv_depth(inv_depth: Tensor, typical_depth: float) -> Tensor:
    """Give the pixels [H, W] that have no surface an inverse depth from those around them. This runs on the CPU.

    A gap mostly shows what lies behind its surroundings, so the mean is of a power of depth, which favors the far side.
    """
    values = inv_depth.cpu().numpy() * typical_depth
    if not (known := values > 0).any():
        return torch.full_like(inv_depth, 1 / typical_depth)
    filled = pull_push(values.clip(1e-4, 1e4) ** -_FILL_POWER * known, known) ** (-1 / _FILL_POWER) / typical_depth
    return torch.where(inv_depth > 0, inv_depth, inv_depth.new_tensor(filled))
