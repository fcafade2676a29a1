"""This sampler marches rays through an occupancy grid and ends them early, as in Instant-NGP (Müller et al. 2022)."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from nvs.kernels.ops.compositing import ray_weights
from nvs.kernels.ops.marching import clearance_grid, march
from nvs.models.fields.density import GeometryField
from nvs.models.fields.losses import mean_distortion_loss
from nvs.models.fields.samplers.base import Sampler, SamplerOutput
from nvs.models.fields.scene_box import SceneBox
from nvs.models.method import Batch
from nvs.models.rays import Rays, RaySamples
from nvs.models.settings import Settings, setting

SIDE = 128  # cells along each side of the grid
# Each round probes the rays that are still active, up to these numbers of samples. A round makes a GPU's host wait.
_PROBE_ROUNDS = {"cpu": (0, 8, 16, 32, 64, 128), "cuda": (0, 48)}
_PROBE_COST = 0.25  # of a sample that is trained on
_UPDATE_PERIOD = 16  # batches
_DECAY = 0.7  # of a cell's alpha, from one update to the next
_CHUNK = 1 << 18  # cells


@dataclass(frozen=True)
class MarchingConfig(Settings):
    step_in_pixels: float = setting(1.5, "[0, 16]", "The marching step in footprints, up to one cell.", fixed=True)
    min_step: float = setting(1 / 1024, "[1e-4, 0.05]", "The shortest marching step, over the box's side.", fixed=True)
    init_alpha: float = setting(0.05, "[1e-3, 1]", "The alpha of a marching step before training.", fixed=True)
    min_weight: float = setting(3e-3, "[0, 0.1]", "Marched samples with less weight than this are dropped.")
    occupancy_threshold: float = setting(0.01, "[0, 1]", "Cells whose steps have less alpha than this are empty.")
    marching_distortion_weight: float = setting(0.01, "[0, 10]", "The weight of the distortion loss, with marching.")


@dataclass(frozen=True)
class _Candidates:
    """These are all steps in occupied cells. Most lie inside things, so samples are made only for chosen ones."""

    starts: Tensor  # these three are what `march` returns
    ray_indices: Tensor
    step_numbers: Tensor
    near: Tensor  # [R]: the distance of each ray's step 0
    step: float

    def samples(self, chosen: Tensor, ray_indices: Tensor | None = None) -> RaySamples:
        ray_indices = self.ray_indices.index_select(0, chosen) if ray_indices is None else ray_indices
        near, numbers = self.near.index_select(0, ray_indices), self.step_numbers.index_select(0, chosen)
        distances = torch.add(near, numbers, alpha=self.step)
        return RaySamples(distances, distances.new_full((1,), self.step).expand(len(chosen)), ray_indices)


class OccupancySampler(Sampler):
    hull: Tensor  # bool [SIDE, SIDE, SIDE], indexed [z, y, x]: the cells that may ever be occupied
    alphas: Tensor  # of one step in each of those cells: a decaying maximum
    clearance: Tensor  # each cell's distance to an occupied one

    def __init__(self, config: MarchingConfig, box: SceneBox, hull: Tensor) -> None:
        super().__init__()
        self.config, self.near = config, box.near
        self.step = min(max(config.step_in_pixels * box.footprint, 2 * config.min_step), 2 / SIDE)
        self.register_buffer("hull", hull)
        self.register_buffer("alphas", torch.zeros(int(hull.sum()), device=hull.device))
        self.register_buffer("clearance", clearance_grid(hull))

    @torch.no_grad()
    def forward(self, rays: Rays, density: GeometryField, jitter: Tensor) -> SamplerOutput:
        candidates = self._march(rays, jitter)
        visible, probed = self._probe(rays, density, candidates)
        kept = visible.nonzero()[:, 0]
        samples, starts = candidates.samples(kept), torch.searchsorted(kept, candidates.starts.long()).int()

        def losses(weights: Tensor) -> dict[str, Tensor]:
            weight = self.config.marching_distortion_weight
            return {"distortion": mean_distortion_loss(weights, samples, starts, weight)}

        return SamplerOutput(samples, starts, len(kept) + int(_PROBE_COST * probed), losses)

    def _march(self, rays: Rays, jitter: Tensor) -> _Candidates:
        near, far = rays.intersect_cube(self.near)
        near = near + jitter * self.step
        steps = ((far - near) / self.step).ceil().clamp(min=0)
        origins = (rays.origins + near * rays.directions + 1) * (SIDE / 2)
        strides = rays.directions * (self.step * SIDE / 2)
        return _Candidates(*march(self.clearance, origins, strides, steps), near, self.step)

    def _probe(self, rays: Rays, density: GeometryField, candidates: _Candidates) -> tuple[Tensor, int]:
        """Return which candidates [N] have weight, and how many were evaluated before their rays turned opaque."""
        visible, probed = torch.zeros_like(candidates.step_numbers, dtype=torch.bool), 0
        firsts, counts = candidates.starts[:-1].long(), candidates.starts.diff().long()
        transmittance = torch.ones_like(rays.pixel_angles)
        for low, high in pairwise((*_PROBE_ROUNDS[counts.device.type], len(visible))):
            taken = (counts.clamp(max=high) - low).clamp(min=0) * (transmittance > self.config.min_weight)
            ends = taken.cumsum(0)
            if not (total := int(ends[-1])):
                break
            owners = torch.repeat_interleave(taken, output_size=total)
            chosen = (firsts + low + taken - ends).index_select(0, owners) + torch.arange(total, device=ends.device)
            alphas, _ = density.alphas(rays, candidates.samples(chosen, owners))
            weights = ray_weights(alphas, nn.functional.pad(ends, (1, 0)).int()) * transmittance.index_select(0, owners)
            visible.index_copy_(0, chosen, weights > self.config.min_weight)
            transmittance.scatter_reduce_(0, owners, 1 - alphas, "prod")
            probed += total
        return visible, probed

    def covers(self, points: Tensor) -> Tensor:
        x, y, z = ((points + 1) * (SIDE / 2)).clamp(0, SIDE - 1).long()
        return (self.clearance[z, y, x] == 0) & (points.abs().amax(0) < 1)

    @torch.no_grad()
    def prepare(self, batch: Batch, density: GeometryField) -> None:
        """Update the occupancy grid now and then, from one random point in every cell of the hull."""
        if (batch.number + 1) % _UPDATE_PERIOD:
            return
        cells = self.hull.nonzero().T.flip(0)
        shift = torch.from_numpy(batch.first.rng.random((3, 1), "float32")).to(cells.device)
        points = (cells + shift) * (2 / SIDE) - 1
        densities = [density(chunk, torch.full_like(chunk[0], self.step)) for chunk in points.split(_CHUNK, 1)]
        self.alphas = torch.maximum(self.alphas * _DECAY, 1 - (torch.cat(densities) * -self.step).exp())
        occupied = self.alphas >= self.alphas.mean().clamp(max=self.config.occupancy_threshold) * 0.999
        self.clearance = clearance_grid(self.hull.masked_scatter(self.hull, occupied))
