"""An encoding of sparse voxels, each vertex with a density and colour harmonics. (Fridovich-Keil et al. 2022)"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from nvs.models.fields.constants import constant
from nvs.models.fields.encodings.growing_grid import GrowingGrid, cell_corners, interpolate

_LEAST_KEPT = 0.02  # of the vertices, however short the run
_VARIATION_VERTICES = 1 << 13  # looked at in a step
_CHUNK = 1 << 18


class SparseVoxels(GrowingGrid):
    """Its own values are the densities, and `colours` is an encoding of the rest. A pruned vertex has zeros."""

    width = 1
    kept: Tensor  # bool [cells + 1] * 3, indexed [z, y, x]
    rows: Tensor  # int32, flat: each vertex's row in the tables, or -1
    _vertices: Tensor  # int64: each row's vertex

    def __init__(
        self,
        resolutions: tuple[int, ...],
        milestones: tuple[float, ...],
        terms: int,
        variation: tuple[float, float],
        hull: Tensor | None,
        first_density: float,
        thinnest: float,
    ) -> None:
        """`variation` weighs the total variation of density and of colour. It starts within any `hull` of cells.

        A vertex is pruned unless it or a neighbour has gained `thinnest` in density.
        """
        super().__init__(resolutions, milestones)
        self.terms, self.variation, self.first_density = terms, variation, first_density
        self.thinnest = thinnest
        kept = torch.ones((self.cells + 1,) * 3, dtype=torch.bool, device="cpu")
        if hull is not None:
            kept = _grown(functional.adaptive_max_pool3d(hull[None].float().cpu(), [self.cells + 1] * 3)[0] > 0)
        self._lay_out(kept)

    @property
    def colours(self) -> "_Colours":
        return _Colours(self, 3 * self.terms)

    def forward(self, points: Tensor, footprints: Tensor) -> Tensor:
        return interpolate(self.densities, *self.around(points))

    def around(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The rows and weights [N, 8] that interpolate at `points` [3, N]."""
        vertices, weights = cell_corners(points, self.cells)
        rows = self.rows.index_select(0, vertices.flatten()).view_as(vertices)
        return rows.clamp(min=0), weights * (rows >= 0)

    def refine(self, cells: int) -> None:
        """Prune, and then subdivide."""
        densities = self.densities[:, 0]
        densest = densities.kthvalue(int((1 - _LEAST_KEPT) * len(densities)) or 1).values
        least = densest.clamp(max=self.first_density + self.thinnest)
        kept = _grown(self.kept.masked_scatter(self.kept, densities >= least)) & self.kept
        size = [cells + 1] * 3
        kept = functional.interpolate(kept[None, None].float(), size, mode="trilinear", align_corners=True)[0, 0] > 0.49
        places = [self.around(part / cells) for part in kept.nonzero().T.flip(0).split(_CHUNK, 1)]
        self._lay_out(kept, *(torch.cat([interpolate(table, *each) for each in places]) for table in self._tables))

    def allocate(self, stored: dict[str, Tensor]) -> None:
        if stored["kept"].shape != (self.cells + 1,) * 3 or stored["kept"].dtype != torch.bool:
            raise ValueError("the kept voxels must be a cube of booleans at the grid's resolution")
        self._lay_out(stored["kept"].cpu())

    def penalty(self, dice: torch.Generator) -> Tensor:
        """The mean length of the slope, for a cell of a grid of 256, at some vertices. Missing neighbours add none.

        It guides the coarse grids, and would only blur the last.
        """
        if self.cells == self.resolutions[-1] != self.resolutions[0]:
            return self.densities.new_zeros(())
        own = torch.randint(len(self.densities), (_VARIATION_VERTICES,), generator=dice, device=self.rows.device)
        side, vertices = self.cells + 1, self._vertices.index_select(0, own)[:, None]
        strides = constant((1, side, side**2), vertices)
        others = self.rows[torch.where(vertices // strides % side < self.cells, vertices + strides, vertices)]
        own = own.int()[:, None].expand(-1, 3)
        pairs = torch.stack([own, torch.where(others < 0, own, others)], 2).view(-1, 2)
        signs = constant((-1, 1), self.densities).repeat(len(pairs), 1) * (self.cells / 256)
        slopes = [interpolate(table, pairs, signs).view(len(own), 3, -1) for table in self._tables]
        lengths = [(each.square().sum(1) + 1e-9).sqrt().sum(1).mean() for each in slopes]
        return self.variation[0] * lengths[0] + self.variation[1] * lengths[1]

    @property
    def _tables(self) -> tuple[Tensor, Tensor]:
        return self.densities, self.harmonics

    def _lay_out(self, kept: Tensor, densities: Tensor | None = None, harmonics: Tensor | None = None) -> None:
        vertices = kept.flatten().nonzero()[:, 0]
        rows = torch.where(kept.flatten(), kept.flatten().cumsum(0, dtype=torch.int32) - 1, -1)
        if densities is None or harmonics is None:
            densities = torch.full((len(vertices), 1), self.first_density, device=kept.device)
            harmonics = densities.new_zeros(len(vertices), 3 * self.terms)
        self.densities, self.harmonics = nn.Parameter(densities), nn.Parameter(harmonics)
        self.register_buffer("kept", kept)
        self.register_buffer("rows", rows, persistent=False)
        self.register_buffer("_vertices", vertices, persistent=False)


@dataclass(frozen=True)
class _Colours:
    voxels: SparseVoxels
    width: int

    def __call__(self, points: Tensor, footprints: Tensor) -> Tensor:
        return interpolate(self.voxels.harmonics, *self.voxels.around(points))


def _grown(kept: Tensor) -> Tensor:
    return functional.max_pool3d(kept[None].float(), 3, 1, 1)[0] > 0
