"""The one training loop, for every method and any number of ranks."""

from contextlib import suppress
from dataclasses import dataclass
from time import perf_counter
from typing import NoReturn

from nvs import progress
from nvs.errors import NvsError, is_out_of_memory
from nvs.models.learning import Batch, Learner, StepLoss
from nvs.models.team import Team, TeamBroken
from nvs.project.runs import Run, views_to_train_on
from nvs.training.adjustment import Adjustment
from nvs.training.budget import Budget
from nvs.training.checkpoints import Spent, is_sound, rescue, save_checkpoint, save_finished
from nvs.training.interrupts import deferred_interrupts
from nvs.training.journal import Journal
from nvs.training.steps import plan_batch, take_steps

CHECKPOINT_SECONDS = 60.0


@dataclass(frozen=True)
class Outcome:
    spent: Spent
    psnr: float | None  # on the latest training photos
    finished: bool


def batch_size(run: Run, team: Team) -> int:
    return run.config.batch or team.size


def train_run(run: Run, learner: Learner, adjustment: Adjustment, spent: Spent, team: Team) -> Outcome:
    """Spend what is left of the run's budget, or stop at Ctrl-C. Either way the run is saved."""
    budget = Budget(run.config.steps, run.config.seconds)
    views = len(views_to_train_on(run.project, run.config.held_out))
    with deferred_interrupts() as interrupt, progress.task("Training") as task:
        journal = Journal(run.log_path, budget, spent, task)
        try:
            team.wait()  # the clock starts when all ranks are ready
            stopping = broken = 0.0
            began, saved_at = perf_counter() - spent.seconds, spent.seconds
            while (fraction := budget.fraction(spent.steps, spent.seconds)) < 1 and not (stopping or broken):
                size = budget.steps_within(spent.steps, batch_size(run, team))
                batch = adjustment.applied_to(plan_batch(run.config.seed, spent.steps, fraction, views, size, team))
                if (losses := _attempt(learner, adjustment, batch)) is None:
                    adjustment.forget()
                    progress.note(f"Memory ran out. {learner.make_room(team)}")
                    continue
                journal.add(losses)
                spent = Spent(spent.steps + size, perf_counter() - began)
                checkpoint_due = team.leads and spent.seconds - saved_at > CHECKPOINT_SECONDS
                if journal.due or checkpoint_due:
                    journal.report(spent, learner.summary())
                if checkpoint_due and journal.last_was_good and is_sound(learner.model):
                    save_checkpoint(run, learner, adjustment, spent)
                    journal.save()
                    saved_at = perf_counter() - began
                own = spent.seconds if team.leads else 0, interrupt.is_set(), journal.broken
                spent.seconds, stopping, broken = team.totals(*own)
        except NvsError as error:  # a lost rank, or a lost photo
            rescue(run, learner, adjustment, spent, journal.save, team)
            if isinstance(error, TeamBroken):
                raise TeamBroken(f"{error} The run has a good checkpoint: go on with `nvs train --resume`.") from error
            raise
        journal.report(spent, learner.summary())
        if broken or journal.broken or not is_sound(learner.model):
            _give_up(run, learner, adjustment, spent, journal, team)
        if team.leads:
            if fraction < 1:
                save_checkpoint(run, learner, adjustment, spent)
            else:
                save_finished(run, learner.model, adjustment)
            journal.save()
        with suppress(TeamBroken):  # the work is safe by now
            team.wait()
    return Outcome(spent, journal.psnr, finished=fraction == 1)


def _attempt(learner: Learner, adjustment: Adjustment, batch: Batch) -> list[StepLoss] | None:
    """None if memory ran out. Returning frees the tensors that the error's traceback holds."""
    try:
        losses = take_steps(learner, batch)
        adjustment.advance(batch)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return None
    return losses


def _give_up(
    run: Run, learner: Learner, adjustment: Adjustment, spent: Spent, journal: Journal, team: Team
) -> NoReturn:
    """Bad steps changed nothing, but the model may be their cause. A checkpoint is known to be good, so it stays."""
    if team.leads:
        if not run.has_model and is_sound(learner.model):
            save_checkpoint(run, learner, adjustment, spent)
        journal.save()
    kept = f"The last good model is kept in {run.model_path}. " if run.has_model else ""
    raise NvsError(
        f"Training broke down near step {spent.steps:,}: the model or its loss is no longer a number. "
        f"{kept}Train again with another --seed."
    )
