"""Comparing a GPU's kernels with the CPU's on fixed inputs, before they are trusted.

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
from nvs.kernels.selftest.splats import disagreement

Workload = Callable[[torch.device], dict[str, Tensor]]  # runs kernels on the device, and returns results on the CPU

_TRITON_DISTRIBUTIONS = "triton", "triton-windows", "triton-rocm", "pytorch-triton", "pytorch-triton-rocm"


class RandomInputs:
    """Random inputs that are the same on every device. Each is a multiple of 1/1024."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._generator = torch.Generator().manual_seed(0)

    def uniform(self, *shape: int) -> Tensor:
        return (torch.randint(1024, shape, generator=self._generator, device="cpu") / 1024).to(self.device)

    def signs(self, *shape: int) -> Tensor:
        """-1, 0 or 1, mostly 0."""
        return ((self.uniform(*shape) - 0.5) * 2.6).trunc()


def both_passes(
    draws: RandomInputs, name: str, function: Callable[..., Tensor], **variables: Tensor
) -> dict[str, Tensor]:
    """The function's result, and its gradient by each variable under a random upstream gradient."""
    result = function(*(values.requires_grad_() for values in variables.values()))
    slopes = draws.signs(*result.shape) if result.dim() else torch.ones_like(result)
    gradients = torch.autograd.grad(result, list(variables.values()), slopes)
    return {name: result} | {f"gradient of the {name} by its {k}": g for k, g in zip(variables, gradients, strict=True)}


def find_fault(subject: str, device: torch.device, *trials: Workload) -> str | None:
    """What is wrong with the kernels for `subject` on a GPU, in sentences, or None if they give the CPU's results.

    The trials always run on the GPU, which compiles or loads the kernels and shows that Triton still works. The CPU's
    side runs only until they have passed once with this card and this software.
    """
    with torch.inference_mode(False), torch.enable_grad():
        try:
            with progress.task(f"Compiling or loading the GPU kernels for {subject}"):
                results = [trial(device) for trial in trials]
        except Exception as error:  # from the compiler, the C toolchain or the driver, with no base class in common
            lines = (str(error).strip() or type(error).__name__).splitlines()
            cause = lines[0 if isinstance(error, RuntimeError) else -1].rstrip(".")
            return (
                f"The GPU kernels for {subject} cannot run: {cause}. "
                "They need free GPU memory, a C compiler and Python's headers."
            )
        certificate = _certificate(subject, device)
        with suppress(OSError):
            if certificate is not None and certificate.exists():
                return None
        with progress.task("Checking the GPU against the CPU, this once"):
            for trial, result in zip(trials, results, strict=True):
                if difference := disagreement(result, trial(torch.device("cpu"))):
                    return (
                        f"The GPU's results for {subject} are not the CPU's: {difference}. "
                        "Another version of Triton or the driver may help."
                    )
    if certificate is not None:
        with suppress(OSError):
            certificate.parent.mkdir(parents=True, exist_ok=True)
            certificate.touch()
    return None


def triton_version() -> str | None:
    """Without importing it, which is slow. It has other names on Windows and in ROCm builds of torch."""
    for distribution in _TRITON_DISTRIBUTIONS:
        with suppress(metadata.PackageNotFoundError):
            return metadata.version(distribution)
    return None


def _certificate(subject: str, device: torch.device) -> Path | None:
    """An empty file that exists once these kernels have passed on this card with this software."""
    from nvs.kernels.cache import cache_folder  # imports Numba

    folder = cache_folder()  # named after the formulas and the CPU's kernels
    if folder is None:
        return None
    here = Path(__file__).parent
    setting = f"{subject} {torch.cuda.get_device_name(device)} {torch.__version__} {triton_version()}"
    digest = hashlib.sha256(setting.encode())
    for source in sorted([*here.glob("*.py"), *here.glob("gpu/**/*.py")]):
        digest.update(source.read_bytes())
    return folder / f"gpu-passed-{digest.hexdigest()[:16]}"
