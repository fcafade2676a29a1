"""Spacings: how the samplers that keep histograms lay a ray out. Each maps a rising number to a distance."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from nvs.kernels.field_layout import even_starts
from nvs.models.fields.stage import Stage
from nvs.models.rays import Rays


class Spacing(Protocol):
    @property
    def limits(self) -> tuple[float, float]: ...

    def __call__(self, rays: Rays, edges: Tensor) -> Tensor:
        """The distances [R, S + 1] of `edges` within the limits."""
        ...


@dataclass(frozen=True)
class WithinCube:
    """Even, over the part of each ray that crosses a bounded stage."""

    near: float
    limits = 0.0, 1.0

    def __call__(self, rays: Rays, edges: Tensor) -> Tensor:
        entering, leaving = rays.detach().cube_span(self.near)
        hit = leaving > entering  # a miss may enter at any distance at all
        return torch.addcmul(
            torch.where(hit, entering, self.near)[:, None], ((leaving - entering) * hit)[:, None], edges
        )


@dataclass(frozen=True)
class Receding:
    """From 0 at the camera to 1 at infinity: even in distance nearby, and in inverse distance far away."""

    near: float
    distance: float  # where it is one half
    farthest: float = 0.999

    @property
    def limits(self) -> tuple[float, float]:
        return self.near / (self.near + self.distance), self.farthest

    def __call__(self, rays: Rays, edges: Tensor) -> Tensor:
        return edges / (1 - edges) * self.distance


@dataclass(frozen=True)
class Disparity:
    """Even in inverse distance all the way, as normalised device coordinates are."""

    near: float
    limits = 0.0, 0.999

    def __call__(self, rays: Rays, edges: Tensor) -> Tensor:
        return self.near / (1 - edges)


def whole_way(stage: Stage) -> Spacing:
    """Across an object's cube, or else out to infinity."""
    return WithinCube(stage.near) if stage.bounded else Receding(stage.near, stage.distance)


def even_edges(spacing: Spacing, count: int, jitter: Tensor) -> Tensor:
    """[R, count + 1], each ray's shifted by its `jitter` [R] of an interval."""
    first, last = spacing.limits
    return ((torch.arange(count + 1, device=jitter.device) + jitter[:, None]) * ((last - first) / (count + 1))).add_(
        first
    )


def starts_of(edges: Tensor) -> Tensor:
    """Of the packed samples between `edges` [R, S + 1]."""
    return even_starts(len(edges), edges.shape[1] - 1, edges.device)
