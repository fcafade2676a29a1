"""A neural field, and how it is drawn."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from nvs.kernels.ops.compositing import ray_sums, ray_weights
from nvs.models.base import Geometry, Model, Rendering, ScalarField, Viewpoint
from nvs.models.fields.color import ColorField
from nvs.models.fields.constants import TETRAHEDRON
from nvs.models.fields.density import DensityField
from nvs.models.fields.encodings.growing_grid import GrowingGrid
from nvs.models.fields.losses import ColorLoss
from nvs.models.fields.samplers.base import Sampler, SamplerOutput
from nvs.models.fields.scene_box import SceneInfo
from nvs.models.rays import Rays, RaySamples, camera_rays

_GPU_RAYS = 8  # times as many as the CPU draws at a time
_POINTS_FOR_A_RAY = 32
_NORMAL_REACH = 3.0  # pixels: the fine levels' own slopes are too rough to show a surface


@dataclass(frozen=True)
class Trace:
    colour: Tensor  # [3, R], multiplied by alpha
    alpha: Tensor  # [R]
    sampling: SamplerOutput
    alphas: Tensor  # [N]
    weights: Tensor  # [N]


def shade(
    density: DensityField, colour: ColorField, rays: Rays, samples: RaySamples, starts: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The rays' colour times alpha, and alpha: [4, R]. Then the samples' alphas and weights [N]."""
    alphas, features = density.alphas(rays, samples)
    weights = ray_weights(alphas, starts)
    return ray_sums(weights, colour(features, rays, samples), starts).T, alphas, weights


class FieldModel(nn.Module, Model):
    def __init__(
        self, scene: SceneInfo, density: DensityField, colour: ColorField, sampler: Sampler, judge: ColorLoss, rays: int
    ) -> None:
        """It draws so many `rays` at a time on a CPU."""
        super().__init__()
        self.scene, self.box, self.background, self._rays = scene, scene.box, scene.background, rays
        self.density, self.colour, self.sampler, self.judge = density, colour, sampler, judge

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def rays_at_once(self) -> int:
        return self._rays * (1 if self.device.type == "cpu" else _GPU_RAYS)

    def grids(self) -> dict[str, GrowingGrid]:
        return {name: part for name, part in self.named_modules() if isinstance(part, GrowingGrid)}

    def tensors(self) -> dict[str, Tensor]:
        return self.state_dict() | self.scene.tensors()

    def trace(self, rays: Rays, jitter: Tensor) -> Trace:
        """Volume rendering of `rays` in the stage's frame, differentiable by them and by the parameters."""
        sampling = self.sampler(rays, self.density, jitter)
        sums, alphas, weights = shade(self.density, self.colour, rays, sampling.samples, sampling.starts)
        return Trace(sums[:3], sums[3], sampling, alphas, weights)

    def moments(self, time: float | None, like: Tensor) -> Tensor | None:
        """What rays or points at that time carry, shaped `like` this. None, in a scene that stands still."""
        return None

    def rays_of(self, viewpoint: Viewpoint) -> Rays:
        rays = self.box.normalize_rays(camera_rays(viewpoint.camera, self.device))
        return replace(rays, moments=self.moments(viewpoint.time, rays.pixel_angles), appearance=viewpoint.appearance)

    @torch.no_grad()
    def render(self, viewpoint: Viewpoint, *, geometry: bool = False) -> Rendering:
        camera, count = viewpoint.camera, self.rays_at_once
        rays = self.rays_of(viewpoint)
        parts = [self._planes(rays[first : first + count], geometry) for first in range(0, len(rays), count)]
        planes = torch.cat(parts, 1).view(-1, camera.height, camera.width)
        background = planes.new_tensor(viewpoint.background or self.background)[:, None, None]
        colour, alpha = planes[:3] + (1 - planes[3]) * background, planes[3]
        if not geometry:
            return Rendering(colour, alpha)
        to_depth = (planes.new_tensor(camera.forward * self.box.radius) @ rays.directions).view_as(alpha)
        return Rendering(colour, alpha, Geometry(planes[4] * to_depth, planes[5] * to_depth, planes[6:]))

    def _planes(self, rays: Rays, geometry: bool) -> Tensor:
        """[4 or 9, R]: colour and alpha; then the median and the mean distance, and the normal."""
        trace = self.trace(rays, torch.full_like(rays.pixel_angles, 0.5))
        if not geometry:
            return torch.cat([trace.colour, trace.alpha[None]])
        median, mean = _distances(trace)
        normal = self.normals(rays, torch.where(median > 0, median, mean))
        return torch.cat([trace.colour, torch.stack([trace.alpha, median, mean]), normal])

    def normals(self, rays: Rays, distances: Tensor) -> Tensor:
        """[3, R]: the way that solidity falls, between the corners of a small tetrahedron."""
        corners = distances.new_tensor(TETRAHEDRON)
        reach = _NORMAL_REACH * (rays.pixel_angles * distances).clamp(min=self.box.footprint)
        points = (rays.origins + rays.directions * distances)[:, None] + corners[..., None] * reach
        moments = None if rays.moments is None else rays.moments.expand(4, -1)
        falling = corners @ -self.density.solidity(points, 4 * reach.expand(4, -1), moments) - 1e-4 * rays.directions
        facing = torch.where((falling * rays.directions).sum(0) > 0, -1.0, 1.0) * (distances > 0)
        return falling * facing * falling.square().sum(0).clamp(min=1e-20).rsqrt()

    def scalar_field(self) -> ScalarField:
        return FieldDensity(self)


@dataclass(frozen=True)
class FieldDensity:
    model: FieldModel
    level: float | None = None

    @torch.no_grad()
    def values(self, points: Tensor, spacing: float) -> Tensor:
        box = self.model.box
        footprint = max(spacing / box.radius, box.footprint)
        parts = box.place(points.T).split(_POINTS_FOR_A_RAY * self.model.rays_at_once, 1)
        return torch.cat([self.on_stage(part, torch.full_like(part[0], footprint)) for part in parts])

    def on_stage(self, points: Tensor, footprints: Tensor) -> Tensor:
        model = self.model
        density = model.density(points, footprints, model.moments(None, footprints))
        return density * model.sampler.covers(points) / model.box.radius


def _distances(trace: Trace) -> tuple[Tensor, Tensor]:
    """Along each ray [R]: where half of its light is gone, and the mean by weight. 0 where there is none."""
    samples, starts = trace.sampling.samples, trace.sampling.starts
    middles, lengths = samples.distances.flatten(), samples.lengths.flatten()
    before = trace.weights / trace.alphas.clamp(min=1e-12)  # the light that reaches each sample that stops any
    crossing = (before > 0.5) & (before - trace.weights <= 0.5)
    within = ((0.5 / before).log() / (1 - trace.alphas).clamp(min=1e-12).log()).clamp(0, 1)
    places = torch.where(crossing, middles + (within - 0.5) * lengths, 0)
    median, mean = (
        ray_sums(weights, values[:, None], starts) for weights, values in ((crossing, places), (trace.weights, middles))
    )
    return median[:, 0] / median[:, 1].clamp(min=1), mean[:, 0] / mean[:, 1].clamp(min=1e-6)
