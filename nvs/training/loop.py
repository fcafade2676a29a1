"""What each step of a run is to do, and taking a batch of them.

The one training loop, for every method and any number of ranks.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from time import perf_counter
from typing import NoReturn

import numpy as np
import torch

from nvs import progress
from nvs.distributed import SINGLE_PROCESS, Communicator, RankLost
from nvs.errors import NvsError, is_out_of_memory
from nvs.models.method import Batch, Step, StepLoss, Trainer
from nvs.project.photos import PREFETCH_DEPTH
from nvs.project.runs import Run, views_to_train_on
from nvs.training.budget import Budget
from nvs.training.checkpoints import SaveFailed, Spent, TrainingState, is_sound, rescue, save_checkpoint
from nvs.training.final_save import save_at_the_end
from nvs.training.interrupts import deferred_interrupts
from nvs.training.logger import TrainLogger
from nvs.training.photo_errors import PoorFit


def plan_step(seed: int, number: int, fraction: float, views: int) -> Step:
    """Each pass over the views has an order of its own. Nothing random is carried from one step to the next."""
    return Step(number, fraction, _view(seed, number, views), np.random.default_rng([seed, 0, number]))


def plan_batch(
    seed: int, first: int, fraction: float, views: int, size: int = 1, comm: Communicator = SINGLE_PROCESS
) -> Batch:
    """`size` steps, from the number `first` on."""
    numbers = range(first, first + size)
    local_steps = numbers[comm.rank :: comm.size][:PREFETCH_DEPTH]
    upcoming = [number + PREFETCH_DEPTH // len(local_steps) * size for number in local_steps]
    steps = [plan_step(seed, number, fraction, views) for number in numbers]
    return Batch(steps, comm, [(number, _view(seed, number, views)) for number in upcoming])


def take_steps(trainer: Trainer, batch: Batch) -> list[StepLoss]:
    """Returns the losses of this rank's."""
    with batch.comm.sharing_oom():
        trainer.prepare(batch)
        losses = [_with_gradients(trainer.loss(step)) for step in batch.local_steps]
    trainer.apply_gradients(batch)
    return losses


def _with_gradients(loss: StepLoss) -> StepLoss:
    # A loss that is not finite makes every gradient NaN, and optimisers drop those: the step is skipped without a wait.
    # Giving `backward` that factor as an argument would make torch import sympy, which takes a third of a second.
    (loss.total * torch.rsub(loss.total.detach(), 1, alpha=0)).backward()
    return replace(loss, total=loss.total.detach())  # the graph holds a step's largest tensors


def _view(seed: int, number: int, views: int) -> int:
    return _order(seed, number // views, views)[number % views]


@lru_cache(maxsize=4)
def _order(seed: int, lap: int, views: int) -> list[int]:
    return np.random.default_rng([seed, 1, lap]).permutation(views).tolist()


CHECKPOINT_SECONDS = 60.0


@dataclass(frozen=True)
class Outcome:
    spent: Spent
    psnr: float | None  # on the latest training photos
    finished: bool
    poor_fits: list[PoorFit]  # only a finished run has any


def batch_size(run: Run, comm: Communicator) -> int:
    return run.config.batch or comm.size


def train_run(run: Run, state: TrainingState, comm: Communicator) -> Outcome:
    """Spend what is left of the run's budget, or stop at Ctrl-C. Either way the run is saved."""
    budget, trainer = Budget(run.config.steps, run.config.seconds), state.trainer
    views = len(views_to_train_on(run.project, run.config.held_out))
    with deferred_interrupts() as interrupt, progress.task("Training") as task:
        logger = TrainLogger(run.log_path, budget, state.spent, task)
        checkpoints = _Checkpoints(run, state, logger)
        try:
            comm.wait()  # the clock starts when all ranks are ready
            stopping = broken = 0.0
            spent = state.spent
            began = perf_counter() - spent.seconds
            while (fraction := budget.fraction(spent.steps, spent.seconds)) < 1 and not (stopping or broken):
                size = budget.steps_within(spent.steps, batch_size(run, comm))
                batch = plan_batch(run.config.seed, spent.steps, fraction, views, size, comm)
                if (losses := _attempt(state, state.camera_optimizer.applied_to(batch))) is None:
                    state.camera_optimizer.forget()
                    progress.note(f"Memory ran out. {trainer.recover_from_oom(comm)}")
                    continue
                logger.add(losses)
                state.photo_errors.add(batch, losses)
                spent.steps, spent.seconds = spent.steps + size, perf_counter() - began
                checkpoint_due = comm.is_main and checkpoints.due
                if logger.due or checkpoint_due:
                    logger.report(spent, trainer.summary())
                if checkpoint_due and logger.last_was_good and checkpoints.attempt():
                    checkpoints.tried_at = perf_counter() - began
                own = spent.seconds if comm.is_main else 0, interrupt.is_set(), logger.broken
                spent.seconds, stopping, broken = comm.sum_scalars(*own)
            logger.report(spent, trainer.summary())
        except (NvsError, OSError) as error:  # a lost rank, a lost photo, or a caller's reporter that cannot write
            rescue(run, state, logger.save, comm)
            if isinstance(error, RankLost):
                raise RankLost(f"{error} The run has a good checkpoint: go on with `nvs train --resume`.") from error
            raise
        if broken or logger.broken or not is_sound(trainer.model):
            _give_up(run, state, logger, comm)
        finished, poor_fits = fraction == 1, []
        if comm.is_main:
            save_at_the_end(run, state, finished, spent.seconds - checkpoints.saved_at, interrupt)
            logger.save()
        with suppress(RankLost):  # the work is safe by now; this also keeps the other ranks until it is
            poor_fits = state.photo_errors.poor_fits(comm)
    return Outcome(spent, logger.psnr, finished, poor_fits if finished else [])


class _Checkpoints:
    """Periodic saves. One that fails does not stop training, since there may be room again by the next."""

    def __init__(self, run: Run, state: TrainingState, logger: TrainLogger) -> None:
        self._run, self._state, self._journal = run, state, logger
        self.tried_at = self.saved_at = state.spent.seconds  # of the budget
        self._failing = False

    @property
    def due(self) -> bool:
        return self._state.spent.seconds - self.tried_at > CHECKPOINT_SECONDS

    def attempt(self) -> bool:
        """False if the model has a NaN in it, and so was not offered to the disk."""
        try:
            if not is_sound(self._state.trainer.model):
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
        losses = take_steps(state.trainer, batch)
        state.camera_optimizer.advance(batch)
    except Exception as error:
        if isinstance(error, RankLost) or not is_out_of_memory(error):
            raise
        return None
    return losses


def _give_up(run: Run, state: TrainingState, logger: TrainLogger, comm: Communicator) -> NoReturn:
    """Bad steps changed nothing, but the model may be their cause. A checkpoint is known to be good, so it stays."""
    if comm.is_main:
        with suppress(SaveFailed):
            if not run.has_model and is_sound(state.trainer.model):
                save_checkpoint(run, state)
        logger.save()
    kept = f"The last good model is kept in {run.model_path}. " if run.has_model else ""
    raise NvsError(
        f"Training broke down near step {state.spent.steps:,}: the model or its loss is no longer a number. "
        f"{kept}Train again with another --seed."
    )
