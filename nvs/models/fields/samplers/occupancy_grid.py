"""The sampler for objects: even steps through an occupancy grid, until the light is spent. (Müller et al. 2022)"""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from nvs.kernels.ops.compositing import distortion_loss, ray_weights
from nvs.kernels.ops.marching import clearance_grid, march
from nvs.models.fields.density import DensityField
from nvs.models.fields.samplers.base import SamplerOutput
from nvs.models.method import Batch
from nvs.models.rays import Rays, RaySamples

SIDE = 128  # cells
# Each round probes the rays that still carry light, up to these numbers of samples. A round makes a GPU's host wait.
_PROBE_ROUNDS = {"cpu": (0, 8, 16, 32, 64, 128), "cuda": (0, 48)}
_PROBE_EFFORT = 0.25  # of a sample that is trained on
_UPDATE_PERIOD = 16
_MEMORY = 0.7  # of a cell's density, from one refresh to the next
_CHUNK = 1 << 18  # cells


@dataclass(frozen=True)
class MarchingOptions:
    step: float  # in the stage's units
    near: float
    faintest: float  # a sample with less weight than this is dropped
    thinnest: float  # a cell whose steps have less alpha than this is empty
    distortion: float


@dataclass(frozen=True)
class _Marched:
    """Every step in an occupied cell. Most lie inside things, so nothing is worked out for all of them."""

    starts: Tensor  # these three are what `march` returns
    owners: Tensor
    numbers: Tensor
    first: Tensor  # [R]: the distance of each ray's step 0
    step: float

    def samples(self, places: Tensor, owners: Tensor | None = None) -> RaySamples:
        owners = self.owners.index_select(0, places) if owners is None else owners
        distances = torch.add(self.first.index_select(0, owners), self.numbers.index_select(0, places), alpha=self.step)
        return RaySamples(distances, distances.new_full((1,), self.step).expand(len(places)), owners)


class OccupancySampler(nn.Module):
    hull: Tensor  # bool [SIDE, SIDE, SIDE], indexed [z, y, x]: the cells that may ever be occupied
    alphas: Tensor  # of one step in each of those cells: the highest found lately
    clearance: Tensor

    def __init__(self, marching: MarchingOptions, hull: Tensor) -> None:
        super().__init__()
        self.marching = marching
        self.register_buffer("hull", hull)
        self.register_buffer("alphas", torch.zeros(int(hull.sum()), device=hull.device))
        self.register_buffer("clearance", clearance_grid(hull))

    def forward(self, rays: Rays, density: DensityField, jitter: Tensor) -> SamplerOutput:
        with torch.no_grad():
            marched = self._march(rays, jitter)
            counting, probed = self._probe(rays, density, marched)
            kept = counting.nonzero()[:, 0]
            samples, starts = marched.samples(kept), torch.searchsorted(kept, marched.starts.long()).int()

        def penalty(weights: Tensor) -> Tensor:
            return self.marching.distortion * distortion_loss(weights, samples.distances, samples.lengths, starts)

        return SamplerOutput(samples, starts, penalty, len(kept) + int(_PROBE_EFFORT * probed))

    def _march(self, rays: Rays, jitter: Tensor) -> _Marched:
        step = self.marching.step
        entering, leaving = rays.cube_span(self.marching.near)
        first = entering + jitter * step
        steps = ((leaving - first) / step).ceil().clamp(min=0)
        origins = (rays.origins + first * rays.directions + 1) * (SIDE / 2)
        return _Marched(*march(self.clearance, origins, rays.directions * (step * SIDE / 2), steps), first, step)

    def _probe(self, rays: Rays, density: DensityField, marched: _Marched) -> tuple[Tensor, int]:
        """bool [N]: the samples that have weight; and how many were looked at before the light was spent."""
        counting, probed = torch.zeros_like(marched.numbers, dtype=torch.bool), 0
        firsts, counts, light = (
            marched.starts[:-1].long(),
            marched.starts.diff().long(),
            torch.ones_like(rays.pixel_angles),
        )
        for low, high in pairwise((*_PROBE_ROUNDS[light.device.type], len(counting))):
            taken = (counts.clamp(max=high) - low).clamp(min=0) * (light > self.marching.faintest)
            ends = taken.cumsum(0)
            total = int(ends[-1])
            if not total:
                break
            owners = torch.repeat_interleave(taken, output_size=total)
            places = (firsts + low + taken - ends).index_select(0, owners) + torch.arange(total, device=ends.device)
            alphas, _ = density.alphas(rays, marched.samples(places, owners))
            weights = ray_weights(alphas, nn.functional.pad(ends, (1, 0)).int()) * light.index_select(0, owners)
            counting.index_copy_(0, places, weights > self.marching.faintest)
            light.scatter_reduce_(0, owners, 1 - alphas, "prod")
            probed += total
        return counting, probed

    def covers(self, points: Tensor) -> Tensor:
        x, y, z = ((points + 1) * (SIDE / 2)).clamp(0, SIDE - 1).long()
        return (self.clearance[z, y, x] == 0) & (points.abs().amax(0) < 1)

    @torch.no_grad()
    def prepare(self, batch: Batch, density: DensityField) -> None:
        """Now and then, look at one random point in every cell of the hull."""
        if (batch.number + 1) % _UPDATE_PERIOD:
            return
        cells = self.hull.nonzero().T.flip(0)
        shift = torch.from_numpy(batch.first.random.random((3, 1), "float32")).to(cells.device)
        points = (cells + shift) * (2 / SIDE) - 1
        found = [density(part, torch.full_like(part[0], self.marching.step)) for part in points.split(_CHUNK, 1)]
        self.alphas = torch.maximum(self.alphas * _MEMORY, 1 - (torch.cat(found) * -self.marching.step).exp())
        occupied = self.alphas >= self.alphas.mean().clamp(max=self.marching.thinnest) * 0.999
        self.clearance = clearance_grid(self.hull.masked_scatter(self.hull, occupied))
