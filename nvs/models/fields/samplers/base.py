"""What a field knows of its sampler.

Spacings: how the samplers that keep histograms lay a ray out. Each maps a rising number to a distance.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from nvs.kernels.field_layout import even_starts
from nvs.models.fields.density import DensityField
from nvs.models.fields.scene_box import SceneBox
from nvs.models.method import Batch
from nvs.models.rays import Rays, RaySamples


@dataclass(frozen=True)
class SamplerOutput:
    samples: RaySamples
    starts: Tensor  # see nvs.kernels.field_layout
    penalty: Callable[[Tensor], Tensor]  # from the samples' weights [N] to the sampler's own loss, summed over rays
    effort: int  # the number of samples that this costs as much as, in training
    # The colours and alphas [4, R] of coarser renderings that must match the photos too, each with its loss's weight.
    drafts: Sequence[tuple[float, Tensor]] = ()


class Sampler(Protocol):
    def __call__(self, rays: Rays, density: DensityField, jitter: Tensor) -> SamplerOutput:
        """`jitter` [R], from 0 to 1, shifts each ray's samples: at random in training, else by one half."""
        ...

    def covers(self, points: Tensor) -> Tensor:
        """bool [N]: whether `points` [3, N] of the stage can be sampled. Elsewhere the density is untrained."""
        ...

    def prepare(self, batch: Batch, density: DensityField) -> None:
        """Get ready for a batch of training, in the same way on every rank."""
        ...


class Spacing(Protocol):
    @property
    def limits(self) -> tuple[float, float]: ...

    def __call__(self, rays: Rays, edges: Tensor) -> Tensor:
        """The distances [R, S + 1] of `edges` within the limits."""
        ...


@dataclass(frozen=True)
class UniformSpacing:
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
class UnboundedSpacing:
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
class DisparitySpacing:
    """Even in inverse distance all the way, as normalised device coordinates are."""

    near: float
    limits = 0.0, 0.999

    def __call__(self, rays: Rays, edges: Tensor) -> Tensor:
        return self.near / (1 - edges)


def whole_way(box: SceneBox) -> Spacing:
    """Across an object's cube, or else out to infinity."""
    return UniformSpacing(box.near) if box.bounded else UnboundedSpacing(box.near, box.distance)


def even_edges(spacing: Spacing, count: int, jitter: Tensor) -> Tensor:
    """[R, count + 1], each ray's shifted by its `jitter` [R] of an interval."""
    first, last = spacing.limits
    return ((torch.arange(count + 1, device=jitter.device) + jitter[:, None]) * ((last - first) / (count + 1))).add_(
        first
    )


def packed_starts(edges: Tensor) -> Tensor:
    """Of the packed samples between `edges` [R, S + 1]."""
    return even_starts(len(edges), edges.shape[1] - 1, edges.device)
