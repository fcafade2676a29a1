import json
import shutil

import pytest

import nvs
from tests.cli.running import interrupt_training_at
from tests.cli.sources import snapshot


def test_the_score_is_of_photos_that_were_held_out(demo_result):
    metrics = json.loads(demo_result.model.with_name("metrics.json").read_text())
    assert (metrics["split"], metrics["psnr"], demo_result.views) == ("test", demo_result.psnr, 4)
    assert [view["name"][:9] for view in metrics["per_view"]] == [f"photo_{index:03}" for index in (0, 8, 16, 24)]


def test_a_users_project_or_folder_is_refused(trained_project, tmp_path):
    before = snapshot(tmp_path)
    for folder in (trained_project, tmp_path):
        with pytest.raises(nvs.NvsError, match="--project"):
            nvs.demo(project=folder)
    assert snapshot(tmp_path) == before


def test_an_interrupted_demo_stops_and_leaves_the_current_project_alone(demo_result, trained_project, monkeypatch):
    monkeypatch.chdir(trained_project)
    before = snapshot(trained_project)
    shutil.copytree(demo_result.project, "nvs-demo")
    interrupt_training_at(monkeypatch, 0)
    stopped = nvs.demo()
    assert (stopped.run, stopped.finished, stopped.psnr, stopped.video) == ("splat-2", False, None, None)
    shutil.rmtree("nvs-demo")
    assert snapshot(trained_project) == before
