"""The method `field`: a damped hash grid with small heads, and a sampler to suit the capture."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from nvs import progress
from nvs.kernels.field_trial import run_field_trial
from nvs.models.fields import occupancy, warps
from nvs.models.fields.encodings import HashGrid
from nvs.models.fields.heads import FEATURE_WIDTH, Density, Mlp, ViewColour
from nvs.models.fields.hull import visual_hull
from nvs.models.fields.learner import FieldLearner, Schedule
from nvs.models.fields.model import FieldModel
from nvs.models.fields.occupancy import Marching, OccupancySampler
from nvs.models.fields.pixels import PixelPool
from nvs.models.fields.proposals import ProposalSampler, Proposing
from nvs.models.fields.sampling import Sampler
from nvs.models.fields.stage import Stage, object_stage, open_stage
from nvs.models.interface import WHITE, Colour
from nvs.models.learning import TrainingSet
from nvs.models.surface_guess import surface_points
from nvs.models.usual_time import usual_seconds

_GUESSED_POINTS = 3000  # where there are no sparse ones: enough to place the stage


@dataclass(frozen=True)
class Field(Schedule):
    name: ClassVar[str] = "field"

    levels: int = 8
    entries: int = 1 << 19  # in a level, at most
    coarsest: int = 16
    cells_per_pixel: float = 1.5  # in the finest level, at the typical distance
    density_width: int = 64
    colour_widths: tuple[int, ...] = (64, 64)

    # For objects
    pixels_per_step: float = 1.5
    first_alpha: float = 0.05  # of a step
    faintest: float = 3e-3
    thinnest: float = 0.01
    object_distortion: float = 0.01

    # For open scenes
    inner_share: float = 0.8
    near_share: float = 0.5
    first_density: float = 0.5
    proposals: tuple[int, ...] = (48, 24)
    proposal_entries: int = 1 << 16
    proposal_finest: int = 256
    samples: int = 16
    padding: tuple[float, float] = (1.0, 0.2)
    distortion: float = 0.001
    proposal_rest: int = 4

    def for_surfaces(self) -> "Field":
        return replace(self, normal_weight=5e-4, stereo_weight=5e-3)

    def default_seconds(self, data: TrainingSet) -> float:
        return usual_seconds(data, 0.06)

    def start(self, data: TrainingSet, seed: int, parent: dict[str, Tensor] | None) -> FieldLearner:
        run_field_trial(data.device)
        model = self._fresh(data, seed) if parent is None else self.load(parent)
        return FieldLearner(self, data, model, PixelPool(data, seed))

    def resume(self, data: TrainingSet, state: dict[str, Tensor]) -> FieldLearner:
        run_field_trial(data.device)
        return FieldLearner.from_state(self, data, self.load(state), state)

    def load(self, tensors: dict[str, Tensor]) -> FieldModel:
        red, green, blue = tensors["background"].tolist()
        stage = Stage.from_tensor(tensors["stage"])
        model = self._compose(stage, tensors["sampler.hull"] if stage.bounded else None, (red, green, blue), 0)
        for name, values in model.state_dict().items():
            stored = tensors[name]
            if (stored.shape, stored.dtype) != (values.shape, values.dtype) or not stored.isfinite().all():
                raise ValueError(f"{name} must be finite, {values.dtype} and {list(values.shape)}")
        model.load_state_dict({name: tensors[name] for name in model.state_dict()}, assign=True)
        return model.to(tensors["stage"].device)

    def _fresh(self, data: TrainingSet, seed: int) -> FieldModel:
        cameras = [view.camera for view in data.photos.views]
        points, colours = surface_points(data, _GUESSED_POINTS, np.random.default_rng(seed))
        if data.has_alpha and (hull := visual_hull(data.photos, points, occupancy.SIDE)):
            stage = object_stage(cameras, hull.centre, hull.radius)
            return self._compose(stage, torch.from_numpy(hull.cells), WHITE, seed).to(data.device)
        if data.has_alpha:
            progress.note("The photos do not outline one object from around it, so the field covers all of space.")
        red, green, blue = WHITE if data.has_alpha else colours.mean(0).tolist()
        stage = open_stage(cameras, points, self.inner_share, self.near_share)
        return self._compose(stage, None, (red, green, blue), seed).to(data.device)

    def _compose(self, stage: Stage, hull: Tensor | None, background: Colour, seed: int) -> FieldModel:
        generator = torch.Generator().manual_seed(seed)
        sampler: Sampler
        warp: warps.Warp
        if hull is not None:
            step = min(max(self.pixels_per_step * stage.footprint, 2 / 1024), 2 / occupancy.SIDE)
            marching = Marching(step, stage.near, self.faintest, self.thinnest, self.object_distortion)
            warp, first_density, sampler = warps.cube, 2 * self.first_alpha / step, OccupancySampler(marching, hull)
        else:
            warp, first_density = warps.contraction, self.first_density
            grid = HashGrid(4, self.coarsest, self.proposal_finest, self.proposal_entries, generator)
            proposal = Density(warp, grid, Mlp((grid.width, 16, 16), 1, generator), math.log(first_density))
            proposing = Proposing(
                stage.near,
                stage.distance,
                self.proposals,
                self.samples,
                self.padding,
                self.distortion,
                self.proposal_rest,
            )
            sampler = ProposalSampler(proposing, proposal)
        _, stretch = warp(torch.zeros(3, device="cpu"))
        finest = min(max(round(self.cells_per_pixel / (stage.footprint * float(stretch))), 4 * self.coarsest), 8192)
        grid = HashGrid(self.levels, self.coarsest, finest, self.entries, generator)
        head = Mlp((grid.width, self.density_width, FEATURE_WIDTH), FEATURE_WIDTH, generator)
        density = Density(warp, grid, head, math.log(first_density))
        return FieldModel(stage, density, ViewColour(self.colour_widths, generator), sampler, background)
