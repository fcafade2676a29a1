"""mip-NeRF 360 (Barron et al. 2022): mip-NeRF in contracted space, with a proposal network and a distortion loss."""

from dataclasses import dataclass, replace
from itertools import combinations, product
from typing import ClassVar, Self

import numpy as np
import torch

from nvs.models.fields import space_warps
from nvs.models.fields.activations import Softplus
from nvs.models.fields.density import DensityField
from nvs.models.fields.encodings.positional import AXES, IntegratedPositionalEncoding
from nvs.models.fields.encodings.sample_encoders import GaussianEncoder
from nvs.models.fields.methods.base import FieldParts
from nvs.models.fields.methods.nerf import MlpMethod
from nvs.models.fields.networks import Mlp
from nvs.models.fields.samplers.base import whole_way
from nvs.models.fields.samplers.proposal import ProposalOptions, ProposalSampler
from nvs.models.fields.scene_box import SceneInfo
from nvs.models.method import Traits


@dataclass(frozen=True)
class MipNerf360(MlpMethod):
    name: ClassVar[str] = "mip-nerf-360"
    purpose: ClassVar[str] = "mip-nerf for scenes without bounds (Barron et al. 2022)"
    traits: ClassVar[Traits] = Traits(paper_steps=250_000, paper_hours=48)

    frequencies: int = 12
    off_axis: bool = True  # 21 directions of waves in place of 3, which can tell how a Gaussian is turned
    width: int = 1024
    proposal_layers: int = 4
    proposal_width: int = 256
    proposals: tuple[int, ...] = (64, 64)
    samples: int = 32
    padding: tuple[float, float] = (1.0, 0.01)
    soft_error: float = 1e-3  # Charbonnier's
    distortion: float = 0.01
    head_rate: float = 2e-3
    rays: int | None = 1 << 14

    def small(self) -> Self:
        sizes = replace(super().small(), frequencies=10, off_axis=False, proposal_layers=2, proposal_width=32)
        return replace(sizes, proposals=(32,), samples=16)

    def for_surfaces(self) -> Self:
        """Its loss of colour pulls about a thirtieth as hard as a squared one."""
        usual = super().for_surfaces()
        normal, stereo, guidance = (each / 30 for each in (usual.normal_weight, usual.stereo_weight, usual.guidance))
        return replace(usual, normal_weight=normal, stereo_weight=stereo, guidance=guidance)

    def compose(self, scene: SceneInfo, generator: torch.Generator) -> FieldParts:
        box, opacity = scene.box, Softplus(self.density_gain, -1)
        reading = GaussianEncoder(space_warps.contract_gaussians)
        encoding = IntegratedPositionalEncoding(self.frequencies, icosahedral_axes() if self.off_axis else AXES)
        head = Mlp(encoding.width, [self.proposal_width] * self.proposal_layers, 1, generator)
        # The loss of colour here is Charbonnier's times 2 soft_error.
        plan = ProposalOptions(
            self.proposals, self.samples, self.padding, 2 * self.soft_error * self.distortion, rest=1
        )
        sampler = ProposalSampler(plan, whole_way(box), DensityField(reading, encoding, head, opacity))
        return FieldParts(*self.network(reading, encoding, opacity, generator), sampler)


def icosahedral_axes() -> list[list[float]]:
    """Through the vertices of an icosahedron and the middles of its edges, one for each opposite pair."""
    golden = (1 + 5**0.5) / 2
    vertices = [np.roll((0, a, b * golden), turn) for a, b, turn in product((-1, 1), (-1, 1), range(3))]
    middles = [one + other for one, other in combinations(vertices, 2) if np.linalg.norm(one - other) < 2.1]
    return [(each / np.linalg.norm(each)).tolist() for each in vertices + middles if each @ (1, 1e-2, 1e-4) > 0]
