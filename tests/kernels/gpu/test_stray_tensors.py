"""A tensor made without a device works on the CPU, and fails on a GPU."""

import ast
from pathlib import Path

import pytest
import torch

import nvs
from tests.kernels.gpu.field_scenarios import small_hull
from tests.kernels.gpu.watchers import MixedDevicesError, no_default_device
from tests.support.geometry_losses import geometry_losses
from tests.support.small_project import small_project

FACTORIES = {
    *("arange", "as_tensor", "asarray", "empty", "empty_strided", "eye", "full", "linspace", "logspace", "ones"),
    *("rand", "randint", "randn", "randperm", "scalar_tensor", "tensor", "tril_indices", "triu_indices", "zeros"),
}


def made_without_device(source):
    """The lines of such calls. Backward methods and other threads can reach any function, so none is exempt."""
    return [
        call.lineno
        for call in ast.walk(ast.parse(source))
        if isinstance(call, ast.Call)
        and ast.unparse(call.func) in {f"torch.{name}" for name in FACTORIES}
        and "device" not in {keyword.arg for keyword in call.keywords}
    ]


def test_every_new_tensor_names_its_device():
    sources = sorted(Path(nvs.__file__).parent.rglob("*.py"))
    assert sources
    assert [f"{path}:{line}" for path in sources for line in made_without_device(path.read_bytes())] == []


def test_the_lint_finds_a_stray_tensor():
    source = (
        "def backward(ctx, d):\n    a = torch.ones(3, device=d.device)\n    return a * torch.ones(3) * d.new_ones(3)"
    )
    assert made_without_device(source) == [3]


@pytest.mark.parametrize("use", [torch.add, torch.matmul, lambda data, stray: data[stray.long()]])
def test_a_stray_tensor_is_caught_when_it_runs(use):
    data = torch.ones(2, 2)
    with no_default_device(), pytest.raises(MixedDevicesError):
        use(data, torch.ones(2, 2))


@pytest.mark.parametrize("alpha", [False, True])
@pytest.mark.parametrize(("method", "steps"), [("splat", 120), ("field", 30)])
def test_the_main_job_makes_no_tensor_on_the_default_device(tmp_path, method, steps, alpha):
    options = {"project": small_project(tmp_path, alpha=alpha, count=8, size=(48, 36)), "device": "cpu"}
    with no_default_device(), small_hull():
        nvs.train(method=method, steps=steps, holdout=4, **options)
        nvs.train(steps=3, from_run=f"{method}-1", settings=geometry_losses(method), **options)
        assert nvs.eval(**options).psnr > 10
        for channel in ("rgb", "depth", "normal", "alpha"):
            assert nvs.render(path="orbit", frames=2, channel=channel, output=tmp_path / channel, **options).frames == 2
        assert nvs.export_mesh(resolution=32, **options).output.stat().st_size > 1000
