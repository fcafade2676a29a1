"""The training loop, which serves every method, pretraining too, and any number of ranks."""

from collections import deque
from collections.abc import Callable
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
from nvs.models.base import Model
from nvs.models.method import Batch, Step, StepLoss, Trainer
from nvs.project.photos import PREFETCH_DEPTH
from nvs.project.runs import BaseRun
from nvs.training.budget import Budget
from nvs.training.checkpoints import Checkpointer, SaveFailed, is_finite, save_checkpoint
from nvs.training.interrupts import deferred_interrupts
from nvs.training.logger import TrainLogger
from nvs.training.photo_errors import PoorFit
from nvs.training.state import TrainingState

CHECKPOINT_SECONDS = 60.0
_MAX_QUEUED_BATCHES = 8

Callback = Callable[[Model], None]  # called between batches, when the model is whole and no kernel is running


class Diverged(NvsError):
    """The model or its loss is no longer finite. The run keeps its last good checkpoint, if it has one."""


@dataclass(frozen=True)
class LoopResult:
    method: str
    device: str
    finished: bool  # false after Ctrl-C: the model can be used, and the run resumed
    steps: int
    seconds: float  # in the training loop, over all sessions
    training_psnr: float | None  # on the latest training photos
    counts: dict[str, int]  # such as splats
    ranks: int  # processes, in this session
    batch: int


class _QueueLimit:
    """This keeps the host only a few batches ahead of a GPU, so that the clock and Ctrl-C follow the work that is done.

    It waits only for an old batch, so the GPU always has the later ones to work on.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._ends: deque[torch.cuda.Event] = deque()

    def add_batch(self) -> None:
        if self._device.type == "cuda":
            self._ends.append(torch.cuda.current_stream(self._device).record_event())
            if len(self._ends) > _MAX_QUEUED_BATCHES:
                self._ends.popleft().synchronize()


def train_run(
    run: BaseRun, state: TrainingState, comm: Communicator, callback: Callback | None = None
) -> tuple[LoopResult, list[PoorFit]]:
    """Spend what is left of the run's budget, or stop at Ctrl-C. Either way the run is saved.

    Also return the photos that a finished run fits far worse than the rest.
    """
    config, budget, trainer, elapsed = run.config, Budget.of(run), state.trainer, state.elapsed
    views, batch_size = state.views, config.batch or comm.size
    with deferred_interrupts() as interrupt, progress.task("Training") as task:
        logger = TrainLogger(run.log_path, budget, elapsed, task)
        checkpointer, queue = Checkpointer(run, state, logger.save), _QueueLimit(trainer.model.device)
        try:
            comm.barrier()  # the clock starts when all ranks are ready
            stopping = diverged = 0.0
            began = perf_counter() - elapsed.seconds
            while (fraction := budget.fraction(elapsed)) < 1 and not (stopping or diverged):
                size = batch_size if budget.steps is None else min(batch_size, budget.steps - elapsed.steps)
                batch = plan_batch(
                    config.seed, elapsed.steps, fraction, views, size, comm, is_timed=config.steps is None
                )
                if (losses := _try_batch(state, batch, callback)) is None:
                    state.zero_grad()
                    progress.note(f"Memory ran out. {trainer.recover_from_oom(comm)}")
                    continue
                logger.add(losses)
                queue.add_batch()
                elapsed.steps, elapsed.seconds = elapsed.steps + size, perf_counter() - began
                checkpoint_due = comm.is_main and elapsed.seconds - checkpointer.tried_at > CHECKPOINT_SECONDS
                if logger.due or checkpoint_due:
                    logger.report(trainer.summary())
                if checkpoint_due and not logger.skipped_in_a_row and checkpointer.save_periodic():
                    checkpointer.tried_at = perf_counter() - began
                local = elapsed.seconds if comm.is_main else 0, interrupt.is_set(), logger.diverged
                elapsed.seconds, stopping, diverged = comm.sum_scalars(*local)
            logger.report(trainer.summary())
        except (NvsError, OSError) as error:  # a lost rank, a lost photo, or a caller's reporter that cannot write
            checkpointer.save_after_failure(comm.is_main)
            if isinstance(error, RankLost):
                raise RankLost(f"{error} The run has a good checkpoint: go on with `{run.resume_command}`.") from error
            raise
        finally:
            checkpointer.finish_writing()
        if diverged or logger.diverged or not is_finite(trainer.model):
            _stop_diverged(run, state, logger, comm)
        finished, poor_fits = fraction == 1, []
        if comm.is_main:
            checkpointer.save_final(finished, interrupt)
            logger.save()
        with suppress(RankLost):  # the run is saved by now; this exchange also keeps the other ranks until it is
            poor_fits = state.poor_fits(comm)
    result = LoopResult(
        method=config.method,
        device=str(trainer.model.device),
        finished=finished,
        steps=elapsed.steps,
        seconds=elapsed.seconds,
        training_psnr=logger.psnr,
        counts=trainer.summary(),
        ranks=comm.size,
        batch=batch_size,
    )
    return result, poor_fits if finished else []


def plan_step(seed: int, number: int, fraction: float, views: int) -> Step:
    """A step's view and random numbers follow from the seed and its number alone, so that resuming is exact."""
    return Step(number, fraction, _view(seed, number, views), np.random.default_rng([seed, 0, number]))


