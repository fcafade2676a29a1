"""A run's model, its corrections and its state to resume from, on disk."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from nvs.distributed import Communicator
from nvs.errors import NvsError, translate_oom
from nvs.formats.files import ReplaceError, atomic_write, remove_abandoned
from nvs.models.base import Model
from nvs.models.load import load_model as load_model
from nvs.models.load import reading_tensors
from nvs.models.method import Method, Trainer, TrainingSet
from nvs.project.corrections import Corrections, write_corrections
from nvs.project.layout import RUN_LOCK
from nvs.project.run_progress import SavedProgress
from nvs.project.runs import Run
from nvs.training.camera_opt.optimizer import CameraOptimizer
from nvs.training.photo_errors import PhotoErrors

_ADJUSTMENT = "adjustment."  # begins the names of that part of the state
_LOCK_SECONDS = 2.0  # for a dead leader's lock to come free


@dataclass
class Spent:
    steps: int = 0
    seconds: float = 0.0


@dataclass
class TrainingState:
    """Everything that training changes, and that a checkpoint holds."""

    trainer: Trainer
    camera_optimizer: CameraOptimizer
    photo_errors: PhotoErrors
    spent: Spent = field(default_factory=Spent)

    @classmethod
    def fresh(cls, run: Run, data: TrainingSet, trainer: Trainer, corrections: Corrections) -> Self:
        return cls(trainer, CameraOptimizer(run, data, corrections), PhotoErrors(data.photos.views, data.device))


class RunIsBusy(NvsError):
    """Another process is writing it."""


class SaveFailed(NvsError):
    """The disk refused a file, or memory ran out while it was written. The message is the cause, with no remedy."""


@contextmanager
def only_writer(run: Run, patience: float = 0) -> Iterator[None]:
    try:
        held = FileLock(run.folder / RUN_LOCK).acquire(timeout=patience)
    except Timeout as error:
        raise RunIsBusy(
            f"The run '{run.name}' is being trained by another process. Wait for it, or stop it."
        ) from error
    with held:
        # Half a checkpoint, left by a kill. The last pattern is that of safetensors' own temporary files.
        for pattern in (".partial-*.safetensors", ".partial-*.json*", ".tmp??????"):
            for leftover in run.folder.glob(pattern):
                leftover.unlink()
        remove_abandoned(run.folder)
        yield


def is_sound(model: Model) -> bool:
    return all(bool(values.isfinite().all()) for values in model.tensors().values())


def save_checkpoint(run: Run, state: TrainingState, folder: Path | None = None) -> None:
    """Into the run's own folder by default. The state goes before the model, so it is never the older of the two."""
    folder = folder or run.folder
    try:
        _save_corrections(folder / run.corrections_path.name, state.camera_optimizer)
        _save_state(folder / run.state_path.name, state)
        _save_model(folder / run.model_path.name, state, finished=False)
    except ReplaceError as error:  # another program has the file open, and a later save will supersede this one
        raise SaveFailed(discard_kept(error)) from error


def save_model_alone(run: Run, state: TrainingState, folder: Path | None = None, *, finished: bool) -> None:
    """Save the model and its corrections, and remove any state, which is then out of date."""
    folder = folder or run.folder
    try:
        _save_corrections(folder / run.corrections_path.name, state.camera_optimizer)
    except ReplaceError:  # they are kept under another name, which the error gives, and the model must be kept too
        _save_model(folder / run.model_path.name, state, finished=finished)
        raise
    _save_model(folder / run.model_path.name, state, finished=finished)
    with suppress(OSError):
        (folder / run.state_path.name).unlink()


def discard_kept(error: ReplaceError) -> str:
    """Remove the new file that could not take its place. Returns the cause, without the sentence about that file."""
    if error.kept is not None:
        error.kept.unlink(missing_ok=True)
    return str(error).removesuffix(f" The new file is kept as {error.kept}.")


def rescue(run: Run, state: TrainingState, save_log: Callable[[], None], comm: Communicator) -> None:
    """Save what a run had reached when it failed, if possible. If the leader is gone, the quickest other rank does."""
    with suppress(RunIsBusy, SaveFailed), nullcontext() if comm.is_main else only_writer(run, _LOCK_SECONDS):
        if state.spent.steps > _saved_steps(run) and is_sound(state.trainer.model):
            state.camera_optimizer.forget()
            save_checkpoint(run, state)
            save_log()


def _saved_steps(run: Run) -> int:
    if not run.state_path.exists():
        return 0
    with safe_open(run.state_path, "pt") as state:
        return int(state.get_tensor("spent")[0])


def load_checkpoint(run: Run, method: Method, data: TrainingSet) -> TrainingState:
    corrections = run.corrections
    with reading_tensors(
        run.state_path, method, data.device, "remove it to resume from the run's model alone"
    ) as tensors:
        steps, seconds = tensors.pop("spent").tolist()
        names = [name for name in tensors if name.startswith(_ADJUSTMENT)]
        adjusted = {name.removeprefix(_ADJUSTMENT): tensors.pop(name) for name in names}
        photo_errors = tensors.pop("photo_errors", None)
        state = TrainingState.fresh(run, data, method.resume(data, tensors), corrections)
        state.camera_optimizer.restore(adjusted)
        if photo_errors is not None and photo_errors.shape == state.photo_errors.sums.shape:
            state.photo_errors.sums = photo_errors
        state.spent = Spent(int(steps), seconds)
        return state


def _save_corrections(path: Path, camera_optimizer: CameraOptimizer) -> None:
    if corrections := camera_optimizer.corrections():
        with _saving(path):
            write_corrections(path, corrections)


def _save_state(path: Path, state: TrainingState) -> None:
    with _saving(path):
        adjusted = {_ADJUSTMENT + name: values for name, values in state.camera_optimizer.state().items()}
        clock = torch.tensor([state.spent.steps, state.spent.seconds], dtype=torch.float64, device="cpu")
        _save(path, state.trainer.state() | adjusted | {"spent": clock, "photo_errors": state.photo_errors.sums})


def _save_model(path: Path, state: TrainingState, *, finished: bool) -> None:
    reached = SavedProgress(finished, state.spent.steps, 0.0 if finished else state.spent.seconds)
    with _saving(path):
        _save(path, state.trainer.model.tensors(), reached.metadata())


def _save(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    with atomic_write(path) as temporary:
        save_file({name: values.cpu().contiguous() for name, values in tensors.items()}, temporary, metadata)


@contextmanager
def _saving(path: Path) -> Iterator[None]:
    try:
        with translate_oom():
            yield
    except MemoryError as error:
        raise SaveFailed(f"Memory ran out while writing {path}.") from error
    except (OSError, SafetensorError) as error:
        raise SaveFailed(f"Cannot write {path}: {getattr(error, 'strerror', None) or error}.") from error
