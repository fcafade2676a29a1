"""Checkpoints: saving a run's model, corrections and training state, even to a full disk."""

import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from time import monotonic

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from nvs import progress
from nvs.errors import NvsError, is_out_of_memory, translate_oom
from nvs.formats.files import ReplaceError, atomic_write, remove_abandoned
from nvs.models.base import Model
from nvs.project.corrections import Corrections, write_corrections
from nvs.project.layout import RUN_LOCK
from nvs.project.run_progress import SavedProgress
from nvs.project.runs import BaseRun
from nvs.training.budget import Budget
from nvs.training.state import ELAPSED, TrainingState

_LOCK_SECONDS = 2.0  # for the lock of a dead main rank to come free
_RETRY_SECONDS = 2.0
_WAIT_FACTOR = 10  # the wait for disk space lasts this many times as long as the unsaved training took
_MAX_WAIT = 3600.0  # seconds
_FILE_OVERHEAD = 2**16  # bytes, for a file's header and its last block


class _Snapshot:
    """A copy of a `TrainingState` in the host's memory, which can be saved while training goes on."""

    def __init__(self, state: TrainingState) -> None:
        def copied(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            return {name: values.detach().to("cpu", copy=True) for name, values in tensors.items()}

        self.elapsed, self._corrections = replace(state.elapsed), deepcopy(state.corrections())
        self._state, self._model = copied(state.state_tensors()), copied(state.model_tensors())

    def corrections(self) -> Corrections:
        return self._corrections

    def state_tensors(self) -> dict[str, Tensor]:
        return self._state

    def model_tensors(self) -> dict[str, Tensor]:
        return self._model


class RunIsBusy(NvsError):
    """Another process is writing the run."""


class SaveFailed(NvsError):
    """The disk refused a file, or memory ran out while it was written. The message is the cause, with no remedy."""


@contextmanager
def locked(run: BaseRun, timeout: float = 0) -> Iterator[None]:
    """Be the only process that writes the run, and remove the partial files of any that was killed."""
    try:
        lock = FileLock(run.folder / RUN_LOCK).acquire(timeout=timeout)
    except Timeout as error:
        raise RunIsBusy(
            f"The run '{run.name}' is being trained by another process. Wait for it, or stop it."
        ) from error
    with lock:
        for pattern in (".partial-*.safetensors", ".partial-*.json*", ".tmp??????"):  # the last is safetensors' own
            for leftover in run.folder.glob(pattern):
                leftover.unlink()
        remove_abandoned(run.folder)
        yield


def is_finite(model: Model) -> bool:
    return all(bool(values.isfinite().all()) for values in model.tensors().values())


def save_checkpoint(run: BaseRun, state: TrainingState | _Snapshot, folder: Path | None = None) -> None:
    """Save into the run's own folder by default. The state goes before the model, so it is never the older one."""
    folder = folder or run.folder
    try:
        _save_corrections(folder / run.corrections_path.name, state)
        _save_state(folder / run.state_path.name, state)
        _save_model(folder / run.model_path.name, state, finished=False)
    except ReplaceError as error:  # another program has the file open, and a later save will supersede this one
        raise SaveFailed(discard_new_file(error)) from error


def discard_new_file(error: ReplaceError) -> str:
    """Remove the new file that could not take its place. Return the cause, without the sentence about that file."""
    if error.kept is not None:
        error.kept.unlink(missing_ok=True)
    return str(error).removesuffix(f" The new file is kept as {error.kept}.")


class Checkpointer:
    """The saves of one training session: the periodic ones, the one after a failure, and the final one.

    A GPU goes on training while another thread writes a periodic save. On a CPU the copy would cost scarcer memory.
    """

    def __init__(self, run: BaseRun, state: TrainingState, save_log: Callable[[], None]) -> None:
        self._run, self._state, self._save_log = run, state, save_log
        self.tried_at = self._saved_at = state.elapsed.seconds
        self._failing = False
        self._writing: tuple[Future[None], float] | None = None  # and the time that it is a checkpoint of

    def save_periodic(self) -> bool:
        """Return False if the model has a NaN in it. A save that fails does not stop training, as the next may work."""
        self.finish_writing()
        state = self._state
        with self._outlasting_failure():
            if not is_finite(state.trainer.model):
                return False
            if state.trainer.model.device.type == "cpu":
                save_checkpoint(self._run, state)
                self._saved_at, self._failing = state.elapsed.seconds, False
            else:
                writer = ThreadPoolExecutor(1)
                self._writing = writer.submit(save_checkpoint, self._run, _Snapshot(state)), state.elapsed.seconds
                writer.shutdown(wait=False)
            self._save_log()
        return True

    def finish_writing(self) -> None:
        """Wait for the periodic save that is under way, if there is one. It must not overtake a later save."""
        if self._writing is not None:
            (write, seconds), self._writing = self._writing, None
            with self._outlasting_failure():
                write.result()
                self._saved_at, self._failing = seconds, False

    @contextmanager
    def _outlasting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not (isinstance(error, SaveFailed) or is_out_of_memory(error)):
                raise
            if not self._failing:
                cause = error if isinstance(error, SaveFailed) else "Memory is too short for a checkpoint."
                progress.note(f"{cause} Training goes on without this checkpoint. Put that right before it ends.")
            self._failing = True

    def save_after_failure(self, is_main: bool) -> None:
        """Save what the run had reached, if possible. If the main rank is gone, the quickest other rank does."""
        run, state = self._run, self._state
        if self._writing is not None:
            self._writing[0].exception()  # This waits for it, and reports nothing: the reporter may be what has failed.
        with suppress(RunIsBusy, SaveFailed), nullcontext() if is_main else locked(run, _LOCK_SECONDS):
            if state.elapsed.steps > _saved_steps(run) and is_finite(state.trainer.model):
                state.zero_grad()
                save_checkpoint(run, state)
                self._save_log()

    def save_final(self, finished: bool, interrupt: threading.Event) -> None:
        """Save in the run's folder; failing that, in a temporary folder; failing that, wait for disk space.

        This raises NvsError unless the run's own folder has the result. Setting `interrupt` ends the wait.
        """
        run, state = self._run, self._state
        if (failure := _save_in_place(run, state, finished)) is None:
            return
        if (spare := _save_elsewhere(run, state, finished)) is not None:
            raise NvsError(
                f"{failure} No training is lost: it is saved in {spare} instead. "
                f"Make room, then move the files in that folder to {run.folder}."
            )
        wait = min(_WAIT_FACTOR * (state.elapsed.seconds - self._saved_at), _MAX_WAIT)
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
                f"{failure} The training since the last checkpoint is lost. Make room, then run `{run.resume_command}`."
            )