def plan_batch(
    seed: int,
    first: int,
    fraction: float,
    views: int,
    size: int = 1,
    comm: Communicator = SINGLE_PROCESS,
    *,
    is_timed: bool = False,
) -> Batch:
    """Plan `size` steps, from the number `first` on."""
    numbers = range(first, first + size)
    local = numbers[comm.rank :: comm.size][:PREFETCH_DEPTH]
    upcoming = [number + PREFETCH_DEPTH // len(local) * size for number in local]
    steps = [replace(plan_step(seed, number, fraction, views), is_timed=is_timed) for number in numbers]
    return Batch(steps, comm, [(number, _view(seed, number, views)) for number in upcoming])


def take_steps(trainer: Trainer, batch: Batch) -> list[StepLoss]:
    """Train on a batch, and return the losses of this rank's steps."""
    with batch.comm.sharing_oom():
        trainer.prepare(batch)
        losses = [trainer.loss(step).backward() for step in batch.local_steps]
    trainer.apply_gradients(batch)
    return losses


def _view(seed: int, number: int, views: int) -> int:
    return _epoch_order(seed, number // views, views)[number % views]


@lru_cache(maxsize=4)
def _epoch_order(seed: int, epoch: int, views: int) -> list[int]:
    return np.random.default_rng([seed, 1, epoch]).permutation(views).tolist()


def _try_batch(state: TrainingState, batch: Batch, callback: Callback | None) -> list[StepLoss] | None:
    """Return None if memory ran out. Returning frees the tensors that the error's traceback holds."""
    try:
        losses = take_steps(state.trainer, state.attach_to(batch))
        if callback is not None:
            callback(state.trainer.model)
        state.finish_batch(batch, losses)
    except Exception as error:
        if isinstance(error, RankLost) or not is_out_of_memory(error):
            raise
        return None
    return losses


def _stop_diverged(run: BaseRun, state: TrainingState, logger: TrainLogger, comm: Communicator) -> NoReturn:
    """The skipped steps changed nothing, but the model may be their cause, so an earlier checkpoint is not replaced."""
    if comm.is_main:
        with suppress(SaveFailed):
            if not run.has_model and is_finite(state.trainer.model):
                save_checkpoint(run, state)
        logger.save()
    kept = f"The last good model is kept in {run.model_path}. " if run.has_model else ""
    raise Diverged(
        f"Training broke down near step {state.elapsed.steps:,}: the model or its loss is no longer a number. "
        f"{kept}Train again with another --seed, or with milder values if you used --set."
    )
