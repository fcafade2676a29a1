"""Splats in training."""

from dataclasses import asdict, dataclass
from functools import cached_property

import torch
from torch import Tensor

from nvs import progress
from nvs.distributed import Communicator
from nvs.kernels.formulas.depth_normal import blended_inv_depth
from nvs.kernels.ops.exposure import apply_exposure
from nvs.kernels.ops.l1_ssim import photometric_loss
from nvs.kernels.ops.normal_consistency import normal_consistency_loss
from nvs.kernels.ops.projection import adam_step_splats, project_splats
from nvs.kernels.ops.rasterize import bin_splats, rasterize
from nvs.kernels.ops.selection import select_splats
from nvs.kernels.splat_layout import (
    ALPHA_CHANNEL,
    BLOCK,
    DENSIFY_STATS,
    INV_DEPTH_CHANNEL,
    MEDIAN_CHANNEL,
    NORMAL_CHANNEL,
    OPACITY_LOGIT,
    RECORD,
    AdamUpdate,
    Projected,
)
from nvs.models.exposure import squared_radii
from nvs.models.method import Batch, Step, StepLoss, TrainingSet
from nvs.models.multiview_ncc import MultiviewNcc, sample_pixels
from nvs.models.splats.config import MIN_SPLATS, SplatConfig, max_splats_in_memory
from nvs.models.splats.densify import plan_densify, prune_to, regrow
from nvs.models.splats.grad_exchange import make_pull, pulled_splats, pulled_usage
from nvs.models.splats.model import VACANT, SplatModel
from nvs.project.photos import Photo

_FEWEST_STEPS_IN_A_ROUND = 10
_STEREO_PIXELS = 4096
_AFTER_SHORTAGE = 0.8  # the share of the splats that stays when memory has run out


@dataclass
class DensifyState:
    first_count: int
    count: int
    rounds: int = 0
    last_step: int = 0
    inherited: bool = False  # whether the run began from a finished model, which needs no coarse phase


