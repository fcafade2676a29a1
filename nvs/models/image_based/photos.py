"""This module stores photos in a model, and looks up the pixels of a new view in them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nvs.geometry.camera import Camera
from nvs.models.image_based.rig import CameraRig
from nvs.models.method import Method, TrainingSet
from nvs.models.settings import setting
from nvs.project.photos import PhotoCache

_MAX_UNFILTERED_ZOOM = 0.75  # A photo that is shown smaller than this is box-filtered first, against aliasing.


@dataclass(frozen=True)
class SourcePhotoMethod(Method):
    """This is the base of the methods that take no steps, and whose model holds the photos themselves."""

    max_photos: int = setting(200, "[3, 10000]", "The most photos that the model keeps.", fixed=True)
    max_pixels: int = setting(
        150_000_000, "[1, 1e10]", "The most pixels of the kept photos together. At least 3 photos are kept.", fixed=True
    )

    def default_seconds(self, data: TrainingSet) -> float:
        return 0.0

    def kept_photos(self, rig: CameraRig) -> list[int]:
        """Return the indices of the most varied photos, as many as the limits allow."""
        cameras = rig.cameras
        count = max(3, min(self.max_photos, self.max_pixels // max(each.width * each.height for each in cameras)))
        return rig.keep_most_varied(count)


@dataclass(frozen=True, eq=False)
class SourcePhotos:
    rig: CameraRig
    images: Sequence[Tensor]  # uint8 [4, H, W] with straight alpha, one for each camera
    masks: Sequence[Tensor]  # bool [H, W], false where the image is to be ignored; [1, 1] if it has no mask

    @classmethod
    def read(cls, cache: PhotoCache, rig: CameraRig, indices: Sequence[int]) -> "SourcePhotos":
        """The `rig` has the cameras of all the photos in the cache."""
        images, masks = [], []
        for photo in cache.iterate(indices):
            images.append(torch.cat([photo.pixels, torch.full_like(photo.pixels[:1], 255)])[:4].clone())
            masks.append(images[-1].new_ones(1, 1, dtype=torch.bool) if photo.mask is None else photo.mask)
        return cls(replace(rig, cameras=[rig.cameras[index] for index in indices]), images, masks)

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "SourcePhotos":
        rig = CameraRig.from_tensors(tensors)
        return cls(rig, stored_images(tensors, rig), stored_maps(tensors, "mask", rig, torch.bool))

    def tensors(self) -> dict[str, Tensor]:
        return self.rig.tensors() | numbered(image=self.images, mask=self.masks)

    def shows(self, index: int, coords: Tensor) -> Tensor:
        """Return whether [H, W] a photo has an unmasked color at `coords` [1, H, W, 2]."""
        inside = torch.maximum(coords[0, ..., 0].abs(), coords[0, ..., 1].abs()) < 1
        if self.masks[index].numel() == 1:
            return inside & self.masks[index]
        return inside & (sample(self.masks[index][None].float(), coords, "bilinear", "border")[0] > 0.99)


def numbered(**lists: Sequence[Tensor | None]) -> dict[str, Tensor]:
    """Name the tensors of each list NAME.0, NAME.1 and so on. A None leaves a gap in the numbers."""
    named = {f"{name}.{number}": each for name, tensors in lists.items() for number, each in enumerate(tensors)}
    return {name: each for name, each in named.items() if each is not None}


def stored_images(tensors: dict[str, Tensor], rig: CameraRig, channels: Sequence[int] = (4,)) -> list[Tensor]:
    """Return uint8 [C, H, W] for each camera, where C is one of `channels`."""
    images = [tensors[f"image.{number}"] for number in range(len(rig.cameras))]
    for camera, image in zip(rig.cameras, images, strict=True):
        if image.dtype != torch.uint8 or image.shape not in [(each, camera.height, camera.width) for each in channels]:
            raise ValueError("an image is not its camera's size")
    return images


def stored_maps(tensors: dict[str, Tensor], name: str, rig: CameraRig, dtype: torch.dtype) -> list[Tensor]:
    """Return a map [h, w] of any size for each camera."""
    maps = [tensors[f"{name}.{number}"] for number in range(len(rig.cameras))]
    if not all((each.ndim, each.dtype) == (2, dtype) and each.numel() and each.isfinite().all() for each in maps):
        raise ValueError(f"a map of {name} is not finite {dtype} [h, w]")
    return maps


def reproject(camera: Camera, other: Camera, grid: Tensor, inv_depth: Tensor) -> tuple[Tensor, Tensor]:
    """Return where the camera's homogeneous pixels `grid` [3, H, W] lie in the other's image, and their inverse depth.

    The places [1, H, W, 2] run from -1 to 1 across the image, as `grid_sample` takes them. A point behind the other
    camera falls outside, and its inverse depth [H, W] is 0. With `inv_depth` [P, 1, 1], both gain an axis of P planes.
    """
    centering = np.array([[2, 0, -1], [0, 2, -1], [0, 0, 1]])
    transfer = grid.new_tensor(centering @ camera.transfer(other.resized(1, 1)))
    at_infinity = (transfer[:, :3] @ grid.flatten(1)).view_as(grid)
    x, y, ratio = (each.addcmul(shift, inv_depth) for each, shift in zip(at_infinity, transfer[:, 3], strict=True))
    inv_ratio = ratio.clamp(min=1e-6).reciprocal_()
    coords = torch.stack([torch.where(ratio > 1e-6, x * inv_ratio, 3), y * inv_ratio], -1)
    return coords[None], inv_depth * inv_ratio * (ratio > 0)


def sample(channels: Tensor, coords: Tensor, mode: str, padding_mode: str = "zeros") -> Tensor:
    return functional.grid_sample(channels[None], coords, mode, padding_mode, align_corners=False)[0]


def sample_image(image: Tensor, coords: Tensor, zoom: float, mode: str = "bicubic") -> Tensor:
    """Return the premultiplied RGBA [4, H, W] of a uint8 image, for a view with `zoom` times its focal length."""
    rgba = image / 255
    rgba[:3] *= rgba[3]
    if zoom < _MAX_UNFILTERED_ZOOM:
        size = [max(1, round(zoom * side)) for side in rgba.shape[1:]]
        rgba = functional.interpolate(rgba[None], size, mode="area")[0]
    return sample(rgba, coords, mode, "border")
