"""Plenoxels' sparse voxel grid stores a density and SH coefficients at each vertex (Fridovich-Keil et al. 2022)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from nvs.models.fields.constants import constant
from nvs.models.fields.encodings.growing_grid import GrowingGrid, GrowthConfig, cell_corners, interpolate
from nvs.models.settings import setting

_MIN_KEPT_SHARE = 0.02  # of the vertices, however short the run
_TV_VERTICES = 1 << 13  # sampled in a step
_CHUNK = 1 << 18


@dataclass(frozen=True)
class VoxelConfig(GrowthConfig):
    sh_degree: int = setting(2, "[0, 3]", "The degree of the spherical harmonics.", fixed=True)
    tv_weights: tuple[float, float] = setting((0.05, 0.2), "[0, 100]", "Total variation weights: density, then SH.")
    # In these units a step is a modest share of the density in any scene. A larger step would take it below zero, from
    # where nothing brings it back.
    init_value: float = setting(0.0128, "[1e-5, 100]", "Stored densities are scaled to start at this.", fixed=True)
    prune_threshold: float = setting(0.02, "[0, 100]", "Voxels whose stored density has gained less are pruned.")
    dc_gain: float = setting(14.0, "(0, 1000]", "How much faster the constant SH term learns than others.", fixed=True)


class SparseVoxels(GrowingGrid):
    """The grid's own features are the densities, and `sh_features` reads the rest. A pruned vertex reads as zero."""

    kept: Tensor  # bool [cells + 1] * 3, indexed [z, y, x]
    rows: Tensor  # int32, flat: each vertex's row in the tables, or -1
    _vertices: Tensor  # int64: each row's vertex

    def __init__(self, config: VoxelConfig, hull: Tensor | None) -> None:
        """Start within the visual `hull`, if there is one."""
        super().__init__(config)
        self.config = config
        kept = torch.ones((self.cells + 1,) * 3, dtype=torch.bool, device="cpu")
        if hull is not None:
            kept = _dilate(functional.adaptive_max_pool3d(hull[None].float().cpu(), [self.cells + 1] * 3)[0] > 0)
        self._lay_out(kept)

    def forward(self, points: Tensor, footprints: Tensor) -> Tensor:
        return interpolate(self.densities, *self.corners(points))

    def sh_features(self, points: Tensor, footprints: Tensor) -> Tensor:
        return interpolate(self.harmonics, *self.corners(points))

    def corners(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rows and weights [N, 8] that interpolate at `points` [3, N]."""
        vertices, weights = cell_corners(points, self.cells)
        rows = self.rows.index_select(0, vertices.flatten()).view_as(vertices)
        return rows.clamp(min=0), weights * (rows >= 0)

    def upsample(self, cells: int) -> None:
        """Prune each vertex unless it or a neighbour has gained `prune_threshold` in density, and then subdivide."""
        densities = self.densities[:, 0]
        densest = densities.kthvalue(int((1 - _MIN_KEPT_SHARE) * len(densities)) or 1).values
        threshold = densest.clamp(max=self.config.init_value + self.config.prune_threshold)
        kept = _dilate(self.kept.masked_scatter(self.kept, densities >= threshold)) & self.kept
        size = [cells + 1] * 3
        kept = functional.interpolate(kept[None, None].float(), size, mode="trilinear", align_corners=True)[0, 0] > 0.49
        corners = [self.corners(part / cells) for part in kept.nonzero().T.flip(0).split(_CHUNK, 1)]
        self._lay_out(kept, *(torch.cat([interpolate(table, *each) for each in corners]) for table in self._tables))

    def allocate(self, state_dict: dict[str, Tensor]) -> None:
        if state_dict["kept"].shape != (self.cells + 1,) * 3 or state_dict["kept"].dtype != torch.bool:
            raise ValueError("the kept voxels must be a cube of booleans at the grid's resolution")
        self._lay_out(state_dict["kept"].cpu())

    def losses(self, generator: torch.Generator) -> dict[str, Tensor]:
        """Return the total variation at random vertices, scaled to a grid of 256. Pruned neighbours add none."""
        if self.cells == self.resolutions[-1] != self.resolutions[0]:
            return {}  # It guides the coarse grids, and would only blur the last.
        own = torch.randint(len(self.densities), (_TV_VERTICES,), generator=generator, device=self.rows.device)
        side, vertices = self.cells + 1, self._vertices.index_select(0, own)[:, None]
        strides = constant((1, side, side**2), vertices)
        others = self.rows[torch.where(vertices // strides % side < self.cells, vertices + strides, vertices)]
        own = own.int()[:, None].expand(-1, 3)
        pairs = torch.stack([own, torch.where(others < 0, own, others)], 2).view(-1, 2)
        signs = constant((-1, 1), self.densities).repeat(len(pairs), 1) * (self.cells / 256)
        differences = [interpolate(table, pairs, signs).view(len(own), 3, -1) for table in self._tables]
        density_tv, sh_tv = ((each.square().sum(1) + 1e-9).sqrt().sum(1).mean() for each in differences)
        return {"density_tv": self.config.tv_weights[0] * density_tv, "sh_tv": self.config.tv_weights[1] * sh_tv}

    @property
    def _tables(self) -> tuple[Tensor, Tensor]:
        return self.densities, self.harmonics

    def _lay_out(self, kept: Tensor, densities: Tensor | None = None, harmonics: Tensor | None = None) -> None:
        vertices = kept.flatten().nonzero()[:, 0]
        rows = torch.where(kept.flatten(), kept.flatten().cumsum(0, dtype=torch.int32) - 1, -1)
        if densities is None or harmonics is None:
            densities = torch.full((len(vertices), 1), self.config.init_value, device=kept.device)
            harmonics = densities.new_zeros(len(vertices), 3 * (self.config.sh_degree + 1) ** 2)
        self.densities, self.harmonics = nn.Parameter(densities), nn.Parameter(harmonics)
        self.register_buffer("kept", kept)
        self.register_buffer("rows", rows, persistent=False)
        self.register_buffer("_vertices", vertices, persistent=False)


def _dilate(kept: Tensor) -> Tensor:
    return functional.max_pool3d(kept[None].float(), 3, 1, 1)[0] > 0
