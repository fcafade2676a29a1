"""Splats in training."""

from dataclasses import asdict, dataclass
from functools import cached_property

import torch
from torch import Tensor

from nvs import progress
from nvs.kernels.binning import bin_splats
from nvs.kernels.consistency import consistency_loss
from nvs.kernels.exposure import expose_planes
from nvs.kernels.formulas.planes import blended_nearness
from nvs.kernels.loss import photometric_loss
from nvs.kernels.projection import project_splats, step_splats
from nvs.kernels.rasteriser import rasterise
from nvs.kernels.selection import select_splats
from nvs.kernels.splat_layout import (
    ALPHA_PLANE,
    BLOCK,
    MEDIAN_PLANE,
    NEARNESS_PLANE,
    NORMAL_PLANE,
    OPACITY_LOGIT,
    RECORD,
    USAGE,
    AdamUpdate,
    Projected,
)
from nvs.models.learning import Batch, Step, StepLoss, TrainingSet
from nvs.models.looks import squared_radii
from nvs.models.splats.capacity import FEWEST_SPLATS, affordable_splats
from nvs.models.splats.densify import plan_regrowth, regrow, thinned
from nvs.models.splats.model import SplatModel
from nvs.models.splats.pulls import make_pull, pulled_splats, pulled_usage
from nvs.models.splats.recipe import Recipe
from nvs.models.splats.table import VACANT
from nvs.models.stereo import Stereo, choose_pixels
from nvs.models.team import Team
from nvs.project.photos import Photo

