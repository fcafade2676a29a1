"""This module shrinks photos with a box filter in torch, as OpenCV's INTER_AREA does, so that they stay on a GPU."""

import torch
from torch import Tensor


def shrink_pixels(pixels: Tensor, width: int, height: int) -> Tensor:
    """Shrink uint8 [3 or 4, H, W], weighting colour by alpha if there is any."""
    values = pixels.float()
    values[:3] *= values[3:] if len(values) == 4 else 1
    values = _area_mean(values, width, height)
    values[:3] /= values[3:].clamp(min=1e-6) if len(values) == 4 else 1
    return values.round_().to(torch.uint8).contiguous()


def shrink_mask(mask: Tensor, width: int, height: int) -> Tensor:
    """Shrink bool [H, W]. A pixel that is partly false becomes false."""
    return (_area_mean(mask.float(), width, height) > 0.9999).contiguous()


def _area_mean(values: Tensor, width: int, height: int) -> Tensor:
    return _mean_across(_mean_across(values, width).mT, height).mT


def _mean_across(values: Tensor, new: int) -> Tensor:
    """In units where an old pixel is `new` wide and a new one `old` wide, all edges and overlaps are whole numbers."""
    old = values.shape[-1]
    left = torch.arange(new, device=values.device)[:, None] * old
    taps = left // new + torch.arange(-(-old // new) + 1, device=values.device)  # [new, the most that one overlaps]
    overlaps = (torch.minimum((taps + 1) * new, left + old) - torch.maximum(taps * new, left)).clamp(min=0)
    return (values[..., taps.clamp(max=old - 1)] * (overlaps / old)).sum(-1)
