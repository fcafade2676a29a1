"""Binning: which splats may touch each tile of the picture, and in what order.

Rasterising: blending projected splats, front to back, into planes.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nvs.kernels.backends import kernels_for
from nvs.kernels.splat_layout import ALL_CHANNELS, DENSIFY_STATS, RGBA_CHANNELS, Projected, Tiles


def bin_splats(projected: Projected) -> Tiles:
    """Pair each splat with the tiles that its box overlaps.

    The back end chooses the tiles' size, and may drop the pairs in which the splat reaches no pixel.
    """
    return kernels_for(projected.records, "binning").bin_splats(projected)


def rasterize(
    projected: Projected,
    tiles: Tiles,
    background: tuple[float, float, float],
    *,
    geometry: bool = False,
    densify_stats: Tensor | None = None,
) -> Tensor:
    """The planes [COLOUR_PLANES or GEOMETRY_PLANES, H, W] that splat_layout lists, all differentiable by the records.

    The backward pass adds to `usage` [splats, USAGE], if there is one.
    """
    if densify_stats is not None and densify_stats.shape != (len(projected.records), DENSIFY_STATS):
        raise ValueError(f"usage must be [splats, {DENSIFY_STATS}]")
    plane_count = ALL_CHANNELS if geometry else RGBA_CHANNELS
    return _Rasterisation.apply(projected.records, projected, tiles, background, plane_count, densify_stats)


class _Rasterisation(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        records: Tensor,
        projected: Projected,
        tiles: Tiles,
        background: tuple[float, float, float],
        plane_count: int,
        densify_stats: Tensor | None,
    ) -> Tensor:
        projected = replace(projected, records=records.detach())
        planes, trace = kernels_for(records, "rasteriser").rasterise(projected, tiles, background, plane_count)
        ctx.save_for_backward(planes)
        ctx.inputs = projected, tiles, trace, densify_stats
        return planes

    @staticmethod
    def backward(ctx: Any, d_planes: Tensor) -> tuple[Tensor | None, ...]:
        (planes,) = ctx.saved_tensors
        projected, tiles, trace, densify_stats = ctx.inputs
        kernels = kernels_for(planes, "rasteriser_backward")
        d_records = kernels.rasterise_backward(projected, tiles, trace, planes, d_planes.contiguous(), densify_stats)
        return d_records, None, None, None, None, None
