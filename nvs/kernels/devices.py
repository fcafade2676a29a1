"""This module chooses the device. It takes a GPU only if the kernels that are needed pass their self-test there."""

import ctypes
import os
import platform
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, partial

import torch

from nvs import progress
from nvs.device_names import gpu_index
from nvs.errors import NvsError
from nvs.kernels.selftest.compare import Workload, find_fault, triton_version
from nvs.kernels.selftest.fields import run_field_kernels
from nvs.kernels.selftest.meshing import run_meshing_kernels
from nvs.kernels.selftest.splats import run_splat_kernels, run_splat_rendering

MODEL_KERNELS = "splats", "fields"  # the groups of kernels, of which a model needs one

_CPU = torch.device("cpu")
_MIN_TRITON = (3, 6)
_DRIVER_BYTES = 256 << 20  # left free under the cap, for kernels and libraries that load later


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
    gpu_in_use: bool  # whether `--device auto` takes a GPU, for splats, for fields or for both
    why_no_gpu: str | None  # It is None only if a GPU is taken for both.


def choose_device(name: str, kernels: Iterable[str] = MODEL_KERNELS) -> torch.device:
    """Resolve auto, cpu, cuda or cuda:N. A GPU comes back with the groups of `kernels` compiled and tested."""
    index = gpu_index(name)
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available() and _nvidia_card() is None):
        return _CPU
    obstacle = _obstacle(index, kernels)
    if obstacle is None:
        _forbid_spilling(_gpu(index))
        return _gpu(index)
    if name != "auto":
        raise NvsError(f"Cannot use {name}. {obstacle} To go on without it, use --device cpu.")
    progress.note(f"Using the CPU, not the GPU. {obstacle}")
    return _CPU


def rendering_device(name: str, kernels: str) -> torch.device:
    """Choose the device for a command that does not train. Splats then need none of their backward passes.

    Fields do need theirs, for normals and for fitting an appearance.
    """
    return choose_device(name, ["splat rendering" if kernels == "splats" else kernels])


def meshing_device(device: torch.device) -> torch.device:
    """Return where to run stereo and TSDF fusion: on `device`, unless that is a GPU on which their kernels fail."""
    if device.type == "cuda" and (fault := _fault("meshing", device)):
        progress.note(f"Meshing on the CPU. {fault}")
        return _CPU
    return device


def describe_machine() -> MachineReport:
    """List the hardware. With a GPU, the first call is slow, because it compiles and checks the kernels."""
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count() if torch.cuda.is_available() else 0))
    gpus = [Gpu(f"cuda:{index}", card.name, card.total_memory) for index, card in enumerate(cards)]
    obstacles = [_obstacle(None, [group]) for group in MODEL_KERNELS]
    why = " ".join(dict.fromkeys(filter(None, obstacles))) or None
    return MachineReport(
        torch.get_num_threads(), str(torch.__version__), triton_version(), gpus, None in obstacles, why
    )


def _gpu(index: int | None) -> torch.device:
    return torch.device("cuda", torch.cuda.current_device() if index is None else index)


def _obstacle(index: int | None, kernels: Iterable[str]) -> str | None:
    """Say why that GPU, or the current one, cannot be used for those groups of kernels."""
    if not torch.cuda.is_available():
        return _why_torch_finds_no_gpu()
    if index is not None and index >= torch.cuda.device_count():
        return f"The last GPU of this machine is cuda:{torch.cuda.device_count() - 1}."
    version = triton_version()
    if version is None or tuple(map(int, re.findall(r"\d+", version)[:2])) < _MIN_TRITON:
        remedy = (
            "Install it with `pip install triton-windows`."
            if sys.platform == "win32"
            else "PyTorch's own builds for GPUs bring it, so install one of those again."
        )
        return "The GPU kernels need Triton {}.{} or later, which is not installed. {}".format(*_MIN_TRITON, remedy)
    return next(filter(None, (_fault(group, _gpu(index)) for group in kernels)), None)


def _why_torch_finds_no_gpu() -> str:
    card, built = _nvidia_card(), torch.backends.cuda.is_built()
    if card is None and built:
        return "PyTorch finds no GPU; if there is one, check its driver and CUDA_VISIBLE_DEVICES."
    if card is None:
        return "This PyTorch is built for the CPU alone; a GPU needs a CUDA or ROCm build."
    if built:
        return (
            f"This machine has a GPU ({card}), but PyTorch {torch.__version__} cannot use it. "
            "Update the driver, or install a build of PyTorch for the CUDA version that nvidia-smi shows."
        )
    lines = "the README's lines for Windows, which add triton-windows" if sys.platform == "win32" else "the README"
    return (
        f"This machine has a GPU ({card}), but this PyTorch is built for the CPU alone. "
        f"To get a CUDA build, run `pip uninstall torch`, and then install nvs again by {lines}."
    )


@cache
def _nvidia_card() -> str | None:
    """Return the name of the first card that NVIDIA's driver knows, unless the user has hidden all of them.

    It is read through NVML, which comes with the driver, because a torch that cannot use a card does not see it either.
    """
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    try:
        nvml = ctypes.CDLL("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1")
    except OSError:
        return None
    if nvml.nvmlInit_v2():  # each call returns 0 if it succeeds
        return None
    card, name = ctypes.c_void_p(), ctypes.create_string_buffer(96)
    failed = nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(card)) or nvml.nvmlDeviceGetName(card, name, len(name))
    nvml.nvmlShutdown()
    return None if failed else name.value.decode(errors="replace")


@cache
def _fault(group: str, device: torch.device) -> str | None:
    workloads: dict[str, list[Workload]] = {
        "splats": [partial(run_splat_kernels, geometry=geometry) for geometry in (False, True)],
        "splat rendering": [run_splat_rendering],
        "fields": [partial(run_field_kernels, networks=())],  # nvs.kernels.ops.mlp tests each network that is used
        "meshing": [run_meshing_kernels],
    }
    return find_fault(group, device, *workloads[group])


@cache
def _forbid_spilling(device: torch.device) -> None:
    """Cap torch's allocator at the GPU memory that is free now, on Windows and in WSL.

    There the driver meets requests beyond that from the machine's RAM. Training would then slow to a crawl, and never
    get the out-of-memory error at which it shrinks its model or its batches.
    """
    if sys.platform == "win32" or "microsoft" in platform.release().lower():
        free, total = torch.cuda.mem_get_info(device)
        room = max(free - _DRIVER_BYTES, free // 2) + torch.cuda.memory_reserved(device)
        fraction = min(room / total, torch.cuda.get_per_process_memory_fraction(device))
        torch.cuda.set_per_process_memory_fraction(fraction, device)
