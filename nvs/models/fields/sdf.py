"""This module has NeuS's signed distance field (SDF), its unbiased opacity and its eikonal loss (Wang et al. 2021).

Distances are positive outside things. They are those of warped space, scaled to match the scene box at its centre.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from nvs.models.fields.config import log_lerp
from nvs.models.fields.constants import TETRAHEDRON, constant
from nvs.models.fields.density import GeometryField
from nvs.models.fields.encodings.sample_encoders import Encoding
from nvs.models.fields.model import DensityScalarField, FieldModel
from nvs.models.fields.scene_box import SceneBox
from nvs.models.fields.space_warps import contract_l2, default_warp, scale_at_center
from nvs.models.rays import Rays, RaySamples
from nvs.models.settings import Settings, setting

_GAIN = 0.15  # on the head's output: with more, a step would tear the surface
_INIT_RADIUS = 0.5  # of the sphere that the SDF starts as
_INIT_WALL = 0.93  # of the warped cube: an unbounded scene starts with a room around the sphere


@dataclass(frozen=True)
class SdfConfig(Settings):
    init_sharpness: float = setting(30.0, "[1, 1e4]", "NeuS's s at the start: 1 / the surface's width.", fixed=True)
    max_sharpness: float = setting(800.0, "[1, 1e4]", "It ends at this, or at 1 / a pixel's footprint if that is less.")
    eikonal_weight: float = setting(0.0005, "[0, 10]", "The weight of the eikonal loss.")
    curvature_weight: float = setting(0.002, "[0, 10]", "The weight of the curvature loss.")


def neus_alphas(sdf: Tensor, lengths: Tensor, sharpness: Tensor) -> Tensor:
    """Return the alphas of adjoining intervals, from the `sdf` at their midpoints and their `lengths`, all [R, S].

    Alpha is the share by which the sigmoid of the SDF falls across the interval. The weights then peak at the zero
    level, at whatever angle a ray meets the surface, and leaving a solid absorbs nothing.
    """
    shares = lengths[:, :-1] / (lengths[:, :-1] + lengths[:, 1:]).clamp(min=1e-20)
    inner = torch.lerp(sdf[:, :-1], sdf[:, 1:], shares)
    at_edges = torch.cat([2 * sdf[:, :1] - inner[:, :1], inner, 2 * sdf[:, -1:] - inner[:, -1:]], 1)
    return -torch.expm1(functional.logsigmoid(at_edges * sharpness).diff().clamp(-10, 0))


class SignedDistanceField(GeometryField):
    """The head's first output is added to the initial sphere's SDF. Every ray must have as many samples."""

    sharpness: Tensor  # the paper's s: one over the surface's width

    def __init__(self, config: SdfConfig, box: SceneBox, encoding: Encoding, head: nn.Module) -> None:
        super().__init__()
        self.config, self.box, self.encoding, self.head = config, box, encoding, head
        self.warp = default_warp(box, contract_l2)
        self.side = 1 / scale_at_center(self.warp)  # of the warped cube
        self.register_buffer("sharpness", torch.tensor(float(config.init_sharpness), device="cpu"))

    def anneal(self, fraction: float) -> None:
        last = min(1 / self.box.footprint, self.config.max_sharpness)
        self.sharpness.clamp_(min=log_lerp(self.config.init_sharpness, last, fraction))

    def in_cube(self, points: Tensor, footprints: Tensor) -> tuple[Tensor, Tensor]:
        """Return the SDF [N] and the features [N, C] at `points` [3, N] of the unit cube."""
        features, centered = self.head(self.encoding(points, footprints)), points - 0.5
        initial = (centered.square().sum(0) + 1e-12).sqrt() * self.side - _INIT_RADIUS
        if not self.box.bounded:  # This is a parabola, since a crease would stay in any surface that came to cross it.
            initial = initial * (1 - initial / (_INIT_WALL * self.side / 2 - _INIT_RADIUS))
        return torch.add(initial, features[:, 0], alpha=_GAIN), features

    def forward(self, points: Tensor, footprints: Tensor) -> tuple[Tensor, Tensor]:
        """Return the SDF [...] and the features [N, C] at `points` [3, ...] of the scene box."""
        sdf, features = self.in_cube(*self._to_cube(points, footprints))
        return sdf.view(footprints.shape), features

    def level_set(self, points: Tensor, footprints: Tensor, times: Tensor | None = None) -> Tensor:
        return -self(points, footprints)[0]

    def alphas(self, rays: Rays, samples: RaySamples) -> tuple[Tensor, Tensor]:
        sdf, features = self(*samples.points(rays))
        return neus_alphas(sdf, samples.lengths, self.sharpness).flatten(), features

    def derivatives(self, points: Tensor, footprints: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradient [3, N], and the curvature [N] over a footprint, by finite differences in the cube."""
        corners = functional.pad(constant(TETRAHEDRON, points), (0, 1))  # and the centre
        around = torch.addcmul(points[:, None], corners[..., None], footprints)
        sdf = self.in_cube(around.flatten(1), footprints.repeat(5))[0].view(5, -1) / (footprints * self.side)
        return corners @ sdf / 4, sdf[:4].mean(0) - sdf[4]

    def losses(self, rays: Rays, samples: RaySamples, weights: Tensor) -> dict[str, Tensor]:
        """Return the eikonal and curvature losses at one random sample of each ray."""
        count, device = samples.lengths.shape[1], samples.lengths.device
        chosen = torch.randint(count, (len(rays), 1), generator=rays.generator, device=device)
        samples = RaySamples(samples.distances.gather(1, chosen), samples.lengths[:, :1])
        gradient, curvature = self.derivatives(*self._to_cube(*samples.points(rays.detach())))
        eikonal = ((gradient.square().sum(0) + 1e-8).sqrt() - 1).square().mean()
        bending = curvature.abs().mean()
        return {"eikonal": self.config.eikonal_weight * eikonal, "curvature": self.config.curvature_weight * bending}

    def _to_cube(self, points: Tensor, footprints: Tensor) -> tuple[Tensor, Tensor]:
        warped, scale = self.warp(points)
        return warped.flatten(1), (footprints * scale).flatten()


class SdfModel(FieldModel):
    def scalar_field(self) -> DensityScalarField:
        return _NegatedSdf(self, level=0.0)


class _NegatedSdf(DensityScalarField):
    def values_in_box(self, points: Tensor, footprints: Tensor) -> Tensor:
        box = self.model.box  # Damping for a larger footprint than the photos' would move the surface.
        return self.model.density.level_set(points, torch.full_like(footprints, box.footprint)) * box.radius
