"""mip-NeRF (Barron et al. 2021): cones in place of rays, so that one network serves every scale."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional

from nvs.kernels.ops.proposal import resample
from nvs.models.fields.activations import Softplus
from nvs.models.fields.encodings.positional import IntegratedPositionalEncoding
from nvs.models.fields.encodings.sample_encoders import GaussianEncoder
from nvs.models.fields.methods.base import FieldParts
from nvs.models.fields.methods.nerf import MlpMethod, near_and_far
from nvs.models.fields.samplers.hierarchical import HierarchicalSampler
from nvs.models.fields.scene_box import SceneInfo
from nvs.models.method import Traits


@dataclass(frozen=True)
class MipNerf(MlpMethod):
    name: ClassVar[str] = "mip-nerf"
    purpose: ClassVar[str] = "nerf without aliasing, for photos at several scales (Barron et al. 2021)"
    traits: ClassVar[Traits] = Traits(paper_steps=1_000_000, paper_hours=48)

    frequencies: int = 16
    coarse: int = 128
    fine: int = 128
    coarse_weight: float = 0.1
    padding: float = 0.01  # of each coarse weight

    def small(self) -> Self:
        return replace(super().small(), frequencies=10, coarse=24, fine=24)

    def compose(self, scene: SceneInfo, generator: torch.Generator) -> FieldParts:
        warp, spacing = near_and_far(scene.box)
        encoding, opacity = IntegratedPositionalEncoding(self.frequencies), Softplus(self.density_gain, -1)
        network = self.network(GaussianEncoder(warp.of_gaussians), encoding, opacity, generator)
        return FieldParts(
            *network, HierarchicalSampler(spacing, self.coarse, network, self.coarse_weight, self._refine)
        )

    def _refine(self, edges: Tensor, weights: Tensor, jitter: Tensor) -> Tensor:
        return resample(edges, max_blur(weights), self.fine, jitter, self.padding * self.coarse)


def max_blur(weights: Tensor) -> Tensor:
    """[R, S]: each weight becomes the mean of its maxima with either neighbour."""
    padded = functional.pad(weights, (1, 1), "replicate")
    maxima = torch.maximum(padded[:, :-1], padded[:, 1:])
    return (maxima[:, :-1] + maxima[:, 1:]) / 2
