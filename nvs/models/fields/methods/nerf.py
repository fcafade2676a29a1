"""NeRF (Mildenhall et al. 2020): a deep network of encoded position, sampled coarsely and then finely."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from nvs.kernels.ops.proposal import resample
from nvs.models.fields import space_warps
from nvs.models.fields.activations import DensityActivation, Relu
from nvs.models.fields.color import ViewDependentColor
from nvs.models.fields.density import DensityField
from nvs.models.fields.encodings.positional import Encoding, PositionalEncoding
from nvs.models.fields.encodings.sample_encoders import PointEncoder, SampleEncoder
from nvs.models.fields.methods.base import FieldParts, PaperMethod
from nvs.models.fields.networks import Mlp
from nvs.models.fields.samplers.base import DisparitySpacing, Spacing, UnboundedSpacing, UniformSpacing
from nvs.models.fields.samplers.hierarchical import HierarchicalSampler
from nvs.models.fields.scene_box import SceneBox, SceneInfo
from nvs.models.method import Traits

_FAR = 4  # times the usual distance, in a scene that has no bounds of its own


@dataclass(frozen=True)
class MlpMethod(PaperMethod):
    """NeRF's network, which its successors kept."""

    frequencies: int = 10
    direction_frequencies: int | None = 4  # None: colour does not depend on direction
    layers: int = 8
    width: int = 256
    colour_width: int = 128
    density_gain: float = 1.0
    head_rate: float = 5e-4
    rays_at_once: int = 512

    def small(self) -> Self:
        return replace(self, layers=4, width=64, colour_width=32, density_gain=10.0, head_rate=8e-3, rays=256)

    def network(
        self, reading: SampleEncoder, encoding: Encoding, opacity: DensityActivation, generator: torch.Generator
    ) -> tuple[DensityField, ViewDependentColor]:
        """The position comes in again half way, and the direction only in the last hidden layer."""
        features = min(self.width, 2 * self.colour_width)
        trunk = Mlp(encoding.width, [self.width] * self.layers, features, generator, skip=self.layers // 2 + 1)
        if self.direction_frequencies is None:
            sight, inputs = _blind, features
        else:
            directions = PositionalEncoding(self.direction_frequencies)
            sight, inputs = directions.of_directions, features + directions.width
        colour = ViewDependentColor(Mlp(inputs, [self.colour_width], 3, generator), sight)
        return DensityField(reading, encoding, trunk, opacity), colour


@dataclass(frozen=True)
class Nerf(MlpMethod):
    name: ClassVar[str] = "nerf"
    purpose: ClassVar[str] = "the original: a deep network of sines of position (Mildenhall et al. 2020)"
    traits: ClassVar[Traits] = Traits(paper_steps=200_000, paper_hours=24)

    coarse: int = 64
    fine: int = 128
    density_noise: float = 1.0  # for forward-facing scenes

    def small(self) -> Self:
        return replace(super().small(), coarse=16, fine=16)

    def compose(self, scene: SceneInfo, generator: torch.Generator) -> FieldParts:
        warp, spacing = suited_space(scene)
        noise = 0.0 if scene.ndc_transform is None else self.density_noise / self.density_gain
        parts = PointEncoder(warp), PositionalEncoding(self.frequencies), Relu(2 * self.density_gain, 0.1, noise)
        coarse, fine = (self.network(*parts, generator) for _ in range(2))
        return FieldParts(*fine, HierarchicalSampler(spacing, self.coarse, coarse, 1.0, self._refine, own=coarse))

    def _refine(self, edges: Tensor, weights: Tensor, jitter: Tensor) -> Tensor:
        """The fine network's intervals keep the coarse edges too."""
        return torch.cat([edges, resample(edges, weights, self.fine - 1, jitter, 1e-3)], 1).sort().values


def suited_space(scene: SceneInfo) -> tuple[space_warps.SpaceWarp, Spacing]:
    if scene.ndc_transform is None:
        return near_and_far(scene.box)
    ndc_transform, near = tuple(map(tuple, scene.ndc_transform.tolist())), scene.box.near
    return space_warps.NdcWarp(ndc_transform, near), DisparitySpacing(near)


def near_and_far(box: SceneBox) -> tuple[space_warps.LinearWarp, Spacing]:
    """Space that is not bent, and so has to end somewhere."""
    if box.bounded:
        return space_warps.LinearWarp(1), UniformSpacing(box.near)
    return space_warps.LinearWarp((_FAR + 1) * box.distance), UnboundedSpacing(
        box.near, box.distance, _FAR / (_FAR + 1)
    )


def _blind(vectors: Tensor) -> Tensor:
    return vectors.T[:, :0]
