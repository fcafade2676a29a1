"""Space warps: from points [3, ...] of the stage to the unit cube.

Each also gives its stretch: how long a unit of the stage becomes there, across the line from the centre.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from nvs.models.fields.constants import constant

SpaceWarp = Callable[[Tensor], tuple[Tensor, Tensor | float]]


def contract_linf(points: Tensor) -> tuple[Tensor, Tensor]:
    """The stage fills the middle half of the cube, and all beyond it the rest, evenly in inverse distance.

    After Barron et al. 2022, but with the largest coordinate as the distance, so that the cube's corners are used.
    """
    return _contracted(points, points.abs().amax(0).clamp(min=1).reciprocal())


def contract_l2(points: Tensor) -> tuple[Tensor, Tensor]:
    """The same by the true distance. It leaves the cube's corners unused, but has no creases."""
    return _contracted(points, points.square().sum(0).clamp(min=1).rsqrt())


def _contracted(points: Tensor, nearness: Tensor) -> tuple[Tensor, Tensor]:
    stretch = nearness * (0.5 - 0.25 * nearness)
    return (points * stretch).add_(0.5), stretch.detach()


@dataclass(frozen=True)
class LinearWarp:
    """All within `reach` of the centre, evenly."""

    reach: float

    def __call__(self, points: Tensor) -> tuple[Tensor, float]:
        return points * (0.5 / self.reach) + 0.5, 0.5 / self.reach

    def of_gaussians(self, means: Tensor, covariances: Tensor) -> tuple[Tensor, Tensor]:
        warped, stretch = self(means)
        return warped, covariances * stretch**2


@dataclass(frozen=True)
class NdcWarp:
    """Normalised device coordinates: two slopes and inverse depth, as seen from the middle of a forward-facing rig.

    Its stretch is the one along the view, where the rays go.
    """

    ndc_transform: tuple[tuple[float, ...], ...]  # [3, 4] from the stage to that camera's axes
    near: float

    def __call__(self, points: Tensor) -> tuple[Tensor, Tensor]:
        matrix = constant(self.ndc_transform, points)
        x, y, z = torch.addmm(matrix[:, 3:], matrix[:, :3], points.flatten(1)).view_as(points)
        nearness = (-z).clamp(min=self.near / 2).reciprocal()
        warped = torch.stack([0.5 + 0.5 * x * nearness, 0.5 + 0.5 * y * nearness, 1 - self.near * nearness])
        return warped, self.near * nearness.detach().square()


def contract_gaussians(means: Tensor, covariances: Tensor) -> tuple[Tensor, Tensor]:
    """The round contraction, with `covariances` [3, 3, N] carried through its Jacobian at the `means` [3, N]."""
    nearness = means.square().sum(0).clamp(min=1).rsqrt()
    warped, across = _contracted(means, nearness)
    with torch.no_grad():  # the Jacobian is across I + (along - across) u u^T, for the outward direction u
        outward = means * nearness
        jacobian = outward[:, None] * outward * (0.25 * nearness.square() - across)
        jacobian.diagonal().add_(across[:, None])
        halfway = (jacobian[:, :, None] * covariances).sum(1)
        covariances = (halfway[:, None] * jacobian).sum(2)
    return warped, covariances
