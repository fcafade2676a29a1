"""This is proposal sampling on the CPU. Both sets of edges rise, so one walk along a ray replaces all searching."""

import numpy as np
from torch import Tensor

from nvs.kernels.cpu.runtime import buffers
from nvs.kernels.cpu.runtime.jit import Jobs, Kernel
from nvs.kernels.cpu.runtime.memory import Memory

_JOB = 256  # rays


@Kernel
def _resample(
    jobs: Jobs, edges: Memory, weights: Memory, bins: int, jitter: Memory, padding: float, count: int, drawn: Memory
) -> None:
    extra = padding / bins
    for job in jobs:
        for ray in range(job * _JOB, min(job * _JOB + _JOB, len(jitter))):
            own, total = weights[ray * bins : (ray + 1) * bins], padding
            for weight in own:
                total += weight
            place, below, share = 0, 0.0, total / (count + 1)  # `below` is the weight of the bins before `place`
            for edge in range(count + 1):
                quantile = (edge + np.float64(jitter[ray])) * share
                while place < bins - 1 and below + (own[place] + extra) < quantile:
                    below += own[place] + extra
                    place += 1
                low, high = edges[ray * (bins + 1) + place], edges[ray * (bins + 1) + place + 1]
                drawn[ray * (count + 1) + edge] = low + (high - low) * min(
                    (quantile - below) / (own[place] + extra), 1.0
                )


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
    """`edges_hat` and `weights_hat` are the proposal's, as in the paper."""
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


def resample(edges: Tensor, weights: Tensor, count: int, jitter: Tensor, padding: float) -> Tensor:
    drawn = buffers.empty(len(edges), count + 1)
    _resample(edges, weights, weights.shape[1], jitter, padding, count, drawn, jobs=-(-len(edges) // _JOB))
    return drawn


def interlevel(edges: Tensor, weights: Tensor, edges_hat: Tensor, weights_hat: Tensor) -> tuple[Tensor, Tensor]:
    results = buffers.empty(len(edges)), buffers.empty(*weights_hat.shape)
    proposal = edges_hat, weights_hat, weights_hat.shape[1]
    _interlevel(edges, weights, weights.shape[1], *proposal, *results, jobs=-(-len(edges) // _JOB))
    return results
