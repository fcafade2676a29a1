"""A proposal is a histogram, for each of a grid of rays, of where its surface may be: [H, W, bins].

Its bins are equal steps in disparity. A position along a ray is a fraction of the way from the near bound to the far
one. R counts rays, and S the samples of each.
"""

import torch
from torch import Tensor

from nvs.geometry.camera import Camera, Window

_TEMPERING = 0.7  # Probabilities are raised to this power, so that a thin thing's small share still gets a sample.


def upsampled(proposal: Tensor, camera: Camera, window: Window) -> Tensor:
    """Return the histograms [R, bins] of a window's pixels, bilinearly. The proposal covers the camera's picture."""
    left, top, right, bottom = window
    for axis, (first, end, size) in enumerate(((top, bottom, camera.height), (left, right, camera.width))):
        places = (torch.arange(first, end, device=proposal.device) + 0.5) * (proposal.shape[axis] / size) - 0.5
        before, after, share = _neighbors(places, proposal.shape[axis])
        share = share.view(-1, *[1] * (2 - axis))
        proposal = proposal.index_select(axis, before).lerp(proposal.index_select(axis, after), share)
    return proposal.flatten(0, 1)


def tempered(histograms: Tensor) -> Tensor:
    masses = ((histograms + 1e-8).log() * _TEMPERING).exp()
    return masses / masses.sum(1, keepdim=True)


def sample(histograms: Tensor, quantiles: Tensor) -> tuple[Tensor, Tensor]:
    """Invert the positive `histograms` [R, bins] at `quantiles` [S]. Return the fractions and densities, [S, R]."""
    count, ends = histograms.shape[1], histograms.cumsum(1)
    wanted = quantiles * ends[:, -1:]
    bins = torch.searchsorted(ends, wanted).clamp(max=count - 1)
    mass = histograms.gather(1, bins)
    fractions = (bins + 1 - ((ends.gather(1, bins) - wanted) / mass).clamp(0, 1)) / count
    return fractions.T.contiguous(), (mass * count).T


def reweighted(histograms: Tensor, logits: Tensor) -> Tensor:
    """Halve the bins of `histograms` [R, bins], and weigh them by the `logits` [S, R] of samples drawn from them.

    The samples lie in the middles of S equal shares of the mass, and their logits are interpolated between them.
    """
    halves = histograms.repeat_interleave(2, 1) / 2
    before, after, share = _neighbors((halves.cumsum(1) - halves / 2) * len(logits) - 0.5, len(logits))
    logits = logits.T.contiguous()
    return (halves.log() + logits.gather(1, before).lerp(logits.gather(1, after), share)).softmax(1)


def cross_entropy(histograms: Tensor, fractions: Tensor, weights: Tensor) -> Tensor:
    """Return the mean surprise of `histograms` [R, bins] at surfaces at `fractions` [S, R] with `weights` [S, R]."""
    bins = (fractions.T * histograms.shape[1]).long().clamp(0, histograms.shape[1] - 1)
    return -(weights.T * (histograms.gather(1, bins) + 1e-5).log()).sum(1).mean()


def _neighbors(places: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the indices below `count` on either side of the `places`, and the share of the second."""
    places = places.clamp(0, count - 1)
    before = places.long()
    return before, (before + 1).clamp(max=count - 1), places - before
