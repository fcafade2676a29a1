"""This module loads a run's model. Tensors that an earlier version stored are given today's names."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from nvs import progress
from nvs.errors import NvsError
from nvs.kernels.devices import rendering_device
from nvs.models.base import Model
from nvs.models.method import Method
from nvs.models.registry import make_method
from nvs.models.settings import renames
from nvs.project.directory import open_project
from nvs.project.runs import Run, open_run


def load_run(project: str | Path | None, run: str | None, device: str) -> tuple[Run, Model]:
    """Open a project's run, by default its latest, and load its model onto the device."""
    opened = open_run(open_project(project), run)
    if not opened.finished:
        progress.note(f"The run '{opened.name}' has not finished training; this uses its last checkpoint.")
    kernels = make_method(opened.config.method, opened.config.settings).traits.kernels
    return opened, load_model(opened, rendering_device(device, kernels))


def load_model(run: Run, device: torch.device) -> Model:
    method = make_method(run.config.method, run.config.settings)
    with reading_tensors(run.model_path, method, device, "start a new run with `nvs train`") as tensors:
        return method.load(tensors)


@contextmanager
def reading_tensors(path: Path, method: Method, device: torch.device, remedy: str) -> Iterator[dict[str, Tensor]]:
    """Yield a file's tensors. If the block finds one missing or malformed, the file is reported as damaged."""
    try:
        # They are copied, since the file is memory-mapped, may soon be replaced, and does not align them for SIMD.
        yield {_migrated(name, method): values.to(device, copy=True) for name, values in load_file(path).items()}
    except (SafetensorError, KeyError, ValueError) as error:
        raise NvsError(f"{path} is damaged ({error}). Restore it, or {remedy}.") from error


def _migrated(name: str, method: Method) -> str:
    for old, new in renames(type(method), "renamed_tensors").items():
        name = f".{name}.".replace(f".{old}.", f".{new}.")[1:-1]
    return name
