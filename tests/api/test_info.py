import json
from pathlib import Path

import pytest
import torch

import nvs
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
