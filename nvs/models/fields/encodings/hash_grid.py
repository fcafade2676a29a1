"""This is Instant-NGP's multiresolution hash encoding (Müller et al. 2022)."""

import numpy as np
import torch
from torch import Tensor, nn

from nvs.kernels.field_layout import FEATURES, grid_levels
from nvs.kernels.ops.hash_grid import hash_encode

TABLE_SIZES = {1 << power for power in range(6, 25)}


class HashEncoding(nn.Module):
    """Features are learned on grids from coarse to fine. A level is damped where a footprint exceeds its cells."""

    levels: Tensor

    def __init__(self, levels: int, min_res: int, max_res: int, table_size: int, generator: torch.Generator) -> None:
        super().__init__()
        layout, rows = grid_levels(np.geomspace(min_res, max_res, levels).round().astype(int).tolist(), table_size)
        self.register_buffer("levels", layout, persistent=False)  # These are raw addresses: never read from a file.
        self.table = nn.Parameter(torch.empty(rows, FEATURES, device="cpu").uniform_(-1e-4, 1e-4, generator=generator))
        self.width = levels * FEATURES

    def forward(self, points: Tensor, footprints: Tensor) -> Tensor:
        return hash_encode(self.table, self.levels, points, footprints, self.table.grad)
