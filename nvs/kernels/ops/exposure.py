"""This operation applies a photo's exposure, white balance, vignetting and tone curve to a whole rendering."""

from typing import Any

import torch
from torch import Tensor

from nvs.kernels.backends import backend_for
from nvs.kernels.splat_layout import EXPOSURE_COEFFS, Rgb


def apply_exposure(
    image: Tensor, coeffs: Tensor, squared_radii: Tensor, background: Rgb, gain_map: Tensor | None = None
) -> Tensor:
    """Return the colour [3, H, W] that the photo would show, differentiable by `image`, `coeffs` and `gain_map`.

    image          float32 [4, H, W]: colour over `background`, and alpha. The background keeps its colour.
    coeffs         float32 [EXPOSURE_COEFFS].
    squared_radii  float32 [H, W].
    gain_map       float32 [H, W], which is added to the log gains.
    """
    if image.shape != (4, *squared_radii.shape) or coeffs.shape != (EXPOSURE_COEFFS,):
        raise ValueError(f"exposure takes four channels of the size of the radii, and {EXPOSURE_COEFFS} numbers")
    if gain_map is not None and gain_map.shape != squared_radii.shape:
        raise ValueError("the map of gains must be the size of the radii")
    parts = image, coeffs, squared_radii, gain_map
    return _Exposure.apply(*(None if part is None else part.float().contiguous() for part in parts), background)


class _Exposure(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, image: Tensor, coeffs: Tensor, radii: Tensor, gain_map: Tensor | None, background: Rgb
    ) -> Tensor:
        ctx.save_for_backward(image, coeffs, radii, gain_map)
        ctx.background = background
        return backend_for(image).expose(image, coeffs, radii, gain_map, background)

    @staticmethod
    def backward(ctx: Any, d_color: Tensor) -> tuple[Tensor, Tensor, None, Tensor | None, None]:
        (image, coeffs, radii, gain_map), backend = ctx.saved_tensors, backend_for(d_color)
        d_image, sums = backend.expose_backward(image, coeffs, radii, gain_map, ctx.background, d_color.contiguous())
        return d_image[:4], sums.sum(0)[:EXPOSURE_COEFFS], None, None if gain_map is None else d_image[4], None
