"""A colour field maps the samples' features and rays to view-dependent colours [N, 3], from 0 to about 1."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from nvs.geometry.sh import sh_basis
from nvs.kernels.formulas.volume_rendering import FAINT_ALPHA
from nvs.kernels.ops.compositing import ray_sums
from nvs.kernels.ops.mlp import concat_inputs
from nvs.models.fields.encodings.positional import SH_WIDTH, sh_encoding
from nvs.models.fields.encodings.sample_encoders import Encoding, SampleEncoder
from nvs.models.fields.networks import make_mlp
from nvs.models.rays import Rays, RaySamples

ColorField = Callable[[Tensor, Rays, RaySamples], Tensor]


class ViewDependentColor(nn.Module):
    """A network takes the features and the ray's direction, which is encoded from [3, R] to [R, C]."""

    def __init__(self, head: nn.Module, direction_encoding: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.head, self.direction_encoding = head, direction_encoding

    @classmethod
    def with_sh(cls, features: int, hidden: tuple[int, ...], generator: torch.Generator) -> "ViewDependentColor":
        return cls(make_mlp(features + SH_WIDTH, hidden, 3, generator), sh_encoding)

    def forward(self, features: Tensor, rays: Rays, samples: RaySamples) -> Tensor:
        directions = samples.repeat_rows(self.direction_encoding(rays.directions.detach()))
        return self.head(concat_inputs(features, directions)).sigmoid()


class DeferredColor(nn.Module):
    """Deferred shading composites the features, and runs the network once for each ray (Hedman et al. 2021).

    It is no ColorField, since no sample has a colour of its own.
    """

    def __init__(self, features: int, hidden: tuple[int, ...], generator: torch.Generator) -> None:
        super().__init__()
        self.head = make_mlp(features + SH_WIDTH, hidden, 3, generator)

    def forward(self, features: Tensor, weights: Tensor, rays: Rays, starts: Tensor) -> Tensor:
        """Return premultiplied RGBA [4, R]. The first feature is the density's, and a constant takes its place."""
        sums = ray_sums(weights, features[:, 1:], starts).roll(1, 1)
        alpha = sums[:, :1]
        color = self.head(torch.cat([sums / (alpha + FAINT_ALPHA), sh_encoding(rays.directions)], 1)).sigmoid()
        return torch.cat([color * alpha, alpha], 1).T


@dataclass(frozen=True)
class ShColor:
    """The features [N, 3 x terms] are each channel's spherical-harmonic (SH) coefficients. There is no network."""

    dc_gain: float  # on the constant term, which thereby learns that much faster than the others

    def __call__(self, features: Tensor, rays: Rays, samples: RaySamples) -> Tensor:
        dc, *others = sh_basis(rays.directions.detach().unbind())[: features.shape[1] // 3]
        basis = samples.repeat_rows(torch.stack([self.dc_gain * dc, *others], 1))
        return ((features.view(len(basis), 3, basis.shape[1]) * basis[:, None]).sum(2) + 0.5).relu()


class SeparateColor(nn.Module):
    """The colour's features come from an encoding of its own, so that probing the density need not compute them."""

    def __init__(self, encoder: SampleEncoder, encoding: Encoding, basis: nn.Module, decoder: ColorField) -> None:
        super().__init__()
        self.encoder, self.encoding, self.basis, self.decoder = encoder, encoding, basis, decoder

    def forward(self, features: Tensor, rays: Rays, samples: RaySamples) -> Tensor:
        return self.decoder(self.basis(self.encoder.along_rays(self.encoding, rays, samples)[0]), rays, samples)
