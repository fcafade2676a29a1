"""Every published method, through the same commands. No tensor may be made without a device, as on a GPU."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import nvs
from nvs.models.load import load_run
from nvs.models.optimizer import Optimizer
from nvs.models.registry import METHODS
from tests.cli.running import interrupt_training_at, invoke
from tests.kernels.gpu.watchers import no_default_device
from tests.support.geometry_losses import geometry_losses
from tests.support.method_projects import method_projects
from tests.support.tiny import FEED_FORWARD, make_tiny

PUBLISHED = [
    name for name, kind in METHODS.items() if kind.traits.takes_steps and name not in (*FEED_FORWARD, "splat", "field")
]


@pytest.fixture(scope="module")
def projects(tmp_path_factory):
    return method_projects(tmp_path_factory.mktemp("published"))


@pytest.fixture
def method(request, monkeypatch):
    return make_tiny(monkeypatch, request.param)


@pytest.mark.parametrize("method", PUBLISHED, indirect=True)
def test_it_learns_an_object_resumes_exactly_and_meshes(projects, tmp_path, monkeypatch, method):
    project = projects[method == "mpi"]  # which needs photos that face one way
    common = {"project": shutil.copytree(project, tmp_path / "project"), "device": "cpu"}
    whole = nvs.train(method=method, steps=30, **common)
    interrupt_training_at(monkeypatch, 0)
    nvs.train(method=method, steps=30, **common)
    assert nvs.eval(run=whole.run, **common).psnr > nvs.eval(**common).psnr + 0.5
    interrupt_training_at(monkeypatch, 20)
    assert nvs.train(resume=True, **common).steps == 21
    assert nvs.train(resume=True, **common).model.read_bytes() == whole.model.read_bytes()
    how = "tsdf" if method == "mpi" else "marching-cubes"
    assert nvs.export_mesh(output=tmp_path / "a.ply", method=how, resolution=32, **common).faces > 100


@pytest.mark.parametrize("method", PUBLISHED, indirect=True)
def test_it_takes_an_open_scene_and_every_correction(projects, tmp_path, method):
    common = {"project": shutil.copytree(projects[1], tmp_path / "project"), "device": "cpu"}
    with no_default_device():
        result = nvs.train(
            method=method, steps=4, settings=geometry_losses(method), refine_poses=True, appearance=True, **common
        )
        assert nvs.render(path="train", channel="normal", output=tmp_path / "normals", **common).frames == 6
    run, model = load_run(common["project"], None, "cpu")
    assert np.isfinite(result.training_psnr) and np.any(list(run.corrections.twists.values()))
    assert method == "mpi" or model.scene.ndc_transform is not None


@pytest.mark.parametrize("method", ["plenoxels"], indirect=True)
@pytest.mark.parametrize(("name", "value"), [("level", torch.tensor(7)), ("kept", torch.ones(3, dtype=torch.bool))])
def test_a_damaged_grid_is_named(projects, tmp_path, method, name, value):
    project = shutil.copytree(projects[0], tmp_path / "project")
    path = nvs.train(project=project, method=method, steps=0, device="cpu").model
    save_file(
        {key: values.clone() for key, values in load_file(path).items()} | {f"density.encoding.{name}": value}, path
    )
    with pytest.raises(nvs.NvsError, match="damaged"):
        nvs.eval(project=project, device="cpu")


def test_a_cpu_gets_the_small_size_unless_the_papers_is_asked_for(projects, tmp_path):
    common = {"project": shutil.copytree(projects[0], tmp_path / "project"), "steps": 0, "device": "cpu"}

    def width(**options):
        return json.loads(nvs.train(**options, **common).model.with_name("config.json").read_text())["settings"][
            "width"
        ]

    assert [width(method="nerf"), width(method="nerf", size="paper"), width(from_run="nerf-2")] == [64, 256, 256]
    for options in ({"size": "small"}, {"method": "nerf", "size": "huge"}, {"from_run": "nerf-1", "size": "paper"}):
        with pytest.raises(nvs.NvsError, match="--size"):
            nvs.train(**options, **common)


def test_the_command_lists_them_all():
    table = invoke("methods").stdout.partition("Next:")[0]
    assert [line.split()[0] for line in table.splitlines()[1:]] == list(METHODS)


@pytest.mark.parametrize("method", ["plenoxels", "tensorf"], indirect=True)
def test_a_grid_that_memory_is_too_short_for_stays_as_it_was(projects, tmp_path, monkeypatch, method):
    project, adopt = shutil.copytree(projects[0], tmp_path / "project"), Optimizer.adopt

    def cramped(self):
        if any(grid.cells > 8 for grid in self._module.grids().values()):
            raise torch.OutOfMemoryError
        adopt(self)

    monkeypatch.setattr(Optimizer, "adopt", cramped)
    assert nvs.train(project=project, method=method, steps=6, batch=2, device="cpu").finished
    assert {grid.cells for grid in load_run(project, None, "cpu")[1].grids().values()} == {8}
