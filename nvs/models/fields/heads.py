"""Heads: the small networks that turn encodings into density and colour."""

from typing import Any

import torch
from torch import Tensor, nn

from nvs.kernels.field_layout import weight_count, weight_matrices
from nvs.kernels.mlp import mlp, side_by_side
from nvs.models.fields.encodings import DIRECTION_WIDTH, Encoding, direction_harmonics
from nvs.models.fields.rays import Rays, Samples
from nvs.models.fields.warps import Warp

FEATURE_WIDTH = 16  # of what the density head tells the colour head
_DENSEST = 13.0  # as a logarithm: opaque within a hundredth of the finest cell
_THICKEST = 10.0  # optical depth of one sample


class Mlp(nn.Module):
    def __init__(self, widths: tuple[int, ...], outputs: int, generator: torch.Generator) -> None:
        super().__init__()
        self.widths, self.outputs = widths, outputs
        weights = torch.empty(weight_count(widths), device="cpu")
        for matrix in weight_matrices(weights, widths):
            nn.init.xavier_uniform_(matrix, generator=generator)
        self.weights = nn.Parameter(weights)

    def forward(self, inputs: Tensor) -> Tensor:
        return mlp(inputs, self.weights, self.widths, self.outputs)


class Density(nn.Module):
    """Density from position alone. The head's first output is its logarithm, and all its outputs are features."""

    def __init__(self, warp: Warp, encoding: Encoding, head: Mlp, first_log_density: float) -> None:
        super().__init__()
        self.warp, self.encoding, self.head, self.first_log_density = warp, encoding, head, first_log_density

    def forward(self, points: Tensor, footprints: Tensor) -> Tensor:
        """The density [...] for each unit of the stage's length, at its `points` [3, ...]."""
        features, stretch = self._features(points, footprints)
        return _density(features, self.first_log_density).view(footprints.shape) * stretch

    def alphas(self, rays: Rays, samples: Samples) -> tuple[Tensor, Tensor]:
        """The share of light that each sample stops [N], and its features [N, outputs]."""
        features, stretch = self._features(*samples.points(rays))
        return _Alphas.apply(features, (samples.lengths * stretch).flatten(), self.first_log_density)

    def _features(self, points: Tensor, footprints: Tensor) -> tuple[Tensor, Tensor | float]:
        warped, stretch = self.warp(points)
        return self.head(self.encoding(warped.flatten(1), (footprints * stretch).flatten())), stretch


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


class ViewColour(nn.Module):
    """Colour from a sample's features and the ray's direction."""

    def __init__(self, hidden: tuple[int, ...], generator: torch.Generator) -> None:
        super().__init__()
        self.head = Mlp((FEATURE_WIDTH + DIRECTION_WIDTH, *hidden, 16), 3, generator)

    def forward(self, features: Tensor, rays: Rays, samples: Samples) -> Tensor:
        """[N, 3] from 0 to 1."""
        return self.head(side_by_side(features, samples.rows(direction_harmonics(rays.directions)))).sigmoid()
