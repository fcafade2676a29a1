"""An encoding whose grid is kept as products of factors along fewer axes. (Chen et al. 2022)"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from nvs.models.fields.encodings.growing_grid import GrowingGrid, cell_corners, interpolate

# A decomposition is a sum of products; each product lists the axes of its factors.
Decomposition = Sequence[Sequence[tuple[int, ...]]]
VECTOR_MATRIX: Decomposition = (((0, 1), (2,)), ((0, 2), (1,)), ((1, 2), (0,)))
CANDECOMP: Decomposition = (((0,), (1,), (2,)),)

_FIRST_SIZE = 0.01  # of a product


class TensorFactors(GrowingGrid):
    """Its values are the `components` of each product, side by side. `sparsity` weighs the factors' mean size."""

    tables: nn.ParameterList  # [vertices, components] for each factor

    def __init__(
        self,
        decomposition: Decomposition,
        components: int,
        resolutions: tuple[int, ...],
        milestones: tuple[float, ...],
        sparsity: float,
        generator: torch.Generator,
    ) -> None:
        super().__init__(resolutions, milestones)
        self.components, self.sparsity, self.width = components, sparsity, components * len(decomposition)
        self.axes, self.order = [axes for product in decomposition for axes in product], len(decomposition[0])
        self.allocate({})
        for table in self.tables:
            nn.init.normal_(table, std=_FIRST_SIZE ** (1 / self.order), generator=generator)

    def forward(self, points: Tensor, footprints: Tensor) -> Tensor:
        factors = [
            interpolate(table, *cell_corners(torch.stack([points[axis] for axis in axes]), self.cells))
            for table, axes in zip(self.tables, self.axes, strict=True)
        ]
        products = [factors[first : first + self.order] for first in range(0, len(factors), self.order)]
        return torch.cat([math.prod(others, start=first) for first, *others in products], 1)

    def refine(self, cells: int) -> None:
        def finer(table: Tensor, axes: int) -> Tensor:
            planes, mode = table.T.reshape(1, -1, *[self.cells + 1] * axes), "linear" if axes == 1 else "bilinear"
            planes = functional.interpolate(planes, [cells + 1] * axes, mode=mode, align_corners=True)
            return planes.reshape(self.components, -1).T.contiguous()

        self.tables = nn.ParameterList(map(finer, self.tables, map(len, self.axes)))

    def allocate(self, stored: dict[str, Tensor]) -> None:
        sizes = [(self.cells + 1) ** len(axes) for axes in self.axes]
        self.tables = nn.ParameterList(torch.empty(size, self.components, device="cpu") for size in sizes)

    def penalty(self, dice: torch.Generator) -> Tensor:
        sizes = [table.abs().mean() for table in self.tables if self.sparsity]
        return self.sparsity * sum(sizes, self.tables[0].new_zeros(()))
