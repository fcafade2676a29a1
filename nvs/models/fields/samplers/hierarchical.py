"""This module has NeRF's stratified sampling and its coarse-to-fine hierarchical sampling (Mildenhall et al. 2020)."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn

from nvs.models.fields.color import ColorField
from nvs.models.fields.density import GeometryField
from nvs.models.fields.model import volume_render
from nvs.models.fields.samplers.base import Sampler, SamplerOutput, Spacing, packed_starts, uniform_edges
from nvs.models.rays import Rays, RaySamples


class StratifiedSampler(Sampler):
    def __init__(self, spacing: Spacing, num_samples: int) -> None:
        super().__init__()
        self.spacing, self.num_samples = spacing, num_samples

    def forward(self, rays: Rays, density: GeometryField, jitter: Tensor) -> SamplerOutput:
        edges = uniform_edges(self.spacing, self.num_samples, jitter)
        samples = RaySamples.between(self.spacing(rays, edges))
        return SamplerOutput(samples, packed_starts(edges), samples.lengths.numel())


class HierarchicalSampler(StratifiedSampler):
    def __init__(
        self,
        spacing: Spacing,
        num_samples: int,
        coarse: tuple[GeometryField, ColorField],
        loss_weight: float,
        resample: Callable[[Tensor, Tensor, Tensor], Tensor],
        networks: Sequence[nn.Module] = (),
    ) -> None:
        """`resample` makes the fine edges from the coarse edges, their weights and the jitter.

        The sampler owns the `networks`: those of the `coarse` field that it does not share with the fine one.
        """
        super().__init__(spacing, num_samples)
        self.coarse, self.loss_weight, self.resample = coarse, loss_weight, resample
        self.networks = nn.ModuleList(networks)

    def forward(self, rays: Rays, density: GeometryField, jitter: Tensor) -> SamplerOutput:
        edges = uniform_edges(self.spacing, self.num_samples, jitter)
        samples = RaySamples.between(self.spacing(rays, edges))
        rgba, _, weights = volume_render(*self.coarse, rays, samples, packed_starts(edges))
        edges = self.resample(edges, weights.detach().view(len(rays), -1), jitter)
        samples = RaySamples.between(self.spacing(rays, edges))
        cost = len(weights) + samples.lengths.numel()
        return SamplerOutput(samples, packed_starts(edges), cost, coarse=(self.loss_weight, rgba))
