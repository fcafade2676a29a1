"""A sampler in which a small density proposes where the field's samples go. (Barron et al. 2022)

Histograms are kept in the numbers of a spacing.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from nvs.kernels.ops.compositing import distortion_loss, ray_weights
from nvs.kernels.ops.proposal import interlevel_loss, resample
from nvs.models.fields.density import DensityField
from nvs.models.fields.samplers.base import SamplerOutput, Spacing, even_edges, packed_starts
from nvs.models.method import Batch
from nvs.models.rays import Rays, RaySamples

_EAGER_STEPS = 200
_PROPOSAL_EFFORT = 0.25  # of one of the field's samples

# From the field's edges and weights, and a proposal's, to the loss that teaches the proposal.
Supervision = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class ProposalOptions:
    proposals: tuple[int, ...]  # samples of each ray, in each round
    samples: int  # of the field
    # Weight that is spread evenly along a ray, at the start and at the end of training. With too little, the field is
    # never looked at behind a surface that was proposed by mistake, and the mistake stays.
    padding: tuple[float, float]
    distortion: float
    rest: int  # in the end the proposal learns in one step out of this many, since it changes slowly


class ProposalSampler(nn.Module):
    def __init__(
        self,
        proposing: ProposalOptions,
        spacing: Spacing,
        proposal: DensityField,
        supervision: Supervision = interlevel_loss,
    ) -> None:
        super().__init__()
        self.proposing, self.spacing, self.proposal, self.supervision = proposing, spacing, proposal, supervision
        self._padding = proposing.padding[1]
        self._learning = False

    def forward(self, rays: Rays, density: DensityField, jitter: Tensor) -> SamplerOutput:
        plan, histograms = self.proposing, []
        fixed = rays.detach()  # proposals do not move cameras
        edges = even_edges(self.spacing, plan.proposals[0], jitter)
        for count in (*plan.proposals[1:], plan.samples):
            with torch.set_grad_enabled(self._learning and torch.is_grad_enabled()):
                alphas, _ = self.proposal.alphas(fixed, RaySamples.between(self.spacing(fixed, edges)))
            weights = ray_weights(alphas, packed_starts(edges)).view(len(edges), -1)
            if weights.requires_grad:
                histograms.append((edges, weights))
            edges = resample(edges, weights, count, jitter, self._padding)
        starts = packed_starts(edges)

        def penalty(weights: Tensor) -> Tensor:
            spaced = RaySamples.between(edges)
            loss = plan.distortion * distortion_loss(
                weights, spaced.distances.flatten(), spaced.lengths.flatten(), starts
            )
            for proposed in histograms:
                loss = loss + self.supervision(edges, weights.view_as(spaced.lengths), *proposed)
            return loss

        effort = len(rays) * (plan.samples + _PROPOSAL_EFFORT * sum(plan.proposals))
        return SamplerOutput(RaySamples.between(self.spacing(fixed, edges)), starts, penalty, int(effort))

    def covers(self, points: Tensor) -> Tensor:
        return torch.ones_like(points[0], dtype=torch.bool)

    def prepare(self, batch: Batch, density: DensityField) -> None:
        first, last = self.proposing.padding
        self._padding = first * (last / first) ** batch.first.fraction
        self._learning = batch.number % min(self.proposing.rest, 1 + batch.number // _EAGER_STEPS) == 0
