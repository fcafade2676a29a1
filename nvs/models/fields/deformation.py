"""A scene that moves: at each moment, points are shifted into one canonical field. (Pumarola et al. 2021)"""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nvs.kernels.field_layout import WIDTH_UNIT
from nvs.models.fields.constants import constant
from nvs.models.fields.density import DensityField
from nvs.models.fields.encodings.positional import HashEncoding
from nvs.models.fields.model import FieldModel
from nvs.models.fields.networks import FusedMlp
from nvs.models.fields.space_warps import SpaceWarp
from nvs.models.rays import Rays, RaySamples

_SHIFT_GAIN, _TURN_GAIN = 0.3, 0.6  # on the head's outputs, in the stage's radii and in radians
_ONSET = 8  # the deformation fades in over about one over this of the time
_FEELER = 0.1  # of the stage's radius: the length whose stretching is felt
_HARMONICS = 8  # of time, whose cosines and sines fill one unit of the head's width


class Deformation(nn.Module):
    """A network of a coarse grid's features and of the moment. At moment 0 it shifts nothing.

    It gives a shift and a turn, so that all of a thing that turns can have one output. (Park et al. 2021)
    """

    def __init__(
        self, warp: SpaceWarp, cells: tuple[int, int], hidden: tuple[int, ...], generator: torch.Generator
    ) -> None:
        super().__init__()
        self.warp, self.encoding = warp, HashEncoding(4, *cells, 1 << 16, generator)
        self.head = FusedMlp((self.encoding.width + 2 * _HARMONICS, *hidden, WIDTH_UNIT), 6, generator, exact=True)
        self.head.silence(6)

    @staticmethod
    def clock(moments: Tensor) -> Tensor:
        """[N, C] from `moments` [N]. Quick waves are faint, so that motion is learned smooth first."""
        orders = constant(tuple(range(_HARMONICS)), moments)
        angles = moments[:, None] * (math.pi * orders)
        return torch.cat([angles.cos(), (angles + math.pi * moments[:, None]).sin()], 1) / (1 + orders / 2).repeat(2)

    def forward(self, points: Tensor, moments: Tensor, clock: Tensor) -> Tensor:
        """Where `points` [3, ...] of the stage were at moment 0. `moments` broadcast; `clock` has a row for each."""
        warped = self.warp(points)[0].flatten(1)
        twists = self.head(torch.cat([self.encoding(warped, torch.zeros_like(warped[0])), clock], 1))
        shift, turn = twists.T.contiguous().view(2, *points.shape)
        shifts = _SHIFT_GAIN * shift + _TURN_GAIN * torch.linalg.cross(turn, points, dim=0)
        return torch.addcmul(points, shifts, (_ONSET * moments).tanh())


class Deformed(DensityField):
    """A `canonical` density, looked at through a deformation."""

    def __init__(self, canonical: DensityField, deformation: Deformation, teaches: bool, stiffness: float = 0) -> None:
        """Only one that `teaches` the deformation holds it as its own. `stiffness` weighs the penalty."""
        super().__init__(canonical.reading, canonical.encoding, canonical.head, canonical.opacity)
        self.deform = deformation if teaches else torch.no_grad()(deformation.forward)
        self.stiffness = stiffness

    def forward(self, points: Tensor, footprints: Tensor, moments: Tensor | None = None) -> Tensor:
        if moments is not None:
            points = self.deform(points, moments, Deformation.clock(moments.flatten()))
        return super().forward(points, footprints)

    def alphas(self, rays: Rays, samples: RaySamples) -> tuple[Tensor, Tensor]:
        points, footprints = samples.points(rays)
        if rays.moments is not None:
            points = self.deform(points, samples.spread(rays.moments), samples.rows(Deformation.clock(rays.moments)))
        return self.stopping(self.reading.at(self.encoding, points, footprints), rays, samples)

    def penalty(self, rays: Rays, samples: RaySamples, weights: Tensor) -> Tensor | float:
        """How much the deformation stretches things, where each ray stops most of its light."""
        if not self.stiffness or rays.moments is None:
            return 0.0
        weights = weights.detach().view_as(samples.distances)
        stops = samples.distances.gather(1, weights.argmax(1, keepdim=True))[:, 0]
        offsets = functional.normalize(torch.randn(3, len(rays), generator=rays.dice, device=stops.device), dim=0)
        points = torch.addcmul(rays.origins, rays.directions, stops).detach()
        ends = torch.cat([points - _FEELER / 2 * offsets, points + _FEELER / 2 * offsets], 1)
        moments = rays.moments.repeat(2)
        one, other = self.deform(ends, moments, Deformation.clock(moments)).chunk(2, 1)
        strain = ((one - other).square().sum(0) + 1e-12).sqrt() / _FEELER - 1
        return self.stiffness * (weights.sum(1) * (strain.square() + 1e-4).sqrt()).mean()


class MovingField(FieldModel):
    horizon: Tensor  # the last moment that training has let in

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self.register_buffer("horizon", torch.zeros((), device="cpu"))
        self._stopped: float | None = None  # the one moment that it shows

    @property
    def time_range(self) -> tuple[float, float]:
        return self.scene.time_range

    def at_time(self, time: float | None) -> "MovingField":
        stopped = copy.copy(self)
        stopped._stopped = self.scene.moment(time)
        return stopped

    def moments(self, time: float | None, like: Tensor) -> Tensor:
        return torch.full_like(like, self.scene.moment(time) if self._stopped is None else self._stopped)
