"""NeRF is a deep MLP of positionally encoded points, with hierarchical sampling (Mildenhall et al. 2020)."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self, cast

import torch
from torch import Tensor

from nvs.kernels.ops.proposal import resample
from nvs.models.base import Model
from nvs.models.fields.color import ViewDependentColor
from nvs.models.fields.density import DensityActivation, DensityField, Relu
from nvs.models.fields.encodings.positional import IntegratedPositionalEncoding, PositionalEncoding
from nvs.models.fields.encodings.sample_encoders import PointEncoder, SampleEncoder
from nvs.models.fields.methods.base import BLUR_SETTINGS, PaperMethod
from nvs.models.fields.model import FieldModel, FieldParts
from nvs.models.fields.networks import Mlp
from nvs.models.fields.samplers.base import DisparitySpacing, Spacing, default_spacing
from nvs.models.fields.samplers.hierarchical import HierarchicalSampler
from nvs.models.fields.scene_box import SceneBox, SceneInfo
from nvs.models.fields.space_warps import LinearWarp, NdcWarp, SpaceWarp
from nvs.models.method import Traits
from nvs.models.settings import Renames, setting

_Encoding = PositionalEncoding | IntegratedPositionalEncoding
_FAR = 4  # the far plane of an unbounded scene, over the typical distance


@dataclass(frozen=True)
class MlpMethod(PaperMethod):
    """This has NeRF's network, which its successors kept."""

    renamed_settings: ClassVar[Renames] = {"head_rate": "lr", "rate": "grid_lr", "decay": None}
    unused_settings: ClassVar[tuple[str, ...]] = ("grid_lr",)

    frequencies: int = setting(10, "[0, 24]", "Octaves of the positional encoding.", fixed=True)
    direction_frequencies: int | None = setting(4, "[0, 16]", "Those of the view direction, if any.", fixed=True)
    layers: int = setting(8, "[1, 32]", "Hidden layers of the network.", fixed=True)
    width: int = setting(256, "[1, 4096]", "The width of those layers.", fixed=True)
    color_width: int = setting(128, "[2, 4096]", "The width of the layer that sees the view direction.", fixed=True)
    density_gain: float = setting(1.0, "[1e-3, 1000]", "A factor on the density.", fixed=True)
    lr: float = 5e-4
    grid_lr: float = 0.02  # These methods have no grid. This only carries the value that nvs 0.1.0 stored.
    chunk_size: int = 512

    def small(self) -> Self:
        return replace(self, layers=4, width=64, color_width=32, density_gain=10.0, lr=8e-3, num_rays=256)

    def network(
        self, encoder: SampleEncoder, encoding: _Encoding, activation: DensityActivation, generator: torch.Generator
    ) -> tuple[DensityField, ViewDependentColor]:
        """The position comes in again half way, and the direction only in the last hidden layer."""
        features = min(self.width, 2 * self.color_width)
        trunk = Mlp(encoding.width, [self.width] * self.layers, features, generator, skip=self.layers // 2 + 1)
        if self.direction_frequencies is None:
            encode, inputs = _no_direction, features
        else:
            directions = PositionalEncoding(self.direction_frequencies)
            encode, inputs = directions.encode_vectors, features + directions.width
        color = ViewDependentColor(Mlp(inputs, [self.color_width], 3, generator), encode)
        return DensityField(encoder, encoding, trunk, activation), color


@dataclass(frozen=True)
class Nerf(MlpMethod):
    name = "nerf"
    purpose = "the original: a deep network with positional encoding (Mildenhall et al. 2020)"
    traits = Traits(paper_steps=200_000, paper_hours=24)
    unused_settings = BLUR_SETTINGS

    coarse_samples: int = setting(64, "[2, 1024]", "Stratified samples on a ray.")
    fine_samples: int = setting(128, "[2, 1024]", "Further samples, drawn by the weights of those.")
    density_noise: float = setting(1.0, "[0, 10]", "Noise on the density in training, in forward-facing scenes.")

    def small(self) -> Self:
        return replace(super().small(), coarse_samples=16, fine_samples=16)

    def ignored_settings(self, model: Model) -> dict[str, str]:
        forward = cast(FieldModel, model).scene.ndc_transform is not None
        return super().ignored_settings(model) | ({} if forward else {"density_noise": "the cameras face many ways"})

    def compose(self, scene: SceneInfo, generator: torch.Generator) -> FieldParts:
        warp, spacing = ndc_or_linear_space(scene)
        noise = 0.0 if scene.ndc_transform is None else self.density_noise / self.density_gain
        parts = PointEncoder(warp), PositionalEncoding(self.frequencies), Relu(2 * self.density_gain, 0.1, noise)
        coarse, fine = (self.network(*parts, generator) for _ in range(2))
        return FieldParts(*fine, HierarchicalSampler(spacing, self.coarse_samples, coarse, 1.0, self._resample, coarse))

    def _resample(self, edges: Tensor, weights: Tensor, jitter: Tensor) -> Tensor:
        """The fine network's intervals keep the coarse edges too."""
        return torch.cat([edges, resample(edges, weights, self.fine_samples - 1, jitter, 1e-3)], 1).sort().values


def ndc_or_linear_space(scene: SceneInfo) -> tuple[SpaceWarp, Spacing]:
    if scene.ndc_transform is None:
        return linear_space(scene.box)
    return NdcWarp(tuple(map(tuple, scene.ndc_transform.tolist())), scene.box.near), DisparitySpacing(scene.box.near)


def linear_space(box: SceneBox) -> tuple[LinearWarp, Spacing]:
    """Without contraction, an unbounded scene has to end at a far plane."""
    return LinearWarp(1 if box.bounded else (_FAR + 1) * box.distance), default_spacing(box, _FAR / (_FAR + 1))


def _no_direction(vectors: Tensor) -> Tensor:
    return vectors.T[:, :0]
