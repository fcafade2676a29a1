"""Test the benchmark harness's verdicts, its baseline and its independent scorers, without timing anything."""

import json
import subprocess

import numpy as np
import pytest
import trimesh
from PIL import Image
from scipy.spatial.transform import Rotation

from tests.benchmarks import scoring, store
from tests.benchmarks.__main__ import run
from tests.benchmarks.figures import Figure, no_slower
from tests.benchmarks.measuring import Bench, BenchError, Version, export_baseline
from tests.benchmarks.rows import ROWS, Row


@pytest.mark.parametrize(
    ("row", "status", "message"),
    [
        (Row(lambda *_: [Figure("PSNR", 31, at_least=30), no_slower("time", [9, 2.1], [2, 3])]), 0, "met"),
        (Row(lambda *_: [no_slower("time", [2.3], [2, 3])]), 1, "row MISSED: time"),
        (Row(lambda *_: [Figure("PSNR", None, at_least=30)]), 1, "row NOT MEASURED: PSNR"),
        (Row(lambda *_: [Figure("PSNR", np.nan)]), 1, "row NOT MEASURED: PSNR"),
        (Row(lambda *_: []), 1, "no figures"),
        (Row(lambda *_: [Figure("PSNR", {}["psnr"])]), 1, "row FAILED: 'psnr'"),
        (Row(lambda *_: [Figure("PSNR", 31)], ("lego",)), 1, "needs the data set"),
    ],
)
def test_a_run_passes_only_if_every_target_is_measured_and_met(row, status, message, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(store, "STORE", tmp_path)
    monkeypatch.setattr(store, "key_of", lambda *_: "key")
    monkeypatch.setitem(ROWS, "row", row)
    for _ in ("measured", "stored"):
        assert run(Bench(None, Version("baseline", tmp_path), "cpu", None), ["row"]) == status
        assert message in capsys.readouterr().out


def test_the_baseline_runs_the_commit_and_not_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "cli/nvs_cli").mkdir(parents=True)
    (tmp_path / "cli/nvs_cli/__init__.py").touch()
    (tmp_path / "cli/nvs_cli/__main__.py").write_text("import nvs")
    (tmp_path / "nvs.py").write_text("print(1)")
    monkeypatch.chdir(tmp_path)
    for command in ("init", "add .", "-c user.name=a -c user.email=a@b -c commit.gpgsign=false commit -m first"):
        subprocess.run(["git", *command.split()], check=True)
    (tmp_path / "nvs.py").write_text("print(2)")
    assert export_baseline("HEAD", tmp_path / "out", tmp_path).nvs().result == 1
    with pytest.raises(BenchError, match="no commit 'absent'"):
        export_baseline("absent", tmp_path / "out", tmp_path)


def test_the_pose_scorers_ignore_the_frame_and_find_a_misplaced_camera():
    turns = Rotation.from_euler("xz", [(70, 10 * index) for index in range(36)], degrees=True).as_matrix()
    truth = {f"{index:02}": np.c_[turn, 10 * turn[:, 2]] for index, turn in enumerate(turns)}
    frame = Rotation.from_rotvec([1, 2, 0.5]).as_matrix()
    poses = {stem: frame @ pose * (1, 1, 1, 3) + (0, 0, 0, 7) for stem, pose in truth.items()}
    assert np.max([*scoring.pose_errors(poses, truth), scoring.rolls(poses)]) < 1e-6
    assert scoring.jumps(poses) == pytest.approx(2 * np.sin(np.radians(5)))

    poses["05"][:, :3] = poses["05"][:, :3] @ Rotation.from_euler("z", 120, degrees=True).as_matrix()
    poses["05"][0, 3] += 3 * 100
    distances = scoring.gps_distances(poses, {stem: pose[:, 3] for stem, pose in truth.items()})
    assert distances == pytest.approx(100 * (np.arange(36) == 5), abs=1e-6)
    assert scoring.rolls(poses)[5] == pytest.approx(120, abs=3)
    assert sorted(np.argsort(scoring.jumps(poses))[-2:]) == [4, 5]


def test_the_mesh_scorer_counts_hits_on_the_surface_and_on_empty_pixels(tmp_path):
    image = np.full((16, 16, 4), 255, np.uint8)
    image[:, 8:] = 0
    Image.fromarray(image).save(tmp_path / "r.png")
    Image.new("RGB", (16, 16), (127, 127, 127)).save(tmp_path / "r_depth_0001.png")
    split = {"camera_angle_x": 0.1, "frames": [{"file_path": "./r", "transform_matrix": np.eye(4).tolist()}]}
    (tmp_path / "transforms_test.json").write_text(json.dumps(split))
    trimesh.creation.box(bounds=[(-1, 0, -5), (1, 1, -4)]).export(tmp_path / "upper-half.ply")
    assert scoring.mesh_against_depth(tmp_path / "upper-half.ply", tmp_path) == [50, 50]
