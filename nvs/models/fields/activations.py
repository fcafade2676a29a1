"""Opacities: from a head's first output to density, and to the share of light that a sample stops."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

_DENSEST = 13.0  # as a logarithm: opaque within a hundredth of the finest cell
_THICKEST = 10.0  # optical depth of one sample


class DensityActivation(Protocol):
    def density(self, features: Tensor) -> Tensor:
        """[N], from `features` [N, C]."""
        ...

    def alphas(self, features: Tensor, lengths: Tensor, dice: torch.Generator | None) -> tuple[Tensor, Tensor]:
        """[N] for samples of those `lengths` [N], and the features to go on with."""
        ...


@dataclass(frozen=True)
class TruncExp:
    shift: float  # the logarithm of the density at the start

    def density(self, features: Tensor) -> Tensor:
        return _density(features, self.shift)

    def alphas(self, features: Tensor, lengths: Tensor, dice: torch.Generator | None) -> tuple[Tensor, Tensor]:
        return _Alphas.apply(features, lengths, self.shift)


@dataclass(frozen=True)
class Softplus:
    gain: float
    shift: float

    def density(self, features: Tensor) -> Tensor:
        return self.gain * functional.softplus(features[:, 0] + self.shift)

    def alphas(self, features: Tensor, lengths: Tensor, dice: torch.Generator | None) -> tuple[Tensor, Tensor]:
        return _stopped(self.density(features), lengths), features


@dataclass(frozen=True)
class Relu:
    gain: float
    shift: float = 0.0
    noise: float = 0.0  # its standard deviation, in training: it makes all but emptiness and solidity unreliable

    def density(self, features: Tensor) -> Tensor:
        return self.gain * (features[:, 0] + self.shift).relu()

    def alphas(self, features: Tensor, lengths: Tensor, dice: torch.Generator | None) -> tuple[Tensor, Tensor]:
        raw = features[:, :1]
        if self.noise and dice is not None:
            raw = raw + self.noise * torch.randn(raw.shape, generator=dice, device=raw.device)
        return _stopped(self.density(raw), lengths), features


def _stopped(density: Tensor, lengths: Tensor) -> Tensor:
    return 1 - (density * -lengths).clamp(min=-_THICKEST).exp()


def _density(features: Tensor, shift: float) -> Tensor:
    return (features[:, 0] + shift).clamp_(-2 * _DENSEST, _DENSEST).exp_()


class _Alphas(torch.autograd.Function):
    """The gradient ignores the limits, so that a density that has reached one can still come back.

    The features pass through, so that its one column is added to their gradient without a pass over all the others.
    """

    @staticmethod
    def forward(ctx: Any, features: Tensor, lengths: Tensor, shift: float) -> tuple[Tensor, Tensor]:
        thickness = _density(features, shift).mul_(lengths).clamp_(max=_THICKEST)
        passed = thickness.neg().exp_()
        ctx.save_for_backward(thickness, passed)
        return 1 - passed, features.view_as(features)

    @staticmethod
    def backward(ctx: Any, d_alphas: Tensor, d_features: Tensor) -> tuple[Tensor, None, None]:
        thickness, passed = ctx.saved_tensors
        d_features = d_features.clone(memory_format=torch.contiguous_format)
        d_features[:, 0] += (d_alphas * thickness).mul_(passed)
        return d_features, None, None
