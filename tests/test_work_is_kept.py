"""Real kills and a full disk at one change after another to the file system, bad steps, and projects from strangers."""

import os
import shutil
import signal
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import nvs
from nvs.kernels.field_layout import COLOR
from nvs.models.fields.pixel_pool import PixelPool
from nvs.models.fields.trainer import FieldTrainer
from nvs.models.splats.trainer import SplatTrainer
from nvs.project.directory import open_project
from nvs.project.runs import list_runs
from nvs.synthetic.still_life import photo_cameras, still_life
from nvs.training import loop
from tests.capture.datasets import edit_json, ring, save, sky_error, snapshot, write_transforms_scene
from tests.cli.running import run_python
from tests.formats.samples import write_video
from tests.support.killing import wrecks

pytestmark = pytest.mark.skipif(os.name == "nt", reason="these fork, and make links")

KILLED_AT_A_STAGE = """
import os, signal, sys, nvs, nvs.progress
class Killer(nvs.progress.Reporter):
    def task(self, title):
        print(title, flush=True)
        return os.kill(os.getpid(), signal.SIGKILL) if title == sys.argv[3] else super().task(title)
with nvs.progress.reporting_to(Killer()):
    nvs.process(sys.argv[1], project=sys.argv[2])
"""


@pytest.mark.parametrize(("failure", "stride"), [("kill", 1), ("full", 3)])
def test_replacing_a_project_leaves_the_old_or_the_new_and_can_be_repeated(tmp_path, failure, stride):
    nvs.process(write_transforms_scene(tmp_path / "old"), project=tmp_path / "start/project")
    source = write_transforms_scene(tmp_path / "new", ring(3)[1:], ["0.png", "sub/new.png"])
    expected, counts = snapshot(nvs.process(source, project=tmp_path / "fresh").project), []
    arguments = {"source": source, "project": "project", "force": True}
    for folder in wrecks(failure, "process", arguments, tmp_path / "start", tmp_path / "out", stride):
        project = open_project(shutil.copytree(folder / "project", folder / "copy"))
        assert sky_error(project)[1] <= 0.51
        counts.append(len(project.views))
        assert snapshot(nvs.process(source, project=folder / "project", force=True).project) == expected
    assert counts == sorted(counts, reverse=True) and set(counts) == {4, 2} and len(counts) > 20


@pytest.mark.parametrize(("failure", "stride"), [("kill", 4), ("full", 9)])
def test_training_ends_as_an_unbroken_run_does(trained_project, tmp_path, monkeypatch, failure, stride):
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # for the models that the full disk refuses
    arguments = {"project": ".", "steps": 2, "name": "run", "device": "cpu", "appearance": True, "refine_poses": True}
    folders = wrecks(failure, "train", arguments, trained_project, tmp_path / "out", stride)
    expected = nvs.train(**arguments | {"project": trained_project}).model.read_bytes()
    assert len(folders) > 40 / stride
    for folder in folders:
        run = list_runs(open_project(folder))[-1]
        assert not run.has_model or nvs.eval(project=folder, run=run.name).psnr > 5
        if run.name != "run":
            nvs.train(**arguments | {"project": folder})
        elif not run.finished:
            nvs.train(project=folder, resume=True, device="cpu")
        assert (folder / "runs/run/model.safetensors").read_bytes() == expected
        assert not list(folder.glob("runs/run/.partial*.safetensors"))


@pytest.mark.parametrize(
    ("function", "arguments", "output"),
    [
        ("export_mesh", {"resolution": 32}, "exports/splat-1.glb"),
        ("render", {"frames": 2}, "renders/splat-1-orbit.mp4"),
    ],
)
def test_a_kill_leaves_the_earlier_output_or_the_later(trained_project, tmp_path, function, arguments, output):
    getattr(nvs, function)(project=trained_project, **{key: value + 1 for key, value in arguments.items()})
    folders = wrecks("kill", function, arguments | {"project": "."}, trained_project, tmp_path / "out", stride=2)
    earlier = (trained_project / output).read_bytes()
    later = getattr(nvs, function)(project=trained_project, **arguments).output.read_bytes()
    assert {earlier} <= {(folder / output).read_bytes() for folder in folders} <= {earlier, later}


