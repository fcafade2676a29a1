"""Colours: from a sample's features and its ray to its colour [N, 3], from 0 to about 1."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from nvs.geometry.harmonics import harmonics
from nvs.kernels.mlp import side_by_side
from nvs.models.fields.encodings import DIRECTION_WIDTH, Encoding, direction_harmonics
from nvs.models.fields.heads import small_head
from nvs.models.fields.readings import Reading
from nvs.models.rays import Rays, Samples

Colouring = Callable[[Tensor, Rays, Samples], Tensor]


class ViewColour(nn.Module):
    """A network of the features and the ray's direction, which `sight` encodes from [3, R] to [R, C]."""

    def __init__(self, head: nn.Module, sight: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.head, self.sight = head, sight

    @classmethod
    def by_harmonics(cls, features: int, hidden: tuple[int, ...], generator: torch.Generator) -> "ViewColour":
        return cls(small_head(features + DIRECTION_WIDTH, hidden, 3, generator), direction_harmonics)

    def forward(self, features: Tensor, rays: Rays, samples: Samples) -> Tensor:
        return self.head(side_by_side(features, samples.rows(self.sight(rays.directions.detach())))).sigmoid()


@dataclass(frozen=True)
class HarmonicColour:
    """No network: the features [N, 3 x terms] weigh the first harmonics of the direction, channel by channel."""

    base_gain: float  # of the constant term, which thereby learns that much faster than the others

    def __call__(self, features: Tensor, rays: Rays, samples: Samples) -> Tensor:
        constant, *others = harmonics(rays.directions.detach().unbind())[: features.shape[1] // 3]
        basis = samples.rows(torch.stack([self.base_gain * constant, *others], 1))
        return ((features.view(len(basis), 3, basis.shape[1]) * basis[:, None]).sum(2) + 0.5).relu()


class SeparateColour(nn.Module):
    """A colour whose features come from an encoding of its own, so that probing the density need not work them out."""

    def __init__(self, reading: Reading, encoding: Encoding, basis: nn.Module, colouring: Colouring) -> None:
        super().__init__()
        self.reading, self.encoding, self.basis, self.colouring = reading, encoding, basis, colouring

    def forward(self, features: Tensor, rays: Rays, samples: Samples) -> Tensor:
        return self.colouring(self.basis(self.reading.along(self.encoding, rays, samples)[0]), rays, samples)
