"""--refine-poses and --appearance, on photos that are wrong by known amounts."""

import json
import shutil
import signal

import numpy as np
import pytest
from PIL import Image

import nvs
from nvs.models import registry
from nvs.project.directory import open_project
from nvs.project.runs import open_run
from nvs.training import loop
from tests.support.disturbed import HOLDOUT, pose_errors, write_disturbed_source
from tests.support.small_field import SmallField

BOTH = {"refine_poses": True, "appearance": True}


def disturbed_project(folder, size, **disturbances):
    exact = write_disturbed_source(folder / "source", 25, size, **disturbances)
    return nvs.process(folder / "source", project=folder / "project").project, exact


@pytest.fixture(scope="module")
def disturbed(tmp_path_factory):
    return disturbed_project(tmp_path_factory.mktemp("disturbed"), (160, 120), degrees=1.0, stops=0.5, vignetting=0.5)


@pytest.fixture
def project(disturbed, tmp_path, monkeypatch):
    monkeypatch.setitem(registry.METHODS, "field", SmallField)
    return shutil.copytree(disturbed[0], tmp_path / "project")


def train(project, **options):
    return nvs.train(project=project, holdout=HOLDOUT, device="cpu", **options)


def files_of(result):
    return [result.model.read_bytes(), result.model.with_name("corrections.json").read_bytes()]


@pytest.mark.parametrize("method", ["splat", "field"])
def test_poses_exposures_and_vignetting_are_found(disturbed, project, method):
    train(project, method=method, steps=1500, **BOTH)
    run = open_run(open_project(project))
    assert pose_errors(run.training_views, disturbed[1]).max() < 0.33
    log_gains = np.array([run.corrections.log_gains[view.name] for view in run.training_views])
    assert np.allclose(log_gains.mean(0), 0, atol=1e-9)
    errors = np.abs(np.abs(log_gains).mean(1) - 0.5 * np.log(2) / 2.2)  # against half a stop, in sRGB
    assert errors.max() < 0.055  # The worst photo's varies from 0.04 to 0.05 with the seed.
    assert run.corrections.vignetting.sum() == pytest.approx(-0.5 * np.log(2) / 2.2, abs=0.08)

    scores = nvs.eval(project=project)
    assert scores.fitted.psnr > 26 and scores.fitted.psnr > scores.psnr > 23
    name, folder = scores.per_view[0].name, nvs.render(project=project, path="test").output
    drawn, photo = (np.asarray(Image.open(path / name), float) for path in (folder, project / "images"))
    assert -10 * np.log10(np.mean((drawn - photo) ** 2) / 255**2) == pytest.approx(scores.per_view[0].psnr)


@pytest.mark.parametrize("method", ["splat", "field"])
def test_resuming_is_exact_and_held_out_photos_have_no_influence(project, monkeypatch, method):
    whole, take_steps = train(project, method=method, steps=30, **BOTH), loop.take_steps
    for path in sorted((project / "images").iterdir())[::HOLDOUT]:
        Image.new("RGB", (160, 120), "red").save(path)

    def interrupted(trainer, batch):
        if batch.first.number == 14:  # between two updates, so that a gradient is pending
            signal.raise_signal(signal.SIGINT)
        return take_steps(trainer, batch)

    monkeypatch.setattr(loop, "take_steps", interrupted)
    assert not train(project, method=method, steps=30, **BOTH).finished
    assert files_of(nvs.train(project=project, resume=True, device="cpu")) == files_of(whole)


def test_a_run_from_another_keeps_its_corrections_and_lost_ones_are_named(project):
    parent = train(project, steps=30, **BOTH)
    child = train(project, from_run=parent.run, steps=10, refine_poses=False, appearance=False)
    first, second = (json.loads(files_of(result)[1])["twists"] for result in (parent, child))
    assert np.any(first["01.png"]) and np.allclose(first["01.png"], second["01.png"])
    parent.model.with_name("corrections.json").unlink()
    with pytest.raises(nvs.NvsError, match=r"corrections\.json is missing"):
        nvs.eval(project=project, run=parent.run)


@pytest.mark.parametrize(("degrees", "stops"), [(0, 0), (1, 0), (0, 0.5)])
def test_by_default_only_what_is_wrong_is_fitted(tmp_path, degrees, stops):
    project, _ = disturbed_project(tmp_path, (320, 240), degrees=degrees, stops=stops)
    result = train(project, steps=0)
    assert (result.refine_poses, result.appearance) == (degrees > 0, stops > 0)
