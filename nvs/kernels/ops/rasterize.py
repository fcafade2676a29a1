"""This is the tile-based rasterizer of 3D Gaussian Splatting (Kerbl et al. 2023), with its binning stage."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nvs.kernels.backends import backend_for
from nvs.kernels.splat_layout import ALL_CHANNELS, DENSIFY_STATS, RGBA_CHANNELS, BinLimits, Projected, Rgb, Tiles


def bin_splats(projected: Projected, limits: BinLimits | None = None) -> Tiles:
    """Pair each splat with the tiles that its box overlaps.

    The back end chooses the tiles' size, and may drop the pairs in which the splat reaches no pixel.
    """
    return backend_for(projected.records).bin_splats(projected, limits)


def rasterize(
    projected: Projected, tiles: Tiles, background: Rgb, *, geometry: bool = False, densify_stats: Tensor | None = None
) -> Tensor:
    """Return the image [RGBA_CHANNELS or ALL_CHANNELS, H, W] of splat_layout, differentiable by the records.

    The backward pass adds to `densify_stats` [splats, DENSIFY_STATS], if it is given.
    """
    if densify_stats is not None and densify_stats.shape != (len(projected.records), DENSIFY_STATS):
        raise ValueError(f"densify_stats must be [splats, {DENSIFY_STATS}]")
    channels = ALL_CHANNELS if geometry else RGBA_CHANNELS
    return _Rasterize.apply(projected.records, projected, tiles, background, channels, densify_stats)


class _Rasterize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        records: Tensor,
        projected: Projected,
        tiles: Tiles,
        background: Rgb,
        channels: int,
        densify_stats: Tensor | None,
    ) -> Tensor:
        projected = replace(projected, records=records.detach())
        image, trace = backend_for(records).rasterize(projected, tiles, background, channels)
        ctx.save_for_backward(image)
        ctx.inputs = projected, tiles, trace, densify_stats
        return image

    @staticmethod
    def backward(ctx: Any, d_image: Tensor) -> tuple[Tensor | None, ...]:
        (image,) = ctx.saved_tensors
        projected, tiles, trace, densify_stats = ctx.inputs
        backend = backend_for(image)
        d_records = backend.rasterize_backward(projected, tiles, trace, image, d_image.contiguous(), densify_stats)
        return d_records, None, None, None, None, None
