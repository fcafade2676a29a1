"""This is proposal sampling on the CPU."""

import numpy as np
from torch import Tensor

from nvs.kernels.cpu.rays import numbers_from
from nvs.kernels.cpu.runtime import buffers
from nvs.kernels.cpu.runtime.jit import Jobs, Kernel
from nvs.kernels.cpu.runtime.memory import Memory, gather, load, scratch, store
from nvs.kernels.cpu.runtime.simd import LANES, full, maximum, minimum, truncated, where
from nvs.kernels.field_layout import MAX_BINS

_JOB = 256  # rays
_SUM_FLOATS = (MAX_BINS + 1) * LANES


@Kernel
def _resample(
    jobs: Jobs, edges: Memory, weights: Memory, bins: int, jitter: Memory, padding: Memory, count: int, drawn: Memory
) -> None:
    """Each lane has a ray. An edge's bin is found by counting the running sums below it, which takes no branch."""
    sums, lanes, rays = scratch(_SUM_FLOATS), scratch(LANES), len(jitter)
    for job in jobs:
        for first in range(job * _JOB, min(job * _JOB + _JOB, rays), LANES):
            ray, total = numbers_from(first, rays), full(0)
            for place in range(bins):
                store(sums, place * LANES, total)
                total += gather(weights, ray * bins + place) + padding[0] / np.float32(bins)
            store(sums, bins * LANES, total)
            share, shift = total / (count + 1), gather(jitter, ray)
            for edge in range(count + 1):
                quantile, found = (shift + edge) * share, full(0)
                for place in range(1, bins):
                    found += where(load(sums, place * LANES) < quantile, 1.0, 0.0)
                at = truncated(found) * LANES + numbers_from(0, LANES)
                below, above = gather(sums, at), gather(sums, at + LANES)
                at = ray * (bins + 1) + truncated(found)
                low, high = gather(edges, at), gather(edges, at + 1)
                store(
                    lanes, 0, minimum(low + (high - low) * ((quantile - below) / maximum(above - below, 1e-30)), high)
                )
                for lane in range(min(LANES, rays - first)):
                    drawn[np.uint64((first + lane) * (count + 1) + edge)] = lanes[lane]


@Kernel
def _interlevel(
    jobs: Jobs,
    edges: Memory,
    weights: Memory,
    count: int,
    edges_hat: Memory,
    weights_hat: Memory,
    bins: int,
    losses: Memory,
    grads: Memory,
) -> None:
    """`edges_hat` and `weights_hat` are the proposal's, as in the paper. Both sets of edges rise, so one walk does."""
    for job in jobs:
        for ray in range(job * _JOB, min(job * _JOB + _JOB, len(losses))):
            ray_edges, ray_edges_hat = edges[ray * (count + 1) :], edges_hat[ray * (bins + 1) :]
            for place in range(bins):
                grads[ray * bins + place] = 0
            first, loss = 0, 0.0
            for interval in range(count):
                while first < bins and ray_edges_hat[first + 1] <= ray_edges[interval]:
                    first += 1
                weight = weights[ray * count + interval]
                end, shortfall = first, np.float64(weight)
                while end < bins and ray_edges_hat[end] < ray_edges[interval + 1]:
                    shortfall -= weights_hat[ray * bins + end]
                    end += 1
                if shortfall > 0:
                    share = shortfall / (weight + 1e-7)
                    loss += shortfall * share
                    for place in range(first, end):
                        grads[ray * bins + place] -= 2 * share
            losses[ray] = loss


def resample(edges: Tensor, weights: Tensor, count: int, jitter: Tensor, padding: Tensor) -> Tensor:
    drawn = buffers.empty(len(edges), count + 1)
    _resample(edges, weights, weights.shape[1], jitter, padding, count, drawn, jobs=-(-len(edges) // _JOB))
    return drawn


def interlevel(edges: Tensor, weights: Tensor, edges_hat: Tensor, weights_hat: Tensor) -> tuple[Tensor, Tensor]:
    results = buffers.empty(len(edges)), buffers.empty(*weights_hat.shape)
    proposal = edges_hat, weights_hat, weights_hat.shape[1]
    _interlevel(edges, weights, weights.shape[1], *proposal, *results, jobs=-(-len(edges) // _JOB))
    return results
