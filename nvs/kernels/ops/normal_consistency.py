"""The depth-normal consistency loss (2DGS, Huang et al. 2024) lays splats flat in one surface."""

from typing import Any

import torch
from torch import Tensor

from nvs.kernels.backends import backend_for
from nvs.kernels.splat_layout import ALL_CHANNELS, ALPHA_CHANNEL, RGBA_CHANNELS, Intrinsics, NormalConsistency


def normal_consistency_loss(image: Tensor, lens: Intrinsics, config: NormalConsistency) -> tuple[Tensor, Tensor]:
    """Return the RGBA channels of `image` [ALL_CHANNELS, H, W], and the loss, which is a mean over all pixels.

    Taking colour from here lets the two gradients meet in one tensor, where a slice would cost two more passes.
    """
    if image.shape != (ALL_CHANNELS, lens.height, lens.width) or image.dtype != torch.float32:
        raise ValueError("the loss takes all the rasterizer's channels, at the camera's size")
    return _NormalConsistencyLoss.apply(image.contiguous(), lens, config)


class _NormalConsistencyLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, image: Tensor, lens: Intrinsics, config: NormalConsistency) -> tuple[Tensor, Tensor]:
        pixels = lens.width * lens.height
        each = config._replace(weight=config.weight / pixels)
        loss, ctx.d_image = backend_for(image).normal_consistency_loss(image, lens, each)
        return image[:RGBA_CHANNELS], loss

    @staticmethod
    def backward(ctx: Any, d_color: Tensor, d_loss: Tensor) -> tuple[Tensor, None, None]:
        d_image = ctx.d_image
        del ctx.d_image  # it is changed in place, so a second pass must fail
        d_image[ALPHA_CHANNEL:] *= d_loss
        d_image[:ALPHA_CHANNEL] = d_color[:ALPHA_CHANNEL]
        d_image[ALPHA_CHANNEL] += d_color[ALPHA_CHANNEL]
        return d_image, None, None
