"""NeRF (Mildenhall et al. 2020): a deep network of encoded position, sampled coarsely and then finely."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from nvs.kernels.histograms import resample
from nvs.models.fields import warps
from nvs.models.fields.colours import ViewColour
from nvs.models.fields.composition import Parts
from nvs.models.fields.density import Density
from nvs.models.fields.encodings import Encoding, Frequencies
from nvs.models.fields.heads import Perceptron
from nvs.models.fields.hierarchy import HierarchicalSampler
from nvs.models.fields.opacities import Opacity, Rectified
from nvs.models.fields.published.plain import Plain
from nvs.models.fields.readings import AtPoints, Reading
from nvs.models.fields.spacings import Disparity, Receding, Spacing, WithinCube
from nvs.models.fields.stage import Scenery, Stage
from nvs.models.learning import Traits

_FAR = 4  # times the usual distance, in a scene that has no bounds of its own


@dataclass(frozen=True)
class Deep(Plain):
    """NeRF's network, which its successors kept."""

    frequencies: int = 10
    direction_frequencies: int | None = 4  # None: colour does not depend on direction
    layers: int = 8
    width: int = 256
    colour_width: int = 128
    density_gain: float = 1.0
    head_rate: float = 5e-4
    rays_at_once: int = 512

    def small(self) -> Self:
        return replace(self, layers=4, width=64, colour_width=32, density_gain=10.0, head_rate=8e-3, rays=256)

    def network(
        self, reading: Reading, encoding: Encoding, opacity: Opacity, generator: torch.Generator
    ) -> tuple[Density, ViewColour]:
        """The position comes in again half way, and the direction only in the last hidden layer."""
        features = min(self.width, 2 * self.colour_width)
        trunk = Perceptron(encoding.width, [self.width] * self.layers, features, generator, skip=self.layers // 2 + 1)
        if self.direction_frequencies is None:
            sight, inputs = _blind, features
        else:
            directions = Frequencies(self.direction_frequencies)
            sight, inputs = directions.of_directions, features + directions.width
        colour = ViewColour(Perceptron(inputs, [self.colour_width], 3, generator), sight)
        return Density(reading, encoding, trunk, opacity), colour


@dataclass(frozen=True)
class Nerf(Deep):
    name: ClassVar[str] = "nerf"
    purpose: ClassVar[str] = "the original: a deep network of sines of position (Mildenhall et al. 2020)"
    traits: ClassVar[Traits] = Traits(paper_steps=200_000, paper_hours=24)

    coarse: int = 64
    fine: int = 128
    density_noise: float = 1.0  # for forward-facing scenes

    def small(self) -> Self:
        return replace(super().small(), coarse=16, fine=16)

    def compose(self, scenery: Scenery, generator: torch.Generator) -> Parts:
        warp, spacing = suited_space(scenery)
        noise = 0.0 if scenery.outlook is None else self.density_noise / self.density_gain
        parts = AtPoints(warp), Frequencies(self.frequencies), Rectified(2 * self.density_gain, 0.1, noise)
        coarse, fine = (self.network(*parts, generator) for _ in range(2))
        return Parts(*fine, HierarchicalSampler(spacing, self.coarse, coarse, 1.0, self._refine, own=coarse))

    def _refine(self, edges: Tensor, weights: Tensor, jitter: Tensor) -> Tensor:
        """The fine network's intervals keep the coarse edges too."""
        return torch.cat([edges, resample(edges, weights, self.fine - 1, jitter, 1e-3)], 1).sort().values


def suited_space(scenery: Scenery) -> tuple[warps.Warp, Spacing]:
    if scenery.outlook is None:
        return near_and_far(scenery.stage)
    outlook, near = tuple(map(tuple, scenery.outlook.tolist())), scenery.stage.near
    return warps.DeviceCoordinates(outlook, near), Disparity(near)


def near_and_far(stage: Stage) -> tuple[warps.Scaled, Spacing]:
    """Space that is not bent, and so has to end somewhere."""
    if stage.bounded:
        return warps.Scaled(1), WithinCube(stage.near)
    return warps.Scaled((_FAR + 1) * stage.distance), Receding(stage.near, stage.distance, _FAR / (_FAR + 1))


def _blind(vectors: Tensor) -> Tensor:
    return vectors.T[:, :0]
