"""Rasterising: blending projected splats, front to back, into planes."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nvs.kernels.backends import kernels_for
from nvs.kernels.splat_layout import COLOUR_PLANES, GEOMETRY_PLANES, USAGE, Projected, Tiles


def rasterise(
    projected: Projected,
    tiles: Tiles,
    background: tuple[float, float, float],
    *,
    geometry: bool = False,
    usage: Tensor | None = None,
) -> Tensor:
    """The planes [COLOUR_PLANES or GEOMETRY_PLANES, H, W] that splat_layout lists, all differentiable by the records.

    The backward pass adds to `usage` [splats, USAGE], if there is one.
    """
    if usage is not None and usage.shape != (len(projected.records), USAGE):
        raise ValueError(f"usage must be [splats, {USAGE}]")
    plane_count = GEOMETRY_PLANES if geometry else COLOUR_PLANES
    return _Rasterisation.apply(projected.records, projected, tiles, background, plane_count, usage)


class _Rasterisation(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        records: Tensor,
        projected: Projected,
        tiles: Tiles,
        background: tuple[float, float, float],
        plane_count: int,
        usage: Tensor | None,
    ) -> Tensor:
        projected = replace(projected, records=records.detach())
        planes, trace = kernels_for(records, "rasteriser").rasterise(projected, tiles, background, plane_count)
        ctx.save_for_backward(planes)
        ctx.inputs = projected, tiles, trace, usage
        return planes

    @staticmethod
    def backward(ctx: Any, d_planes: Tensor) -> tuple[Tensor | None, ...]:
        (planes,) = ctx.saved_tensors
        projected, tiles, trace, usage = ctx.inputs
        kernels = kernels_for(planes, "rasteriser_backward")
        d_records = kernels.rasterise_backward(projected, tiles, trace, planes, d_planes.contiguous(), usage)
        return d_records, None, None, None, None, None
