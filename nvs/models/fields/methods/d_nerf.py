"""D-NeRF's deformation field moves each time into one canonical field, here a hash grid (Pumarola et al. 2021)."""

import copy
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from nvs.errors import NvsError
from nvs.kernels.field_layout import WIDTH_UNIT
from nvs.models.base import WHITE
from nvs.models.fields.config import FieldConfig
from nvs.models.fields.constants import constant
from nvs.models.fields.density import DensityField
from nvs.models.fields.encodings.hash_grid import HashEncoding
from nvs.models.fields.encodings.sample_encoders import Encoded, PointEncoder
from nvs.models.fields.methods.field import MARCHING_SETTINGS, HashGridMethod
from nvs.models.fields.model import FieldModel, FieldParts
from nvs.models.fields.networks import FusedMlp
from nvs.models.fields.pixel_pool import PixelBatch
from nvs.models.fields.scene_box import SceneInfo, bounded_box
from nvs.models.fields.space_warps import SpaceWarp, default_warp
from nvs.models.fields.trainer import FieldTrainer
from nvs.models.fields.visual_hull import enclosing_cube
from nvs.models.method import Batch, Step, TrainingSet
from nvs.models.rays import Rays, RaySamples
from nvs.models.settings import Renames, setting

_TRANSLATION_GAIN, _ROTATION_GAIN = 0.3, 0.6  # on the head's outputs, in the scene box's radii and in radians
_ONSET = 8  # the deformation fades in over about one over this of the time
_PROBE_LENGTH = 0.1  # of the segments whose strain the elastic loss measures, in radii
_TIME_FREQUENCIES = 8  # their cosines and sines fill one unit of the head's width
_INIT_MAX_TIME = 0.1


def time_encoding(times: Tensor) -> Tensor:
    """Encode `times` [N] as [N, C]. High frequencies are faint, so that smooth motion is learned first."""
    orders = constant(tuple(range(_TIME_FREQUENCIES)), times)
    angles = times[:, None] * (math.pi * orders)
    return torch.cat([angles.cos(), (angles + math.pi * times[:, None]).sin()], 1) / (1 + orders / 2).repeat(2)


class DeformationField(nn.Module):
    """A network takes a coarse grid's features and the time. At time 0 it moves nothing.

    It gives a rotation as well as a translation, so that a whole turning object can have one output (Park et al. 2021).
    """

    def __init__(
        self, warp: SpaceWarp, res: tuple[int, int], hidden: tuple[int, ...], generator: torch.Generator
    ) -> None:
        super().__init__()
        self.warp, self.encoding = warp, HashEncoding(4, *res, 1 << 16, generator)
        widths = self.encoding.width + 2 * _TIME_FREQUENCIES, *hidden, WIDTH_UNIT
        self.head = FusedMlp(widths, 6, generator, mixed=False)
        self.head.start_near_zero()

    def forward(self, points: Tensor, times: Tensor, encoded_times: Tensor) -> Tensor:
        """Return where `points` [3, ...] were at time 0. The `times` broadcast; `encoded_times` has a row for each."""
        warped = self.warp(points)[0].flatten(1)
        twists = self.head(torch.cat([self.encoding(warped, torch.zeros_like(warped[0])), encoded_times], 1))
        translation, rotation = twists.T.contiguous().view(2, *points.shape)
        offsets = _TRANSLATION_GAIN * translation + _ROTATION_GAIN * torch.linalg.cross(rotation, points, dim=0)
        return torch.addcmul(points, offsets, (_ONSET * times).tanh())


class DeformedDensity(DensityField):
    def __init__(
        self, canonical: DensityField, deformation: DeformationField, trains: bool, elastic_weight: float = 0
    ) -> None:
        """Only a density that `trains` the deformation holds it as a submodule, and passes gradients to it."""
        super().__init__(canonical.encoder, canonical.encoding, canonical.head, canonical.activation)
        self.deform = deformation if trains else torch.no_grad()(deformation.forward)
        self.elastic_weight = elastic_weight

    def forward(self, points: Tensor, footprints: Tensor, times: Tensor | None = None) -> Tensor:
        if times is not None:
            points = self.deform(points, times, time_encoding(times.flatten()))
        return super().forward(points, footprints)

    def _encode(self, rays: Rays, samples: RaySamples) -> Encoded:
        points, footprints = samples.points(rays)
        if rays.times is not None:
            points = self.deform(points, samples.broadcast(rays.times), samples.repeat_rows(time_encoding(rays.times)))
        return self.encoder.at_points(self.encoding, points, footprints)

    def losses(self, rays: Rays, samples: RaySamples, weights: Tensor) -> dict[str, Tensor]:
        """Return the elastic loss: the strain of a short random segment at each ray's heaviest sample."""
        if not self.elastic_weight or rays.times is None:
            return {}
        weights = weights.detach().view_as(samples.distances)
        distances = samples.distances.gather(1, weights.argmax(1, keepdim=True))[:, 0]
        axes = functional.normalize(torch.randn(3, len(rays), generator=rays.generator, device=weights.device), dim=0)
        points = torch.addcmul(rays.origins, rays.directions, distances).detach()
        ends = torch.cat([points - _PROBE_LENGTH / 2 * axes, points + _PROBE_LENGTH / 2 * axes], 1)
        times = rays.times.repeat(2)
        one, other = self.deform(ends, times, time_encoding(times)).chunk(2, 1)
        strain = ((one - other).square().sum(0) + 1e-12).sqrt() / _PROBE_LENGTH - 1
        return {"elastic": self.elastic_weight * (weights.sum(1) * (strain.square() + 1e-4).sqrt()).mean()}


