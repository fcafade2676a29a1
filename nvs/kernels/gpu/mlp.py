"""This is the fused MLP on the GPU's tensor cores. It is compiled for each set of widths.

There are only enough programs to fill the card. Each takes chunk after chunk of rows through all the layers, and in
the backward pass keeps its sums for the weights until it ends. `padded` are the widths as powers of two.

All blocks are transposed: [width, rows] and [outputs, inputs]. That makes the weights the left factor, which the warps
divide among their registers, whereas each would need all of a right factor.
"""

from functools import cache

import torch
import triton.language as tl
from torch import Tensor

from nvs.kernels.formulas.operations import Lanes
from nvs.kernels.gpu.runtime.jit import Pointer, Unaligned, ceil_div, kernel

_ROWS = 32  # of a chunk; with more, the backward pass runs out of registers


def _rounded(values: Lanes, mixed: tl.constexpr) -> Lanes:
    """Round a factor of a product to bfloat16, if the network is mixed and the card has that type."""
    if mixed and (tl.target_info.is_hip() or tl.target_info.cuda_capability_geq(8)):
        values = values.to(tl.bfloat16)
    return values


def _product(left: Lanes, right: Lanes, onto: Lanes) -> Lanes:
    """NVIDIA's tensor cores have no float32, but reach its precision in three products of TF32. AMD's have it."""
    if left.dtype == tl.float32 and tl.target_info.cuda_capability_geq(8):
        total = tl.dot(left, right, onto, input_precision="tf32x3")
    else:
        total = tl.dot(left, right, onto, input_precision="ieee")
    return total


def _chunk(matrix: Pointer, first: Lanes, count: Lanes, columns: Lanes, padded: tl.constexpr) -> Lanes:
    """Return the pointers [padded, _ROWS] to a chunk of a matrix [count, columns], and which of them exist."""
    row, column = tl.arange(0, _ROWS)[None, :], tl.arange(0, padded)[:, None]
    pointers = matrix + first * columns + (row * columns + column)
    return pointers, (row < (count - first).to(tl.int32)) & (column < columns)


def _layer(weights: Pointer, layer: tl.constexpr, widths: tl.constexpr, padded: tl.constexpr) -> Lanes:
    """Return the pointers to a layer's weights, and which of them exist."""
    for before in tl.static_range(layer):
        weights += widths[before] * widths[before + 1]
    row, column = tl.arange(0, padded[layer])[None, :], tl.arange(0, padded[layer + 1])[:, None]
    return weights + (row * widths[layer + 1] + column), (row < widths[layer]) & (column < widths[layer + 1])


def _load(places: Lanes, mixed: tl.constexpr) -> Lanes:
    return _rounded(tl.load(places[0], places[1], 0.0), mixed)


def _load_layers(weights: Pointer, widths: tl.constexpr, padded: tl.constexpr, mixed: tl.constexpr) -> Lanes:
    matrices: Lanes = ()
    for layer in tl.static_range(len(widths) - 1):
        matrices += (_load(_layer(weights, layer, widths, padded), mixed),)
    return matrices


def _inputs_of_layers(inputs: Lanes, matrices: Lanes, mixed: tl.constexpr) -> Lanes:
    values: Lanes = (inputs,)
    for layer in tl.static_range(len(matrices) - 1):
        values += (_rounded(tl.maximum(_product(matrices[layer], values[layer], None), 0.0), mixed),)
    return values


@kernel(warps=4)
def _mlp(
    inputs: Pointer,
    weights: Pointer,
    outputs: Unaligned,
    count: int,
    columns: int,
    widths: tl.constexpr,
    padded: tl.constexpr,
    mixed: tl.constexpr,
) -> None:
    matrices = _load_layers(weights, widths, padded, mixed)
    first = tl.program_id(0).to(tl.int64) * _ROWS
    while first < count:
        values = _inputs_of_layers(_load(_chunk(inputs, first, count, widths[0], padded[0]), mixed), matrices, mixed)
        at, valid = _chunk(outputs, first, count, columns, padded[len(matrices)])
        tl.store(at, _product(matrices[len(matrices) - 1], values[len(matrices) - 1], None), valid)
        first += tl.num_programs(0) * _ROWS


def _back_through_layers(values: Lanes, matrices: Lanes, grads: Lanes, sums: Lanes, mixed: tl.constexpr) -> Lanes:
    """From the outputs' `grads`, return those of the inputs, and `sums` with each layer's gradient added."""
    new_sums: Lanes = ()
    for layer in tl.static_range(len(matrices) - 1, -1, -1):
        grads = _rounded(grads, mixed)
        latest = (_product(grads, tl.trans(values[layer]), sums[layer]),)
        new_sums = latest + new_sums
        grads = _product(tl.trans(matrices[layer]), grads, None)
        if layer > 0:
            grads = tl.where(values[layer].to(tl.float32) > 0.0, grads, 0.0)
    return grads, new_sums


@kernel(warps=4)
def _mlp_backward(
    inputs: Pointer,
    weights: Pointer,
    d_outputs: Unaligned,
    d_inputs: Pointer,
    d_weights: Unaligned,
    count: int,
    columns: int,
    widths: tl.constexpr,
    padded: tl.constexpr,
    mixed: tl.constexpr,
) -> None:
    matrices = _load_layers(weights, widths, padded, mixed)
    sums: Lanes = ()
    for layer in tl.static_range(len(matrices)):
        sums += (tl.zeros(matrices[layer].shape, tl.float32),)
    first = tl.program_id(0).to(tl.int64) * _ROWS
    while first < count:
        grads = _load(_chunk(d_outputs, first, count, columns, padded[len(matrices)]), False)
        values = _inputs_of_layers(_load(_chunk(inputs, first, count, widths[0], padded[0]), mixed), matrices, mixed)
        d_values, sums = _back_through_layers(values, matrices, grads, sums, mixed)
        at, valid = _chunk(d_inputs, first, count, widths[0], padded[0])
        tl.store(at, d_values, valid)
        first += tl.num_programs(0) * _ROWS
    for layer in tl.static_range(len(matrices)):
        places = _layer(d_weights, layer, widths, padded)
        tl.atomic_add(places[0], sums[layer], places[1], sem="relaxed")


@cache
def _processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


def _programs(inputs: Tensor, on_each_processor: int) -> int:
    return min(ceil_div(len(inputs), _ROWS), _processors(inputs.device) * on_each_processor)


def _settings(widths: tuple[int, ...], mixed: bool) -> tuple[tuple[int, ...], tuple[int, ...], bool]:
    return widths, tuple(1 << (width - 1).bit_length() for width in widths), mixed


def mlp(inputs: Tensor, weights: Tensor, widths: tuple[int, ...], outputs: int, mixed: bool) -> Tensor:
    results = inputs.new_empty(len(inputs), outputs)
    _mlp(inputs, weights, results, len(inputs), outputs, *_settings(widths, mixed), programs=_programs(inputs, 8))
    return results


def mlp_backward(
    inputs: Tensor, weights: Tensor, widths: tuple[int, ...], d_outputs: Tensor, mixed: bool, d_weights: Tensor
) -> Tensor:
    d_inputs, settings = torch.empty_like(inputs), (*d_outputs.shape, *_settings(widths, mixed))
    _mlp_backward(inputs, weights, d_outputs, d_inputs, d_weights, *settings, programs=_programs(inputs, 2))
    return d_inputs
