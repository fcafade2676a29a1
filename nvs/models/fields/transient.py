"""What only one photo shows, such as a passer-by, kept out of the field. (Martin-Brualla et al. 2021)

No other photo can tell how far away such a thing is, so it is one layer in front of the scene. Its embedding is a patch
of a hash grid, of which each photo has its own.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from nvs.kernels.field_layout import WIDTH_UNIT
from nvs.models.fields.encodings.positional import HashEncoding
from nvs.models.fields.networks import FusedMlp
from nvs.models.fields.pixel_pool import PixelBatch

_PATCHES = 48  # along each side of the cube: room for a patch for each view of the largest project
_COARSEST = 4  # cells along a patch; it leaves one clear on each side
# The price is concave above this optical depth. An even one makes a faint veil so cheap that it takes over the light.
_THIN = 0.1
_FIRST_THICKNESS = -0.5  # before the softplus; starting thinner lets the field take in occluders before the layer does


class TransientLoss(nn.Module):
    """A judge that lays each photo's layer over the field, and forgives errors as far as that layer is unsure."""

    def __init__(
        self, cells: int, entries: int, least_doubt: float, prices: tuple[float, float], generator: torch.Generator
    ) -> None:
        """The layer has `cells` along a photo's diagonal, and pays a price for its optical depth.

        That rises between the `prices`: at first the layer must be quicker than the field, and later leave it the rest.
        """
        super().__init__()
        self.encoding = HashEncoding(4, _PATCHES * _COARSEST, 2 * _PATCHES * cells, entries, generator)
        self.head = FusedMlp((self.encoding.width, 32, WIDTH_UNIT), 5, generator)
        self.least_doubt, self.prices, self.price = least_doubt, prices, prices[0]

    def anneal(self, fraction: float) -> None:
        first, last = self.prices
        self.price = first * (last / first) ** fraction

    def layer(self, pixels: PixelBatch) -> tuple[Tensor, Tensor, Tensor]:
        """Its optical depth [R], its colour [3, R], and its doubt [R] where it is opaque."""
        within = functional.normalize(pixels.slopes, dim=0) * pixels.squared_radii.sqrt().clamp(max=1)
        patches = torch.stack([pixels.views // _PATCHES**axis % _PATCHES for axis in range(3)])
        points = (patches + 0.5 + functional.pad(within / 4, (0, 0, 0, 1))) / _PATCHES
        outputs = self.head(self.encoding(points, torch.zeros_like(pixels.kept))).T
        return functional.softplus(outputs[0] + _FIRST_THICKNESS), outputs[1:4].sigmoid(), outputs[4].sigmoid()

    def forward(self, shown: Tensor, wanted: Tensor, pixels: PixelBatch) -> Tensor:
        """A Gaussian's negative log likelihood, scaled to be the squared error where the layer is clear."""
        thickness, colour, doubt = self.layer(pixels)
        alpha = 1 - (-thickness).exp()
        squared = (torch.lerp(shown, colour, alpha) - wanted).square().mean(0)
        spread = 1 + alpha * doubt / self.least_doubt
        losses = squared / spread.square() + 2 * self.least_doubt**2 * (
            spread.log() + self.price * (thickness / _THIN).log1p()
        )
        return (losses * pixels.kept).mean()
