"""Each method on a real GPU, at the size that it gets by default, on a tiny generated scene."""

import tempfile
from pathlib import Path

import nvs
from nvs.models.registry import METHODS
from tests.support.method_projects import method_projects

_STEPS = 60
_ALIKE = 0.3  # dB; an MLP's products may be bfloat16 on one device and float32 on the other


def check_method(device, name):
    with tempfile.TemporaryDirectory() as folder:
        project = method_projects(Path(folder))[name == "mpi"]  # which needs photos that face one way

        def score(steps):
            run = nvs.train(project=project, method=name, steps=steps, device=str(device))
            return run, nvs.eval(project=project, device=str(device)).psnr

        untrained = score(0)[1] if METHODS[name].traits.takes_steps else 0
        run, psnr = score(_STEPS)
        on_cpu = nvs.eval(project=project, device="cpu").psnr
        print(f"  {run.steps} steps in {run.seconds:.1f} s, {psnr:.2f} dB; drawn by the CPU, {on_cpu:.2f} dB")
        assert psnr > untrained + 0.5, f"it has not learned: it began at {untrained:.2f} dB"
        assert abs(psnr - on_cpu) < _ALIKE, "the CPU draws this differently"
        nvs.render(project=project, frames=1, channel="normal", output=Path(folder, "frames"), device=str(device))
