"""These are the resampling and the proposal loss, or interlevel loss, of Mip-NeRF 360 (Barron et al. 2022).

Both work on histograms along rays, which have rising `edges` [rays, S + 1] and `weights` [rays, S] between them.
"""

import torch
from torch import Tensor

from nvs.kernels.backends import backend_for
from nvs.kernels.field_layout import MAX_BINS


def resample(edges: Tensor, weights: Tensor, count: int, jitter: Tensor, padding: float | Tensor) -> Tensor:
    """Return the edges [rays, count + 1] of intervals with equal shares of the weight. They have no gradient.

    Edge k is the quantile (k + jitter) / (count + 1), for `jitter` [rays] from 0 to 1. First `padding`, which must be
    above 0, is spread evenly over each ray's bins, so that no part of a ray is ruled out. It may be a tensor [1].
    """
    _check(edges, weights)
    if jitter.shape != edges.shape[:1] or weights.shape[1] > MAX_BINS:
        raise ValueError(f"resampling needs one jitter for each ray, and takes up to {MAX_BINS} bins")
    if not isinstance(padding, Tensor):
        if not padding > 0:
            raise ValueError("resampling needs some padding")
        padding = torch.full((1,), float(padding), device=edges.device)
    return backend_for(edges).resample(_plain(edges), _plain(weights), count, _plain(jitter), padding)


def interlevel_loss(edges: Tensor, weights: Tensor, proposal_edges: Tensor, proposal_weights: Tensor) -> Tensor:
    """Measure how far a proposal falls short of bounding the weights. Only the proposal's weights get a gradient.

    It sums max(0, weight - bound)**2 / (weight + 1e-7) over intervals, where an interval's bound is the weight of all
    the proposal's bins that overlap it.
    """
    _check(edges, weights)
    _check(proposal_edges, proposal_weights)
    if len(edges) != len(proposal_edges):
        raise ValueError("both histograms must have the same rays")
    plain = map(_plain, (edges, weights, proposal_edges, proposal_weights))
    losses, grads = backend_for(edges).interlevel(*plain)
    carrier = torch.dot(proposal_weights.flatten(), grads.flatten())  # Only its gradient is kept.
    return losses.sum() + (carrier - carrier.detach())


def _check(edges: Tensor, weights: Tensor) -> None:
    if weights.dim() != 2 or weights.shape[1] < 1 or edges.shape != (len(weights), weights.shape[1] + 1):
        raise ValueError("a histogram has edges [rays, S + 1] and weights [rays, S]")


def _plain(values: Tensor) -> Tensor:
    return values.detach().float().contiguous()
