"""Density from position alone."""

from torch import Tensor, nn

from nvs.models.fields.encodings import Encoding
from nvs.models.fields.opacities import Opacity
from nvs.models.fields.rays import Rays, Samples
from nvs.models.fields.readings import Reading


class Density(nn.Module):
    """The head's first output makes the density, and all its outputs are features for the colour."""

    def __init__(self, reading: Reading, encoding: Encoding, head: nn.Module, opacity: Opacity) -> None:
        super().__init__()
        self.reading, self.encoding, self.head, self.opacity = reading, encoding, head, opacity

    def forward(self, points: Tensor, footprints: Tensor) -> Tensor:
        """The density [...] for each unit of the stage's length, at its `points` [3, ...]."""
        encoded, stretch = self.reading.at(self.encoding, points, footprints)
        return self.opacity.density(self.head(encoded)).view(footprints.shape) * stretch

    def alphas(self, rays: Rays, samples: Samples) -> tuple[Tensor, Tensor]:
        """The share of light that each sample stops [N], and its features [N, outputs]."""
        encoded, stretch = self.reading.along(self.encoding, rays, samples)
        return self.opacity.alphas(self.head(encoded), (samples.lengths * stretch).flatten(), rays.dice)
