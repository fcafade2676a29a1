"""Density from position."""

from torch import Tensor, nn

from nvs.models.fields.activations import DensityActivation
from nvs.models.fields.encodings.positional import Encoding
from nvs.models.fields.encodings.sample_encoders import Encoded, SampleEncoder
from nvs.models.rays import Rays, RaySamples


class DensityField(nn.Module):
    """The head's first output makes the density, and all its outputs are features for the colour."""

    def __init__(self, reading: SampleEncoder, encoding: Encoding, head: nn.Module, opacity: DensityActivation) -> None:
        super().__init__()
        self.reading, self.encoding, self.head, self.opacity = reading, encoding, head, opacity

    def forward(self, points: Tensor, footprints: Tensor, moments: Tensor | None = None) -> Tensor:
        """The density [...] for each unit of the stage's length, at its `points` [3, ...].

        Their `moments` [...] matter only where the scene moves.
        """
        encoded, stretch = self.reading.at(self.encoding, points, footprints)
        return self.opacity.density(self.head(encoded)).view(footprints.shape) * stretch

    def alphas(self, rays: Rays, samples: RaySamples) -> tuple[Tensor, Tensor]:
        """The share of light that each sample stops [N], and its features [N, outputs]."""
        return self.stopping(self.reading.along(self.encoding, rays, samples), rays, samples)

    def stopping(self, read: Encoded, rays: Rays, samples: RaySamples) -> tuple[Tensor, Tensor]:
        """The same, from what was `read` for the samples."""
        encoded, stretch = read
        return self.opacity.alphas(self.head(encoded), (samples.lengths * stretch).flatten(), rays.dice)

    def solidity(self, points: Tensor, footprints: Tensor, moments: Tensor | None = None) -> Tensor:
        """[...]: what rises about evenly on the way into a surface."""
        return self(points, footprints, moments).clamp(min=1e-12).log()

    def penalty(self, rays: Rays, samples: RaySamples, weights: Tensor) -> Tensor | float:
        """Its own part of a step's loss."""
        return 0.0
