"""Loading a run's tensors, under today's names even if an earlier version stored them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from nvs.errors import NvsError
from nvs.models.base import Model
from nvs.models.method import Method
from nvs.models.registry import make_method
from nvs.models.settings import renames
from nvs.project.runs import Run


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
