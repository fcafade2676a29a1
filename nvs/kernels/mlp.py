"""A small MLP, fused: hidden activations never reach memory, and the backward pass computes them again."""

from typing import Any

import torch
from torch import Tensor

from nvs.kernels.backends import kernels_for
from nvs.kernels.cpu import buffers
from nvs.kernels.field_layout import MAX_LAYERS, MAX_WIDTH, WIDTH_UNIT, weight_count


def mlp(inputs: Tensor, weights: Tensor, widths: tuple[int, ...], outputs: int, *, mixed: bool = True) -> Tensor:
    """The last layer's first columns, [N, outputs], differentiable by `inputs` [N, widths[0]] and `weights`.

    With `mixed`, hardware that is faster at it multiplies in bfloat16. Sums are always float32.
    """
    if not 1 < len(widths) <= MAX_LAYERS + 1 or any(w % WIDTH_UNIT or not 0 < w <= MAX_WIDTH for w in widths):
        raise ValueError(f"an MLP has up to {MAX_LAYERS} layers, as wide as multiples of {WIDTH_UNIT} to {MAX_WIDTH}")
    if inputs.shape[1:] != widths[:1] or weights.shape != (weight_count(widths),) or not 0 < outputs <= widths[-1]:
        raise ValueError("the inputs, weights and outputs must fit the widths")
    return _Mlp.apply(inputs.float().contiguous(), weights.float().contiguous(), widths, outputs, mixed)


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weights: Tensor, widths: tuple[int, ...], outputs: int, mixed: bool
    ) -> Tensor:
        ctx.save_for_backward(inputs, weights)
        ctx.settings = widths, mixed
        return kernels_for(inputs, "mlp").mlp(inputs, weights, widths, outputs, mixed)

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weights), (widths, mixed) = ctx.saved_tensors, ctx.settings
        kernels = kernels_for(inputs, "mlp")
        d_inputs, d_weights = kernels.mlp_backward(inputs, weights, widths, d_outputs.contiguous(), mixed)
        return d_inputs, d_weights, None, None, None


def side_by_side(learned: Tensor, fixed: Tensor) -> Tensor:
    """An MLP's inputs [N, A + B], from `learned` [N, A], which they are differentiable by, and `fixed` [N, B]."""
    return _SideBySide.apply(learned, fixed) if learned.device.type == "cpu" else torch.cat([learned, fixed], 1)


class _SideBySide(torch.autograd.Function):
    """In recycled memory: for a large batch, fresh pages would cost more than the layer that reads them."""

    @staticmethod
    def forward(ctx: Any, learned: Tensor, fixed: Tensor) -> Tensor:
        ctx.width = learned.shape[1]
        return torch.cat([learned, fixed], 1, out=buffers.empty(len(learned), ctx.width + fixed.shape[1]))

    @staticmethod
    def backward(ctx: Any, d_inputs: Tensor) -> tuple[Tensor, None]:
        return d_inputs[:, : ctx.width], None
