"""The one training loop, for every method."""

from dataclasses import dataclass
from functools import lru_cache
from time import perf_counter
from typing import NoReturn

import numpy as np
import torch

from nvs import progress
from nvs.errors import NvsError
from nvs.models.learning import Learner, Step, StepLoss
from nvs.project.runs import Run, views_to_train_on
from nvs.training.adjustment import Adjustment
from nvs.training.budget import Budget
from nvs.training.checkpoints import Spent, is_sound, save_checkpoint, save_finished
from nvs.training.interrupts import deferred_interrupts
from nvs.training.journal import Journal

CHECKPOINT_SECONDS = 60.0


@dataclass(frozen=True)
class Outcome:
    spent: Spent
    psnr: float | None  # on the latest training photos
    finished: bool


def train_run(run: Run, learner: Learner, adjustment: Adjustment, spent: Spent) -> Outcome:
    """Spend what is left of the run's budget, or stop at Ctrl-C. Either way the run is saved."""
    budget = Budget(run.config.steps, run.config.seconds)
    views = len(views_to_train_on(run.project, run.config.held_out))
    with deferred_interrupts() as interrupt, progress.task("Training") as task:
        journal = Journal(run.log_path, budget, spent, task)
        began, saved_at = perf_counter() - spent.seconds, spent.seconds
        while (fraction := budget.fraction(spent.steps, spent.seconds)) < 1 and not (
            interrupt.is_set() or journal.broken
        ):
            step = adjustment.applied_to(plan_step(run.config.seed, spent.steps, fraction, views))
            journal.add(take_step(learner, step))
            adjustment.advance(step)
            spent = Spent(spent.steps + 1, perf_counter() - began)
            checkpoint_due = spent.seconds - saved_at > CHECKPOINT_SECONDS
            if journal.due or checkpoint_due:
                journal.report(spent, learner.summary())
            if checkpoint_due and journal.last_was_good and is_sound(learner.model):
                save_checkpoint(run, learner, adjustment, spent)
                journal.save()
                saved_at = perf_counter() - began
        journal.report(spent, learner.summary())
        if journal.broken or not is_sound(learner.model):
            _give_up(run, learner, adjustment, spent, journal)
        if fraction < 1:
            save_checkpoint(run, learner, adjustment, spent)
        else:
            save_finished(run, learner.model, adjustment)
        journal.save()
    return Outcome(spent, journal.psnr, finished=fraction == 1)


def _give_up(run: Run, learner: Learner, adjustment: Adjustment, spent: Spent, journal: Journal) -> NoReturn:
    """Bad steps changed nothing, but the model may be their cause. A checkpoint is known to be good, so it stays."""
    if not run.has_model and is_sound(learner.model):
        save_checkpoint(run, learner, adjustment, spent)
    journal.save()
    kept = f"The last good model is kept in {run.model_path}. " if run.has_model else ""
    raise NvsError(
        f"Training broke down near step {spent.steps:,}: the model or its loss is no longer a number. "
        f"{kept}Train again with another --seed."
    )


def plan_step(seed: int, number: int, fraction: float, views: int) -> Step:
    """Each pass over the views has an order of its own. Nothing random is carried from one step to the next."""
    view = _order(seed, number // views, views)[number % views]
    return Step(number, fraction, view, np.random.default_rng([seed, 0, number]))


def take_step(learner: Learner, step: Step) -> StepLoss:
    loss = learner.loss(step)
    # A loss that is not finite makes every gradient NaN, and optimisers drop those: the step is skipped without a wait.
    # Giving `backward` that factor as an argument would make torch import sympy, which takes a third of a second.
    (loss.total * torch.rsub(loss.total.detach(), 1, alpha=0)).backward()
    learner.advance(step)
    return loss


@lru_cache(maxsize=1)
def _order(seed: int, lap: int, views: int) -> list[int]:
    return np.random.default_rng([seed, 1, lap]).permutation(views).tolist()
