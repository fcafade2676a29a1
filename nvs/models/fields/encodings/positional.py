"""Encodings: from points of the unit cube, or from directions, to what a head takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from nvs.geometry.sh import sh_basis
from nvs.kernels.field_layout import FEATURES, WIDTH_UNIT, grid_levels
from nvs.kernels.ops.hash_grid import hash_encode
from nvs.models.fields.constants import constant

DIRECTION_WIDTH = 16
AXES = (1.0, 0.0, 0.0), (0.0, 1.0, 0.0), (0.0, 0.0, 1.0)


class Encoding(Protocol):
    @property
    def width(self) -> int: ...

    def __call__(self, points: Tensor, footprints: Tensor) -> Tensor:
        """[N, width], for `points` [3, N] seen by pixels that are `footprints` [N] wide there.

        One that integrates over Gaussians takes their covariances [3, 3, N] instead.
        """
        ...


class HashEncoding(nn.Module):
    """Learned features on grids from coarse to fine, the finer ones hashed. (Müller et al. 2022)"""

    levels: Tensor

    def __init__(self, levels: int, coarsest: int, finest: int, entries: int, generator: torch.Generator) -> None:
        super().__init__()
        layout, length = grid_levels(np.geomspace(coarsest, finest, levels).round().astype(int).tolist(), entries)
        self.register_buffer("levels", layout, persistent=False)  # raw addresses, so never read from a file
        self.table = nn.Parameter(
            torch.empty(length, FEATURES, device="cpu").uniform_(-1e-4, 1e-4, generator=generator)
        )
        self.width = levels * FEATURES

    def forward(self, points: Tensor, footprints: Tensor) -> Tensor:
        return hash_encode(self.table, self.levels, points, footprints, self.table.grad)


@dataclass(frozen=True)
class PositionalEncoding:
    """The coordinates, from -1 to 1, and their sines and cosines at `count` octaves. (Mildenhall et al. 2020)"""

    count: int

    @property
    def width(self) -> int:
        return 3 + 6 * self.count

    def __call__(self, points: Tensor, footprints: Tensor) -> Tensor:
        return self.of_directions(2 * points - 1)

    def of_directions(self, vectors: Tensor) -> Tensor:
        angles = vectors.T @ _waves(AXES, self.count, vectors)
        return torch.cat([vectors.T, angles.sin(), angles.cos()], 1)


class CoarseToFineEncoding(nn.Module):
    """`Frequencies` that fade in one after another, `between` two fractions of the budget. (Lin et al. 2021)"""

    risen: Tensor  # how many have, from 0 to their count

    def __init__(self, count: int, between: tuple[float, float]) -> None:
        super().__init__()
        self.frequencies, self.between, self.width = PositionalEncoding(count), between, PositionalEncoding(count).width
        self.width += WIDTH_UNIT - self.width % WIDTH_UNIT  # with ones, which give a fused head its biases
        self.register_buffer("risen", torch.zeros((), device="cpu"))

    def anneal(self, fraction: float) -> None:
        first, last = self.between
        self.risen.clamp_(min=self.frequencies.count * min(1, (fraction - first) / (last - first)))

    def forward(self, points: Tensor, footprints: Tensor) -> Tensor:
        octaves = tuple(k for k in range(self.frequencies.count) for _ in AXES)
        stages = (self.risen - constant((-1,) * len(AXES) + 2 * octaves, points)).clamp_(0, 1)
        faded = self.frequencies(points, footprints) * (0.5 - 0.5 * (math.pi * stages).cos())
        return nn.functional.pad(faded, (0, self.width - faded.shape[1]), value=1.0)


@dataclass(frozen=True)
class IntegratedPositionalEncoding:
    """The means of such sines and cosines over Gaussians, along each of some unit `axes`. (Barron et al. 2021)"""

    count: int
    axes: Sequence[Sequence[float]] = AXES

    @property
    def width(self) -> int:
        return 2 * len(self.axes) * self.count

    def __call__(self, points: Tensor, footprints: Tensor) -> Tensor:
        waves = _waves(self.axes, self.count, points)
        angles = (2 * points - 1).T @ waves
        # Doubling the points makes the variances four times as large.
        fading = (footprints.flatten(0, 1).T @ (-2 * waves[:, None] * waves).flatten(0, 1)).clamp_(-20, 0).exp_()
        return torch.cat([angles.sin() * fading, angles.cos() * fading], 1)


def _waves(axes: Sequence[Sequence[float]], count: int, like: Tensor) -> Tensor:
    """Wave vectors [3, count x axes]."""
    rows = zip(*axes, strict=True)
    return constant(tuple(tuple(math.pi * 2**k * each for k in range(count) for each in row) for row in rows), like)


def direction_harmonics(directions: Tensor) -> Tensor:
    """[R, DIRECTION_WIDTH], from unit `directions` [3, R]."""
    return torch.stack(sh_basis(directions.detach().unbind()), 1)