def _saved_steps(run: BaseRun) -> int:
    if not run.state_path.exists():
        return 0
    with safe_open(run.state_path, "pt") as state:
        return int(state.get_tensor(ELAPSED)[0])


def _save_in_place(run: BaseRun, state: TrainingState, finished: bool) -> str | None:
    """Return why it failed, if it did. An unfinished run that has no room for its state keeps its model alone."""
    if not finished:
        with suppress(SaveFailed):
            save_checkpoint(run, state)
            return None
    try:
        # The last checkpoint's state is about three models large. It goes first only if that lets the model fit.
        with suppress(OSError, MemoryError), translate_oom():
            held, free = run.state_path.stat().st_size, shutil.disk_usage(run.folder).free
            needed = _FILE_OVERHEAD + sum(values.nbytes for values in state.model_tensors().values())
            if free < needed <= free + held:
                run.state_path.unlink()
        _save_without_state(run, state, run.folder, finished)
    except SaveFailed as error:
        return str(error)
    if not finished:
        progress.note("There was room for the model, but not for the optimiser's state. The run can still be resumed.")
    return None


def _save_elsewhere(run: BaseRun, state: TrainingState, finished: bool) -> Path | None:
    """Save in the system's temporary folder, which is often on another disk, or outside the user's quota."""
    try:
        folder = Path(tempfile.mkdtemp(prefix="nvs-run-"))
    except OSError:
        return None
    try:
        if finished:
            _save_without_state(run, state, folder, finished)
        else:
            save_checkpoint(run, state, folder)
    except SaveFailed:
        shutil.rmtree(folder, ignore_errors=True)
        return None
    return folder


def _save_without_state(run: BaseRun, state: TrainingState, folder: Path, finished: bool) -> None:
    """Save the model and its corrections, and remove any state, which is then out of date."""
    try:
        _save_corrections(folder / run.corrections_path.name, state)
    except ReplaceError:  # they are kept under another name, which the error gives, and the model must be kept too
        _save_model(folder / run.model_path.name, state, finished)
        raise
    _save_model(folder / run.model_path.name, state, finished)
    with suppress(OSError):
        (folder / run.state_path.name).unlink()


def _save_corrections(path: Path, state: TrainingState | _Snapshot) -> None:
    corrections = state.corrections()
    if corrections or corrections.transients or path.exists():  # A later mask update may have found no transients.
        with _translate_save_errors(path):
            write_corrections(path, corrections)


def _save_state(path: Path, state: TrainingState | _Snapshot) -> None:
    with _translate_save_errors(path):
        _save_tensors(path, state.state_tensors())


def _save_model(path: Path, state: TrainingState | _Snapshot, finished: bool) -> None:
    header = SavedProgress(finished, state.elapsed.steps, 0.0 if finished else state.elapsed.seconds)
    with _translate_save_errors(path):
        _save_tensors(path, state.model_tensors(), header.metadata())


def _save_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    with atomic_write(path) as temporary:
        save_file({name: values.cpu().contiguous() for name, values in tensors.items()}, temporary, metadata)


@contextmanager
def _translate_save_errors(path: Path) -> Iterator[None]:
    try:
        with translate_oom():
            yield
    except MemoryError as error:
        raise SaveFailed(f"Memory ran out while writing {path}.") from error
    except (OSError, SafetensorError) as error:
        raise SaveFailed(f"Cannot write {path}: {getattr(error, 'strerror', None) or error}.") from error
