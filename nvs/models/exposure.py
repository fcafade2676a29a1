"""The camera's processing turns the scene's colors into a photo's: gains, vignetting, tone curve and clipping.

The formulas are in nvs.kernels.formulas.exposure, and nvs.training.camera_opt optimizes their parameters.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

import torch
from torch import Tensor

from nvs.geometry.camera import Camera
from nvs.kernels.formulas.exposure import gain, respond, undo_response
from nvs.models.base import WHITE, Model, ModelWrapper, Rendering, Viewpoint
from nvs.project.corrections import GRID_SIDE, Exposure


def squared_radii(camera: Camera, device: torch.device) -> Tensor:
    """Return [H, W] from the principal point, with half the image's diagonal as 1. It is cached: do not change it."""
    return _squared_radii(camera.width, camera.height, camera.cx, camera.cy, device)


@lru_cache(maxsize=4)
def _squared_radii(width: int, height: int, cx: float, cy: float, device: torch.device) -> Tensor:
    x, y = torch.arange(width, device=device) + (0.5 - cx), torch.arange(height, device=device) + (0.5 - cy)
    return (x**2 + y[:, None] ** 2) * (4 / (width**2 + height**2))


def grid_weights(size: int, device: torch.device) -> Tensor:
    """Return the weights [size, GRID_SIDE] that interpolate linearly along an image, with a node on each edge."""
    places = (torch.arange(size, device=device) + 0.5) * ((GRID_SIDE - 1) / size)
    return (1 - (places[:, None] - torch.arange(GRID_SIDE, device=device)).abs()).clamp(min=0)


def gain_map(like: Tensor, local_gains: Tensor | None, light: Tensor | None, normals: Tensor | None) -> Tensor | None:
    """Return the log gains that vary over an image `like` [H, W], if there are any.

    `local_gains` [GRID_SIDE^2] are interpolated bilinearly. `light` [3] shades the unit `normals` [3, H, W], as the
    first-order spherical harmonics of irradiance do (Ramamoorthi and Hanrahan 2001). Both must be in the same axes.
    """
    found = None
    if local_gains is not None:  # The gradient of torch's own interpolation would add all pixels up by atomics.
        rows, columns = (grid_weights(size, like.device) for size in like.shape)
        found = rows @ local_gains.view(GRID_SIDE, GRID_SIDE) @ columns.T
    if light is not None and normals is not None:
        shading = (light[None] @ normals.flatten(1)).view(like.shape)
        found = shading if found is None else found + shading
    return found


def image_gains(exposure: Exposure, camera: Camera, device: torch.device, normals: Tensor | None = None) -> Tensor:
    """Return the factors [3, H, W] for a whole image. Without `normals`, the photo's light is left out."""
    radii = squared_radii(camera, device)
    parts = {name: radii.new_tensor(values) for name, values in exposure.parts.items()}
    k1, k2 = radii.new_tensor(exposure.vignetting)
    gains = gain(radii.new_tensor(exposure.log_gains)[:, None, None], k1, k2, radii)
    varying = gain_map(radii, parts.get("local_gains"), parts.get("light"), normals)
    return gains if varying is None else gains * varying.exp()


def exposed(rendering: Rendering, camera: Camera, exposure: Exposure, behind: Tensor | float = 0.0) -> Tensor:
    """Return the color [3, H, W] that the photo shows. `behind` is the background's part, which is not changed."""
    normals = None if rendering.geometry is None else rendering.geometry.normal
    gains = image_gains(exposure, camera, rendering.color.device, normals)
    return respond(rendering.color, behind, rendering.alpha if torch.is_tensor(behind) else 1.0, gains, exposure.curve)


def undo_exposure(photo: Tensor, camera: Camera, exposure: Exposure) -> Tensor:
    """Return the scene's own color for a `photo` [3, H, W]. That cannot undo the light, which would take normals."""
    return undo_response(photo, image_gains(exposure, camera, photo.device), exposure.curve)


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
        rendering = self.model.render(viewpoint, geometry=geometry or "light" in self.exposure.parts)
        behind: Tensor | float = 0.0
        if self.has_alpha:
            behind = rendering.color.new_tensor(viewpoint.background or WHITE)[:, None, None] * (1 - rendering.alpha)
        return replace(rendering, color=exposed(rendering, viewpoint.camera, self.exposure, behind))


def with_exposure(model: Model, exposure: Exposure | None, has_alpha: bool) -> Model:
    """Return the model as a camera with that exposure shows it. Without alpha, the background is exposed too."""
    return model if exposure is None else _WithExposure(model, exposure, has_alpha)
