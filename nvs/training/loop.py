"""The one training loop, for every method and any number of ranks."""

from contextlib import suppress
from dataclasses import dataclass
from time import perf_counter
from typing import NoReturn

from nvs import progress
from nvs.errors import NvsError, is_out_of_memory
from nvs.models.learning import Batch, StepLoss
from nvs.models.team import Team, TeamBroken
from nvs.project.runs import Run, views_to_train_on
from nvs.training.budget import Budget
from nvs.training.checkpoints import SaveFailed, Spent, TrainingState, is_sound, rescue, save_checkpoint
from nvs.training.final_save import save_at_the_end
from nvs.training.interrupts import deferred_interrupts
from nvs.training.journal import Journal
from nvs.training.photo_errors import PoorFit
from nvs.training.steps import plan_batch, take_steps

CHECKPOINT_SECONDS = 60.0


@dataclass(frozen=True)
class Outcome:
    spent: Spent
    psnr: float | None  # on the latest training photos
    finished: bool
    poor_fits: list[PoorFit]  # only a finished run has any


def batch_size(run: Run, team: Team) -> int:
    return run.config.batch or team.size


def train_run(run: Run, state: TrainingState, team: Team) -> Outcome:
    """Spend what is left of the run's budget, or stop at Ctrl-C. Either way the run is saved."""
    budget, learner = Budget(run.config.steps, run.config.seconds), state.learner
    views = len(views_to_train_on(run.project, run.config.held_out))
    with deferred_interrupts() as interrupt, progress.task("Training") as task:
        journal = Journal(run.log_path, budget, state.spent, task)
        checkpoints = _Checkpoints(run, state, journal)
        try:
            team.wait()  # the clock starts when all ranks are ready
            stopping = broken = 0.0
            spent = state.spent
            began = perf_counter() - spent.seconds
            while (fraction := budget.fraction(spent.steps, spent.seconds)) < 1 and not (stopping or broken):
                size = budget.steps_within(spent.steps, batch_size(run, team))
                batch = plan_batch(run.config.seed, spent.steps, fraction, views, size, team)
                if (losses := _attempt(state, state.adjustment.applied_to(batch))) is None:
                    state.adjustment.forget()
                    progress.note(f"Memory ran out. {learner.make_room(team)}")
                    continue
                journal.add(losses)
                state.photo_errors.add(batch, losses)
                spent.steps, spent.seconds = spent.steps + size, perf_counter() - began
                checkpoint_due = team.leads and checkpoints.due
                if journal.due or checkpoint_due:
                    journal.report(spent, learner.summary())
                if checkpoint_due and journal.last_was_good and checkpoints.attempt():
                    checkpoints.tried_at = perf_counter() - began
                own = spent.seconds if team.leads else 0, interrupt.is_set(), journal.broken
                spent.seconds, stopping, broken = team.totals(*own)
            journal.report(spent, learner.summary())
        except (NvsError, OSError) as error:  # a lost rank, a lost photo, or a caller's reporter that cannot write
            rescue(run, state, journal.save, team)
            if isinstance(error, TeamBroken):
                raise TeamBroken(f"{error} The run has a good checkpoint: go on with `nvs train --resume`.") from error
            raise
        if broken or journal.broken or not is_sound(learner.model):
            _give_up(run, state, journal, team)
        finished, poor_fits = fraction == 1, []
        if team.leads:
            save_at_the_end(run, state, finished, spent.seconds - checkpoints.saved_at, interrupt)
            journal.save()
        with suppress(TeamBroken):  # the work is safe by now; this also keeps the other ranks until it is
            poor_fits = state.photo_errors.poor_fits(team)
    return Outcome(spent, journal.psnr, finished, poor_fits if finished else [])


class _Checkpoints:
    """Periodic saves. One that fails does not stop training, since there may be room again by the next."""

    def __init__(self, run: Run, state: TrainingState, journal: Journal) -> None:
        self._run, self._state, self._journal = run, state, journal
        self.tried_at = self.saved_at = state.spent.seconds  # of the budget
        self._failing = False

    @property
    def due(self) -> bool:
        return self._state.spent.seconds - self.tried_at > CHECKPOINT_SECONDS

    def attempt(self) -> bool:
        """False if the model has a NaN in it, and so was not offered to the disk."""
        try:
            if not is_sound(self._state.learner.model):
                return False
            save_checkpoint(self._run, self._state)
        except Exception as error:
            if not (isinstance(error, SaveFailed) or is_out_of_memory(error)):
                raise
            if not self._failing:
                cause = error if isinstance(error, SaveFailed) else "Memory is too short for a checkpoint."
                progress.note(f"{cause} Training goes on without this checkpoint. Put that right before it ends.")
            self._failing = True
        else:
            self._journal.save()
            self.saved_at, self._failing = self._state.spent.seconds, False
        return True


def _attempt(state: TrainingState, batch: Batch) -> list[StepLoss] | None:
    """None if memory ran out. Returning frees the tensors that the error's traceback holds."""
    try:
        losses = take_steps(state.learner, batch)
        state.adjustment.advance(batch)
    except Exception as error:
        if isinstance(error, TeamBroken) or not is_out_of_memory(error):
            raise
        return None
    return losses


def _give_up(run: Run, state: TrainingState, journal: Journal, team: Team) -> NoReturn:
    """Bad steps changed nothing, but the model may be their cause. A checkpoint is known to be good, so it stays."""
    if team.leads:
        with suppress(SaveFailed):
            if not run.has_model and is_sound(state.learner.model):
                save_checkpoint(run, state)
        journal.save()
    kept = f"The last good model is kept in {run.model_path}. " if run.has_model else ""
    raise NvsError(
        f"Training broke down near step {state.spent.steps:,}: the model or its loss is no longer a number. "
        f"{kept}Train again with another --seed."
    )
