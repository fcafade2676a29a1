"""The save that ends a sitting. After it the model in memory is gone, so a full disk must not be the end of it."""

import shutil
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from time import monotonic

from nvs import progress
from nvs.errors import NvsError, translate_oom
from nvs.project.runs import Run
from nvs.training.budget import Budget
from nvs.training.checkpoints import SaveFailed, TrainingState, save_checkpoint, save_model_alone

_RETRY_SECONDS = 2.0
_PATIENCE = 10  # the wait for room lasts this many times as long as the unsaved training took
_MAX_WAIT = 3600.0  # seconds
_SLACK = 2**16  # bytes, for a file's header and its last block


def save_at_the_end(
    run: Run, state: TrainingState, finished: bool, unsaved_seconds: float, interrupt: threading.Event
) -> None:
    """Save in the run's folder; failing that, in a temporary folder; failing that, wait for room.

    Raises NvsError unless the run's own folder has the result. Setting `interrupt` ends the wait.
    """
    if (failure := _save_in_place(run, state, finished)) is None:
        return
    if (spare := _save_elsewhere(run, state, finished)) is not None:
        raise NvsError(
            f"{failure} No training is lost: it is saved in {spare} instead. "
            f"Make room, then move the files in that folder to {run.folder}."
        )
    wait = min(_PATIENCE * unsaved_seconds, _MAX_WAIT)
    deadline = monotonic() + wait
    interrupt.clear()
    progress.note(
        f"{failure} Make room now: nvs keeps the model in memory, and tries again for "
        f"{Budget(None, max(round(wait), 1))}. Ctrl-C gives up."
    )
    while failure is not None and monotonic() < deadline and not interrupt.wait(_RETRY_SECONDS):
        failure = _save_in_place(run, state, finished)
    if failure is not None:
        raise NvsError(
            f"{failure} The training since the last checkpoint is lost. Make room, then run `nvs train --resume`."
        )


def _save_in_place(run: Run, state: TrainingState, finished: bool) -> str | None:
    """Returns why it failed, if it did. An unfinished run that has no room for its state keeps its model alone."""
    if not finished:
        with suppress(SaveFailed):
            save_checkpoint(run, state)
            return None
    try:
        with suppress(OSError, MemoryError), translate_oom():
            _make_room(run, state)
        save_model_alone(run, state, finished=finished)
    except SaveFailed as error:
        return str(error)
    if not finished:
        progress.note("There was room for the model, but not for the optimiser's state. The run can still be resumed.")
    return None


def _make_room(run: Run, state: TrainingState) -> None:
    """Remove the last checkpoint's state, which is about three models large, if only that lets the model fit."""
    held, free = run.state_path.stat().st_size, shutil.disk_usage(run.folder).free
    needed = _SLACK + sum(values.nbytes for values in state.trainer.model.tensors().values())
    if free < needed <= free + held:
        run.state_path.unlink()


def _save_elsewhere(run: Run, state: TrainingState, finished: bool) -> Path | None:
    """The system's temporary folder is often on another disk, or outside the user's quota."""
    try:
        folder = Path(tempfile.mkdtemp(prefix="nvs-run-"))
    except OSError:
        return None
    try:
        if finished:
            save_model_alone(run, state, folder, finished=True)
        else:
            save_checkpoint(run, state, folder)
    except SaveFailed:
        shutil.rmtree(folder, ignore_errors=True)
        return None
    return folder
