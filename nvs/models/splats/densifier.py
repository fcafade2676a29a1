"""`Densifier` schedules and runs the rounds of densification, within the memory. densify.py says what a round does."""

from dataclasses import astuple, dataclass

import torch
from torch import Tensor

from nvs import progress
from nvs.distributed import Communicator
from nvs.kernels.ops.selection import select_splats
from nvs.kernels.splat_layout import BLOCK, DENSIFY_STATS, OPACITY_LOGIT
from nvs.models.method import Step, TrainingSet
from nvs.models.splats.clearance import clear_spheres
from nvs.models.splats.config import MIN_SPLATS, SplatConfig
from nvs.models.splats.densify import densify, plan_densify, prune_to
from nvs.models.splats.depth_prior import DepthPrior
from nvs.models.splats.model import PADDING_LOGIT, SplatModel

_MIN_STEPS_PER_ROUND = 10
_KEPT_AFTER_OOM = 0.8  # the share of the splats that stays when memory has run out


@dataclass
class DensifyState:
    initial_count: int
    count: int
    rounds: int = 0
    last_step: int = 0
    warm_start: bool = False  # whether the run began from a finished model, which needs no coarse-to-fine phase


@dataclass
class Densifier:
    config: SplatConfig
    data: TrainingSet
    model: SplatModel
    prior: DepthPrior | None
    memory_cap: int  # the number of splats that there is room for
    _cap_noted: bool = False

    def start(self, warm_start: bool) -> None:
        count = int((self.model.table[:, OPACITY_LOGIT] != PADDING_LOGIT).sum())
        self.state = DensifyState(count, count, warm_start=warm_start)
        self._reset_stats()

    def load(self, tensors: dict[str, Tensor]) -> None:
        self.state, self.stats = DensifyState(*tensors["densify_state"].tolist()), tensors["densify_stats"]

    def tensors(self) -> dict[str, Tensor]:
        return {"densify_stats": self.stats, "densify_state": torch.tensor(astuple(self.state), device="cpu")}

    def _reset_stats(self) -> None:
        """Each step adds to these statistics, from which the next round chooses."""
        self.stats = self.model.table.new_zeros(len(self.model.table) * BLOCK, DENSIFY_STATS)

    @property
    def has_rounds_left(self) -> bool:
        return self.state.rounds < self.config.densify_rounds

    def skip_to(self, step: Step) -> None:
        """Count the rounds before this step as done."""
        self.state.rounds, self.state.last_step = self._rounds_due(step), step.number

    def is_due(self, step: Step) -> bool:
        return self._rounds_due(step) > self.state.rounds and step.number - self.state.last_step >= _MIN_STEPS_PER_ROUND

    @torch.no_grad()
    def run_round(self, step: Step, comm: Communicator, moments: list[Tensor]) -> None:
        """Replace the model's splats, and Adam's `moments` in their list.

        Different processors round differently, so each round also makes the ranks equal again.
        """
        config, state, due, views = self.config, self.state, self._rounds_due(step), len(self.data.photos)
        target = self._target_count(step, (due / config.densify_rounds) ** config.densify_exponent, comm)
        whole_epoch = (step.number + 1) // views > -(-(state.last_step + 1) // views)
        comm.broadcast(self.model.table)
        with comm.sharing_oom():
            sky = None if self.model.sky is None else self.model.sky.maintain(self.model.table)
            if self.prior is not None and self.data.has_poses:
                clear_spheres(self.model.table, self.prior.spheres, config.clearance)
            plan = plan_densify(self.model.table, self.stats, target, whole_epoch, config.relocated_share(step), sky)
            decay: Tensor | float = config.opacity_factor(step, views)
            if sky is not None:  # No gradient would restore the parts of the dome that no photo shows.
                decay = torch.where(sky[plan.parents], 1.0, decay).view(-1, BLOCK)
            table = densify(self.model.table, plan, decay)
        self.model.table = table.requires_grad_()
        state.count, state.rounds, state.last_step = plan.count, due, step.number
        with comm.sharing_oom():
            for which in range(2):  # one at a time, for the sake of memory
                moments[which] = select_splats(moments[which], plan.parents)
            self.stats = self.stats.new_zeros(len(plan.parents), DENSIFY_STATS)
        comm.broadcast(table, *moments)

    def _rounds_due(self, step: Step) -> int:
        rounds = self.config.densify_rounds
        return min(rounds, int(step.fraction / self.config.densify_until * rounds))

    def _steps_at_present_pace(self, step: Step) -> float:
        """Return how many steps the budget would hold if all took as long as those since the last round.

        The cap follows from this and not from the steps so far, most of which were quick because the model was small.
        """
        if not step.is_timed:
            return step.expected_steps
        spent = step.fraction - self.state.rounds / self.config.densify_rounds * self.config.densify_until
        return (step.number - self.state.last_step) / spent

    def _target_count(self, step: Step, share: float, comm: Communicator) -> int:
        """Return the number of splats that is that `share` of the way to the cap."""
        cap = self.config.cap(self.data, step.expected_steps, step.is_timed, self._steps_at_present_pace(step))
        initial, count = self.state.initial_count, self.state.count
        if self.state.warm_start and not self.config.max_splats:  # The splats of a longer run are already paid for.
            cap = max(cap, initial)
        memory_cap = comm.min_scalar(self.memory_cap)
        if memory_cap < cap and not self._cap_noted:
            progress.note(f"The free memory limits this run to {memory_cap:,} splats. --max-splats overrides that.")
            self._cap_noted = True
        target = int(initial + (min(cap, memory_cap) - initial) * share)
        # A spell of slow steps must not undo the growth so far.
        return min(max(target, count) if count > initial else target, memory_cap)

    def lower_cap(self, comm: Communicator) -> None:
        """Prune the splats after memory has run out, and stay below what is left from then on."""
        self.memory_cap = self.state.count = max(MIN_SPLATS, int(_KEPT_AFTER_OOM * self.state.count))
        self._cap_noted = True
        comm.broadcast(self.model.table)  # the rank that ran out may have missed some of Adam's steps
        self.model.table = prune_to(self.model.table, self.memory_cap)
        self._reset_stats()
