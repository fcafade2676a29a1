"""Judges: from what a field shows and what its photos do, to the loss."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from nvs.models.fields.pixel_pool import PixelBatch


class ColorLoss(Protocol):
    def __call__(self, shown: Tensor, wanted: Tensor, pixels: PixelBatch) -> Tensor:
        """Both are colours [3, R] over one background. Only the pixels that are `kept` may count."""
        ...


@dataclass(frozen=True)
class Charbonnier:
    """The mean squared error, which turns linear above `soft`."""

    soft: float

    def __call__(self, shown: Tensor, wanted: Tensor, pixels: PixelBatch) -> Tensor:
        squared = (shown - wanted).square() * pixels.kept
        return 2 * self.soft * ((squared + self.soft**2).sqrt().mean() - self.soft)
