"""This module has the samplers' interface, and the spacings that map a histogram's edges to distances along a ray."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from nvs.kernels.field_layout import even_starts
from nvs.models.fields.constants import constant
from nvs.models.fields.density import GeometryField
from nvs.models.fields.scene_box import SceneBox
from nvs.models.method import Batch
from nvs.models.rays import Rays, RaySamples


@dataclass(frozen=True)
class SamplerOutput:
    samples: RaySamples
    starts: Tensor  # of each ray's samples: see nvs.kernels.field_layout
    cost: int  # the number of samples that this costs as much as, in training
    losses: Callable[[Tensor], dict[str, Tensor]] = lambda weights: {}  # named and weighted, from the weights [N]
    coarse: tuple[float, Tensor] | None = None  # a loss weight, and a coarse RGBA [4, R] that must match the photos too


class Sampler(nn.Module):
    def forward(self, rays: Rays, density: GeometryField, jitter: Tensor) -> SamplerOutput:
        """Choose the samples. `jitter` [R], from 0 to 1, shifts them: at random in training, and else by one half."""
        raise NotImplementedError

    def covers(self, points: Tensor) -> Tensor:
        """Return whether `points` [3, N] of the scene box can be sampled. Elsewhere the density is untrained."""
        return torch.ones_like(points[0], dtype=torch.bool)

    def prepare(self, batch: Batch, density: GeometryField) -> None:
        """Get ready for a batch of training, in the same way on every rank."""


@dataclass(frozen=True)
class UniformSpacing:
    """This is linear in distance, over the part of each ray that crosses a bounded scene box."""

    near: float
    limits = 0.0, 1.0

    def __call__(self, rays: Rays, edges: Tensor) -> Tensor:
        near, far = rays.detach().intersect_cube(self.near)
        hit = far > near  # A miss may enter at any distance at all.
        return torch.addcmul(torch.where(hit, near, self.near)[:, None], ((far - near) * hit)[:, None], edges)


@dataclass(frozen=True)
class UnboundedSpacing:
    """This runs from 0 at the camera to 1 at infinity: linearly in distance nearby, and in disparity far away."""

    near: float
    distance: float  # where it is one half
    max_edge: float

    @property
    def limits(self) -> tuple[float, float]:
        return self.near / (self.near + self.distance), self.max_edge

    def __call__(self, rays: Rays, edges: Tensor) -> Tensor:
        return edges / (1 - edges) * self.distance


@dataclass(frozen=True)
class DisparitySpacing:
    """This is linear in disparity all the way, as NDC is."""

    near: float
    limits = 0.0, 0.999

    def __call__(self, rays: Rays, edges: Tensor) -> Tensor:
        return self.near / (1 - edges)


# A spacing maps `edges` [R, S + 1] within its limits to distances.
Spacing = UniformSpacing | UnboundedSpacing | DisparitySpacing


def default_spacing(box: SceneBox, max_edge: float = 0.999) -> Spacing:
    return UniformSpacing(box.near) if box.bounded else UnboundedSpacing(box.near, box.distance, max_edge)


def uniform_edges(spacing: Spacing, count: int, jitter: Tensor) -> Tensor:
    """Return [R, count + 1] edges, each ray's shifted by its `jitter` [R] of an interval."""
    first, last = spacing.limits
    width = (last - first) / (count + 1)
    return torch.add(
        constant(tuple(first + edge * width for edge in range(count + 1)), jitter), jitter[:, None], alpha=width
    )


def packed_starts(edges: Tensor) -> Tensor:
    """Return where each ray's samples start, for those between `edges` [R, S + 1]."""
    return even_starts(len(edges), edges.shape[1] - 1, edges.device)
