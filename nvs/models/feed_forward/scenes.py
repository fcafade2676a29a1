"""Posed images, the scenes that they are taken from, and the examples that a network learns from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor

from nvs.geometry.camera import Camera, Window
from nvs.geometry.view_selection import pose_distances
from nvs.models.pull_push import pull_push

Bounds = tuple[float, float]  # the near and far depth, along a camera's optical axis


@dataclass(frozen=True, eq=False)
class PosedImage:
    camera: Camera
    rgba: Tensor  # float32 [4, H, W]: sRGB from 0 to 1, premultiplied by alpha
    bounds: Bounds
    mask: Tensor | None = None  # bool [H, W]; false = ignore
    depth: Tensor | None = None  # [H, W] along the optical axis, 0 where unknown; only generated scenes have it

    @classmethod
    def from_pixels(cls, camera: Camera, pixels: Tensor, bounds: Bounds, mask: Tensor | None = None) -> Self:
        """Take uint8 `pixels` [3 or 4, H, W], with straight alpha."""
        values = pixels / 255
        alpha = values[3:] if len(values) == 4 else torch.ones_like(values[:1])
        return cls(camera, torch.cat([values[:3] * alpha, alpha]), bounds, mask)

    @property
    def color(self) -> Tensor:
        """The image [3, H, W] over white."""
        return over_white(self.rgba)

    def inpainted(self) -> Self:
        """Fill the masked pixels from their surroundings, on the CPU, for a network that reads every pixel."""
        if self.mask is None:
            return self
        known, channels = self.mask.cpu().numpy(), (self.rgba * self.mask).cpu().numpy()
        return replace(self, rgba=self.rgba.new_tensor(np.stack([pull_push(each, known) for each in channels])))

    def cut(self, window: Window) -> Self:
        left, top, right, bottom = window
        cropped = self._mapped(lambda values: values[..., top:bottom, left:right])
        return replace(cropped, camera=self.camera.cut(window))

    def to(self, device: torch.device) -> Self:
        return self._mapped(lambda values: values.to(device))

    def _mapped(self, change: Callable[[Tensor], Tensor]) -> Self:
        mask, depth = (None if each is None else change(each) for each in (self.mask, self.depth))
        return replace(self, rgba=change(self.rgba), mask=mask, depth=depth)


class PosedScene(Protocol):
    """A scene has two cameras or more. It reads or renders an image only when that is asked for."""

    @property
    def cameras(self) -> Sequence[Camera]: ...

    @property
    def typical_depth(self) -> float: ...

    def image(self, index: int) -> PosedImage: ...


# This gives the scene of a run's example number 0, 1, 2... For resuming to be exact, the scene must follow from that
# number and the run's seed alone. Making a scene may be slow, so nearby numbers may share one.
SceneSupply = Callable[[int], PosedScene]


@dataclass(frozen=True)
class Example:
    """The network is to render the targets from the sources."""

    sources: Sequence[PosedImage]
    targets: Sequence[PosedImage]

    @classmethod
    def of(cls, scene: PosedScene, sources: Sequence[int], targets: Sequence[int]) -> Self:
        return cls([scene.image(index) for index in sources], [scene.image(index) for index in targets])

    def to(self, device: torch.device) -> "Example":
        return Example([each.to(device) for each in self.sources], [each.to(device) for each in self.targets])


def nearest_views(scene: PosedScene, camera: Camera) -> list[int]:
    """Return the indices of all the scene's cameras, from the most similar pose to the least."""
    return np.argsort(pose_distances(camera, scene.cameras, scene.typical_depth), kind="stable").tolist()


def over_white(rgba: Tensor) -> Tensor:
    """Composite premultiplied `rgba` [4, ...] over white, giving [3, ...]."""
    return rgba[:3] + (1 - rgba[3])
