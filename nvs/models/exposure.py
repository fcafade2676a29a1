"""The exposure model turns the scene's colors into a photo's: gain, white balance, vignetting and clipped highlights.

The formula is in nvs.kernels.formulas.exposure, and nvs.training.camera_opt optimizes its parameters.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

import torch
from torch import Tensor

from nvs.geometry.camera import Camera
from nvs.kernels.formulas.exposure import gain
from nvs.models.base import WHITE, Model, ModelWrapper, Rendering, Viewpoint
from nvs.project.corrections import Exposure


def exposure_gains(exposure: Exposure, camera: Camera, device: torch.device) -> Tensor:
    """Return the factors [3, H, W] on the scene's color for a whole image."""
    radii = squared_radii(camera, device)
    k1, k2 = radii.new_tensor(exposure.vignetting)
    return gain(radii.new_tensor(exposure.log_gains)[:, None, None], k1, k2, radii)


def squared_radii(camera: Camera, device: torch.device) -> Tensor:
    """Return [H, W] from the principal point, with half the image's diagonal as 1. It is cached: do not change it."""
    return _squared_radii(camera.width, camera.height, camera.cx, camera.cy, device)


@lru_cache(maxsize=4)
def _squared_radii(width: int, height: int, cx: float, cy: float, device: torch.device) -> Tensor:
    x, y = torch.arange(width, device=device) + (0.5 - cx), torch.arange(height, device=device) + (0.5 - cy)
    return (x**2 + y[:, None] ** 2) * (4 / (width**2 + height**2))


def apply_gains(color: Tensor, gains: Tensor, background: Tensor | None = None) -> Tensor:
    """Multiply `color` [3, ...] by `gains`, except for the part of it that is `background` showing through alpha.

    The result is clipped at white, as photos are, so a highlight that one photo clips can be as bright as the others
    need. The gradient passes straight through the clipping, so what is too bright can still come down.
    """
    result = color * gains if background is None else torch.lerp(background, color, gains)
    result.detach().clamp_(max=1)
    return result


@dataclass(eq=False)
class _WithExposure(ModelWrapper):
    exposure: Exposure
    has_alpha: bool

    def render(self, viewpoint: Viewpoint, *, geometry: bool = False) -> Rendering:
        rendering = self.model.render(viewpoint, geometry=geometry)
        gains, background = exposure_gains(self.exposure, viewpoint.camera, self.device), None
        if self.has_alpha:
            background = gains.new_tensor(viewpoint.background or WHITE)[:, None, None] * (1 - rendering.alpha)
        return replace(rendering, color=apply_gains(rendering.color, gains, background))


def with_exposure(model: Model, exposure: Exposure | None, has_alpha: bool) -> Model:
    """Return the model as a camera with that exposure shows it. Without alpha, the background is exposed too."""
    return model if exposure is None else _WithExposure(model, exposure, has_alpha)
