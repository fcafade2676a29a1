"""This is a fully fused MLP (Müller et al. 2021). It stores no hidden activations; the backward pass redoes them."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from nvs import progress
from nvs.kernels.backends import backend_for
from nvs.kernels.cpu.runtime import buffers
from nvs.kernels.field_layout import MAX_LAYERS, MAX_WIDTH, WIDTH_UNIT, weight_count, weight_matrices
from nvs.kernels.selftest.compare import RandomInputs, both_passes, find_fault

_SELF_TEST_ROWS = 50_001  # Even on the largest cards some programs then take several chunks, and one is partial.


def mlp(inputs: Tensor, weights: Tensor, widths: tuple[int, ...], outputs: int, *, mixed: bool = True) -> Tensor:
    """Return the last layer's first columns [N, outputs], differentiable by `inputs` [N, widths[0]] and `weights`.

    With `mixed`, hardware that is faster at it multiplies in bfloat16. Sums are always float32.
    A GPU compiles a kernel for each network. One that fails its self-test is replaced by torch's matrix products.
    """
    if not 1 < len(widths) <= MAX_LAYERS + 1 or any(w % WIDTH_UNIT or not 0 < w <= MAX_WIDTH for w in widths):
        raise ValueError(f"an MLP has up to {MAX_LAYERS} layers, as wide as multiples of {WIDTH_UNIT} to {MAX_WIDTH}")
    if inputs.shape[1:] != widths[:1] or weights.shape != (weight_count(widths),) or not 0 < outputs <= widths[-1]:
        raise ValueError("the inputs, weights and outputs must fit the widths")
    if not has_kernel(inputs.device, widths, mixed):
        return _unfused(inputs, weights, widths, outputs)
    return _fused(inputs, weights, widths, outputs, mixed=mixed)


def has_kernel(device: torch.device, widths: tuple[int, ...], mixed: bool) -> bool:
    return device.type == "cpu" or not network_fault(device, widths, mixed)


@cache
def network_fault(device: torch.device, widths: tuple[int, ...], mixed: bool) -> str | None:
    """Compare both passes of this network's kernel with the CPU's, once in a process, and say what is wrong."""

    def workload(on: torch.device) -> dict[str, Tensor]:
        return run_mlp(_fused, RandomInputs(on), _SELF_TEST_ROWS, widths, mixed)

    fault = find_fault(f"the {_network_name(widths, mixed)}", device, workload)
    if fault:
        progress.note(f"Using PyTorch's slower matrix products for one network. {fault}")
    return fault


def run_mlp(
    function: Callable[..., Tensor], rng: RandomInputs, rows: int, widths: tuple[int, ...], mixed: bool
) -> dict[str, Tensor]:
    """Run both passes of a `function` like `mlp`, and return the results on the CPU.

    Small whole numbers are exact in bfloat16, so devices that have it and devices that do not must agree.
    """
    results = both_passes(
        rng,
        _network_name(widths, mixed),
        lambda inputs, weights: function(inputs, weights, widths, widths[-1] - 1, mixed=mixed),
        inputs=rng.signs(rows, widths[0]),
        weights=rng.signs(weight_count(widths)),
    )
    return {name: values.detach().cpu() for name, values in results.items()}


def _network_name(widths: tuple[int, ...], mixed: bool) -> str:
    return f"{'mixed' if mixed else 'float32'} MLP {'-'.join(map(str, widths))}"


def _unfused(inputs: Tensor, weights: Tensor, widths: tuple[int, ...], outputs: int) -> Tensor:
    *hidden, last = weight_matrices(weights.float(), widths)
    values = inputs.float()
    for matrix in hidden:
        values = (values @ matrix).relu_()
    return values @ last[:, :outputs]


def _fused(inputs: Tensor, weights: Tensor, widths: tuple[int, ...], outputs: int, *, mixed: bool) -> Tensor:
    return _Mlp.apply(inputs.float().contiguous(), weights.float().contiguous(), widths, outputs, mixed)


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weights: Tensor, widths: tuple[int, ...], outputs: int, mixed: bool
    ) -> Tensor:
        ctx.save_for_backward(inputs, weights)
        ctx.settings = widths, mixed
        return backend_for(inputs).mlp(inputs, weights, widths, outputs, mixed)

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weights), (widths, mixed) = ctx.saved_tensors, ctx.settings
        backend, d_weights = backend_for(inputs), torch.zeros_like(weights)
        d_inputs = backend.mlp_backward(inputs, weights, widths, d_outputs.contiguous(), mixed, d_weights)
        return d_inputs, d_weights, None, None, None


def concat_inputs(learned: Tensor, fixed: Tensor) -> Tensor:
    """Join `learned` [N, A] and `fixed` [N, B] into an MLP's inputs, which are differentiable by `learned`."""
    return _ConcatInputs.apply(learned, fixed) if learned.device.type == "cpu" else torch.cat([learned, fixed], 1)


class _ConcatInputs(torch.autograd.Function):
    """This uses recycled memory: for a large batch, fresh pages would cost more than the layer that reads them."""

    @staticmethod
    def forward(ctx: Any, learned: Tensor, fixed: Tensor) -> Tensor:
        ctx.width = learned.shape[1]
        return torch.cat([learned, fixed], 1, out=buffers.empty(len(learned), ctx.width + fixed.shape[1]))

    @staticmethod
    def backward(ctx: Any, d_inputs: Tensor) -> tuple[Tensor, None]:
        return d_inputs[:, : ctx.width], None
