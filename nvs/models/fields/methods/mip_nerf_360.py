"""mip-NeRF 360 adds scene contraction, a proposal network and the distortion loss to mip-NeRF (Barron et al. 2022)."""

from dataclasses import dataclass, replace
from itertools import combinations, product
from typing import Self

import numpy as np
import torch

from nvs.models.fields.density import DensityField, Softplus
from nvs.models.fields.encodings.positional import AXES, IntegratedPositionalEncoding
from nvs.models.fields.encodings.sample_encoders import GaussianEncoder
from nvs.models.fields.methods.nerf import MlpMethod
from nvs.models.fields.model import FieldParts
from nvs.models.fields.networks import Mlp
from nvs.models.fields.samplers.base import default_spacing
from nvs.models.fields.samplers.proposal import ProposalConfig, ProposalSampler
from nvs.models.fields.scene_box import SceneInfo
from nvs.models.fields.space_warps import contract_gaussians
from nvs.models.method import Traits
from nvs.models.settings import setting


@dataclass(frozen=True)
class MipNerf360(MlpMethod, ProposalConfig):
    name = "mip-nerf-360"
    purpose = "mip-nerf for scenes without bounds (Barron et al. 2022)"
    traits = Traits(paper_steps=250_000, paper_hours=48)

    frequencies: int = setting(12, "[1, 24]", "Octaves of the integrated positional encoding.", fixed=True)
    off_axis: bool = setting(True, None, "Whether it uses 21 axes, not 3, to tell how Gaussians turn.", fixed=True)
    proposal_layers: int = setting(4, "[1, 32]", "Hidden layers of the proposal network.", fixed=True)
    proposal_width: int = setting(256, "[1, 4096]", "The width of those layers.", fixed=True)
    width: int = 1024
    proposal_samples: tuple[int, ...] = (64, 64)
    num_samples: int = 32
    proposal_padding: tuple[float, float] = (1.0, 0.01)
    proposal_period: int = 1
    charbonnier_eps: float = 1e-3
    distortion_weight: float = 0.01
    lr: float = 2e-3
    num_rays: int | None = 1 << 14

    def small(self) -> Self:
        sizes = replace(super().small(), frequencies=10, off_axis=False, proposal_layers=2, proposal_width=32)
        return replace(sizes, proposal_samples=(32,), num_samples=16)

    def compose(self, scene: SceneInfo, generator: torch.Generator) -> FieldParts:
        encoder, activation = GaussianEncoder(contract_gaussians), Softplus(self.density_gain, -1)
        encoding = IntegratedPositionalEncoding(self.frequencies, icosahedral_axes() if self.off_axis else AXES)
        head = Mlp(encoding.width, [self.proposal_width] * self.proposal_layers, 1, generator)
        sampler = ProposalSampler(self, default_spacing(scene.box), DensityField(encoder, encoding, head, activation))
        # The colour loss here is the paper's times 2 eps, so the distortion loss is scaled to match.
        sampler.distortion_weight *= 2 * self.charbonnier_eps
        return FieldParts(*self.network(encoder, encoding, activation, generator), sampler)


def icosahedral_axes() -> list[list[float]]:
    """Return the axes through an icosahedron's vertices and the midpoints of its edges, one for each opposite pair."""
    golden = (1 + 5**0.5) / 2
    vertices = [np.roll((0, a, b * golden), turn) for a, b, turn in product((-1, 1), (-1, 1), range(3))]
    middles = [one + other for one, other in combinations(vertices, 2) if np.linalg.norm(one - other) < 2.1]
    return [(each / np.linalg.norm(each)).tolist() for each in vertices + middles if each @ (1, 1e-2, 1e-4) > 0]
