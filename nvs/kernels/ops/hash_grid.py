"""The multiresolution hash grid: features of points, interpolated in each level and damped by the pixel's footprint."""

from typing import Any

import torch
from torch import Tensor

from nvs.kernels.backends import kernels_for
from nvs.kernels.field_layout import FEATURES


def hash_encode(
    table: Tensor, levels: Tensor, points: Tensor, footprints: Tensor, gradient: Tensor | None = None
) -> Tensor:
    """[N, levels x FEATURES] at `points` [3, N] of the unit cube, differentiable by the table and by the points.

    `table` and `levels` are as `field_layout.grid_levels` makes them. `footprints` [N] are pixels' widths, in the
    cube's units. With `gradient`, the backward pass adds the table's gradient to that instead of returning it, which
    spares clearing and adding the largest tensor of a step.
    """
    if table.shape[1:] != (FEATURES,) or table.dtype != torch.float32 or not table.is_contiguous():
        raise ValueError(f"the table must be contiguous float32 [entries, {FEATURES}]")
    if points.shape != (3, len(footprints)) or (gradient is not None and gradient.shape != table.shape):
        raise ValueError("the points must be [3, N] for N footprints, and the gradient shaped like the table")
    return _Lookup.apply(table, levels, points.float().contiguous(), footprints.detach().float().contiguous(), gradient)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, table: Tensor, levels: Tensor, points: Tensor, footprints: Tensor, gradient: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(table, levels, points, footprints)
        ctx.gradient = gradient
        return kernels_for(table, "hash_grid").look_up(table, levels, points, footprints)

    @staticmethod
    def backward(ctx: Any, d_features: Tensor) -> tuple[Tensor | None, ...]:
        table, levels, points, footprints = ctx.saved_tensors
        kernels, d_features = kernels_for(table, "hash_grid"), d_features.contiguous()
        d_table = d_points = None
        if ctx.needs_input_grad[0]:
            d_table = torch.zeros_like(table) if ctx.gradient is None else ctx.gradient
            kernels.add_table_gradient(d_table, levels, points, footprints, d_features)
        if ctx.needs_input_grad[2]:
            d_points = kernels.point_gradient(table, levels, points, footprints, d_features)
        return d_table if ctx.gradient is None else None, None, d_points, None, None
