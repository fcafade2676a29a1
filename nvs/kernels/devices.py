"""Choosing the device to compute on, and making sure that a GPU gives the CPU's results before it is trusted."""

import hashlib
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib import metadata
from pathlib import Path

import torch

from nvs import progress
from nvs.errors import NvsError
from nvs.kernels.field_trial import run_field_trial
from nvs.kernels.fusion_trial import run_fusion_trial
from nvs.kernels.trial import disagreement, run_trial

_CPU = torch.device("cpu")
_OLDEST_TRITON = (3, 6)
_Trial = Callable[[torch.device], dict[str, torch.Tensor]]


@dataclass(frozen=True)
class Gpu:
    device: str  # as --device takes it
    name: str
    memory_bytes: int


@dataclass(frozen=True)
class MachineReport:
    cpu_threads: int
    torch_version: str
    triton_version: str | None
    gpus: list[Gpu]
    gpu_in_use: bool  # whether `--device auto` takes a GPU
    why_no_gpu: str | None  # a sentence, if it does not


def choose_device(name: str) -> torch.device:
    """`name` is auto, cpu, cuda or cuda:N. A GPU comes back with its kernels for splats compiled and loaded."""
    parts = re.fullmatch(r"auto|cpu|cuda(?::([0-9]{1,4}))?", str(name))
    if parts is None:
        raise NvsError(f"There is no device called {name!r}. Choose auto, cpu, cuda or cuda:N.")
    if parts[0] == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return _CPU
    index = None if parts[1] is None else int(parts[1])
    obstacle = _obstacle(index)
    if obstacle is None:
        return _gpu(index)
    if name != "auto":
        raise NvsError(f"Cannot use {name}. {obstacle} To go on without it, use --device cpu.")
    progress.note(f"Using the CPU, not the GPU. {obstacle}")
    return _CPU


def describe_machine() -> MachineReport:
    """Quick without a GPU. With one, this counts as a use of it, so the first call compiles and checks the kernels."""
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count() if torch.cuda.is_available() else 0))
    gpus = [Gpu(f"cuda:{index}", card.name, card.total_memory) for index, card in enumerate(cards)]
    obstacle = _obstacle(None)
    return MachineReport(
        torch.get_num_threads(), str(torch.__version__), _triton_version(), gpus, obstacle is None, obstacle
    )


def _gpu(index: int | None) -> torch.device:
    return torch.device("cuda", torch.cuda.current_device() if index is None else index)


def _obstacle(index: int | None) -> str | None:
    """Why that GPU, or the current one, cannot be used."""
    if not torch.cuda.is_available():
        if not torch.backends.cuda.is_built():
            return "This PyTorch is built for the CPU alone; a GPU needs a CUDA or ROCm build."
        return "PyTorch finds no GPU; if there is one, check its driver and CUDA_VISIBLE_DEVICES."
    if index is not None and index >= torch.cuda.device_count():
        return f"The last GPU of this machine is cuda:{torch.cuda.device_count() - 1}."
    version = _triton_version()
    if version is None or tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_TRITON:
        return "The GPU kernels need Triton {}.{} or later, which is not installed.".format(*_OLDEST_TRITON)
    return _try_kernels(_gpu(index))


def _triton_version() -> str | None:
    """Without importing it, which is slow. ROCm builds of torch bring it under another name."""
    for distribution in ("triton", "triton-rocm", "pytorch-triton", "pytorch-triton-rocm"):
        with suppress(metadata.PackageNotFoundError):
            return metadata.version(distribution)
    return None


@cache
def _try_kernels(device: torch.device) -> str | None:
    """What is wrong with the kernels on `device`.

    Those for splats run in every process, which shows that Triton still works. The comparison is made only once, and
    after that the others are left to whoever needs them.
    """
    trials: list[_Trial] = [partial(run_trial, geometry=geometry) for geometry in (False, True)]
    others = [run_field_trial, run_fusion_trial]
    try:
        with progress.task("Compiling or loading the GPU kernels"):
            results = [trial(device) for trial in trials]
            certificate = _certificate(device)
            if certificate is not None and certificate.exists():
                return None
            results += [trial(device) for trial in others]
    except Exception as error:  # from the compiler, the C toolchain or the driver, with no base class in common
        cause = (str(error).strip() or type(error).__name__).splitlines()
        return (
            f"The GPU kernels cannot run: {cause[0 if isinstance(error, RuntimeError) else -1].rstrip('.')}. "
            "They need free GPU memory, a C compiler and Python's headers."
        )
    with progress.task("Checking the GPU against the CPU, this once"):
        for trial, result in zip([*trials, *others], results, strict=True):
            if fault := disagreement(result, trial(_CPU)):
                return f"Its results are not the CPU's: {fault}. Another version of Triton or the driver may help."
    if certificate is not None:
        with suppress(OSError):
            certificate.parent.mkdir(parents=True, exist_ok=True)
            certificate.touch()
    return None


def _certificate(device: torch.device) -> Path | None:
    """An empty file that exists once this card has passed with this software."""
    from nvs.kernels.cache import cache_folder  # imports Numba

    folder = cache_folder()  # named after the formulas and the CPU's kernels
    if folder is None:
        return None
    here = Path(__file__).parent
    digest = hashlib.sha256(f"{torch.cuda.get_device_name(device)} {torch.__version__} {_triton_version()}".encode())
    for source in sorted([*here.glob("*.py"), *here.glob("gpu/*.py")]):
        digest.update(source.read_bytes())
    return folder / f"gpu-passed-{digest.hexdigest()[:16]}"
