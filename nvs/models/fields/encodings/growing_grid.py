"""This module has what the explicit grids of Plenoxels and TensoRF share: upsampling and multilinear interpolation."""

from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nvs.models.fields.constants import constant
from nvs.models.settings import Settings, setting


@dataclass(frozen=True)
class GrowthConfig(Settings):
    resolutions: tuple[int, ...] = setting((256, 512), "[2, 1024]", "The grid's resolutions, in turn.", fixed=True)
    milestones: tuple[float, ...] = setting((0.3,), "[0, 1)", "Budget fractions at which it grows.", length="[0, 15]")

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.resolutions) != len(self.milestones) + 1 or any(a >= b for a, b in pairwise(self.resolutions)):
            raise ValueError("resolutions must rise, and have one more entry than milestones")


class GrowingGrid(nn.Module):
    """The grid has resolutions[k] cells along a side once k of the `milestones`, fractions of the budget, are past."""

    level: Tensor

    def __init__(self, growth: GrowthConfig) -> None:
        super().__init__()
        self.resolutions, self.milestones, self.cells = growth.resolutions, growth.milestones, growth.resolutions[0]
        self.register_buffer("level", torch.zeros((), dtype=torch.int64, device="cpu"))

    def is_due(self, fraction: float) -> bool:
        return self.cells < self.resolutions[sum(fraction >= milestone for milestone in self.milestones)]

    @torch.no_grad()
    def grow(self) -> None:
        level = self.resolutions.index(self.cells) + 1
        self.upsample(self.resolutions[level])
        self.cells = self.resolutions[level]
        self.level = torch.full_like(self.level, level)

    def restore(self, state_dict: dict[str, Tensor]) -> None:
        self.resize_for(state_dict)
        self.load_state_dict(state_dict, assign=True)
        self.to(state_dict["level"].device)

    def resize_for(self, state_dict: dict[str, Tensor]) -> None:
        if not 0 <= int(state_dict["level"]) < len(self.resolutions):
            raise ValueError("a grid's level is not one of its settings")
        self.cells = self.resolutions[int(state_dict["level"])]
        self.allocate(state_dict)

    def upsample(self, cells: int) -> None:
        """Replace the parameters by ones for that many cells."""
        raise NotImplementedError

    def allocate(self, state_dict: dict[str, Tensor]) -> None:
        raise NotImplementedError

    def losses(self, generator: torch.Generator) -> dict[str, Tensor]:
        """Return the grid's weighted regularisers, by name."""
        raise NotImplementedError


def cell_corners(points: Tensor, cells: int) -> tuple[Tensor, Tensor]:
    """Return the vertices around `points` [D, N] of the unit cube and their weights, each [N, 2^D]. X runs fastest."""
    scaled = points.nan_to_num(0).clamp(0, 1) * cells
    cell = scaled.detach().floor().clamp_(max=cells - 1)
    strides = [(cells + 1) ** axis for axis in range(len(points))]
    first = sum((each * stride for each, stride in zip(cell.int()[1:], strides[1:], strict=True)), cell[0].int())
    offsets = tuple(map(sum, product(*((0, stride) for stride in reversed(strides)))))
    weights = torch.ones_like(scaled[:1])
    for fraction in scaled - cell:
        upper = weights * fraction
        weights = torch.cat([weights - upper, upper])
    return first[:, None] + constant(offsets, first), weights.T.contiguous()


def interpolate(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """Sum the `rows` [N, K] of `table` [M, C] by `weights` [N, K], giving [N, C], differentiable by table and weights.

    If the table has a gradient already, the backward pass adds to it in place, since it touches few rows of many.
    """
    return _Interpolate.apply(table, rows, weights, table.grad)


class _Interpolate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor, weights: Tensor, gradient: Tensor | None) -> Tensor:
        ctx.save_for_backward(table, rows, weights)
        ctx.gradient = gradient
        return functional.embedding_bag(rows, table.detach(), mode="sum", per_sample_weights=weights.detach())

    @staticmethod
    def backward(ctx: Any, d_sums: Tensor) -> tuple[Tensor | None, ...]:
        table, rows, weights = ctx.saved_tensors
        d_table = torch.zeros_like(table) if ctx.gradient is None else ctx.gradient
        for corner, weight in zip(rows.T, weights.T, strict=True):
            d_table.index_add_(0, corner.long(), d_sums * weight[:, None])
        d_weights = None
        if ctx.needs_input_grad[2]:
            d_weights = torch.stack([(table.index_select(0, corner) * d_sums).sum(1) for corner in rows.T], 1)
        return d_table if ctx.gradient is None else None, None, d_weights, None
