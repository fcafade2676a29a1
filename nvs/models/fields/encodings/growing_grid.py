"""What the encodings share that keep their values on explicit grids, and refine those during training."""

from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nvs.models.fields.constants import constant


class GrowingGrid(nn.Module):
    """It has resolutions[k] cells along a side once k of the `milestones`, as fractions of the budget, are past."""

    level: Tensor

    def __init__(self, resolutions: tuple[int, ...], milestones: tuple[float, ...]) -> None:
        super().__init__()
        self.resolutions, self.milestones, self.cells = resolutions, milestones, resolutions[0]
        self.register_buffer("level", torch.zeros((), dtype=torch.int64, device="cpu"))

    def is_due(self, fraction: float) -> bool:
        return self.cells < self.resolutions[sum(fraction >= milestone for milestone in self.milestones)]

    @torch.no_grad()
    def grow(self) -> None:
        level = self.resolutions.index(self.cells) + 1
        self.refine(self.resolutions[level])
        self.cells = self.resolutions[level]
        self.level = torch.full_like(self.level, level)

    def go_back(self, earlier: dict[str, Tensor]) -> None:
        """To an `earlier` state_dict."""
        self.shape_like(earlier)
        self.load_state_dict(earlier, assign=True)
        self.to(earlier["level"].device)

    def shape_like(self, stored: dict[str, Tensor]) -> None:
        """Get ready to load its `stored` tensors."""
        if not 0 <= int(stored["level"]) < len(self.resolutions):
            raise ValueError("a grid's level is not one of its settings")
        self.cells = self.resolutions[int(stored["level"])]
        self.allocate(stored)

    def refine(self, cells: int) -> None:
        """Replace the parameters by ones for that many cells."""
        raise NotImplementedError

    def allocate(self, stored: dict[str, Tensor]) -> None:
        raise NotImplementedError

    def penalty(self, dice: torch.Generator) -> Tensor:
        """Its own part of a step's loss."""
        raise NotImplementedError


def cell_corners(points: Tensor, cells: int) -> tuple[Tensor, Tensor]:
    """The vertices around `points` [D, N] of the unit cube, x counting fastest, and their weights: [N, 2^D] each."""
    places = points.nan_to_num(0).clamp(0, 1) * cells
    cell = places.detach().floor().clamp_(max=cells - 1)
    strides = [(cells + 1) ** axis for axis in range(len(points))]
    first = sum((each * stride for each, stride in zip(cell.int()[1:], strides[1:], strict=True)), cell[0].int())
    offsets = tuple(map(sum, product(*((0, stride) for stride in reversed(strides)))))
    weights = torch.ones_like(places[:1])
    for fraction in places - cell:
        upper = weights * fraction
        weights = torch.cat([weights - upper, upper])
    return first[:, None] + constant(offsets, first), weights.T.contiguous()


def interpolate(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """[N, C]: sums of the `rows` [N, K] of `table` [M, C], by `weights` [N, K]. Differentiable by those two.

    If the table has a gradient already, the backward pass adds to that: it touches few rows of many.
    """
    return _Blend.apply(table, rows, weights, table.grad)


class _Blend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor, weights: Tensor, gradient: Tensor | None) -> Tensor:
        ctx.save_for_backward(table, rows, weights)
        ctx.gradient = gradient
        return functional.embedding_bag(rows, table.detach(), mode="sum", per_sample_weights=weights.detach())

    @staticmethod
    def backward(ctx: Any, d_sums: Tensor) -> tuple[Tensor | None, ...]:
        table, rows, weights = ctx.saved_tensors
        d_table = torch.zeros_like(table) if ctx.gradient is None else ctx.gradient
        for some, shares in zip(rows.T, weights.T, strict=True):
            d_table.index_add_(0, some.long(), d_sums * shares[:, None])
        d_weights = None
        if ctx.needs_input_grad[2]:
            d_weights = torch.stack([(table.index_select(0, some) * d_sums).sum(1) for some in rows.T], 1)
        return d_table if ctx.gradient is None else None, None, d_weights, None