_FEWEST_STEPS_IN_A_ROUND = 10
_STEREO_PIXELS = 4096
_AFTER_SHORTAGE = 0.8  # the share of the splats that stays when memory has run out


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
        self._ceiling = recipe.max_splats or affordable_splats(data, model.table.nbytes)  # no part of the state
        self._ceiling_told = False
        self._is_new = True  # until its first batch, unless it is restored from a state
        self._pulls: list[Tensor] | None = None  # of this rank's steps; None if the batch is one step of one rank
        self._forget_gradients()

    def _forget_gradients(self) -> None:
        table = self.model.table.requires_grad_()
        self.moments = [torch.zeros_like(table), torch.zeros_like(table)]
        self.usage = table.new_zeros(len(table) * BLOCK, USAGE)

    @classmethod
    def from_state(cls, recipe: Recipe, data: TrainingSet, state: dict[str, Tensor]) -> "SplatLearner":
        red, green, blue = state["background"].tolist()
        learner = cls(recipe, data, SplatModel(state["table"], state["near"].item(), (red, green, blue)), False)
        learner.growth, learner._is_new = Growth(*state["growth"].tolist()), False
        learner.moments = [state["first_moments"], state["second_moments"]]
        learner._ceiling = recipe.max_splats or affordable_splats(data, 3 * learner.model.table.nbytes)
        learner.usage = state["usage"]
        return learner

    @cached_property
    def _stereo(self) -> Stereo:
        return Stereo(self.data)

    def _detail(self, step: Step) -> float:
        return 1.0 if self.growth.inherited else step.fraction

    def _scale(self, step: Step) -> float:
        return self.recipe.picture_scale(self._detail(step))

    def _update(self, step: Step) -> AdamUpdate:
        return AdamUpdate(self.moments[0], self.moments[1], self.recipe.rates(step, self.growth.count))

    @property
    def _growing(self) -> bool:
        return self.growth.rounds < self.recipe.growth_rounds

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

    def prepare(self, batch: Batch) -> None:
        if self._is_new:  # a run that is resumed from its model alone has had the densification rounds before this
            self.growth.rounds, self.growth.last_step = self._rounds_due(batch.first), batch.first.number
            self._is_new = False
        self._pulls = [] if len(batch.steps) > 1 or batch.team.size > 1 else None
        if self.recipe.stereo_weight:
            self._stereo.expect(batch.coming, self._scale(batch.first))
        for _, view in batch.coming:
            self.data.photos.expect(view, self._scale(batch.first))

    def loss(self, step: Step) -> StepLoss:
        recipe, photo = self.recipe, self.data.photos.get(step.view, self._scale(step))
        # Only true emptiness and solidity match every colour. Against a fixed one, walls stay half transparent.
        background = (step.random.random(), step.random.random(), step.random.random())
        projected, usage = self._project(step, photo)
        smoothing = recipe.smoothing(step, self._detail(step))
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

    def _project(self, step: Step, photo: Photo) -> tuple[Projected, Tensor | None]:
        """And the usage to add to. The backward pass of a lone step takes Adam's step; any other leaves a pull."""
        table, pulls = self.model.table, self._pulls
        pose = photo.pose if step.poses is None else step.poses[step.view]
        lens, degree = self.model.lens(photo.camera), self.recipe.degree(self._detail(step))
        if pulls is None:
            return project_splats(table, pose, lens, degree, self._update(step)), self.usage if self._growing else None
        with torch.no_grad():
            projected, usage = project_splats(table, pose, lens, degree), torch.zeros_like(self.usage)
        projected.records.requires_grad_().register_hook(lambda d_records: pulls.append(make_pull(d_records, usage)))
        return projected, usage

    def _mismatch(self, step: Step, photo: Photo, planes: Tensor) -> Tensor:
        """How unlike the neighbouring photos look, through the surface that `planes` show."""
        x, y = choose_pixels(step, photo, _STEREO_PIXELS)
        values = planes.flatten(1).index_select(1, y * photo.camera.width + x)
        alpha, normals = values[ALPHA_PLANE], values[NORMAL_PLANE : NORMAL_PLANE + 3]
        nearness = blended_nearness((alpha, values[NEARNESS_PLANE], values[MEDIAN_PLANE]), self.recipe.median_share)
        return self._stereo.mismatch(step, self._scale(step), photo, x, y, nearness, normals, alpha.detach() > 0.5)

    def advance(self, batch: Batch) -> None:
        if self._pulls is not None:
            pulls = batch.team.gather(self._pulls, len(batch.steps), like=self.usage.new_empty(RECORD))
            with batch.team.together():
                for turn, (step, pull) in enumerate(zip(batch.steps, pulls, strict=True)):
                    self._follow(step, pull, own=turn % batch.team.size == batch.team.rank)
        self._densify(batch.steps[-1], batch.team)

    def _follow(self, step: Step, pull: Tensor, own: bool) -> None:
        """One step of Adam for each photo, as in a lone step, so that one recipe suits any batch."""
        camera, table = self.data.photos.views[step.view].camera.scaled(self._scale(step)), self.model.table
        pose = table.new_tensor(camera.pose) if step.poses is None else step.poses[step.view]
        lens, degree, splats = self.model.lens(camera), self.recipe.degree(self._detail(step)), pulled_splats(pull)
        d_pose = step_splats(table, pose if own else pose.detach(), lens, degree, self._update(step), splats, pull)
        if d_pose is not None:
            (pose[:3] * d_pose).sum().backward()
        if self._growing:
            self.usage.index_add_(0, splats, pulled_usage(pull))

    @torch.no_grad()
    def _densify(self, step: Step, team: Team) -> None:
        """If a round is due. Unlike processors round differently, so here the ranks also become equal again."""
        recipe, growth, due = self.recipe, self.growth, self._rounds_due(step)
        if due <= growth.rounds or step.number - growth.last_step < _FEWEST_STEPS_IN_A_ROUND:
            return
        target = self._target(step, (due / recipe.growth_rounds) ** recipe.growth_power, team)
        views = len(self.data.photos)
        whole_pass = (step.number + 1) // views > -(-(growth.last_step + 1) // views)
        team.copy_from_leader(self.model.table)
        with team.together():
            plan = plan_regrowth(self.model.table, self.usage, target, whole_pass)
            table = regrow(self.model.table, plan, recipe.fading)
        self.model.table = table.requires_grad_()
        growth.count, growth.rounds, growth.last_step = plan.count, due, step.number
        with team.together():
            for which in range(2):  # one at a time, for the sake of memory
                self.moments[which] = select_splats(self.moments[which], plan.parents)
            self.usage = self.usage.new_zeros(len(plan.parents), USAGE)
        team.copy_from_leader(table, *self.moments)

    def _rounds_due(self, step: Step) -> int:
        rounds = self.recipe.growth_rounds
        return min(rounds, int(step.fraction / self.recipe.growth_until * rounds))

    def _target(self, step: Step, grown: float, team: Team) -> int:
        """The number of splats that is that share of the way to the cap."""
        wanted, ceiling = self.recipe.cap(self.data, step.expected_total), team.least(self._ceiling)
        if ceiling < wanted and not self._ceiling_told:
            progress.note(f"The free memory limits this run to {ceiling:,} splats. --max-splats overrides that.")
            self._ceiling_told = True
        first = self.growth.first_count
        return min(int(first + (min(wanted, ceiling) - first) * grown), ceiling)

    def make_room(self, team: Team) -> str:
        """The moments go first: that leaves room to work in, and Adam has them back within a few steps."""
        if self.growth.count <= FEWEST_SPLATS:
            raise MemoryError
        self.data.photos.release()
        self._pulls, self.moments = None, []
        self._ceiling = self.growth.count = max(FEWEST_SPLATS, int(_AFTER_SHORTAGE * self.growth.count))
        self._ceiling_told = True
        team.copy_from_leader(self.model.table)  # the rank that ran out may have missed some of Adam's steps
        self.model.table = thinned(self.model.table, self._ceiling)
        self._forget_gradients()
        return f"Going on with at most {self._ceiling:,} splats."
