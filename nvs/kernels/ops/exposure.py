"""This operation applies a photo's exposure, white balance and vignetting to a whole rendering."""

from typing import Any

import torch
from torch import Tensor

from nvs.kernels.backends import backend_for
from nvs.kernels.splat_layout import Rgb


def apply_exposure(image: Tensor, coeffs: Tensor, squared_radii: Tensor, background: Rgb) -> Tensor:
    """Return the colour [3, H, W] that the photo would show, differentiable by `image` and `coeffs`.

    image          float32 [4, H, W]: colour over `background`, and alpha. The background keeps its colour.
    coeffs         float32 [5]: three log gains, and the vignetting's two coefficients.
    squared_radii  float32 [H, W].
    """
    if image.shape != (4, *squared_radii.shape) or coeffs.shape != (5,):
        raise ValueError("exposure takes four channels of the size of the radii, and five numbers")
    parts = [part.float().contiguous() for part in (image, coeffs, squared_radii)]
    return _Exposure.apply(*parts, background)


class _Exposure(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, image: Tensor, coeffs: Tensor, squared_radii: Tensor, background: Rgb) -> Tensor:
        ctx.save_for_backward(image, coeffs, squared_radii)
        ctx.background = background
        return backend_for(image).expose(image, coeffs, squared_radii, background)

    @staticmethod
    def backward(ctx: Any, d_color: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (image, coeffs, radii), backend = ctx.saved_tensors, backend_for(d_color)
        d_image, sums = backend.expose_backward(image, coeffs, radii, ctx.background, d_color.contiguous())
        return d_image, sums.sum(0)[:5], None, None