def test_a_video_goes_on_from_its_last_finished_stage(tmp_path):
    frames = [np.rint(255 * still_life().picture(camera)[..., :3]) for camera in photo_cameras(30, (400, 300))[:5]]
    write_video(str(video := tmp_path / "a.mp4"), np.uint8(frames))
    stages = ["Saving frames", "Finding features", "Matching photos", "Registering photos", "Writing pictures"]
    for number, stage in enumerate(stages):
        begun, _ = run_python("-c", KILLED_AT_A_STAGE, video, tmp_path / "project", stage, status=-signal.SIGKILL)
        assert [title for title in begun.splitlines() if title in stages] == stages[max(number - 1, 0) : number + 1]
    assert nvs.process(video, project=tmp_path / "project").views == 5
    assert not (tmp_path / "project/.process").exists()


def test_a_run_can_be_read_while_it_trains(trained_project, monkeypatch):
    take_steps, scores = loop.take_steps, []

    def read_meanwhile(trainer, batch):
        if batch.first.number == 2:
            scores.append(nvs.eval(project=trained_project))
        return take_steps(trainer, batch)

    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop, "take_steps", read_meanwhile)
    assert nvs.train(project=trained_project, steps=4, device="cpu").run == scores[0].run


def spoil(monkeypatch, trainer, is_bad):
    """Returns the model's tensors before each step."""
    loss, seen = trainer.loss, []

    def spoilt(self, step):
        seen.append({name: values.clone() for name, values in self.model.tensors().items() if "sampler" not in name})
        found = loss(self, step)
        return replace(found, total=found.total + torch.nan) if is_bad(step.number) else found

    monkeypatch.setattr(trainer, "loss", spoilt)
    return seen


def same(one, other):
    return all(torch.equal(values, other[name]) for name, values in one.items())


@pytest.mark.parametrize(
    ("method", "settings", "trainer"),
    [("splat", None, SplatTrainer), ("field", {"deferred_shading": False}, FieldTrainer)],
)
def test_a_step_without_a_number_is_skipped(trained_project, monkeypatch, method, settings, trainer):
    seen = spoil(monkeypatch, trainer, lambda number: number == 3)
    result = nvs.train(
        project=trained_project,
        method=method,
        settings=settings,
        steps=6,
        refine_poses=True,
        appearance=True,
        device="cpu",
    )
    assert [same(*pair) for pair in pairwise(seen)] == [False, False, False, True, False]
    assert result.finished and np.isfinite(result.training_psnr) and nvs.eval(project=trained_project).psnr > 5


def test_a_ray_without_a_number_never_reaches_a_fused_fields_model(trained_project, monkeypatch):
    rows = PixelPool.rows
    monkeypatch.setattr(
        PixelPool,
        "rows",
        lambda *given: rows(*given).clone().index_put_((torch.tensor(7), torch.tensor(COLOR)), torch.tensor(torch.nan)),
    )
    result = nvs.train(
        project=trained_project, method="field", steps=6, refine_poses=True, appearance=True, device="cpu"
    )
    assert result.training_psnr is None and all(values.isfinite().all() for values in load_file(result.model).values())
    assert nvs.eval(project=trained_project).psnr > 5


def test_many_such_steps_stop_the_run_with_the_last_good_model(trained_project, monkeypatch):
    seen = spoil(monkeypatch, SplatTrainer, lambda number: number >= 5)
    with pytest.raises(nvs.NvsError, match="last good model is kept"):
        nvs.train(project=trained_project, steps=10**6, device="cpu")
    assert same(seen[5], load_file(trained_project / "runs/splat-2/model.safetensors"))