class SplatTrainer:
    def __init__(self, config: SplatConfig, data: TrainingSet, model: SplatModel, inherited: bool) -> None:
        self.config = config
        self.data = data
        self.model = model
        count = int((model.table[:, OPACITY_LOGIT] != VACANT).sum())
        self.densify_state = DensifyState(count, count, inherited=inherited)
        self._ceiling = config.max_splats or max_splats_in_memory(data, model.table.nbytes)  # no part of the state
        self._ceiling_told = False
        self._is_new = True  # until its first batch, unless it is restored from a state
        self._pulls: list[Tensor] | None = None  # of this rank's steps; None if the batch is one step of one rank
        self._forget_gradients()

    def _forget_gradients(self) -> None:
        table = self.model.table.requires_grad_()
        self.moments = [torch.zeros_like(table), torch.zeros_like(table)]
        self.densify_stats = table.new_zeros(len(table) * BLOCK, DENSIFY_STATS)

    @classmethod
    def from_state(cls, config: SplatConfig, data: TrainingSet, state: dict[str, Tensor]) -> "SplatTrainer":
        red, green, blue = state["background"].tolist()
        trainer = cls(config, data, SplatModel(state["table"], state["near"].item(), (red, green, blue)), False)
        trainer.densify_state, trainer._is_new = DensifyState(*state["growth"].tolist()), False
        trainer.moments = [state["first_moments"], state["second_moments"]]
        trainer._ceiling = config.max_splats or max_splats_in_memory(data, 3 * trainer.model.table.nbytes)
        trainer.densify_stats = state["usage"]
        return trainer

    @cached_property
    def _stereo(self) -> MultiviewNcc:
        return MultiviewNcc(self.data)

    def _detail(self, step: Step) -> float:
        return 1.0 if self.densify_state.inherited else step.fraction

    def _scale(self, step: Step) -> float:
        return self.config.picture_scale(self._detail(step))

    def _update(self, step: Step) -> AdamUpdate:
        return AdamUpdate(self.moments[0], self.moments[1], self.config.rates(step, self.densify_state.count))

    @property
    def _growing(self) -> bool:
        return self.densify_state.rounds < self.config.growth_rounds

    def state(self) -> dict[str, Tensor]:
        return self.model.scene_tensors() | {
            "table": self.model.table.detach(),
            "first_moments": self.moments[0],
            "second_moments": self.moments[1],
            "usage": self.densify_stats,
            "growth": torch.tensor(list(asdict(self.densify_state).values()), device="cpu"),
        }

    def summary(self) -> dict[str, int]:
        return {"splats": self.densify_state.count}

    def prepare(self, batch: Batch) -> None:
        if self._is_new:  # a run that is resumed from its model alone has had the densification rounds before this
            self.densify_state.rounds, self.densify_state.last_step = self._rounds_due(batch.first), batch.first.number
            self._is_new = False
        self._pulls = [] if len(batch.steps) > 1 or batch.comm.size > 1 else None
        if self.config.stereo_weight:
            self._stereo.prefetch(batch.upcoming, self._scale(batch.first))
        for _, view in batch.upcoming:
            self.data.photos.prefetch(view, self._scale(batch.first))

    def loss(self, step: Step) -> StepLoss:
        config, photo = self.config, self.data.photos.get(step.view, self._scale(step))
        # Only true emptiness and solidity match every colour. Against a fixed one, walls stay half transparent.
        background = (step.random.random(), step.random.random(), step.random.random())
        projected, densify_stats = self._project(step, photo)
        smoothing = config.smoothing(step, self._detail(step))
        planes = rasterize(
            projected, bin_splats(projected), background, geometry=smoothing is not None, densify_stats=densify_stats
        )
        penalties = []
        if smoothing is not None:
            if config.stereo_weight:
                penalties.append(config.stereo_weight * self._mismatch(step, photo, planes))
            planes, inconsistency = normal_consistency_loss(planes, projected.lens, smoothing)
            penalties.append(inconsistency)
        if step.appearance is not None:
            radii = squared_radii(photo.camera, planes.device)
            planes = apply_exposure(planes, step.appearance.look(step.view), radii, background)
        total, squared_error = photometric_loss(planes, photo.pixels, photo.mask, background, config.ssim_weight)
        if photo.mask is not None:  # ignored pixels are not perfect ones
            squared_error = squared_error * photo.mask.numel() / photo.mask.count_nonzero().clamp(min=1)
        return StepLoss(sum(penalties, total), squared_error)

    def _project(self, step: Step, photo: Photo) -> tuple[Projected, Tensor | None]:
        """And the usage to add to. The backward pass of a lone step takes Adam's step; any other leaves a pull."""
        table, pulls = self.model.table, self._pulls
        pose = photo.pose if step.poses is None else step.poses[step.view]
        lens, degree = self.model.lens(photo.camera), self.config.degree(self._detail(step))
        if pulls is None:
            return project_splats(
                table, pose, lens, degree, self._update(step)
            ), self.densify_stats if self._growing else None
        with torch.no_grad():
            projected, densify_stats = project_splats(table, pose, lens, degree), torch.zeros_like(self.densify_stats)
        projected.records.requires_grad_().register_hook(
            lambda d_records: pulls.append(make_pull(d_records, densify_stats))
        )
        return projected, densify_stats

    def _mismatch(self, step: Step, photo: Photo, planes: Tensor) -> Tensor:
        """How unlike the neighbouring photos look, through the surface that `planes` show."""
        x, y = sample_pixels(step, photo, _STEREO_PIXELS)
        values = planes.flatten(1).index_select(1, y * photo.camera.width + x)
        alpha, normals = values[ALPHA_CHANNEL], values[NORMAL_CHANNEL : NORMAL_CHANNEL + 3]
        nearness = blended_inv_depth(
            (alpha, values[INV_DEPTH_CHANNEL], values[MEDIAN_CHANNEL]), self.config.median_share
        )
        return self._stereo.ncc_loss(step, self._scale(step), photo, x, y, nearness, normals, alpha.detach() > 0.5)

    def apply_gradients(self, batch: Batch) -> None:
        if self._pulls is not None:
            pulls = batch.comm.all_gather(self._pulls, len(batch.steps), like=self.densify_stats.new_empty(RECORD))
            with batch.comm.sharing_oom():
                for turn, (step, pull) in enumerate(zip(batch.steps, pulls, strict=True)):
                    self._follow(step, pull, own=turn % batch.comm.size == batch.comm.rank)
        self._densify(batch.steps[-1], batch.comm)

    def _follow(self, step: Step, pull: Tensor, own: bool) -> None:
        """One step of Adam for each photo, as in a lone step, so that one recipe suits any batch."""
        camera, table = self.data.photos.views[step.view].camera.scaled(self._scale(step)), self.model.table
        pose = table.new_tensor(camera.pose) if step.poses is None else step.poses[step.view]
        lens, degree, splats = self.model.lens(camera), self.config.degree(self._detail(step)), pulled_splats(pull)
        d_pose = adam_step_splats(table, pose if own else pose.detach(), lens, degree, self._update(step), splats, pull)
        if d_pose is not None:
            (pose[:3] * d_pose).sum().backward()
        if self._growing:
            self.densify_stats.index_add_(0, splats, pulled_usage(pull))

    @torch.no_grad()
    def _densify(self, step: Step, comm: Communicator) -> None:
        """If a round is due. Unlike processors round differently, so here the ranks also become equal again."""
        config, densify_state, due = self.config, self.densify_state, self._rounds_due(step)
        if due <= densify_state.rounds or step.number - densify_state.last_step < _FEWEST_STEPS_IN_A_ROUND:
            return
        target = self._target(step, (due / config.growth_rounds) ** config.growth_power, comm)
        views = len(self.data.photos)
        whole_pass = (step.number + 1) // views > -(-(densify_state.last_step + 1) // views)
        comm.broadcast(self.model.table)
        with comm.sharing_oom():
            plan = plan_densify(self.model.table, self.densify_stats, target, whole_pass)
            table = regrow(self.model.table, plan, config.fading)
        self.model.table = table.requires_grad_()
        densify_state.count, densify_state.rounds, densify_state.last_step = plan.count, due, step.number
        with comm.sharing_oom():
            for which in range(2):  # one at a time, for the sake of memory
                self.moments[which] = select_splats(self.moments[which], plan.parents)
            self.densify_stats = self.densify_stats.new_zeros(len(plan.parents), DENSIFY_STATS)
        comm.broadcast(table, *self.moments)

    def _rounds_due(self, step: Step) -> int:
        rounds = self.config.growth_rounds
        return min(rounds, int(step.fraction / self.config.growth_until * rounds))

    def _target(self, step: Step, grown: float, comm: Communicator) -> int:
        """The number of splats that is that share of the way to the cap."""
        wanted, ceiling = self.config.cap(self.data, step.expected_steps), comm.min_scalar(self._ceiling)
        if ceiling < wanted and not self._ceiling_told:
            progress.note(f"The free memory limits this run to {ceiling:,} splats. --max-splats overrides that.")
            self._ceiling_told = True
        first = self.densify_state.first_count
        return min(int(first + (min(wanted, ceiling) - first) * grown), ceiling)

    def recover_from_oom(self, comm: Communicator) -> str:
        """The moments go first: that leaves room to work in, and Adam has them back within a few steps."""
        if self.densify_state.count <= MIN_SPLATS:
            raise MemoryError
        self.data.photos.release()
        self._pulls, self.moments = None, []
        self._ceiling = self.densify_state.count = max(MIN_SPLATS, int(_AFTER_SHORTAGE * self.densify_state.count))
        self._ceiling_told = True
        comm.broadcast(self.model.table)  # the rank that ran out may have missed some of Adam's steps
        self.model.table = prune_to(self.model.table, self._ceiling)
        self._forget_gradients()
        return f"Going on with at most {self._ceiling:,} splats."
