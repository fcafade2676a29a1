"""What all fields share as methods: starting, resuming and loading whatever they compose."""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from nvs import progress
from nvs.kernels.field_trial import run_field_trial
from nvs.models.fields import occupancy
from nvs.models.fields.colours import Colouring
from nvs.models.fields.density import Density
from nvs.models.fields.hull import visual_hull
from nvs.models.fields.judges import Judge, Softened
from nvs.models.fields.learner import FieldLearner
from nvs.models.fields.model import FieldModel
from nvs.models.fields.pixels import PixelPool
from nvs.models.fields.sampling import Sampler
from nvs.models.fields.schedule import Schedule
from nvs.models.fields.stage import Scenery, find_outlook, object_stage, open_stage
from nvs.models.interface import WHITE
from nvs.models.learning import TrainingSet, Traits
from nvs.models.surface_guess import surface_points
from nvs.models.swept_points import sweep_surface
from nvs.models.usual_time import usual_seconds

_GUESSED_POINTS = 3000  # where there are no sparse ones: enough to place the stage


class Parts(NamedTuple):
    density: Density
    colour: Colouring
    sampler: Sampler
    judge: Judge | None = None  # by default, a softened square


@dataclass(frozen=True)
class Composition(Schedule):
    name: ClassVar[str]
    purpose: ClassVar[str]
    traits: ClassVar[Traits] = Traits()
    model_kind: ClassVar[type[FieldModel]] = FieldModel

    rays_at_once: int = 1 << 13  # when a CPU draws a picture
    inner_share: float = 0.8  # this and the next: see open_stage
    near_share: float = 0.5
    swept_guides: bool = False  # whether points from plane sweeping guide the depth too, for what has little texture

    def compose(self, scenery: Scenery, generator: torch.Generator) -> Parts:
        """On the CPU, with all randomness from `generator`."""
        raise NotImplementedError

    def for_surfaces(self) -> Self:
        return replace(self, normal_weight=5e-4, stereo_weight=5e-3, swept_guides=True, guidance=0.1, guided_until=1.0)

    def default_seconds(self, data: TrainingSet) -> float:
        return usual_seconds(data, 0.06)

    def start(self, data: TrainingSet, seed: int, parent: dict[str, Tensor] | None) -> FieldLearner:
        run_field_trial(data.device)
        if parent is None:
            model = self._model(replace(self.survey(data, seed), photos=len(data.photos)), seed)
        else:
            model = self.load(parent)
        return FieldLearner(self, data, model.to(data.device), PixelPool(self._guiding(data), self.squares, seed))

    def resume(self, data: TrainingSet, state: dict[str, Tensor]) -> FieldLearner:
        run_field_trial(data.device)
        pool = PixelPool(self._guiding(data), self.squares, *state["pool"].tolist())
        return FieldLearner(self, data, self.load(state), pool).restored(state)

    def load(self, tensors: dict[str, Tensor]) -> FieldModel:
        model = self._model(Scenery.from_tensors(tensors), 0)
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
        swept, _ = sweep_surface(data.photos, data.points, data.point_colours / 255)
        return replace(data, points=np.concatenate([data.points, swept]))

    def _model(self, scenery: Scenery, seed: int) -> FieldModel:
        density, colour, sampler, judge = self.compose(scenery, torch.Generator().manual_seed(seed))
        return self.model_kind(scenery, density, colour, sampler, judge or Softened(self.soft_error), self.rays_at_once)

    def survey(self, data: TrainingSet, seed: int) -> Scenery:
        cameras = [view.camera for view in data.photos.views]
        points, colours = surface_points(data, _GUESSED_POINTS, np.random.default_rng(seed))
        if data.has_alpha and (scenery := self.about_an_object(data, points)):
            return scenery
        if data.has_alpha:
            progress.note("The photos do not outline one object from around it, so the field covers all of space.")
        red, green, blue = WHITE if data.has_alpha else colours.mean(0).tolist()
        stage = open_stage(cameras, points, self.inner_share, self.near_share)
        return Scenery(stage, (red, green, blue), outlook=find_outlook(cameras, stage))

    def about_an_object(self, data: TrainingSet, points: np.ndarray) -> Scenery | None:
        """If the photos outline one. `points` [N, 3] lie near its surface."""
        if (hull := visual_hull(data.photos, points, occupancy.SIDE)) is None:
            return None
        stage = object_stage([view.camera for view in data.photos.views], hull.centre, hull.radius)
        return Scenery(stage, WHITE, torch.from_numpy(hull.cells))
