"""This module compares a GPU's kernels with the CPU's on fixed inputs, before they are trusted.

A compiler can get one kernel wrong for one card, so each group of kernels and each shape of network is tested by
itself, and a failure rules out only that one.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import torch
from torch import Tensor

from nvs import progress

Workload = Callable[[torch.device], dict[str, Tensor]]  # runs kernels on the device, and returns results on the CPU

# This is a share of a result's summed size. Rounding accounts for about 1e-5, and a pixel that falls on the other side
# of a threshold for up to 1e-3.
_TOLERANCE = 5e-3
_TRITON_DISTRIBUTIONS = "triton", "triton-windows", "triton-rocm", "pytorch-triton", "pytorch-triton-rocm"


class RandomInputs:
    """These random inputs are the same on every device. Each is a multiple of 1/1024."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._generator = torch.Generator().manual_seed(0)

    def uniform(self, *shape: int) -> Tensor:
        return (torch.randint(1024, shape, generator=self._generator, device="cpu") / 1024).to(self.device)

    def signs(self, *shape: int) -> Tensor:
        """Each value is -1, 0 or 1, and most are 0."""
        return ((self.uniform(*shape) - 0.5) * 2.6).trunc()


def both_passes(
    rng: RandomInputs, name: str, function: Callable[..., Tensor], **variables: Tensor
) -> dict[str, Tensor]:
    """Return the function's result, and its gradient by each variable under a random upstream gradient."""
    result = function(*(values.requires_grad_() for values in variables.values()))
    grads = rng.signs(*result.shape) if result.dim() else torch.ones_like(result)
    gradients = torch.autograd.grad(result, list(variables.values()), grads)
    return {name: result} | {f"gradient of the {name} by its {k}": g for k, g in zip(variables, gradients, strict=True)}


def find_fault(subject: str, device: torch.device, *workloads: Workload) -> str | None:
    """Say what is wrong with the kernels for `subject` on a GPU, or return None if they give the CPU's results.

    The workloads always run on the GPU, which compiles or loads the kernels and shows that Triton still works. The
    CPU's side runs only until they have passed once with this card and this software.
    """
    with torch.inference_mode(False), torch.enable_grad():
        try:
            with progress.task(f"Compiling or loading the GPU kernels for {subject}"):
                results = [workload(device) for workload in workloads]
        except Exception as error:  # from the compiler, the C toolchain or the driver, with no base class in common
            lines = (str(error).strip() or type(error).__name__).splitlines()
            cause = lines[0 if isinstance(error, RuntimeError) else -1].rstrip(".")
            return (
                f"The GPU kernels for {subject} cannot run: {cause}. "
                "They need free GPU memory, a C compiler and Python's headers."
            )
        marker = _pass_marker(subject, device)
        with suppress(OSError):
            if marker is not None and marker.exists():
                return None
        with progress.task("Checking the GPU against the CPU, this once"):
            for workload, result in zip(workloads, results, strict=True):
                if difference := disagreement(result, workload(torch.device("cpu"))):
                    return (
                        f"The GPU's results for {subject} are not the CPU's: {difference}. "
                        "Another version of Triton or the driver may help."
                    )
    if marker is not None:
        with suppress(OSError):
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()
    return None


def relative_errors(results: dict[str, Tensor], reference: dict[str, Tensor]) -> dict[str, float]:
    """Return each result's difference from its reference, as a share of the reference's summed size."""
    return {name: ((results[name] - truth).abs().sum() / truth.abs().sum()).item() for name, truth in reference.items()}


def disagreement(results: dict[str, Tensor], reference: dict[str, Tensor]) -> str | None:
    """Describe the first result that is further from the reference than rounding explains."""
    for name, truth in reference.items():
        if results[name].shape != truth.shape:
            return f"the {name} has another size"
    for name, difference in relative_errors(results, reference).items():
        if not difference <= _TOLERANCE:  # so that NaN fails
            return f"the {name} differs by {difference:.1%}"
    return None


def triton_version() -> str | None:
    """This avoids importing Triton, which is slow. Triton has other names on Windows and in ROCm builds of torch."""
    for distribution in _TRITON_DISTRIBUTIONS:
        with suppress(metadata.PackageNotFoundError):
            return metadata.version(distribution)
    return None


def _pass_marker(subject: str, device: torch.device) -> Path | None:
    """Return the path of an empty file that exists once these kernels have passed on this card with this software."""
    from nvs.kernels.cpu.runtime.cache import cache_folder  # imports Numba

    folder = cache_folder()
    if folder is None:
        return None
    setting = f"{subject} {torch.cuda.get_device_name(device)} {torch.__version__} {triton_version()}"
    digest = hashlib.sha256(setting.encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    return folder / f"gpu-passed-{digest.hexdigest()[:16]}"
