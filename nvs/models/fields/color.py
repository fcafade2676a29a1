"""Colours: from a sample's features and its ray to its colour [N, 3], from 0 to about 1."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from nvs.geometry.sh import sh_basis
from nvs.kernels.ops.mlp import concat_inputs
from nvs.models.fields.encodings.positional import DIRECTION_WIDTH, Encoding, direction_harmonics
from nvs.models.fields.encodings.sample_encoders import SampleEncoder
from nvs.models.fields.networks import small_head
from nvs.models.rays import Rays, RaySamples

ColorField = Callable[[Tensor, Rays, RaySamples], Tensor]


class ViewDependentColor(nn.Module):
    """A network of the features and the ray's direction, which `sight` encodes from [3, R] to [R, C]."""

    def __init__(self, head: nn.Module, sight: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.head, self.sight = head, sight

    @classmethod
    def by_harmonics(cls, features: int, hidden: tuple[int, ...], generator: torch.Generator) -> "ViewDependentColor":
        return cls(small_head(features + DIRECTION_WIDTH, hidden, 3, generator), direction_harmonics)

    def forward(self, features: Tensor, rays: Rays, samples: RaySamples) -> Tensor:
        return self.head(concat_inputs(features, samples.rows(self.sight(rays.directions.detach())))).sigmoid()


@dataclass(frozen=True)
class ShColor:
    """No network: the features [N, 3 x terms] weigh the first harmonics of the direction, channel by channel."""

    base_gain: float  # of the constant term, which thereby learns that much faster than the others

    def __call__(self, features: Tensor, rays: Rays, samples: RaySamples) -> Tensor:
        constant, *others = sh_basis(rays.directions.detach().unbind())[: features.shape[1] // 3]
        basis = samples.rows(torch.stack([self.base_gain * constant, *others], 1))
        return ((features.view(len(basis), 3, basis.shape[1]) * basis[:, None]).sum(2) + 0.5).relu()


class SeparateColor(nn.Module):
    """A colour whose features come from an encoding of its own, so that probing the density need not work them out."""

    def __init__(self, reading: SampleEncoder, encoding: Encoding, basis: nn.Module, colouring: ColorField) -> None:
        super().__init__()
        self.reading, self.encoding, self.basis, self.colouring = reading, encoding, basis, colouring

    def forward(self, features: Tensor, rays: Rays, samples: RaySamples) -> Tensor:
        return self.colouring(self.basis(self.reading.along(self.encoding, rays, samples)[0]), rays, samples)
