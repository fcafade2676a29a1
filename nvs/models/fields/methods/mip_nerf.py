"""mip-NeRF casts cones in place of rays, so that one network serves every scale (Barron et al. 2021)."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional

from nvs.kernels.ops.proposal import resample
from nvs.models.fields.density import Softplus
from nvs.models.fields.encodings.positional import IntegratedPositionalEncoding
from nvs.models.fields.encodings.sample_encoders import GaussianEncoder
from nvs.models.fields.methods.nerf import MlpMethod, linear_space
from nvs.models.fields.model import FieldParts
from nvs.models.fields.samplers.hierarchical import HierarchicalSampler
from nvs.models.fields.scene_box import SceneInfo
from nvs.models.method import Traits
from nvs.models.settings import Renames, setting


@dataclass(frozen=True)
class MipNerf(MlpMethod):
    name = "mip-nerf"
    purpose = "nerf without aliasing, for photos at several scales (Barron et al. 2021)"
    traits = Traits(paper_steps=1_000_000, paper_hours=48)
    renamed_settings: ClassVar[Renames] = {"padding": "resample_padding"}

    frequencies: int = setting(16, "[1, 24]", "Octaves of the integrated positional encoding.", fixed=True)
    coarse_samples: int = setting(128, "[2, 1024]", "Stratified samples on a ray.")
    fine_samples: int = setting(128, "[2, 1024]", "Samples of the second pass, drawn by the weights of those.")
    coarse_weight: float = setting(0.1, "[0, 10]", "The weight of the first pass's colour loss.")
    resample_padding: float = setting(0.01, "[1e-6, 1]", "What is added to each coarse weight before resampling.")

    def small(self) -> Self:
        return replace(super().small(), frequencies=10, coarse_samples=24, fine_samples=24)

    def compose(self, scene: SceneInfo, generator: torch.Generator) -> FieldParts:
        warp, spacing = linear_space(scene.box)
        encoding, activation = IntegratedPositionalEncoding(self.frequencies), Softplus(self.density_gain, -1)
        network = self.network(GaussianEncoder(warp.warp_gaussians), encoding, activation, generator)
        sampler = HierarchicalSampler(spacing, self.coarse_samples, network, self.coarse_weight, self._resample)
        return FieldParts(*network, sampler)

    def _resample(self, edges: Tensor, weights: Tensor, jitter: Tensor) -> Tensor:
        padding = self.resample_padding * self.coarse_samples
        return resample(edges, max_blur(weights), self.fine_samples, jitter, padding)


def max_blur(weights: Tensor) -> Tensor:
    """Replace each of the `weights` [R, S] by the mean of its maxima with either neighbour."""
    padded = functional.pad(weights, (1, 1), "replicate")
    maxima = torch.maximum(padded[:, :-1], padded[:, 1:])
    return (maxima[:, :-1] + maxima[:, 1:]) / 2
