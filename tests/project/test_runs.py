"""Which run is used, how far it has come, and whether its scores still hold."""

import json
import os
import shutil

import pytest
from PIL import Image
from safetensors.torch import load_file, save_file

import nvs
from nvs.models.load import load_run
from nvs.training import loop
from tests.cli.running import interrupt_training_at, invoke, suggested
from tests.support.notes import collected_notes

ADDED_KEYS = "finished", "fingerprint"
PLAIN = {"refine_poses": False, "appearance": False, "device": "cpu"}


@pytest.fixture(autouse=True)
def _in_project(trained_project, monkeypatch):
    monkeypatch.chdir(trained_project)


def summary(name, project=None):
    return next(run for run in nvs.info(project=project).project.runs if run.name == name)


def as_first_released(folder):
    """Rewrite a run as nvs 0.1.0 stored it, with no progress, photo errors or fingerprint. Files keep their times."""
    times = {path: path.stat().st_mtime_ns for path in folder.iterdir()}
    for path in folder.glob("*.safetensors"):
        save_file({name: each.clone() for name, each in load_file(path).items() if name != "photo_errors"}, path)
    if (path := folder / "metrics.json").exists():
        stored = {key: each for key, each in json.loads(path.read_text()).items() if key not in ADDED_KEYS}
        path.write_text(json.dumps(stored, indent=2) + "\n")
        Image.open(folder / "comparison.png").convert("RGB").save(folder / "comparison.png")
    for path, time in times.items():
        os.utime(path, ns=(time, time))


@pytest.mark.parametrize("old", [False, True])
def test_a_checkpoints_scores_are_not_the_runs(trained_project, tmp_path, monkeypatch, old):
    take_steps, folder = loop.take_steps, trained_project / "runs/run"

    def scoring_meanwhile(trainer, batch):
        if batch.first.number == 2:
            assert not nvs.eval().finished and summary("run").psnr is not None
            if old:
                as_first_released(folder)
            shutil.copy2(folder / "metrics.json", tmp_path)
        return take_steps(trainer, batch)

    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop, "take_steps", scoring_meanwhile)
    nvs.train(steps=4, name="run", holdout=6, **PLAIN)
    assert not list(folder.glob("*.png")) and not (folder / "metrics.json").exists()
    shutil.copy2(tmp_path / "metrics.json", folder)  # as an eval does that ends after the training
    assert (summary("run").psnr, summary("run").scores_outdated) == (None, True)
    assert "Run `nvs eval` again" in invoke("info").stdout


def test_scores_of_a_model_that_was_replaced_while_it_loaded_never_count(trained_project, monkeypatch):
    other = nvs.train(steps=1, **PLAIN).model

    def overtaken(*arguments):
        loaded = load_run(*arguments)
        other.replace(loaded[0].model_path)
        return loaded

    monkeypatch.setattr("nvs.api.eval.load_run", overtaken)
    nvs.eval(run="splat-1")
    assert summary("splat-1").psnr is None


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("change", ["nothing", "masks", "cameras"])
def test_scores_follow_the_pictures(trained_project, posed_source, tmp_path, change, old):
    psnr = nvs.eval().psnr
    if old:
        as_first_released(trained_project / "runs/splat-1")
    copy = shutil.copytree(trained_project, tmp_path / "copy", copy_function=shutil.copyfile)
    assert summary("splat-1").psnr == summary("splat-1", copy).psnr == psnr
    (masks := tmp_path / "masks").mkdir()
    Image.linear_gradient("L").resize((64, 48)).save(masks / "00.png")
    options = {"nothing": {}, "masks": {"masks": masks}, "cameras": {"max_size": 32}}[change]
    nvs.process(posed_source, project=trained_project, force=True, **options)
    assert summary("splat-1").psnr == (psnr if change == "nothing" else None)
    if change != "cameras":
        assert nvs.eval().psnr == summary("splat-1").psnr


@pytest.mark.parametrize("old", [False, True])
def test_eval_keeps_scores_that_were_edited_unless_forced(trained_project, old):
    metrics = nvs.eval().metrics
    if old:
        as_first_released(metrics.parent)
    metrics.write_text(edited := json.dumps(json.loads(metrics.read_text()) | {"mine": 1}, indent=2) + "\n")
    assert "--force" in invoke("eval", status=1).stderr and metrics.read_text() == edited
    invoke("eval", "--force")
    assert "mine" not in json.loads(metrics.read_text())


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("budget", [{"steps": 40}, {"time": 100}])
def test_a_run_without_its_state_is_unfinished_and_goes_on_from_its_model(monkeypatch, budget, old):
    interrupt_training_at(monkeypatch, 30)
    folder = nvs.train(name="run", holdout=6, **budget, **PLAIN).model.parent
    if old:
        as_first_released(folder)
    (folder / "state.safetensors").unlink()
    assert (summary("run").state, summary("run").steps) == ("unfinished", 31)
    before = nvs.eval().psnr
    interrupt_training_at(monkeypatch, 39)
    with collected_notes() as notes:
        assert nvs.train(resume=True, device="cpu").steps == 40
    assert any("model of step 31" in note for note in notes) and nvs.eval().psnr > before - 1


def test_runs_of_the_first_release_finish_and_resume(trained_project, monkeypatch):
    whole, timed = nvs.train(steps=9, **PLAIN), nvs.train(time=0.05, **PLAIN)
    interrupt_training_at(monkeypatch, 6)
    part = nvs.train(steps=9, **PLAIN)
    for result in (timed, part):
        as_first_released(result.model.parent)
    assert [summary(result.run).state for result in (timed, part)] == ["finished", "unfinished"]
    assert nvs.train(resume=True, device="cpu").model.read_bytes() == whole.model.read_bytes()


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
@pytest.mark.parametrize("damage", ["cut", "gone"])
def test_an_older_run_never_stands_in_for_a_damaged_one(name, damage):
    path = nvs.train(steps=1, name="new", **PLAIN).model.with_name(name)
    path.unlink() if damage == "gone" else path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(nvs.NvsError, match=f"new.{name} is (missing|damaged)"):
        nvs.eval()
    assert suggested(invoke("eval", "--run", "splat-1").stdout)[0][-2:] == ["--run", "splat-1"]
    held = nvs.info().project
    assert [*held.damaged_runs, *(run.name for run in held.runs if run.state != "finished")] == ["new"]
    assert "new" in invoke("info").stdout
    assert nvs.train(steps=1, **PLAIN).run == nvs.eval().run


def test_passing_over_a_run_without_a_model_is_told(monkeypatch):
    monkeypatch.setattr(loop, "take_steps", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        nvs.train(steps=1, name="new", **PLAIN)
    with collected_notes() as notes:
        assert nvs.eval().run == "splat-1"
    assert any("'new' has no model yet" in note for note in notes)


def test_only_outdated_runs_are_not_called_no_runs(trained_project, posed_source):
    nvs.process(posed_source, project=trained_project, max_size=32, force=True)
    with pytest.raises(nvs.NvsError, match="before the project's cameras changed"):
        nvs.eval()


@pytest.mark.parametrize("name", ["aux", "CON", "nul.1", "com1"])
def test_device_names_start_no_run_but_still_open(trained_project, name):
    with pytest.raises(nvs.NvsError, match="Windows"):
        nvs.train(steps=0, name=name)
    if os.name != "nt":
        (trained_project / "runs/splat-1").rename(trained_project / "runs" / name)
        assert summary(name).state == "finished"
