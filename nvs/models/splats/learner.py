"""Splats in training."""

from dataclasses import asdict, dataclass
from functools import cached_property

import torch
from torch import Tensor

from nvs.kernels.binning import bin_splats
from nvs.kernels.consistency import consistency_loss
from nvs.kernels.exposure import expose_planes
from nvs.kernels.formulas.planes import blended_nearness
from nvs.kernels.loss import photometric_loss
from nvs.kernels.projection import project_splats
from nvs.kernels.rasteriser import rasterise
from nvs.kernels.selection import select_splats
from nvs.kernels.splat_layout import (
    ALPHA_PLANE,
    BLOCK,
    MEDIAN_PLANE,
    NEARNESS_PLANE,
    NORMAL_PLANE,
    OPACITY_LOGIT,
    USAGE,
    AdamUpdate,
)
from nvs.models.learning import Step, StepLoss, TrainingSet
from nvs.models.looks import squared_radii
from nvs.models.splats.densify import plan_regrowth, regrow
from nvs.models.splats.model import SplatModel
from nvs.models.splats.recipe import Recipe
from nvs.models.splats.table import VACANT
from nvs.models.stereo import Stereo, choose_pixels
from nvs.project.photos import Photo

_FEWEST_STEPS_IN_A_ROUND = 10
_STEREO_PIXELS = 4096


@dataclass
class Growth:
    first_count: int
    count: int
    rounds: int = 0
    last_step: int = 0
    inherited: bool = False  # whether the run began from a finished model, which needs no coarse phase


class SplatLearner:
    def __init__(self, recipe: Recipe, data: TrainingSet, model: SplatModel, inherited: bool) -> None:
        self.recipe = recipe
        self.data = data
        self.model = model
        count = int((model.table[:, OPACITY_LOGIT] != VACANT).sum())
        self.growth = Growth(count, count, inherited=inherited)
        self.moments = torch.zeros_like(model.table), torch.zeros_like(model.table)
        self.usage = model.table.new_zeros(len(model.table) * BLOCK, USAGE)
        model.table.requires_grad_()

    @classmethod
    def from_state(cls, recipe: Recipe, data: TrainingSet, state: dict[str, Tensor]) -> "SplatLearner":
        red, green, blue = state["background"].tolist()
        learner = cls(recipe, data, SplatModel(state["table"], state["near"].item(), (red, green, blue)), False)
        learner.growth = Growth(*state["growth"].tolist())
        learner.moments = state["first_moments"], state["second_moments"]
        learner.usage = state["usage"]
        return learner

    @cached_property
    def _stereo(self) -> Stereo:
        return Stereo(self.data, lambda step: self.recipe.picture_scale(self._detail(step)))

    def _detail(self, step: Step) -> float:
        return 1.0 if self.growth.inherited else step.fraction

    def state(self) -> dict[str, Tensor]:
        return self.model.scene_tensors() | {
            "table": self.model.table.detach(),
            "first_moments": self.moments[0],
            "second_moments": self.moments[1],
            "usage": self.usage,
            "growth": torch.tensor(list(asdict(self.growth).values()), device="cpu"),
        }

    def summary(self) -> dict[str, int]:
        return {"splats": self.growth.count}

    def loss(self, step: Step) -> StepLoss:
        recipe, model = self.recipe, self.model
        detail = self._detail(step)
        photo = self.data.photos.get(step.view, recipe.picture_scale(detail))
        # Only true emptiness and solidity match every colour. Against a fixed one, walls stay half transparent.
        background = (step.random.random(), step.random.random(), step.random.random())
        update = AdamUpdate(*self.moments, recipe.rates(step, self.growth.count))
        pose = photo.pose if step.poses is None else step.poses[step.view]
        projected = project_splats(model.table, pose, model.lens(photo.camera), recipe.degree(detail), update)
        usage = self.usage if self.growth.rounds < recipe.growth_rounds else None
        smoothing = recipe.smoothing(step, detail)
        planes = rasterise(projected, bin_splats(projected), background, geometry=smoothing is not None, usage=usage)
        penalties = []
        if smoothing is not None:
            if recipe.stereo_weight:
                penalties.append(recipe.stereo_weight * self._mismatch(step, photo, planes))
            planes, inconsistency = consistency_loss(planes, projected.lens, smoothing)
            penalties.append(inconsistency)
        if step.appearance is not None:
            radii = squared_radii(photo.camera, planes.device)
            planes = expose_planes(planes, step.appearance.look(step.view), radii, background)
        total, squared_error = photometric_loss(planes, photo.pixels, photo.mask, background, recipe.ssim_weight)
        if photo.mask is not None:  # ignored pixels are not perfect ones
            squared_error = squared_error * photo.mask.numel() / photo.mask.count_nonzero().clamp(min=1)
        return StepLoss(sum(penalties, total), squared_error)

    def _mismatch(self, step: Step, photo: Photo, planes: Tensor) -> Tensor:
        """How unlike the neighbouring photos look, through the surface that `planes` show."""
        x, y = choose_pixels(step, photo, _STEREO_PIXELS)
        values = planes.flatten(1).index_select(1, y * photo.camera.width + x)
        alpha, normals = values[ALPHA_PLANE], values[NORMAL_PLANE : NORMAL_PLANE + 3]
        nearness = blended_nearness((alpha, values[NEARNESS_PLANE], values[MEDIAN_PLANE]), self.recipe.median_share)
        return self._stereo.mismatch(step, photo, x, y, nearness, normals, alpha.detach() > 0.5)

    @torch.no_grad()
    def advance(self, step: Step) -> None:
        """The backward pass has already taken Adam's step, so what is left is to densify when a round is due."""
        recipe, growth = self.recipe, self.growth
        due = min(recipe.growth_rounds, int(step.fraction / recipe.growth_until * recipe.growth_rounds))
        steps = step.number - growth.last_step
        if due <= growth.rounds or steps < _FEWEST_STEPS_IN_A_ROUND:
            return
        grown = (due / recipe.growth_rounds) ** recipe.growth_power
        cap = recipe.cap(self.data.solid_pixels, step.expected_total)
        target = int(growth.first_count + (cap - growth.first_count) * grown)
        views = len(self.data.photos)
        whole_pass = (step.number + 1) // views > -(-(growth.last_step + 1) // views)
        plan = plan_regrowth(self.model.table, self.usage, target, whole_pass)
        self.model.table = regrow(self.model.table, plan, recipe.fading).requires_grad_()
        first, second = (select_splats(moment, plan.parents) for moment in self.moments)
        self.moments = first, second
        self.usage = self.usage.new_zeros(len(plan.parents), USAGE)
        growth.count, growth.rounds, growth.last_step = plan.count, due, step.number
