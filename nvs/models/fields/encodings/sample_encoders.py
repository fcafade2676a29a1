"""A sample encoder applies an encoding to the conical frustum of a ray sample: as a point, a Gaussian or six points."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from nvs.models.fields.constants import constant
from nvs.models.fields.space_warps import SpaceWarp
from nvs.models.rays import Rays, RaySamples

# An encoding maps points [3, N] and footprints [N] to features [N, width]. The IPE takes covariances [3, 3, N] instead.
Encoding = Callable[[Tensor, Tensor], Tensor]
Encoded = tuple[Tensor, Tensor | float]  # the features [N, width], and the space warp's local scale [...]

_CONE_RADIUS = 3**-0.5  # of a disc with the variance of a square of side 1
_HEXAGON = (0, 2, 4, 3, 5, 1)  # sixths of a turn: in this order, the points' angles are unrelated to their depths
_FOOTPRINT_PER_STD = 2.7  # at which the hash grid's damping halves the same levels as a Gaussian blur would


@dataclass(frozen=True)
class PointEncoder:
    """This encodes each sample's midpoint. Here and below, `at_points` takes points [3, ...] that belong to no ray."""

    warp: SpaceWarp
    blur: float = 1.0  # times the pixel's footprint; with 0 nothing is damped

    def at_points(self, encoding: Encoding, points: Tensor, footprints: Tensor) -> Encoded:
        warped, scale = self.warp(points)
        return encoding(warped.flatten(1), (footprints * (scale * self.blur)).flatten()), scale

    def along_rays(self, encoding: Encoding, rays: Rays, samples: RaySamples) -> Encoded:
        return self.at_points(encoding, *samples.points(rays))


@dataclass(frozen=True)
class MultisampleEncoder(PointEncoder):
    """Zip-NeRF's multisampling averages six blurred points that have the frustum's moments (Barron et al. 2023)."""

    def along_rays(self, encoding: Encoding, rays: Rays, samples: RaySamples) -> Encoded:
        points, stds = multisamples(rays, samples)
        encoded, scale = self.at_points(encoding, points, _FOOTPRINT_PER_STD * stds)
        return encoded.unflatten(0, (6, -1)).mean(0), scale.mean(0) if isinstance(scale, Tensor) else scale


@dataclass(frozen=True)
class GaussianEncoder:
    """mip-NeRF's cone casting encodes the Gaussian that has the frustum's moments (Barron et al. 2021)."""

    warp: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # of means [3, N] and covariances [3, 3, N]

    def at_points(self, encoding: Encoding, points: Tensor, footprints: Tensor) -> Encoded:
        covariances = torch.eye(3, device=points.device)[..., None] * (footprints.flatten().square() / 12)
        return encoding(*self.warp(points.flatten(1), covariances)), 1.0

    def along_rays(self, encoding: Encoding, rays: Rays, samples: RaySamples) -> Encoded:
        return encoding(*self.warp(*frustum_gaussians(rays, samples))), 1.0


SampleEncoder = PointEncoder | GaussianEncoder


def frustum_moments(samples: RaySamples) -> tuple[Tensor, Tensor]:
    """Return the mean and the variance of distance within each frustum, in a form that is stable for short ones."""
    middle, half = samples.distances, samples.lengths / 2
    ratio = (half / middle).square()
    share = ratio / (3 + ratio)
    return middle * (1 + 2 * share), half.square() * (1 / 3 - 4 / 15 * share * (12 - ratio) / (3 + ratio))


def frustum_gaussians(rays: Rays, samples: RaySamples) -> tuple[Tensor, Tensor]:
    """Return the means [3, N] and covariances [3, 3, N]."""
    distances, axial = frustum_moments(samples)
    radial = (_CONE_RADIUS * samples.broadcast(rays.pixel_angles)).square() / 4 * (distances.square() + axial)
    directions = samples.broadcast(rays.directions)
    means, axes = torch.addcmul(samples.broadcast(rays.origins), directions, distances), directions.detach()
    covariances = (axes[:, None] * axes * (axial - radial)).flatten(2)
    covariances.diagonal().add_(radial.view(-1, 1))
    return means.flatten(1), covariances


def multisamples(rays: Rays, samples: RaySamples) -> tuple[Tensor, Tensor]:
    """Return points [3, 6, ...] that wind about the rays, and the standard deviation [6, ...] of each one's blur."""
    mean, variance = frustum_moments(samples)
    shape = (6,) + (1,) * mean.ndim
    steps = torch.linspace(-1, 1, 6, device=mean.device).view(shape) * math.sqrt(15 / 7)  # with a variance of 1
    distances = torch.addcmul(mean, steps, variance.sqrt())
    radii = distances * (samples.broadcast(rays.pixel_angles) * (_CONE_RADIUS / math.sqrt(2)))
    if rays.generator is None:  # Every other sample is turned by 30 degrees.
        turns = torch.arange(mean.numel(), device=mean.device).view_as(mean) % 2 / 2
    else:
        turns = 6 * torch.rand(mean.shape, generator=rays.generator, device=mean.device)
    angles = (constant(_HEXAGON, mean).view(shape) + turns) * (math.pi / 3)
    frame = rays.origins, rays.directions, *_perpendiculars(rays.directions.detach())
    origins, along, first, second = (samples.broadcast(each)[:, None] for each in frame)
    points = torch.addcmul(origins, along, distances).addcmul_(first, radii * angles.cos())
    return points.addcmul_(second, radii * angles.sin()), radii / 2


def _perpendiculars(directions: Tensor) -> tuple[Tensor, Tensor]:
    """Return two vectors [3, R] that make an orthonormal basis with the unit `directions`."""
    x, y, z = directions
    first = torch.where(x.abs() > z.abs(), torch.stack([-y, x, 0 * z]), torch.stack([0 * x, -z, y]))
    first = first * first.square().sum(0).rsqrt()
    return first, torch.linalg.cross(directions, first, dim=0)
