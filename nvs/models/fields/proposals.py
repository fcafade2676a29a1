"""The sampler for open scenes: a small density proposes where the field's samples go. (Barron et al. 2022)

Histograms are kept in `spacing`, which runs from 0 at the camera to 1 at infinity: even in distance nearby, and in
inverse distance far away.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from nvs.kernels.compositing import distortion_loss, ray_weights
from nvs.kernels.histograms import interlevel_loss, resample
from nvs.models.fields.heads import Density
from nvs.models.fields.rays import Rays, Samples
from nvs.models.fields.sampling import Sampling
from nvs.models.learning import Batch

_FARTHEST = 0.999  # as spacing
_EAGER_STEPS = 200
_PROPOSAL_EFFORT = 0.25  # of one of the field's samples


@dataclass(frozen=True)
class Proposing:
    near: float  # in the stage's units
    distance: float  # where spacing is one half
    proposals: tuple[int, ...]  # samples of each ray, in each round
    samples: int  # of the field
    # Weight that is spread evenly along a ray, at the start and at the end of training. With too little, the field is
    # never looked at behind a surface that was proposed by mistake, and the mistake stays.
    padding: tuple[float, float]
    distortion: float
    rest: int  # in the end the proposal learns in one step out of this many, since it changes slowly


class ProposalSampler(nn.Module):
    def __init__(self, proposing: Proposing, proposal: Density) -> None:
        super().__init__()
        self.proposing, self.proposal = proposing, proposal
        self._padding = proposing.padding[1]
        self._learning = False

    def forward(self, rays: Rays, density: Density, jitter: Tensor) -> Sampling:
        plan, histograms = self.proposing, []
        fixed = Rays(rays.origins.detach(), rays.directions.detach(), rays.spreads)  # proposals do not move cameras
        nearest, count = plan.near / (plan.near + plan.distance), plan.proposals[0]
        edges = (torch.arange(count + 1, device=jitter.device) + jitter[:, None]) * (
            (_FARTHEST - nearest) / (count + 1)
        )
        edges += nearest
        for count in (*plan.proposals[1:], plan.samples):
            with torch.set_grad_enabled(self._learning and torch.is_grad_enabled()):
                alphas, _ = self.proposal.alphas(fixed, self._samples(edges))
            weights = ray_weights(alphas, _starts(edges)).view(len(edges), -1)
            if weights.requires_grad:
                histograms.append((edges, weights))
            edges = resample(edges, weights, count, jitter, self._padding)
        starts = _starts(edges)

        def penalty(weights: Tensor) -> Tensor:
            widths = edges.diff()
            loss = plan.distortion * distortion_loss(
                weights, (edges[:, 1:] - widths / 2).flatten(), widths.flatten(), starts
            )
            for proposed in histograms:
                loss = loss + interlevel_loss(edges, weights.view_as(widths), *proposed)
            return loss

        effort = len(rays) * (plan.samples + _PROPOSAL_EFFORT * sum(plan.proposals))
        return Sampling(self._samples(edges), starts, penalty, int(effort))

    def covers(self, points: Tensor) -> Tensor:
        return torch.ones_like(points[0], dtype=torch.bool)

    def prepare(self, batch: Batch, density: Density) -> None:
        first, last = self.proposing.padding
        self._padding = first * (last / first) ** batch.first.fraction
        self._learning = batch.number % min(self.proposing.rest, 1 + batch.number // _EAGER_STEPS) == 0

    def _samples(self, edges: Tensor) -> Samples:
        distances = edges / (1 - edges) * self.proposing.distance
        lengths = distances.diff()
        return Samples(torch.add(distances[:, :-1], lengths, alpha=0.5), lengths)


def _starts(edges: Tensor) -> Tensor:
    return torch.arange(len(edges) + 1, dtype=torch.int32, device=edges.device) * (edges.shape[1] - 1)
