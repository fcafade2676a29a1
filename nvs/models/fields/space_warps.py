"""A space warp maps points [3, ...] of the scene box into the unit cube: linearly, by scene contraction, or to NDC.

Each also returns its local scale: the length that a unit of the box takes on there, across the line from the centre.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from nvs.kernels.formulas.rays import contraction_scale
from nvs.models.fields.constants import constant
from nvs.models.fields.scene_box import SceneBox

SpaceWarp = Callable[[Tensor], tuple[Tensor, Tensor | float]]


@dataclass(frozen=True)
class LinearWarp:
    radius: float  # of the region that fills the cube

    def __call__(self, points: Tensor) -> tuple[Tensor, float]:
        return points * (0.5 / self.radius) + 0.5, 0.5 / self.radius

    def warp_gaussians(self, means: Tensor, covariances: Tensor) -> tuple[Tensor, Tensor]:
        warped, scale = self(means)
        return warped, covariances * scale**2


@dataclass(frozen=True)
class NdcWarp:
    """Normalised device coordinates (NDC) suit forward-facing scenes (Mildenhall et al. 2020).

    They are the image-plane coordinates and inverse depth of the mean camera. The scale is the one along its view.
    """

    transform: tuple[tuple[float, ...], ...]  # [3, 4] from the scene box to that camera's axes
    near: float

    def __call__(self, points: Tensor) -> tuple[Tensor, Tensor]:
        matrix = constant(self.transform, points)
        x, y, z = torch.addmm(matrix[:, 3:], matrix[:, :3], points.flatten(1)).view_as(points)
        inv_depth = (-z).clamp(min=self.near / 2).reciprocal()
        warped = torch.stack([0.5 + 0.5 * x * inv_depth, 0.5 + 0.5 * y * inv_depth, 1 - self.near * inv_depth])
        return warped, self.near * inv_depth.detach().square()


def contract_l2(points: Tensor) -> tuple[Tensor, Tensor]:
    """Apply mip-NeRF 360's scene contraction (Barron et al. 2022), which has no creases but wastes the cube's corners.

    The unit ball fills the middle half of the cube, and all beyond it fills the rest, evenly in inverse distance.
    """
    return _contract(points, points.square().sum(0).clamp(min=1).rsqrt())


def contract_linf(points: Tensor) -> tuple[Tensor, Tensor]:
    """Apply scene contraction with the L-infinity norm, which fills the whole cube (Tancik et al. 2023)."""
    return _contract(points, points.abs().amax(0).clamp(min=1).reciprocal())


def contract_gaussians(means: Tensor, covariances: Tensor) -> tuple[Tensor, Tensor]:
    """Apply `contract_l2` to the `means` [3, N], and carry the `covariances` [3, 3, N] through its Jacobian."""
    inv_norm = means.square().sum(0).clamp(min=1).rsqrt()
    warped, tangential = _contract(means, inv_norm)
    with torch.no_grad():  # The Jacobian is tangential I + (radial - tangential) u u^T, for the outward direction u.
        outward = means * inv_norm
        jacobian = outward[:, None] * outward * (0.25 * inv_norm.square() - tangential)
        jacobian.diagonal().add_(tangential[:, None])
        halfway = (jacobian[:, :, None] * covariances).sum(1)
        covariances = (halfway[:, None] * jacobian).sum(2)
    return warped, covariances


def default_warp(box: SceneBox, contraction: SpaceWarp = contract_linf) -> SpaceWarp:
    return LinearWarp(1) if box.bounded else contraction


def scale_at_center(warp: SpaceWarp) -> float:
    return float(warp(torch.zeros(3, device="cpu"))[1])


def _contract(points: Tensor, inv_norm: Tensor) -> tuple[Tensor, Tensor]:
    scale = contraction_scale(inv_norm)
    return (points * scale).add_(0.5), scale.detach()