class DynamicModel(FieldModel):
    max_time: Tensor  # the latest normalised time that training has reached

    def __init__(self, scene: SceneInfo, parts: FieldParts, config: FieldConfig) -> None:
        super().__init__(scene, parts, config)
        self.register_buffer("max_time", torch.zeros((), device="cpu"))
        self._fixed_time: float | None = None

    @property
    def time_range(self) -> tuple[float, float]:
        return self.scene.time_range

    def at_time(self, time: float | None) -> "DynamicModel":
        fixed = copy.copy(self)
        fixed._fixed_time = self.normalize_time(time)
        return fixed

    def normalize_time(self, time: float | None) -> float:
        first, last = self.time_range
        return 0.0 if time is None else min(max((time - first) / (last - first), 0.0), 1.0)

    def times(self, time: float | None, like: Tensor) -> Tensor:
        return torch.full_like(like, self.normalize_time(time) if self._fixed_time is None else self._fixed_time)


class DNerfTrainer(FieldTrainer):
    """This trains on early frames first, since motion that is followed from its start need never be searched for."""

    config: "DNerf"
    model: DynamicModel

    @cached_property
    def _times(self) -> Tensor:
        return self._poses.new_tensor([self.model.normalize_time(view.time) for view in self.data.photos.views])

    def prepare(self, batch: Batch) -> None:
        self.model.max_time.clamp_(min=self._max_time(batch.first))
        super().prepare(batch)

    def _max_time(self, step: Step) -> float:
        until = self.config.curriculum_until
        return 1.0 if step.fraction >= until else _INIT_MAX_TIME + (1 - _INIT_MAX_TIME) * step.fraction / until

    def _pixels(self, step: Step) -> PixelBatch:
        pixels = super()._pixels(step)
        if self._max_time(step) >= 1:
            return pixels
        times = self._times.index_select(0, pixels.views)
        return pixels.select((times <= times.min().clamp(min=self.model.max_time)).nonzero()[:, 0])

    def _rays(self, step: Step, pixels: PixelBatch, generator: torch.Generator) -> Rays:
        return replace(super()._rays(step, pixels, generator), times=self._times.index_select(0, pixels.views))


@dataclass(frozen=True)
class DNerf(HashGridMethod):
    name = "d-nerf"
    purpose = "for a scene that moves, from frames that carry a time (Pumarola et al. 2021)"
    model_class = DynamicModel
    trainer_class = DNerfTrainer
    budget_scale = 0.3
    unused_settings = MARCHING_SETTINGS
    renamed_settings: ClassVar[Renames] = {"unfolded_by": "curriculum_until"}

    deform_res: tuple[int, int] = setting((4, 32), "[1, 1024]", "The deformation grid's resolutions.", fixed=True)
    deform_widths: tuple[int, ...] = setting(
        (32, 32), {16, 32, 48, 64}, "The deformation network's hidden layers.", length="[1, 3]", fixed=True
    )
    elastic_weight: float = setting(0.05, "[0, 10]", "The weight of the loss on the deformation's strain.")
    curriculum_until: float = setting(0.4, "[0, 1]", "The budget fraction by which all frames are trained on.")
    # Following motion takes many steps, so they are small and cheap.
    samples_per_step: int = 1 << 13
    proposal_samples: tuple[int, ...] = (32,)
    num_samples: int = 12
    density_width: int = 32
    color_widths: tuple[int, ...] = (32,)
    lr: float = 0.03

    def fit_scene_box(self, data: TrainingSet, seed: int) -> SceneInfo:
        times = [view.time for view in data.photos.views if view.time is not None]
        if len(times) < len(data.photos) or min(times) == max(times):
            raise NvsError(
                "d-nerf needs to know when each photo was taken, and these do not all have times that differ. "
                'Process a video, or a transforms.json that gives each frame a "time".'
            )
        # Times usually run from 0 to 1, and still should if the first or the last frame is held out.
        first, last, slack = min(times), max(times), 0.05 * (max(times) - min(times))
        time_range = 0.0 if 0 < first < slack else first, 1.0 if 0 < 1 - last < slack else last
        return replace(super().fit_scene_box(data, seed), time_range=time_range)

    def fit_object_box(self, data: TrainingSet, points: np.ndarray) -> SceneInfo | None:
        cameras, cube = [view.camera for view in data.photos.views], enclosing_cube(data.photos)
        return None if cube is None else SceneInfo(bounded_box(cameras, *cube), WHITE)

    def compose(self, scene: SceneInfo, generator: torch.Generator) -> FieldParts:
        warp, sampler = default_warp(scene.box), self.proposal_sampler(scene.box, generator)
        parts = self.hash_field(scene.box, PointEncoder(warp), sampler, self.init_density, generator)
        deformation = DeformationField(warp, self.deform_res, self.deform_widths, generator)
        sampler.proposal = DeformedDensity(sampler.proposal, deformation, trains=False)
        canonical = cast(DensityField, parts.density)
        return parts._replace(density=DeformedDensity(canonical, deformation, True, self.elastic_weight))
