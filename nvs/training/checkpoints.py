"""A run's model, its corrections and its state to resume from, on disk."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from nvs.errors import NvsError
from nvs.formats.files import replacing
from nvs.models.interface import Model
from nvs.models.learning import Learner, Method, TrainingSet
from nvs.models.methods import make_method
from nvs.models.team import Team
from nvs.project.corrections import write_corrections
from nvs.project.layout import RUN_LOCK
from nvs.project.runs import Run
from nvs.training.adjustment import Adjustment

_ADJUSTMENT = "adjustment."  # begins the names of that part of the state
_LOCK_SECONDS = 2.0  # for a dead leader's lock to come free


@dataclass
class Spent:
    steps: int = 0
    seconds: float = 0.0


class RunIsBusy(NvsError):
    """Another process is writing it."""


@contextmanager
def only_writer(run: Run, patience: float = 0) -> Iterator[None]:
    try:
        held = FileLock(run.folder / RUN_LOCK).acquire(timeout=patience)
    except Timeout as error:
        raise RunIsBusy(
            f"The run '{run.name}' is being trained by another process. Wait for it, or stop it."
        ) from error
    with held:
        for pattern in (".partial-*.safetensors", ".tmp*"):  # half a checkpoint, left by a kill
            for leftover in run.folder.glob(pattern):
                leftover.unlink()
        yield


def is_sound(model: Model) -> bool:
    return all(bool(values.isfinite().all()) for values in model.tensors().values())


def save_checkpoint(run: Run, learner: Learner, adjustment: Adjustment, spent: Spent) -> None:
    """The state goes before the model, so a model without a state is always a finished one."""
    _save_corrections(run, adjustment)
    adjusted = {_ADJUSTMENT + name: values for name, values in adjustment.state().items()}
    clock = torch.tensor([spent.steps, spent.seconds], dtype=torch.float64, device="cpu")
    _save(run.state_path, learner.state() | adjusted | {"spent": clock})
    _save(run.model_path, learner.model.tensors())


def save_finished(run: Run, model: Model, adjustment: Adjustment) -> None:
    _save_corrections(run, adjustment)
    _save(run.model_path, model.tensors())
    run.state_path.unlink(missing_ok=True)


def rescue(
    run: Run, learner: Learner, adjustment: Adjustment, spent: Spent, save_log: Callable[[], None], team: Team
) -> None:
    """Save what a run had reached when it failed. If the leader is gone, the quickest other rank does."""
    with suppress(RunIsBusy), nullcontext() if team.leads else only_writer(run, _LOCK_SECONDS):
        if spent.steps > _saved_steps(run) and is_sound(learner.model):
            adjustment.forget()
            save_checkpoint(run, learner, adjustment, spent)
            save_log()


def _saved_steps(run: Run) -> int:
    if not run.state_path.exists():
        return 0
    with safe_open(run.state_path, "pt") as state:
        return int(state.get_tensor("spent")[0])


def load_checkpoint(run: Run, method: Method, data: TrainingSet) -> tuple[Learner, Adjustment, Spent]:
    adjustment = Adjustment(run, data, run.corrections)
    with _reading(run.state_path, data.device) as state:
        steps, seconds = state.pop("spent").tolist()
        names = [name for name in state if name.startswith(_ADJUSTMENT)]
        adjustment.restore({name.removeprefix(_ADJUSTMENT): state.pop(name) for name in names})
        return method.resume(data, state), adjustment, Spent(int(steps), seconds)


def load_model(run: Run, device: torch.device) -> Model:
    method = make_method(run.config.method, run.config.settings)
    with _reading(run.model_path, device) as tensors:
        return method.load(tensors)


def _save_corrections(run: Run, adjustment: Adjustment) -> None:
    if corrections := adjustment.corrections():
        write_corrections(run.corrections_path, corrections)


def _save(path: Path, tensors: dict[str, Tensor]) -> None:
    try:
        with replacing(path) as temporary:
            save_file({name: values.cpu().contiguous() for name, values in tensors.items()}, temporary)
    except SafetensorError as error:
        raise NvsError(f"Cannot write {path}: {error}. Make room, then run `nvs train --resume`.") from error


@contextmanager
def _reading(path: Path, device: torch.device) -> Iterator[dict[str, Tensor]]:
    try:
        # Copies, because the file is mapped: it is about to be replaced, and its tensors are not aligned for vectors.
        yield {name: values.to(device, copy=True) for name, values in load_file(path).items()}
    except (SafetensorError, KeyError, ValueError) as error:
        raise NvsError(f"{path} is damaged ({error}). Restore it, or start a new run with `nvs train`.") from error
