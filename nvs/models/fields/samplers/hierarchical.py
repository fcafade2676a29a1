"""NeRF's samplers: even samples, and finer ones drawn by the weights of those. (Mildenhall et al. 2020)"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from nvs.models.fields.color import ColorField
from nvs.models.fields.density import DensityField
from nvs.models.fields.model import shade
from nvs.models.fields.samplers.base import SamplerOutput, Spacing, even_edges, packed_starts
from nvs.models.method import Batch
from nvs.models.rays import Rays, RaySamples

Refinement = Callable[[Tensor, Tensor, Tensor], Tensor]  # from the coarse edges and weights, and the jitter, to edges


class EvenSampler(nn.Module):
    def __init__(self, spacing: Spacing, samples: int) -> None:
        super().__init__()
        self.spacing, self.samples = spacing, samples

    def forward(self, rays: Rays, density: DensityField, jitter: Tensor) -> SamplerOutput:
        edges = even_edges(self.spacing, self.samples, jitter)
        samples = RaySamples.between(self.spacing(rays, edges))
        return SamplerOutput(samples, packed_starts(edges), _no_penalty, samples.lengths.numel())

    def covers(self, points: Tensor) -> Tensor:
        return torch.ones_like(points[0], dtype=torch.bool)

    def prepare(self, batch: Batch, density: DensityField) -> None:
        pass


class HierarchicalSampler(EvenSampler):
    def __init__(
        self,
        spacing: Spacing,
        samples: int,
        coarse: tuple[DensityField, ColorField],
        loss_weight: float,
        refine: Refinement,
        own: Sequence[nn.Module] = (),
    ) -> None:
        """`own` are those of the `coarse` networks that are not also the field's."""
        super().__init__(spacing, samples)
        self.loss_weight = loss_weight
        self.coarse, self.refine, self.own = coarse, refine, nn.ModuleList(own)

    def forward(self, rays: Rays, density: DensityField, jitter: Tensor) -> SamplerOutput:
        edges = even_edges(self.spacing, self.samples, jitter)
        draft, _, weights = shade(
            *self.coarse, rays, RaySamples.between(self.spacing(rays, edges)), packed_starts(edges)
        )
        edges = self.refine(edges, weights.detach().view(len(rays), -1), jitter)
        samples = RaySamples.between(self.spacing(rays, edges))
        effort = len(weights) + samples.lengths.numel()
        return SamplerOutput(samples, packed_starts(edges), _no_penalty, effort, [(self.loss_weight, draft)])


def _no_penalty(weights: Tensor) -> Tensor:
    return weights.new_zeros(())
