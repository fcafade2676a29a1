"""The photometric loss: L1 and SSIM, fused with their gradient."""

from typing import Any

import torch
from torch import Tensor

from nvs.kernels import backends


def photometric_loss(
    planes: Tensor, photo: Tensor, mask: Tensor | None, background: tuple[float, float, float], ssim_weight: float
) -> tuple[Tensor, Tensor]:
    """(1 - ssim_weight) L1 + ssim_weight (1 - SSIM), differentiable by `planes`; and the mean squared error.

    planes  float32 [3 or more, H, W], colour first. Taking them all spares autograd the copy that a slice costs.
    photo   uint8 [3, H, W], or [4, H, W] with straight alpha, which is laid over `background`.
    mask    bool [H, W]. Where it is false, and beyond the edges, both pictures count as black.
    """
    if planes.dtype != torch.float32 or photo.dtype != torch.uint8 or len(planes) < 3 or len(photo) not in (3, 4):
        raise ValueError("the loss takes float32 planes and a uint8 photo, each with three of colour")
    if photo.shape[1:] != planes.shape[1:] or (mask is not None and mask.shape != planes.shape[1:]):
        raise ValueError("the planes, the photo and the mask must have one size")
    mask = None if mask is None else mask.bool().contiguous()
    return _PhotometricLoss.apply(planes.contiguous(), photo.contiguous(), mask, background, float(ssim_weight))


class _PhotometricLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        planes: Tensor,
        photo: Tensor,
        mask: Tensor | None,
        background: tuple[float, float, float],
        ssim_weight: float,
    ) -> tuple[Tensor, Tensor]:
        figures, d_planes = backends.kernels_for(planes, "loss").photometric_loss(
            planes, photo, mask, background, ssim_weight
        )
        loss, squared_error = figures.unbind()
        ctx.save_for_backward(d_planes)
        ctx.mark_non_differentiable(squared_error)
        return loss, squared_error

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        (d_planes,) = ctx.saved_tensors
        # Looking at the factor is free on the CPU and saves a pass over the picture. On a GPU it would mean a wait.
        if backends.backend_name(d_loss) != "cpu" or d_loss.item() != 1:
            d_planes[:3].mul_(d_loss)  # the rest are zero; autograd refuses a second pass
        return d_planes, None, None, None, None
