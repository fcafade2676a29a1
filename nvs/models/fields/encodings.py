"""Encodings: from points of the unit cube, or from directions, to what a head takes."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from nvs.geometry.harmonics import harmonics
from nvs.kernels.field_layout import FEATURES, grid_levels
from nvs.kernels.hash_grid import grid_features

DIRECTION_WIDTH = 16


class Encoding(Protocol):
    width: int

    def __call__(self, points: Tensor, footprints: Tensor) -> Tensor:
        """[N, width], for `points` [3, N] seen by pixels that are `footprints` [N] wide there."""
        ...


class HashGrid(nn.Module):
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
        return grid_features(self.table, self.levels, points, footprints, self.table.grad)


def direction_harmonics(directions: Tensor) -> Tensor:
    """[R, DIRECTION_WIDTH], from unit `directions` [3, R]."""
    return torch.stack(harmonics(directions.detach().unbind()), 1)
