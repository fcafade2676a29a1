"""`--method field` through the same commands as any other, with each of its samplers."""

import shutil
import signal

import cv2
import numpy as np
import pytest
import torch
import trimesh
from safetensors.torch import load_file, save_file

import nvs
from nvs.models import registry
from nvs.models.base import Viewpoint
from nvs.models.fields import pixel_pool
from nvs.models.load import load_run
from nvs.synthetic.still_life import still_life
from nvs.training import loop
from tests.support.small_field import SmallField
from tests.support.small_project import small_project


@pytest.fixture(scope="module", params=["object", "room"])
def trained(request, tmp_path_factory):
    root = small_project(tmp_path_factory.mktemp(request.param), alpha=request.param == "object", count=32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(registry.METHODS, "field", SmallField)
        nvs.train(project=root, method="field", steps=500, holdout=8, device="cpu")
        yield root


def test_held_out_photos_are_reproduced_with_the_sampler_that_suits_them(trained):
    run, model = load_run(trained, None, "cpu")
    assert model.box.bounded == run.project.has_alpha
    assert nvs.eval(project=trained).psnr > 26
    for view in run.held_out_views:
        alpha = view.read_picture()[..., 3] / 255 if run.project.has_alpha else 1
        assert np.abs(model.render(Viewpoint(view.camera)).alpha.numpy() - alpha).mean() < 0.01


def test_a_small_picture_is_nearer_the_mean_of_a_large_one_than_its_samples_are(trained):
    run, model = load_run(trained, None, "cpu")
    damped = sampled = 0
    for view in run.held_out_views:
        large = model.render(Viewpoint(view.camera)).color.permute(1, 2, 0).numpy()
        small = model.render(Viewpoint(view.camera.scaled(1 / 3))).color.permute(1, 2, 0).numpy()
        mean = cv2.resize(large, small.shape[1::-1], interpolation=cv2.INTER_AREA)
        damped, sampled = damped + np.mean((small - mean) ** 2), sampled + np.mean((large[1::3, 1::3] - mean) ** 2)
    assert damped < 0.5 * sampled


@pytest.mark.parametrize("method", ["tsdf", "marching-cubes"])
def test_its_mesh_lies_on_the_subject(trained, tmp_path, method):
    nvs.export_mesh(project=trained, method=method, frame="source", output=tmp_path / "mesh.ply", device="cpu")
    vertices = trimesh.load(tmp_path / "mesh.ply", process=False).vertices
    distances = still_life().distance(vertices[np.linalg.norm(vertices[:, :2], axis=1) < 1.1])
    assert np.median(distances) < 0.02  # under a pixel


def test_resuming_ends_as_an_unbroken_run_does_and_a_new_run_can_start_from_it(trained, tmp_path, monkeypatch):
    project, take_steps = shutil.copytree(trained, tmp_path / "project"), loop.take_steps
    monkeypatch.setitem(pixel_pool._POOL_SIZE, "cpu", 4000)  # so that it is drawn several times
    whole = nvs.train(project=project, method="field", steps=36, device="cpu")

    def interrupted(trainer, batch):
        if batch.first.number == 20:
            signal.raise_signal(signal.SIGINT)
        return take_steps(trainer, batch)

    monkeypatch.setattr(loop, "take_steps", interrupted)
    assert nvs.train(project=project, method="field", steps=36, device="cpu").steps == 21
    resumed = nvs.train(project=project, resume=True, device="cpu")
    child = nvs.train(project=project, from_run=resumed.run, steps=0, device="cpu")
    expected = load_file(whole.model)
    for result in (resumed, child):
        assert all(torch.equal(values, expected[name]) for name, values in load_file(result.model).items())


@pytest.mark.parametrize("damage", [lambda table: table[:-8], lambda table: table * torch.nan])
def test_a_damaged_field_is_named(trained, tmp_path, damage):
    project = shutil.copytree(trained, tmp_path / "project")
    tensors = load_file(trained / "runs/field-1/model.safetensors")
    tensors["density.encoding.table"] = damage(tensors["density.encoding.table"]).contiguous()
    save_file(tensors, project / "runs/field-1/model.safetensors")
    with pytest.raises(nvs.NvsError, match=r"model\.safetensors is damaged"):
        nvs.eval(project=project)
