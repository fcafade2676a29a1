"""Depth-normal consistency: a loss that lays splats flat in one surface. See formulas.planes."""

from typing import Any

import torch
from torch import Tensor

from nvs.kernels.backends import kernels_for
from nvs.kernels.splat_layout import ALL_CHANNELS, ALPHA_CHANNEL, RGBA_CHANNELS, Intrinsics, NormalConsistency


def normal_consistency_loss(planes: Tensor, lens: Intrinsics, smoothing: NormalConsistency) -> tuple[Tensor, Tensor]:
    """The first COLOUR_PLANES of `planes` [GEOMETRY_PLANES, H, W], and the loss: a mean over all pixels.

    Taking colour from here lets the two gradients meet in one tensor, where a slice would cost two more passes.
    """
    if planes.shape != (ALL_CHANNELS, lens.height, lens.width) or planes.dtype != torch.float32:
        raise ValueError("consistency takes all the rasteriser's planes, at the size of the lens")
    return _Consistency.apply(planes.contiguous(), lens, smoothing)


class _Consistency(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, planes: Tensor, lens: Intrinsics, smoothing: NormalConsistency) -> tuple[Tensor, Tensor]:
        pixels = lens.width * lens.height
        each = smoothing._replace(normals=smoothing.normals / pixels)
        loss, ctx.d_planes = kernels_for(planes, "consistency").consistency_loss(planes, lens, each)
        return planes[:RGBA_CHANNELS], loss

    @staticmethod
    def backward(ctx: Any, d_colour: Tensor, d_loss: Tensor) -> tuple[Tensor, None, None]:
        d_planes = ctx.d_planes
        del ctx.d_planes  # it is changed in place, so a second pass must fail
        d_planes[ALPHA_CHANNEL:] *= d_loss
        d_planes[:ALPHA_CHANNEL] = d_colour[:ALPHA_CHANNEL]
        d_planes[ALPHA_CHANNEL] += d_colour[ALPHA_CHANNEL]
        return d_planes, None, None
