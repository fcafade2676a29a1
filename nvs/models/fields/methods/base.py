"""What all fields share as methods: starting, resuming and loading whatever they compose.

Training without what `field` adds to it.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from nvs import progress
from nvs.kernels.selftest.fields import run_field_kernels
from nvs.models.base import WHITE
from nvs.models.default_budget import default_budget_seconds
from nvs.models.fields.color import ColorField
from nvs.models.fields.config import FieldConfig
from nvs.models.fields.density import DensityField
from nvs.models.fields.losses import Charbonnier, ColorLoss
from nvs.models.fields.model import FieldModel
from nvs.models.fields.pixel_pool import PixelPool
from nvs.models.fields.samplers import occupancy_grid
from nvs.models.fields.samplers.base import Sampler
from nvs.models.fields.scene_box import SceneInfo, find_outlook, object_stage, open_stage
from nvs.models.fields.trainer import FieldTrainer
from nvs.models.fields.visual_hull import visual_hull
from nvs.models.init.dense_points import dense_points
from nvs.models.init.points import initial_points
from nvs.models.method import Method, TrainingSet, Traits

_GUESSED_POINTS = 3000  # where there are no sparse ones: enough to place the stage


class FieldParts(NamedTuple):
    density: DensityField
    colour: ColorField
    sampler: Sampler
    judge: ColorLoss | None = None  # by default, a softened square


@dataclass(frozen=True)
class FieldMethod(FieldConfig, Method):
    name: ClassVar[str]
    purpose: ClassVar[str]
    traits: ClassVar[Traits] = Traits()
    model_kind: ClassVar[type[FieldModel]] = FieldModel

    rays_at_once: int = 1 << 13  # when a CPU draws a picture
    inner_share: float = 0.8  # this and the next: see open_stage
    near_share: float = 0.5
    swept_guides: bool = False  # whether points from plane sweeping guide the depth too, for what has little texture

    def compose(self, scene: SceneInfo, generator: torch.Generator) -> FieldParts:
        """On the CPU, with all randomness from `generator`."""
        raise NotImplementedError

    def for_surfaces(self) -> Self:
        return replace(self, normal_weight=5e-4, stereo_weight=5e-3, swept_guides=True, guidance=0.1, guided_until=1.0)

    def default_seconds(self, data: TrainingSet) -> float:
        return default_budget_seconds(data, 0.06)

    def start(self, data: TrainingSet, seed: int, parent: dict[str, Tensor] | None) -> FieldTrainer:
        run_field_kernels(data.device)
        if parent is None:
            model = self._model(replace(self.survey(data, seed), photos=len(data.photos)), seed)
        else:
            model = self.load(parent)
        return FieldTrainer(self, data, model.to(data.device), PixelPool(self._guiding(data), self.squares, seed))

    def resume(self, data: TrainingSet, state: dict[str, Tensor]) -> FieldTrainer:
        run_field_kernels(data.device)
        pool = PixelPool(self._guiding(data), self.squares, *state["pool"].tolist())
        return FieldTrainer(self, data, self.load(state), pool).restored(state)

    def load(self, tensors: dict[str, Tensor]) -> FieldModel:
        model = self._model(SceneInfo.from_tensors(tensors), 0)
        for prefix, grid in model.grids().items():
            grid.shape_like({name: tensors[f"{prefix}.{name}"] for name in grid.state_dict()})
        for name, values in model.state_dict().items():
            stored = tensors[name]
            if (stored.shape, stored.dtype) != (values.shape, values.dtype) or not stored.isfinite().all():
                raise ValueError(f"{name} must be finite, {values.dtype} and {list(values.shape)}")
        model.load_state_dict({name: tensors[name] for name in model.state_dict()}, assign=True)
        return model.to(tensors["stage"].device)

    def _guiding(self, data: TrainingSet) -> TrainingSet:
        """With the points that guide the depth."""
        if not (self.swept_guides and len(data.points)):
            return data
        swept, _ = dense_points(data.photos, data.points, data.point_colors / 255)
        return replace(data, points=np.concatenate([data.points, swept]))

    def _model(self, scene: SceneInfo, seed: int) -> FieldModel:
        density, colour, sampler, judge = self.compose(scene, torch.Generator().manual_seed(seed))
        return self.model_kind(
            scene, density, colour, sampler, judge or Charbonnier(self.soft_error), self.rays_at_once
        )

    def survey(self, data: TrainingSet, seed: int) -> SceneInfo:
        cameras = [view.camera for view in data.photos.views]
        points, colours = initial_points(data, _GUESSED_POINTS, np.random.default_rng(seed))
        if data.has_alpha and (scene := self.about_an_object(data, points)):
            return scene
        if data.has_alpha:
            progress.note("The photos do not outline one object from around it, so the field covers all of space.")
        red, green, blue = WHITE if data.has_alpha else colours.mean(0).tolist()
        box = open_stage(cameras, points, self.inner_share, self.near_share)
        return SceneInfo(box, (red, green, blue), ndc_transform=find_outlook(cameras, box))

    def about_an_object(self, data: TrainingSet, points: np.ndarray) -> SceneInfo | None:
        """If the photos outline one. `points` [N, 3] lie near its surface."""
        if (hull := visual_hull(data.photos, points, occupancy_grid.SIDE)) is None:
            return None
        box = object_stage([view.camera for view in data.photos.views], hull.centre, hull.radius)
        return SceneInfo(box, WHITE, torch.from_numpy(hull.cells))


@dataclass(frozen=True)
class PaperMethod(FieldMethod):
    """Single pixels, sharp from the start, and no help from the sparse points. It goes first among a method's bases."""

    rays: int | None = 4096
    squares: tuple[float, float, float] = (0.0, 0.0, 0.0)
    first_blur: float = 1.0
    guidance: float = 0.0
