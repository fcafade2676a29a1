"""From the scene's own colours to a photo's: exposure, white balance, vignetting and clipped highlights."""

from dataclasses import dataclass, replace
from functools import lru_cache

import torch
from torch import Tensor

from nvs.geometry.camera import Camera
from nvs.models.base import WHITE, Model, ModelWrapper, Rendering, Viewpoint
from nvs.project.corrections import Exposure


def gains(log_gains: Tensor, vignetting: Tensor, squared_radii: Tensor) -> Tensor:
    """[3, ...], from `log_gains` [3, ...] and `vignetting` [2], as `Look` defines them."""
    return log_gains.exp() * (torch.addcmul(vignetting[0], vignetting[1], squared_radii) * squared_radii).exp()


def exposure_gains(look: Exposure, camera: Camera, device: torch.device) -> Tensor:
    """The same for a whole picture: [3, H, W]."""
    radii = squared_radii(camera, device)
    return gains(radii.new_tensor(look.log_gains)[:, None, None], radii.new_tensor(look.vignetting), radii)


def squared_radii(camera: Camera, device: torch.device) -> Tensor:
    """[H, W] from the principal point, with half the picture's diagonal as 1. Shared: do not change it."""
    return _squared_radii(camera.width, camera.height, camera.cx, camera.cy, device)


@lru_cache(maxsize=4)
def _squared_radii(width: int, height: int, cx: float, cy: float, device: torch.device) -> Tensor:
    across, down = torch.arange(width, device=device) + (0.5 - cx), torch.arange(height, device=device) + (0.5 - cy)
    return (across**2 + down[:, None] ** 2) * (4 / (width**2 + height**2))


def apply_gains(color: Tensor, factors: Tensor, behind: Tensor | None = None) -> Tensor:
    """`colour` [3, ...] times `factors`, except for the part of it, `behind`, that is the background behind alpha.

    The result is cut off at white, as photos are, so a highlight that one photo clips can be as bright as the others
    need. The gradient passes the cut, so what is too bright can still come down.
    """
    result = color * factors if behind is None else torch.lerp(behind, color, factors)
    result.detach().clamp_(max=1)
    return result


@dataclass(eq=False)
class _Photographed(ModelWrapper):
    look: Exposure
    has_alpha: bool

    def render(self, viewpoint: Viewpoint, *, geometry: bool = False) -> Rendering:
        rendering = self.model.render(viewpoint, geometry=geometry)
        color, factors = rendering.color, exposure_gains(self.look, viewpoint.camera, self.device)
        behind = None
        if self.has_alpha:
            behind = color.new_tensor(viewpoint.background or WHITE)[:, None, None] * (1 - rendering.alpha)
        return replace(rendering, color=apply_gains(color, factors, behind))


def with_exposure(model: Model, look: Exposure | None, has_alpha: bool) -> Model:
    """The model as a camera with that look shows it. Without alpha, the model's background is part of the scene."""
    return model if look is None else _Photographed(model, look, has_alpha)
