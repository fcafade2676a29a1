import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageColor

import nvs
from nvs.formats.images.plot import COLORS
from tests.cli.running import interrupt_training_at


def test_a_project_is_needed_only_if_one_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = nvs.info()
    assert (result.project, result.version, result.machine.torch_version) == (None, nvs.__version__, torch.__version__)
    with pytest.raises(nvs.NvsError, match="no project in absent"):
        nvs.info(project="absent")


def test_what_a_project_holds(trained_project, monkeypatch):
    monkeypatch.chdir(trained_project)
    psnr = nvs.eval().psnr
    nvs.render(path="test")
    held = nvs.info().project
    assert (held.source, held.kind, held.views, held.width, held.height) == ("scene", "transforms", 12, 64, 48)
    assert (held.points, held.outputs) == (12 * 16 * 21, [Path("renders/splat-1-test")])
    assert [(run.name, run.budget, run.held_out, run.psnr) for run in held.runs] == [("splat-1", "80 steps", 2, psnr)]


def test_the_states_of_runs(trained_project, posed_source, monkeypatch):
    def states():
        return [run.state for run in nvs.info(project=trained_project).project.runs]

    interrupt_training_at(monkeypatch, 0)
    nvs.train(project=trained_project, steps=5)
    nvs.train(project=trained_project, steps=5).model.unlink()
    assert states() == ["finished", "unfinished", "no model"]
    nvs.process(posed_source, project=trained_project, max_size=32, force=True)
    assert states() == ["outdated"] * 3


def test_damage_to_what_only_describes_a_project_is_passed_over(trained_project):
    manifest = json.loads((trained_project / "nvs.json").read_text())
    (trained_project / "nvs.json").write_text(json.dumps(manifest | {"source": 1, "left_out": None}))
    (trained_project / "runs/splat-1/metrics.json").write_text('{"psnr": "high"}')
    held = nvs.info(project=trained_project).project
    assert (held.source, held.left_out, held.runs[0].psnr) == (None, {}, None)


def test_curves_show_each_run_and_replace_no_other_picture(trained_project, tmp_path):
    shutil.copytree(trained_project / "runs/splat-1", trained_project / "runs/second")
    lines = [json.dumps({"step": step, "seconds": step, "loss": 1 / step, "psnr": step}) for step in (1, 50)]
    (trained_project / "runs/second/log.jsonl").write_text("\n".join([*lines, '{"step": 6', "[]"]))
    result = nvs.info(project=trained_project, curves=tmp_path / "curves.png")
    second = next(run for run in result.project.runs if run.name == "second")
    assert (second.steps, second.seconds) == (80, 50)  # the steps are the model's own, whatever the log says
    for picture, count in ((result.curves, 2), (nvs.eval(project=trained_project, run="second").curves, 1)):
        below_legend = np.array(Image.open(picture))[40:]
        assert sum((below_legend == ImageColor.getrgb(colour)).all(2).any() for colour in COLORS) == count
    Image.new("RGB", (4, 4)).save(tmp_path / "photo.png")
    with pytest.raises(nvs.NvsError, match="in the way"):
        nvs.info(project=trained_project, curves=tmp_path / "photo.png")
