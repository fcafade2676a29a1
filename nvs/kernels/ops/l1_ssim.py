"""This is the photometric loss of 3D Gaussian Splatting, L1 plus SSIM (Wang et al. 2004), fused with its gradient."""

from typing import Any

import torch
from torch import Tensor

from nvs.kernels import backends
from nvs.kernels.splat_layout import Rgb


def photometric_loss(
    image: Tensor, photo: Tensor, mask: Tensor | None, background: Rgb, ssim_weight: float
) -> tuple[Tensor, Tensor]:
    """Return (1 - ssim_weight) L1 + ssim_weight (1 - SSIM), differentiable by `image`, and the mean squared error.

    image   float32 [3 or more, H, W], colour first. Taking every channel spares autograd the copy that a slice costs.
    photo   uint8 [3, H, W], or [4, H, W] with straight alpha, which is laid over `background`.
    mask    bool [H, W]. Where it is false, and beyond the edges, both images count as black.
    """
    if image.dtype != torch.float32 or photo.dtype != torch.uint8 or len(image) < 3 or len(photo) not in (3, 4):
        raise ValueError("the loss takes a float32 image and a uint8 photo, each with three channels of colour")
    if photo.shape[1:] != image.shape[1:] or (mask is not None and mask.shape != image.shape[1:]):
        raise ValueError("the image, the photo and the mask must have one size")
    mask = None if mask is None else mask.bool().contiguous()
    return _PhotometricLoss.apply(image.contiguous(), photo.contiguous(), mask, background, float(ssim_weight))


class _PhotometricLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, image: Tensor, photo: Tensor, mask: Tensor | None, background: Rgb, ssim_weight: float
    ) -> tuple[Tensor, Tensor]:
        figures, d_image = backends.backend_for(image).photometric_loss(image, photo, mask, background, ssim_weight)
        loss, squared_error = figures.unbind()
        ctx.save_for_backward(d_image)
        ctx.mark_non_differentiable(squared_error)
        return loss, squared_error

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        (d_image,) = ctx.saved_tensors
        # Looking at the factor is free on the CPU and saves a pass over the image. On a GPU it would mean a wait.
        if backends.backend_name(d_loss) != "cpu" or d_loss.item() != 1:
            d_image[:3].mul_(d_loss)  # the rest are zero; autograd refuses a second pass
        return d_image, None, None, None, None
