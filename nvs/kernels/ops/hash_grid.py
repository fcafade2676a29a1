"""This is the multiresolution hash encoding of Instant NGP (Müller et al. 2022), damped by the pixel's footprint."""

from typing import Any

import torch
from torch import Tensor

from nvs.kernels.backends import backend_for
from nvs.kernels.field_layout import FEATURES


def hash_encode(
    table: Tensor, levels: Tensor, points: Tensor, footprints: Tensor, gradient: Tensor | None = None
) -> Tensor:
    """Return features [N, levels x FEATURES] at `points` [3, N] of the unit cube, differentiable by table and points.

    `table` and `levels` are as `field_layout.grid_levels` makes them. `footprints` [N] are pixels' widths, in the
    cube's units. With `gradient`, the backward pass adds the table's gradient to that instead of returning it, which
    spares clearing and adding the largest tensor of a step.
    """
    if table.shape[1:] != (FEATURES,) or table.dtype != torch.float32 or not table.is_contiguous():
        raise ValueError(f"the table must be contiguous float32 [entries, {FEATURES}]")
    if points.shape != (3, len(footprints)) or (gradient is not None and gradient.shape != table.shape):
        raise ValueError("the points must be [3, N] for N footprints, and the gradient shaped like the table")
    return _HashEncode.apply(
        table, levels, points.float().contiguous(), footprints.detach().float().contiguous(), gradient
    )


class _HashEncode(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, table: Tensor, levels: Tensor, points: Tensor, footprints: Tensor, gradient: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(table, levels, points, footprints)
        ctx.gradient = gradient
        return backend_for(table).hash_encode(table, levels, points, footprints)

    @staticmethod
    def backward(ctx: Any, d_features: Tensor) -> tuple[Tensor | None, ...]:
        table, levels, points, footprints = ctx.saved_tensors
        backend, d_features = backend_for(table), d_features.contiguous()
        d_table = d_points = None
        if ctx.needs_input_grad[0]:
            d_table = torch.zeros_like(table) if ctx.gradient is None else ctx.gradient
            backend.add_table_gradient(d_table, levels, points, footprints, d_features)
        if ctx.needs_input_grad[2]:
            d_points = backend.point_gradient(table, levels, points, footprints, d_features)
        return d_table if ctx.gradient is None else None, None, d_points, None, None
