"""This module has NeRF's positional encoding, its coarse-to-fine and integrated forms, and the SH direction code."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from nvs.geometry.sh import sh_basis
from nvs.kernels.field_layout import WIDTH_UNIT
from nvs.models.fields.constants import constant

SH_WIDTH = 16
AXES = (1.0, 0.0, 0.0), (0.0, 1.0, 0.0), (0.0, 0.0, 1.0)


@dataclass(frozen=True)
class PositionalEncoding:
    """The features are the coordinates, from -1 to 1, and their sines and cosines (Mildenhall et al. 2020)."""

    num_frequencies: int

    @property
    def width(self) -> int:
        return 3 + 6 * self.num_frequencies

    def __call__(self, points: Tensor, footprints: Tensor) -> Tensor:
        return self.encode_vectors(2 * points - 1)

    def encode_vectors(self, vectors: Tensor) -> Tensor:
        angles = vectors.T @ _wave_vectors(AXES, self.num_frequencies, vectors)
        return torch.cat([vectors.T, angles.sin(), angles.cos()], 1)


class CoarseToFineEncoding(nn.Module):
    """BARF's positional encoding fades its frequencies in `between` two fractions of the budget (Lin et al. 2021)."""

    active_frequencies: Tensor  # the paper's alpha

    def __init__(self, num_frequencies: int, between: tuple[float, float]) -> None:
        super().__init__()
        self.plain, self.between = PositionalEncoding(num_frequencies), between
        self.width = (self.plain.width // WIDTH_UNIT + 1) * WIDTH_UNIT  # padded with ones, as a fused MLP's biases
        self.register_buffer("active_frequencies", torch.zeros((), device="cpu"))

    def anneal(self, fraction: float) -> None:
        start, end = self.between
        self.active_frequencies.clamp_(min=self.plain.num_frequencies * min(1, (fraction - start) / (end - start)))

    def forward(self, points: Tensor, footprints: Tensor) -> Tensor:
        octaves = tuple(k for k in range(self.plain.num_frequencies) for _ in AXES)
        ramps = (self.active_frequencies - constant((-1,) * len(AXES) + 2 * octaves, points)).clamp_(0, 1)
        windowed = self.plain(points, footprints) * (0.5 - 0.5 * (math.pi * ramps).cos())
        return nn.functional.pad(windowed, (0, self.width - windowed.shape[1]), value=1.0)


@dataclass(frozen=True)
class IntegratedPositionalEncoding:
    """mip-NeRF's IPE is the mean of the sines and cosines along unit `axes` over a Gaussian (Barron et al. 2021)."""

    num_frequencies: int
    axes: Sequence[Sequence[float]] = AXES

    @property
    def width(self) -> int:
        return 2 * len(self.axes) * self.num_frequencies

    def __call__(self, points: Tensor, footprints: Tensor) -> Tensor:
        waves = _wave_vectors(self.axes, self.num_frequencies, points)
        angles = (2 * points - 1).T @ waves
        # Doubling the points makes the variances four times as large.
        damping = (footprints.flatten(0, 1).T @ (-2 * waves[:, None] * waves).flatten(0, 1)).clamp_(-20, 0).exp_()
        return torch.cat([angles.sin() * damping, angles.cos() * damping], 1)


def sh_encoding(directions: Tensor) -> Tensor:
    """Return the spherical harmonics [R, SH_WIDTH] of unit `directions` [3, R]."""
    return torch.stack(sh_basis(directions.detach().unbind()), 1)


def _wave_vectors(axes: Sequence[Sequence[float]], count: int, like: Tensor) -> Tensor:
    """Return [3, count x axes]: each axis at `count` octaves of pi."""
    rows = zip(*axes, strict=True)
    return constant(tuple(tuple(math.pi * 2**k * each for k in range(count) for each in row) for row in rows), like)
