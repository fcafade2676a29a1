"""Heads: the small networks that turn encodings into density and colour."""

import torch
from torch import Tensor, nn

from nvs.kernels.field_layout import weight_count, weight_matrices
from nvs.kernels.mlp import mlp
from nvs.models.fields.encodings import DIRECTION_WIDTH, Encoding, direction_harmonics
from nvs.models.fields.rays import Rays, Samples
from nvs.models.fields.warps import Warp

FEATURE_WIDTH = 16  # of what the density head tells the colour head
_DENSEST = 13.0  # as a logarithm: opaque within a hundredth of the finest cell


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

    def forward(self, points: Tensor, footprints: Tensor) -> tuple[Tensor, Tensor]:
        """Per unit of the stage [...], and the features [N, outputs], at its `points` [3, ...]."""
        warped, stretch = self.warp(points)
        features = self.head(self.encoding(warped.flatten(1), (footprints * stretch).flatten()))
        logarithm = (features[:, 0] + self.first_log_density).clamp(-2 * _DENSEST, _DENSEST)
        return logarithm.exp().view(footprints.shape) * stretch, features

    def alphas(self, rays: Rays, samples: Samples) -> tuple[Tensor, Tensor]:
        """The share of light that each sample stops [N], and its features."""
        density, features = self(*samples.points(rays))
        return 1 - (density * -samples.lengths).clamp(min=-30).exp().flatten(), features


class ViewColour(nn.Module):
    """Colour from a sample's features and the ray's direction."""

    def __init__(self, hidden: tuple[int, ...], generator: torch.Generator) -> None:
        super().__init__()
        self.head = Mlp((FEATURE_WIDTH + DIRECTION_WIDTH, *hidden, 16), 3, generator)

    def forward(self, features: Tensor, rays: Rays, samples: Samples) -> Tensor:
        """[N, 3] from 0 to 1."""
        return self.head(torch.cat([features, samples.rows(direction_harmonics(rays.directions))], 1)).sigmoid()
