import json
import shutil
import signal

import numpy as np
import pytest
import torch
from filelock import FileLock
from PIL import Image
from safetensors.torch import load_file

from nvs.api.eval import eval as evaluate
from nvs.api.process import process
from nvs.api.train import train
from nvs.errors import NvsError
from nvs.models.base import Viewpoint
from nvs.models.load import load_run
from nvs.project.directory import open_project
from nvs.training import loop
from tests.support.small_project import small_project


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    return small_project(tmp_path_factory.mktemp("object"), alpha=True)


@pytest.fixture
def project(pristine, tmp_path):
    return shutil.copytree(pristine, tmp_path / "project")


def at_step(monkeypatch, number, action):
    take_steps = loop.take_steps

    def watched(trainer, batch):
        if batch.first.number == number:
            monkeypatch.setattr(loop, "take_steps", take_steps)
            action()
        return take_steps(trainer, batch)

    monkeypatch.setattr(loop, "take_steps", watched)


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def same_model(one, other):
    one, other = load_file(one.model), load_file(other.model)
    return all(torch.equal(one[name], other[name]) for name in one)


def test_an_object_is_learned_without_points_and_its_surroundings_stay_empty(tmp_path):
    project = small_project(tmp_path, alpha=True, count=32)
    result = train(project=project, steps=1000, holdout=8, device="cpu")
    assert (result.finished, result.steps, result.held_out) == (True, 1000, 4)
    assert evaluate(project=project).psnr > 29
    run, model = load_run(project, None, "cpu")
    for view in run.held_out_views:
        alpha = torch.from_numpy(view.read_picture()[..., 3]) / 255
        assert (model.render(Viewpoint(view.camera)).alpha - alpha).abs().mean() < 0.01
    assert json.loads(run.log_path.read_text().splitlines()[-1])["step"] == 1000
    assert not run.state_path.exists()


def test_a_whole_scene_is_learned_without_points(tmp_path):
    project = small_project(tmp_path, alpha=False, count=32)
    train(project=project, steps=500, holdout=8, device="cpu")
    assert evaluate(project=project).psnr > 24


@pytest.mark.parametrize("stop", [0, 37, 110])
def test_ctrl_c_leaves_a_usable_model_and_resuming_ends_as_an_unbroken_run_does(project, monkeypatch, stop):
    whole = train(project=project, steps=120, seed=3, device="cpu")
    at_step(monkeypatch, stop, ctrl_c)
    part = train(project=project, steps=120, seed=3, device="cpu")
    assert (part.finished, part.steps) == (False, stop + 1)
    assert evaluate(project=project, run=part.run).psnr > 10
    resumed = train(project=project, resume=True, device="cpu")
    assert (resumed.run, resumed.finished, resumed.steps) == (part.run, True, 120)
    assert same_model(whole, resumed)
    assert not (resumed.model.parent / "metrics.json").exists()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("checkpoint_seconds", [0, 1e9])
def test_a_crash_resumes_from_the_last_checkpoint_or_from_the_start(project, monkeypatch, checkpoint_seconds):
    whole = train(project=project, steps=25, device="cpu")
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", checkpoint_seconds)
    at_step(monkeypatch, 15, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(project=project, steps=25, name="crashed", device="cpu")
    assert (project / "runs/crashed/state.safetensors").exists() == (checkpoint_seconds == 0)
    assert same_model(whole, train(project=project, resume=True, name="crashed", device="cpu"))


def test_the_seed_matters(project):
    assert not same_model(*(train(project=project, steps=5, seed=seed, device="cpu") for seed in (0, 1)))


def test_a_time_budget_is_spent_once_over_all_sittings(project, monkeypatch):
    clock, fractions, take_steps = [0.0], [], loop.take_steps

    def one_second_step(trainer, batch):
        clock[0] += 1
        fractions.append(batch.first.fraction)
        if batch.first.number == 9:
            ctrl_c()
        return take_steps(trainer, batch)

    monkeypatch.setattr(loop, "take_steps", one_second_step)
    monkeypatch.setattr(loop, "perf_counter", lambda: clock[0])
    assert not train(project=project, time="0.5m", device="cpu").finished
    clock[0] += 1000
    assert train(project=project, resume=True, device="cpu").seconds == 30
    assert fractions == pytest.approx([step / 30 for step in range(30)])


def test_held_out_photos_have_no_influence(project):
    before = train(project=project, steps=30, holdout=4, device="cpu")
    for path in sorted((project / "images").iterdir())[::4]:
        Image.new("RGBA", (96, 72), "red").save(path)
    assert same_model(before, train(project=project, steps=30, holdout=4, device="cpu"))


def test_a_run_from_another_starts_at_its_model_and_keeps_its_held_out_views(project):
    parent = train(project=project, steps=100, holdout=8, device="cpu")
    assert same_model(parent, train(project=project, from_run=parent.run, steps=0, device="cpu"))
    child = train(project=project, from_run=parent.run, steps=400, device="cpu")
    assert child.held_out == 2
    # PSNR would mostly measure the bottom edge of the held-out views, which no training photo shows.
    assert evaluate(project=project, run=child.run).ssim > evaluate(project=project, run=parent.run).ssim + 0.02
    with pytest.raises(NvsError, match="held-out"):
        train(project=project, from_run=parent.run, holdout=3)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"time": "5m", "steps": 3}, "not both"),
        ({"time": "soon"}, "length of time"),
        ({"steps": -1}, "--steps"),
        ({"holdout": 1}, "--holdout"),
        ({"seed": -1}, "--seed"),
        ({"seed": 2**70}, "--seed"),
        ({"method": "magic"}, "splat"),
        ({"name": "../out"}, "cannot name a run"),
        ({"resume": True}, "no run"),
        ({"resume": True, "steps": 5}, "leave out --steps"),
        ({"from_run": "absent"}, "no run called"),
        ({"device": "tpu"}, "device"),
    ],
)
def test_mistakes_are_named_and_start_no_run(project, options, words):
    with pytest.raises(NvsError, match=words):
        train(project=project, **options)
    assert not (project / "runs").exists()


