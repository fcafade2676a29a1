"""This module shows an image from the splats' rasterizer as a training photo's camera and light would."""

import torch
from torch import Tensor

from nvs.kernels.ops.exposure import apply_exposure
from nvs.kernels.splat_layout import MEDIAN_CHANNEL, NORMAL_CHANNEL, RGBA_CHANNELS, Rgb
from nvs.models.exposure import gain_map
from nvs.models.method import PhotoParams
from nvs.models.splats.sky_dome import SkyDome


def shading_normals(image: Tensor, sky: SkyDome | None) -> Tensor:
    """Return the unit normals [3, H, W] of an `image` with geometry, in the camera's axes. The sky's are 0.

    They have no gradient, so that a cast shadow cannot bend the surface.
    """
    normals = image[NORMAL_CHANNEL : NORMAL_CHANNEL + 3].detach()
    scale = normals.square().sum(0).clamp(min=1e-6).rsqrt()
    return normals * (scale if sky is None else torch.where(image[MEDIAN_CHANNEL] * sky.radius > 0.5, scale, 0))


def expose_image(
    image: Tensor, normals: Tensor | None, params: PhotoParams, squared_radii: Tensor, background: Rgb
) -> Tensor:
    """Return the color [3, H, W] for an `image` [4 or more, H, W]. `params` with a light need the `normals`."""
    varying = gain_map(squared_radii, params.local_gains, params.light, normals)
    rgba = image if len(image) == RGBA_CHANNELS else image[:RGBA_CHANNELS]  # A slice would cost a copy of the gradient.
    return apply_exposure(rgba, params.coeffs, squared_radii, background, varying)
