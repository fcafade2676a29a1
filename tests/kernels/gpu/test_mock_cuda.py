"""Every method and export with `--device cuda`, on a mock that enforces CUDA's rules for devices."""

import shutil

import pytest
import torch

import nvs
from nvs.models.registry import METHODS
from tests.kernels.gpu.mock_cuda import CUDA, WrongDeviceError, mock_cuda
from tests.support.geometry_losses import geometry_losses
from tests.support.method_projects import method_projects
from tests.support.tiny import make_tiny

pytest.importorskip("triton", reason="Triton has no build for this system")


@pytest.fixture(scope="module")
def projects(tmp_path_factory):
    return method_projects(tmp_path_factory.mktemp("methods"))


@pytest.mark.parametrize(
    "misuse",
    [
        lambda values: values + torch.ones(2),
        lambda values: torch.ones(2)[values.long()],
        lambda values: torch.zeros(()).add_(values.sum()),
        lambda values: values.numpy(),
        lambda values: torch.rand(2, generator=torch.Generator(), device=values.device),
    ],
)
def test_the_mock_refuses_what_cuda_refuses(misuse):
    with mock_cuda(), pytest.raises(WrongDeviceError):
        misuse(torch.ones(2, device=CUDA))


@pytest.mark.parametrize(
    ("use", "waits"),
    [
        (lambda values: values.sum().item(), 1),
        (lambda values: values[values > 0].tolist(), 2),
        (lambda values: values.new_tensor([1, 2]).cpu(), 2),
        (lambda values: values.copy_(torch.ones(2), non_blocking=True), 1),
        (lambda values: values.copy_(torch.ones(2).pin_memory(), non_blocking=True).sum() * 2, 0),
    ],
)
def test_the_mock_counts_waits(use, waits):
    with mock_cuda() as log:
        use(torch.ones(2, device=CUDA))
    assert len(log.waits) == waits


@pytest.mark.parametrize("method", METHODS)
def test_a_method_trains_scores_and_renders(projects, tmp_path, monkeypatch, method):
    options = {"project": shutil.copytree(projects[method == "mpi"], tmp_path / "project"), "device": "cuda"}
    size = {} if method in ("splat", "warp") else {"size": "small"}
    if size:
        make_tiny(monkeypatch, method)
    with mock_cuda() as log:
        assert nvs.train(method=method, steps=4, **size, **options).device == "cuda:0"
        assert nvs.eval(**options).psnr > 3
        assert nvs.render(frames=1, size=(16, 12), channel="normal", output=tmp_path / "frames", **options).frames == 1
    assert log.launches


@pytest.mark.parametrize(("method", "steps"), [("splat", 60), ("field", 30)])
def test_corrections_and_exports(projects, tmp_path, monkeypatch, method, steps):
    options = {"project": shutil.copytree(projects[0], tmp_path / "project"), "device": "cuda"}
    size = {"size": "small"} if method == "field" else {}
    if size:
        make_tiny(monkeypatch, method)
    with mock_cuda():
        first = nvs.train(method=method, steps=steps, refine_poses=True, appearance=True, **size, **options)
        nvs.train(from_run=first.run, steps=4, batch=2, settings=geometry_losses(method), **options)
        assert nvs.eval(**options).psnr > 10
        for channel in ("rgb", "depth", "raw-depth", "alpha"):
            assert nvs.render(frames=1, channel=channel, output=tmp_path / channel, **options).frames == 1
        assert nvs.export_points(resolution=32, **options).points > 100
        for mesher in ("tsdf", "marching-cubes"):
            output = tmp_path / f"{mesher}.glb"
            assert nvs.export_mesh(method=mesher, resolution=32, output=output, **options).faces > 100
        if method == "splat":
            splats = nvs.export_splats(project=options["project"]).output
            assert nvs.render(splats, frames=1, size=(16, 12), output=tmp_path / "file", device="cuda").frames == 1