def test_a_model_that_breaks_never_replaces_a_good_checkpoint(trained_project, monkeypatch):
    take_steps = loop.take_steps

    def breaking(trainer, batch):
        loss = take_steps(trainer, batch)
        if batch.first.number == 3:
            trainer.model.table.detach()[0, 0, 0] = torch.nan
        return loss

    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop, "take_steps", breaking)
    with pytest.raises(nvs.NvsError, match="last good model is kept"):
        nvs.train(project=trained_project, steps=6, device="cpu")
    assert load_file(trained_project / "runs/splat-2/model.safetensors")["positions"].isfinite().all()
    assert load_file(trained_project / "runs/splat-2/state.safetensors")["spent"][0] == 3


@pytest.mark.parametrize(("name", "change"), [("positions", 1e4), ("opacity_logits", -40.0)], ids=["unseen", "faded"])
def test_a_model_that_shows_nothing_trains_and_says_so(trained_project, name, change):
    path = trained_project / "runs/splat-1/model.safetensors"
    tensors = {key: values.clone() for key, values in load_file(path).items()}
    tensors[name][..., -1 if name == "positions" else slice(None)] += change
    save_file(tensors, path)
    assert nvs.train(project=trained_project, from_run="splat-1", steps=60, device="cpu").counts["splats"] > 0
    assert np.isfinite(nvs.eval(project=trained_project).psnr)
    for command, words in ((nvs.render, "shows no surface"), (nvs.export_mesh, "nothing to mesh")):
        with pytest.raises(nvs.NvsError, match=words):
            command(project=trained_project)


@pytest.mark.parametrize(
    ("link", "command"),
    [
        ("runs", lambda root: nvs.train(project=root, steps=0)),
        ("runs/splat-1", lambda root: nvs.eval(project=root, run="splat-1")),
        ("renders", lambda root: nvs.render(project=root, frames=2)),
        ("renders/splat-1-test", lambda root: nvs.render(project=root, path="test")),
        ("exports", lambda root: nvs.export_mesh(project=root)),
    ],
)
def test_a_strangers_links_lead_nothing_outside(trained_project, tmp_path, link, command):
    (trained_project / link).mkdir(parents=True, exist_ok=True)
    outside = (trained_project / link).rename(tmp_path / "outside")
    (trained_project / link).symlink_to(outside)
    before = snapshot(outside)
    with pytest.raises(nvs.NvsError, match="through a link"):
        command(trained_project)
    assert snapshot(outside) == before


def test_a_strangers_unfinished_move_touches_nothing_outside(trained_project, posed_source, tmp_path):
    victim = save(tmp_path / "outside/new/images/mine.png", np.zeros((2, 2), np.uint8))
    Path(tmp_path, "outside/new/nvs.json").write_text("{}")
    (trained_project / ".process").symlink_to(tmp_path / "outside")
    edit_json(trained_project / "nvs.json", lambda manifest: manifest.update(unfinished=True))
    with pytest.raises(nvs.NvsError, match="half written"):
        open_project(trained_project)
    assert nvs.process(posed_source, project=trained_project).views == 12
    assert victim.exists()


@pytest.mark.parametrize("suffix", [".glb", ".obj", ".ply"])
def test_gps_is_exported_only_when_asked_for(trained_project, tmp_path, suffix):
    arguments = {"project": trained_project, "output": tmp_path / f"mesh{suffix}", "resolution": 32}
    with pytest.raises(nvs.NvsError, match="no GPS position"):
        nvs.export_mesh(**arguments, gps=True)
    origin = {"latitude": 46.812345, "longitude": -92.5, "altitude": None}
    edit_json(trained_project / "nvs.json", lambda manifest: manifest.update(gps_origin=origin))
    for gps in (False, True):
        assert (b'"latitude": 46.812345' in nvs.export_mesh(**arguments, gps=gps).output.read_bytes()) == gps
