"""TensoRF's encoding stores a grid as a vector-matrix (VM) or CP tensor decomposition (Chen et al. 2022)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from nvs.models.fields.encodings.growing_grid import GrowingGrid, GrowthConfig, cell_corners, interpolate

# A decomposition is a sum of products; each product lists the axes of its factors.
Decomposition = Sequence[Sequence[tuple[int, ...]]]
VECTOR_MATRIX: Decomposition = (((0, 1), (2,)), ((0, 2), (1,)), ((1, 2), (0,)))
CANDECOMP: Decomposition = (((0,), (1,), (2,)),)

_INIT_STD = 0.01  # of a product


class TensorFactors(GrowingGrid):
    """The features are the `components` of each product, side by side. `l1` weighs the factors' L1 loss."""

    tables: nn.ParameterList  # [vertices, components] for each factor

    def __init__(
        self, growth: GrowthConfig, products: Decomposition, components: int, l1: float, generator: torch.Generator
    ) -> None:
        super().__init__(growth)
        self.components, self.l1_weight, self.width = components, l1, components * len(products)
        self.axes, self.order = [axes for product in products for axes in product], len(products[0])
        self.allocate({})
        for table in self.tables:
            nn.init.normal_(table, std=_INIT_STD ** (1 / self.order), generator=generator)

    def forward(self, points: Tensor, footprints: Tensor) -> Tensor:
        factors = [
            interpolate(table, *cell_corners(torch.stack([points[axis] for axis in axes]), self.cells))
            for table, axes in zip(self.tables, self.axes, strict=True)
        ]
        products = [factors[first : first + self.order] for first in range(0, len(factors), self.order)]
        return torch.cat([math.prod(others, start=first) for first, *others in products], 1)

    def upsample(self, cells: int) -> None:
        def finer(table: Tensor, axes: int) -> Tensor:
            grid, mode = table.T.reshape(1, -1, *[self.cells + 1] * axes), "linear" if axes == 1 else "bilinear"
            grid = functional.interpolate(grid, [cells + 1] * axes, mode=mode, align_corners=True)
            return grid.reshape(self.components, -1).T.contiguous()

        self.tables = nn.ParameterList(map(finer, self.tables, map(len, self.axes)))

    def allocate(self, state_dict: dict[str, Tensor]) -> None:
        sizes = [(self.cells + 1) ** len(axes) for axes in self.axes]
        self.tables = nn.ParameterList(torch.empty(size, self.components, device="cpu") for size in sizes)

    def losses(self, generator: torch.Generator) -> dict[str, Tensor]:
        if not self.l1_weight:
            return {}
        return {"factor_l1": self.l1_weight * torch.stack([table.abs().mean() for table in self.tables]).sum()}
