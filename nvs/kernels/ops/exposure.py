"""A photo's exposure, white balance and vignetting, applied to a whole rendering. See nvs.models.exposure."""

from typing import Any

import torch
from torch import Tensor

from nvs.kernels.backends import kernels_for


def apply_exposure(
    planes: Tensor, look: Tensor, squared_radii: Tensor, background: tuple[float, float, float]
) -> Tensor:
    """The colour [3, H, W] that the photo would show, differentiable by `planes` and `look`.

    planes         float32 [4, H, W]: colour over `background`, and alpha. The background keeps its colour.
    look           float32 [5]: three log gains, and the vignetting's two terms.
    squared_radii  float32 [H, W].
    """
    if planes.shape != (4, *squared_radii.shape) or look.shape != (5,):
        raise ValueError("exposure takes four planes of the size of the radii, and five numbers")
    parts = [part.float().contiguous() for part in (planes, look, squared_radii)]
    return _Exposure.apply(*parts, tuple(map(float, background)))


class _Exposure(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, planes: Tensor, look: Tensor, squared_radii: Tensor, background: tuple[float, ...]) -> Tensor:
        ctx.save_for_backward(planes, look, squared_radii)
        ctx.background = background
        return kernels_for(planes, "exposure").expose(planes, look, squared_radii, background)

    @staticmethod
    def backward(ctx: Any, d_colour: Tensor) -> tuple[Tensor, Tensor, None, None]:
        kernels = kernels_for(d_colour, "exposure")
        d_planes, sums = kernels.expose_backward(*ctx.saved_tensors, ctx.background, d_colour.contiguous())
        return d_planes, sums.sum(0)[:5], None, None
