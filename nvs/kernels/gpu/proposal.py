"""This is proposal sampling on the GPU.

The interlevel loss tries every pair of a ray's intervals. Differences of running sums would be less work, but in
float32 their rounding is as large as the 1e-7 that the loss divides by.
"""

import torch
import triton.language as tl
from torch import Tensor

from nvs.kernels.formulas.operations import Lanes
from nvs.kernels.gpu.runtime.jit import Pointer, Unaligned, ceil_div, kernel
from nvs.kernels.gpu.runtime.memory import program_items

_EDGES = 512  # that one program draws
_RAYS, _OWN, _OTHERS = 8, 32, 8  # a block of pairs of intervals


@kernel(warps=8)
def _resample(
    edges: Unaligned,
    weights: Unaligned,
    jitter: Unaligned,
    padding: Unaligned,
    drawn: Unaligned,
    rays: int,
    bins: int,
    count: int,
) -> None:
    """Each of a ray's `count` new edges has a thread, which walks through the bins."""
    item = program_items(_EDGES)
    valid = item // count < rays
    ray = tl.where(valid, item // count, 0)
    own, extra, zero = weights + ray * bins, tl.load(padding) / bins, tl.zeros((_EDGES,), tl.float32)
    done, total = 0, zero
    while done < bins:
        done, total = done + 1, total + (tl.load(own + done) + extra)
    quantile = ((item % count).to(tl.float32) + tl.load(jitter + ray)) * (total / count)
    done, place, below = 0, tl.zeros((_EDGES,), tl.int32), zero  # `below` is the weight of the bins before `place`
    while done < bins - 1:
        further = below + (tl.load(own + done) + extra)
        passed = (place == done) & (further < quantile)
        done, place, below = done + 1, place + passed.to(tl.int32), tl.where(passed, further, below)
    low, high = tl.load(edges + ray * (bins + 1) + place), tl.load(edges + ray * (bins + 1) + place + 1)
    fraction = (quantile - below) / (tl.load(own + place) + extra)
    tl.store(drawn + item, tl.minimum(low + (high - low) * fraction, high), valid)


def _intervals(edges: Pointer, count: int, ray: Lanes, rays: int, interval: Lanes) -> Lanes:
    """Return the intervals' starts and ends, and whether they exist."""
    at, valid = edges + ray * (count + 1) + interval, (ray < rays) & (interval < count)
    return tl.load(at, valid, 0.0), tl.load(at + 1, valid, 0.0), valid


def _overlapping(low: Lanes, high: Lanes, edges: Pointer, values: Pointer, count: int, ray: Lanes, rays: int) -> Lanes:
    """For intervals [_RAYS, _OWN], sum the values of another histogram's intervals that overlap each."""
    done, terms = 0, tl.zeros((_OTHERS, _RAYS, _OWN), tl.float32)
    while done < count:
        other = done + tl.arange(0, _OTHERS)[:, None, None]
        start, end, valid = _intervals(edges, count, ray[None, :, :], rays, other)
        value = tl.load(values + ray[None, :, :] * count + other, valid, 0.0)
        terms += tl.where((end > low[None, :, :]) & (start < high[None, :, :]), value, 0.0)
        done += _OTHERS
    return tl.sum(terms, 0)


@kernel(warps=8)
def _shortfalls(
    edges: Unaligned,
    weights: Unaligned,
    edges_hat: Unaligned,
    weights_hat: Unaligned,
    losses: Unaligned,
    d_bounds: Unaligned,
    rays: int,
    count: int,
    bins: int,
) -> None:
    """`edges_hat` and `weights_hat` are the proposal's. `d_bounds` is the gradient by each interval's summed bound."""
    ray = program_items(_RAYS)[:, None]
    done, terms = 0, tl.zeros((_RAYS, _OWN), tl.float32)
    while done < count:
        interval = done + tl.arange(0, _OWN)[None, :]
        low, high, valid = _intervals(edges, count, ray, rays, interval)
        weight = tl.load(weights + ray * count + interval, valid, 0.0)
        shortfall = tl.maximum(weight - _overlapping(low, high, edges_hat, weights_hat, bins, ray, rays), 0.0)
        share = shortfall / (weight + 1e-7)
        tl.store(d_bounds + ray * count + interval, -2.0 * share, valid)
        done, terms = done + _OWN, terms + tl.where(valid, shortfall * share, 0.0)
    tl.store(losses + ray, tl.sum(terms, 1, keep_dims=True), ray < rays)


@kernel(warps=8)
def _proposal_grads(
    edges: Unaligned, d_bounds: Unaligned, edges_hat: Unaligned, grads: Unaligned, rays: int, count: int, bins: int
) -> None:
    ray, done = program_items(_RAYS)[:, None], 0
    while done < bins:
        place = done + tl.arange(0, _OWN)[None, :]
        low, high, valid = _intervals(edges_hat, bins, ray, rays, place)
        tl.store(grads + ray * bins + place, _overlapping(low, high, edges, d_bounds, count, ray, rays), valid)
        done += _OWN


def resample(edges: Tensor, weights: Tensor, count: int, jitter: Tensor, padding: Tensor) -> Tensor:
    drawn, sizes = edges.new_empty(len(edges), count + 1), (*weights.shape, count + 1)
    _resample(edges, weights, jitter, padding, drawn, *sizes, programs=ceil_div(drawn.numel(), _EDGES))
    return drawn


def interlevel(edges: Tensor, weights: Tensor, edges_hat: Tensor, weights_hat: Tensor) -> tuple[Tensor, Tensor]:
    sizes, programs = (*weights.shape, weights_hat.shape[1]), ceil_div(len(edges), _RAYS)
    losses, d_bounds, grads = (edges.new_empty(len(edges)), torch.empty_like(weights), torch.empty_like(weights_hat))
    _shortfalls(edges, weights, edges_hat, weights_hat, losses, d_bounds, *sizes, programs=programs)
    _proposal_grads(edges, d_bounds, edges_hat, grads, *sizes, programs=programs)
    return losses, grads