def test_runs_are_never_overwritten(project, monkeypatch):
    assert [train(project=project, steps=0, device="cpu").run for _ in range(2)] == ["splat-1", "splat-2"]
    with pytest.raises(NvsError, match="exists already"):
        train(project=project, steps=1, name="splat-1")
    with pytest.raises(NvsError, match="has finished"):
        train(project=project, resume=True)
    at_step(monkeypatch, 0, ctrl_c)
    train(project=project, steps=9, name="busy", device="cpu")
    with FileLock(project / "runs/busy/.lock"), pytest.raises(NvsError, match="another process"):
        train(project=project, resume=True)


def test_a_damaged_model_is_named(project):
    result = train(project=project, steps=0, device="cpu")
    result.model.write_bytes(result.model.read_bytes()[:5000])
    with pytest.raises(NvsError, match=r"model\.safetensors is damaged"):
        evaluate(project=project)


def test_resume_takes_the_latest_unfinished_run_unless_its_pictures_have_changed(project, pristine, monkeypatch):
    for name in ("older", "newer"):
        at_step(monkeypatch, 0, ctrl_c)
        train(project=project, steps=3, name=name, device="cpu")
    train(project=project, steps=0, device="cpu")
    assert train(project=project, resume=True, device="cpu").run == "newer"
    (masks := project.with_name("masks")).mkdir()
    Image.new("L", (96, 72), 255).save(masks / "03.png")
    process(pristine.with_name("source"), project=project, masks=masks, force=True)
    with pytest.raises(NvsError, match="changed since 'older'"):
        train(project=project, resume=True, device="cpu")


def test_a_run_from_another_keeps_its_settings(project):
    config = train(project=project, steps=0, device="cpu").model.with_name("config.json")
    config.write_text(config.read_text().replace('"ssim_weight": 0.2', '"ssim_weight": 0.5'))
    child = train(project=project, from_run="splat-1", steps=0, device="cpu")
    assert json.loads(child.model.with_name("config.json").read_text())["settings"]["ssim_weight"] == 0.5


@pytest.mark.parametrize(
    "edit",
    [{"held_out": "00.png"}, {"steps": "9"}, {"steps": None}, {"seed": -1}, {"settings": {"max_splats": 1000.5}}],
)
def test_a_wrong_value_in_a_config_is_named(project, edit):
    config = train(project=project, steps=0, device="cpu").model.with_name("config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | edit))
    with pytest.raises(NvsError, match=next(iter(edit.get("settings", edit)))):
        evaluate(project=project, run="splat-1")


def test_ignored_pixels_do_not_raise_the_training_psnr(posed_source, trained_project, tmp_path):
    """Every other row is ignored, so those that are left have the same error."""
    (masks := tmp_path / "masks").mkdir()
    for view in open_project(trained_project).views:
        stripes = np.zeros((view.camera.height, view.camera.width), np.uint8)
        stripes[::2] = 255
        Image.fromarray(stripes).save(masks / view.name)
    whole = train(project=trained_project, from_run="splat-1", steps=1, device="cpu")
    process(posed_source, project=trained_project, masks=masks, force=True)
    masked = train(project=trained_project, from_run="splat-1", steps=1, device="cpu")
    assert masked.training_psnr == pytest.approx(whole.training_psnr, abs=0.5)


def test_a_photo_that_goes_missing_costs_no_work(project, monkeypatch):
    def lose_it():
        raise NvsError("missing")

    at_step(monkeypatch, 7, lose_it)
    with pytest.raises(NvsError, match="missing"):
        train(project=project, steps=20, device="cpu")
    assert load_file(project / "runs/splat-1/state.safetensors")["spent"][0] == 7
