"""A surface as the zero of a signed distance, and the opacity that puts a ray's weight on it. (Wang et al. 2021)

Distances are positive outside things. They are those of warped space, scaled to be the stage's own at its centre.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from nvs.models.fields.activations import TruncExp
from nvs.models.fields.constants import TETRAHEDRON, constant
from nvs.models.fields.density import DensityField
from nvs.models.fields.encodings.positional import Encoding
from nvs.models.fields.encodings.sample_encoders import PointEncoder
from nvs.models.fields.model import FieldDensity, FieldModel
from nvs.models.fields.space_warps import SpaceWarp
from nvs.models.rays import Rays, RaySamples

_GAIN = 0.15  # on the head's output: with more, a step would tear the surface
_FIRST_RADIUS = 0.5  # of the ball that it starts as
_FIRST_WALL = 0.93  # of the warped cube: an open scene starts with a room around the ball


def neus_alphas(distances: Tensor, lengths: Tensor, sharpness: Tensor) -> Tensor:
    """[R, S], from the signed `distances` at the middles of adjoining intervals with these `lengths`, both [R, S].

    An interval stops the share by which the logistic of the distance falls across it. The weights then peak where the
    distance is zero, at whatever angle a ray meets the surface, and leaving a solid stops no light.
    """
    shares = lengths[:, :-1] / (lengths[:, :-1] + lengths[:, 1:]).clamp(min=1e-20)
    inner = torch.lerp(distances[:, :-1], distances[:, 1:], shares)
    edges = torch.cat([2 * distances[:, :1] - inner[:, :1], inner, 2 * distances[:, -1:] - inner[:, -1:]], 1)
    return -torch.expm1(functional.logsigmoid(edges * sharpness).diff().clamp(-10, 0))


@dataclass(frozen=True)
class Shaping:
    sharpness: tuple[float, float]  # one over the surface's width, at the start and at the end of training
    eikonal: float  # this and the next are weights in the loss
    curvature: float


class SignedDistance(DensityField):
    """The head's first output corrects the distance that it starts with. It needs as many samples on every ray."""

    sharpness: Tensor

    def __init__(self, warp: SpaceWarp, bounded: bool, encoding: Encoding, head: nn.Module, shaping: Shaping) -> None:
        super().__init__(PointEncoder(warp), encoding, head, TruncExp(0))
        self.warp, self.bounded, self.shaping = warp, bounded, shaping
        self.side = 1 / float(warp(torch.zeros(3, device="cpu"))[1])  # of the warped cube
        self.register_buffer("sharpness", torch.zeros((), device="cpu"))
        self.anneal(0)

    def anneal(self, fraction: float) -> None:
        first, last = self.shaping.sharpness
        self.sharpness.clamp_(min=first * (last / first) ** fraction)

    def in_cube(self, points: Tensor, footprints: Tensor) -> tuple[Tensor, Tensor]:
        """The distances [N] and features [N, C] at `points` [3, N] of the unit cube."""
        features, centred = self.head(self.encoding(points, footprints)), points - 0.5
        first = (centred.square().sum(0) + 1e-12).sqrt() * self.side - _FIRST_RADIUS
        if not self.bounded:  # a parabola, since a crease would be left in whatever surface comes to lie across it
            first = first * (1 - first / (_FIRST_WALL * self.side / 2 - _FIRST_RADIUS))
        return torch.add(first, features[:, 0], alpha=_GAIN), features

    def on_stage(self, points: Tensor, footprints: Tensor) -> tuple[Tensor, Tensor]:
        """The same at `points` [3, ...] of the stage; the distances are [...]."""
        warped, stretch = self.warp(points)
        distances, features = self.in_cube(warped.flatten(1), (footprints * stretch).flatten())
        return distances.view(footprints.shape), features

    def forward(self, points: Tensor, footprints: Tensor, moments: Tensor | None = None) -> Tensor:
        """The density for a ray that meets the surface head on."""
        return self.sharpness * (self.sharpness * self.solidity(points, footprints)).sigmoid()

    def solidity(self, points: Tensor, footprints: Tensor, moments: Tensor | None = None) -> Tensor:
        return -self.on_stage(points, footprints)[0]

    def alphas(self, rays: Rays, samples: RaySamples) -> tuple[Tensor, Tensor]:
        distances, features = self.on_stage(*samples.points(rays))
        return neus_alphas(distances, samples.lengths, self.sharpness).flatten(), features

    def slopes(self, points: Tensor, footprints: Tensor) -> tuple[Tensor, Tensor]:
        """By differences about `points` [3, N] of the cube: the gradient [3, N], and the bend [N] in a footprint."""
        corners = functional.pad(constant(TETRAHEDRON, points), (0, 1))  # and the centre
        around = torch.addcmul(points[:, None], corners[..., None], footprints)
        distances = self.in_cube(around.flatten(1), footprints.repeat(5))[0].view(5, -1) / (footprints * self.side)
        return corners @ distances / 4, distances[:4].mean(0) - distances[4]

    def penalty(self, rays: Rays, samples: RaySamples, weights: Tensor) -> Tensor:
        """The eikonal loss and a little stiffness, at one sample of each ray."""
        chosen = torch.randint(
            samples.lengths.shape[1], (len(rays), 1), generator=rays.dice, device=rays.pixel_angles.device
        )
        points, footprints = RaySamples(samples.distances.gather(1, chosen), samples.lengths[:, :1]).points(
            rays.detach()
        )
        warped, stretch = self.warp(points)
        gradient, bend = self.slopes(warped.flatten(1), (footprints * stretch).flatten())
        eikonal = ((gradient.square().sum(0) + 1e-8).sqrt() - 1).square().mean()
        return self.shaping.eikonal * eikonal + self.shaping.curvature * bend.abs().mean()


class DistanceField(FieldModel):
    density: SignedDistance

    def scalar_field(self) -> FieldDensity:
        return _Inwardness(self, level=0.0)


class _Inwardness(FieldDensity):
    """The distance into things, in the project's units."""

    def on_stage(self, points: Tensor, footprints: Tensor) -> Tensor:
        box = self.model.box  # damping for a larger footprint than the photos' would move the surface
        return self.model.density.solidity(points, torch.full_like(footprints, box.footprint)) * box.radius
