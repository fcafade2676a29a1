"""This is the fused MLP on the CPU. A chunk of rows goes through all layers, and back, within the nearest caches."""

import numpy as np
import torch
from torch import Tensor

from nvs.kernels.cpu.runtime import buffers
from nvs.kernels.cpu.runtime.jit import Jobs, Kernel, inline
from nvs.kernels.cpu.runtime.matmul import HAS_PAIRS, multiply, pair_lanes, pair_neighbors
from nvs.kernels.cpu.runtime.memory import Memory, load, scratch, store
from nvs.kernels.cpu.runtime.simd import LANES, maximum, where
from nvs.kernels.field_layout import MAX_LAYERS, MAX_WIDTH, weight_matrices

CHUNK = 64  # rows
SLAB = CHUNK * MAX_WIDTH  # A slab holds one layer's activations for a chunk.
ALL_SLABS = (MAX_LAYERS + 1) * SLAB
_TWO_SLABS = 2 * SLAB
_JOB = 32 * CHUNK  # Each job sums its own gradient, so the result does not depend on the number of threads.


@inline
def _load_chunk(rows: Memory, first: int, columns: int, slab: Memory, width: int) -> None:
    """Copy a chunk of `rows` [N, columns] to a slab [CHUNK, width], with zeros for what is missing."""
    valid = min(CHUNK, len(rows) // columns - first)
    whole = valid * width if columns == width else 0
    for at in range(0, whole, LANES):
        store(slab, at, load(rows, first * width + at))
    for at in range(whole, CHUNK * width, LANES):
        store(slab, at, 0.0)
    if columns != width:
        for column in range(columns):
            for row in range(valid):
                slab[row * width + column] = rows[np.uint64((first + row) * columns + column)]


@inline
def _store_chunk(slabs: Memory, start: int, width: int, rows: Memory, first: int, columns: int) -> None:
    valid = min(CHUNK, len(rows) // columns - first)
    if columns == width:
        for at in range(0, valid * width, LANES):
            store(rows, first * width + at, load(slabs, start + at))
    else:
        for column in range(columns):
            for row in range(valid):
                rows[np.uint64((first + row) * columns + column)] = slabs[start + row * width + column]


@inline
def _apply(slabs: Memory, source: int, target: int, matrix: Memory, inputs: int, outputs: int, paired: bool) -> None:
    """Multiply the slab at `source` by a matrix, given as (memory, start) and already paired if `paired`."""
    pairs, depth, start = scratch(SLAB), inputs, source
    left = slabs
    if paired:
        for at in range(0, CHUNK * inputs // 2, LANES):
            first = source + 2 * at
            store(pairs, at, pair_neighbors(load(slabs, first), load(slabs, first + LANES)))
        left, depth, start = pairs, inputs // 2, 0
    multiply((left, start, depth, 1), matrix, (slabs, target), (CHUNK, depth, outputs), False, paired)


@inline
def forward(slabs: Memory, weights: Memory, widths: Memory, layers: int, paired: bool) -> None:
    """From the inputs in the first slab, fill one more slab for each of the first `layers`."""
    start = 0
    for layer in range(layers):
        inputs, outputs, target = widths[layer], widths[layer + 1], (layer + 1) * SLAB
        _apply(slabs, layer * SLAB, target, (weights, start // 2 if paired else start), inputs, outputs, paired)
        if layer < len(widths) - 2:
            for at in range(target, target + CHUNK * outputs, LANES):
                store(slabs, at, maximum(load(slabs, at), 0.0))
        start += inputs * outputs


@inline
def _pair_rows(slabs: Memory, start: int, width: int, pairs: Memory, pairs_start: int) -> None:
    """Pair each row of a slab's first half with the same row of the second."""
    half = CHUNK // 2 * width
    for at in range(0, half, LANES):
        store(pairs, pairs_start + at, pair_lanes(load(slabs, start + at), load(slabs, start + half + at)))


@Kernel
def _mlp(
    jobs: Jobs, inputs: Memory, weights: Memory, widths: Memory, paired: bool, outputs: Memory, columns: int
) -> None:
    slabs, layers = scratch(ALL_SLABS), len(widths) - 1
    for job in jobs:
        for first in range(job * _JOB, min(job * _JOB + _JOB, len(outputs) // columns), CHUNK):
            _load_chunk(inputs, first, widths[0], slabs, widths[0])
            forward(slabs, weights, widths, layers, paired)
            _store_chunk(slabs, layers * SLAB, widths[layers], outputs, first, columns)


@Kernel
def _mlp_backward(
    jobs: Jobs,
    inputs: Memory,
    weights: Memory,
    transposed: Memory,
    widths: Memory,
    paired: bool,
    d_outputs: Memory,
    columns: int,
    d_inputs: Memory,
    d_weights: Memory,
    weight_count: int,
) -> None:
    slabs, grads, pairs, layers = scratch(ALL_SLABS), scratch(_TWO_SLABS), scratch(SLAB), len(widths) - 1
    for job in jobs:
        for first in range(job * _JOB, min(job * _JOB + _JOB, len(d_outputs) // columns), CHUNK):
            _load_chunk(inputs, first, widths[0], slabs, widths[0])
            forward(slabs, weights, widths, layers - 1, paired)
            _load_chunk(d_outputs, first, columns, grads, widths[layers])
            after, start = 0, weight_count  # The two slabs of gradients take turns.
            for layer in range(layers - 1, -1, -1):
                fan_in, fan_out, slab, before = widths[layer], widths[layer + 1], layer * SLAB, SLAB - after
                start -= fan_in * fan_out
                left, right, depth = (slabs, slab, 1, fan_in), (grads, after), CHUNK
                if paired:
                    _pair_rows(slabs, slab, fan_in, pairs, 0)
                    _pair_rows(grads, after, fan_out, pairs, SLAB // 2)
                    left, right, depth = (pairs, 0, 1, fan_in), (pairs, SLAB // 2), CHUNK // 2
                sums = d_weights, job * weight_count + start
                multiply(left, right, sums, (fan_in, depth, fan_out), first > job * _JOB, paired)
                _apply(grads, after, before, (transposed, start // 2 if paired else start), fan_out, fan_in, paired)
                if layer:
                    for at in range(0, CHUNK * fan_in, LANES):
                        is_on = load(slabs, slab + at) > 0.0
                        store(grads, before + at, where(is_on, load(grads, before + at), 0.0))
                after = before
            _store_chunk(grads, after, widths[0], d_inputs, first, widths[0])


def laid_out(matrices: list[Tensor], paired: bool) -> Tensor:
    """Return the layers' weights as the kernels take them."""
    if paired:
        matrices = [matrix.bfloat16().unflatten(0, (-1, 2)).transpose(1, 2) for matrix in matrices]
    return torch.cat([matrix.flatten() for matrix in matrices]).view(torch.float32)


def mlp(inputs: Tensor, weights: Tensor, widths: tuple[int, ...], outputs: int, mixed: bool) -> Tensor:
    paired, results = mixed and HAS_PAIRS, buffers.empty(len(inputs), outputs)
    weights = laid_out(weight_matrices(weights, widths), paired)
    _mlp(inputs, weights, np.array(widths, np.int64), paired, results, outputs, jobs=-(-len(inputs) // _JOB))
    return results


def mlp_backward(
    inputs: Tensor, weights: Tensor, widths: tuple[int, ...], d_outputs: Tensor, mixed: bool, d_weights: Tensor
) -> Tensor:
    paired, matrices, jobs = mixed and HAS_PAIRS, weight_matrices(weights, widths), -(-len(inputs) // _JOB)
    both = laid_out(matrices, paired), laid_out([matrix.T for matrix in matrices], paired)
    d_inputs, sums = buffers.empty(*inputs.shape), buffers.empty(jobs, len(weights))
    gradients = d_outputs, d_outputs.shape[1], d_inputs, sums, len(weights)
    _mlp_backward(inputs, *both, np.array(widths, np.int64), paired, *gradients, jobs=jobs)
    d_weights += sums.sum(0)
    return d_inputs
