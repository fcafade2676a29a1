"""Readings: what a sample asks of an encoding. A sample is a frustum of its pixel's cone, and may count as less."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from nvs.models.fields.constants import constant
from nvs.models.fields.encodings.positional import Encoding
from nvs.models.fields.space_warps import SpaceWarp
from nvs.models.rays import Rays, RaySamples

Encoded = tuple[Tensor, Tensor | float]  # [N, width], and the stretch [...] of the stage's lengths there
GaussianWarp = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # of means [3, N] and covariances [3, 3, N]

_CONE = 3**-0.5  # the radius of a disc with the variance of a square of side 1
_HEXAGON = (0, 2, 4, 3, 5, 1)  # sixths of a turn: in this order, the points' angles are unrelated to their depths
_FOOTPRINT_OF_A_DEVIATION = 2.7  # at which the hash grid's damping halves the levels that a Gaussian blur would


class SampleEncoder(Protocol):
    def at(self, encoding: Encoding, points: Tensor, footprints: Tensor) -> Encoded:
        """For `points` [3, ...] of the stage that belong to no ray."""
        ...

    def along(self, encoding: Encoding, rays: Rays, samples: RaySamples) -> Encoded: ...


@dataclass(frozen=True)
class PointEncoder:
    """The middle of each sample."""

    warp: SpaceWarp
    blur: float = 1.0  # times the pixel's footprint; with 0 nothing is damped

    def at(self, encoding: Encoding, points: Tensor, footprints: Tensor) -> Encoded:
        warped, stretch = self.warp(points)
        return encoding(warped.flatten(1), (footprints * (stretch * self.blur)).flatten()), stretch

    def along(self, encoding: Encoding, rays: Rays, samples: RaySamples) -> Encoded:
        return self.at(encoding, *samples.points(rays))


@dataclass(frozen=True)
class MultisampleEncoder(PointEncoder):
    """The mean over six blurred points, which wind about the ray with the frustum's moments. (Barron et al. 2023)"""

    def along(self, encoding: Encoding, rays: Rays, samples: RaySamples) -> Encoded:
        points, deviations = multisamples(rays, samples)
        encoded, stretch = self.at(encoding, points, _FOOTPRINT_OF_A_DEVIATION * deviations)
        return encoded.view(6, -1, encoding.width).mean(0), stretch.mean(0) if isinstance(stretch, Tensor) else stretch


@dataclass(frozen=True)
class GaussianEncoder:
    """The Gaussian with the frustum's moments, for an encoding that integrates over one. (Barron et al. 2021)"""

    warp: GaussianWarp

    def at(self, encoding: Encoding, points: Tensor, footprints: Tensor) -> Encoded:
        covariances = torch.eye(3, device=points.device)[..., None] * (footprints.flatten().square() / 12)
        return encoding(*self.warp(points.flatten(1), covariances)), 1.0

    def along(self, encoding: Encoding, rays: Rays, samples: RaySamples) -> Encoded:
        return encoding(*self.warp(*frustum_gaussians(rays, samples))), 1.0


def frustum_moments(samples: RaySamples) -> tuple[Tensor, Tensor]:
    """The mean and the variance of distance within each frustum, in a form that is exact for short ones too."""
    middle, half = samples.distances, samples.lengths / 2
    ratio = (half / middle).square()
    share = ratio / (3 + ratio)
    return middle * (1 + 2 * share), half.square() * (1 / 3 - 4 / 15 * share * (12 - ratio) / (3 + ratio))


def frustum_gaussians(rays: Rays, samples: RaySamples) -> tuple[Tensor, Tensor]:
    """Means [3, N] and covariances [3, 3, N]."""
    distances, lengthwise = frustum_moments(samples)
    crosswise = (_CONE * samples.spread(rays.pixel_angles)).square() / 4 * (distances.square() + lengthwise)
    directions = samples.spread(rays.directions)
    means, axes = torch.addcmul(samples.spread(rays.origins), directions, distances), directions.detach()
    covariances = (axes[:, None] * axes * (lengthwise - crosswise)).flatten(2)
    covariances.diagonal().add_(crosswise.view(-1, 1))
    return means.flatten(1), covariances


def multisamples(rays: Rays, samples: RaySamples) -> tuple[Tensor, Tensor]:
    """Points [3, 6, ...], and the standard deviation [6, ...] of the blur about each."""
    mean, variance = frustum_moments(samples)
    shape = (6,) + (1,) * mean.ndim
    steps = torch.linspace(-1, 1, 6, device=mean.device).view(shape) * math.sqrt(15 / 7)  # with a variance of 1
    distances = torch.addcmul(mean, steps, variance.sqrt())
    radii = distances * (samples.spread(rays.pixel_angles) * (_CONE / math.sqrt(2)))
    if rays.dice is None:  # every other sample is turned by half a sixth
        turns = torch.arange(mean.numel(), device=mean.device).view_as(mean) % 2 / 2
    else:
        turns = 6 * torch.rand(mean.shape, generator=rays.dice, device=mean.device)
    angles = (constant(_HEXAGON, mean).view(shape) + turns) * (math.pi / 3)
    origins, along, first, second = (
        samples.spread(each)[:, None] for each in (rays.origins, rays.directions, *_across(rays.directions.detach()))
    )
    points = torch.addcmul(origins, along, distances).addcmul_(first, radii * angles.cos())
    return points.addcmul_(second, radii * angles.sin()), radii / 2


def _across(directions: Tensor) -> tuple[Tensor, Tensor]:
    """Two unit vectors [3, R] that are square to the unit `directions` and to each other."""
    x, y, z = directions
    first = torch.where(x.abs() > z.abs(), torch.stack([-y, x, 0 * z]), torch.stack([0 * x, -z, y]))
    first = first * first.square().sum(0).rsqrt()
    return first, torch.linalg.cross(directions, first, dim=0)
