"""Test the benchmark harness's verdicts, its baseline and its independent scorers, without timing anything."""

import json
import subprocess

import numpy as np
import pytest
import trimesh
from PIL import Image
from scipy.spatial.transform import Rotation

from nvs.geometry.paths import look_at
from nvs.synthetic.hard_scenes import plain_room, street
from tests.benchmarks import exact_surface, mesh_scoring, scoring, store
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
    upper_half = trimesh.creation.box(bounds=[(-1, 0, -5), (1, 1, -4)])
    assert mesh_scoring.against_blender_depth(upper_half, tmp_path) == [50, 50]


def height_field(height, cells=80):
    """Return the mesh of z = height(x, y) over [-2, 2] x [-2, 2]."""
    x, y = (4 * np.indices((cells + 1, cells + 1)).reshape(2, -1) / cells) - 2
    first = np.flatnonzero((x < 2) & (y < 2))[:, None]
    faces = np.vstack([first + np.array(steps) for steps in ((0, cells + 1, 1), (1, cells + 1, cells + 2))])
    return trimesh.Trimesh(np.column_stack([x, y, height(x, y)]), faces)


def test_the_region_scorer_measures_slope_ripples_holes_and_sky():
    pose = look_at(np.array([0.0, 0, 100]), np.zeros(3), np.array([0.0, 1, 0]))  # Its image spans 4 x 4 of the ground.
    frames = [
        {"file_path": f"frame_{number:06}.jpg", "transform_matrix": (pose * sign).tolist()}
        for number, sign in ((9, 1), (30, -1))
    ]
    transforms = {"w": 100, "h": 100, "cx": 50, "cy": 50, "fl_x": 2500, "fl_y": 2500, "frames": frames}

    def score(mesh, shows="ground", box=(0.1, 0.1, 0.9, 0.9)):
        found = mesh_scoring.in_regions(mesh, transforms, [{"photo": "frame_000012", "shows": shows, "box": box}])
        return {name: value for name, (value,) in found.items()}

    ramp = height_field(lambda x, y: x * np.tan(np.radians(7)))
    assert score(ramp) == pytest.approx({"hit": 100, "rms": 0, "normal": 0, "slope": 7}, abs=1e-3)
    zigzag = score(height_field(lambda x, y: np.abs(x % 0.4 - 0.2) * np.tan(np.radians(30))), "wall")
    assert zigzag == pytest.approx({"hit": 100, "rms": 0.2 * np.tan(np.radians(30)) / 12**0.5, "normal": 30}, rel=0.05)
    ramp.update_faces(ramp.triangles_center[:, 1] < 0)
    assert score(ramp, "sky") == {"sky_hit": 50}
    missed = score(ramp, box=(0.1, 0.1, 0.9, 0.4))
    assert missed["hit"] == 0 and np.isnan(missed["rms"])


def test_the_ground_scorer_finds_sunken_points_and_lost_ground():
    sparse = np.vstack([15 * height_field(lambda x, y: 0.05 * x, 20).vertices, (0, 0, -30)])
    dense = 15 * height_field(lambda x, y: 0.05 * x).vertices
    assert mesh_scoring.against_sparse_ground(dense, sparse) == (0, 100)
    dense[dense[:, 1] > 15, 2] -= 10
    assert mesh_scoring.against_sparse_ground(dense, sparse) == pytest.approx((25, 76), abs=1.5)


def test_the_f_score_aligns_a_mesh_and_counts_what_is_missing_or_invented(tmp_path, monkeypatch):
    monkeypatch.setattr(mesh_scoring, "_ICP_POINTS", 1000)
    room, to_project = trimesh.creation.box((1, 0.8, 0.6)), 3 * trimesh.transformations.euler_matrix(1, 2, 3)
    to_project[3, 3], names, frames = 1, [], []
    np.savetxt(tmp_path / "camera-intrinsics.txt", [[100, 0, 160], [0, 100, 160], [0, 0, 1]])
    rays = np.dstack([*(np.indices((320, 320))[::-1] - 160) / 100, np.ones((320, 320))])
    for index, axis in enumerate(np.vstack([np.eye(3), -np.eye(3)] * 3)):
        position = np.random.default_rng(index).uniform(-0.1, 0.1, 3)
        pose = look_at(position, position + axis) * (1, -1, -1, 1)
        world = rays @ pose[:3, :3].T + 1e-9
        depth = ((np.sign(world) * room.extents / 2 - position) / world).min(-1)
        names.append(f"frame-{index}")
        Image.fromarray(np.rint(1000 * depth).astype(np.uint16)).save(tmp_path / f"{names[-1]}.depth.png")
        np.savetxt(tmp_path / f"{names[-1]}.pose.txt", pose)
        pose[:3, 3] += (0.07, 0.06, 0)  # Only ICP can remove this offset of the colour camera.
        frames.append({"file_path": f"{names[-1]}.color.jpg", "transform_matrix": (to_project @ pose).tolist()})
    (tmp_path / "transforms.json").write_text(json.dumps({"frames": frames}))
    measured = mesh_scoring.MeasuredDepth(tmp_path, names)

    def score(mesh):
        return measured.f_score(mesh.copy().apply_transform(to_project), tmp_path / "transforms.json")

    assert min(score(room)) > 99
    room.update_faces(room.face_normals[:, 2] < 0.5)
    beyond = trimesh.creation.box((0.4, 0.4, 0.4)).apply_translation((1.2, 0, 0))
    precision, recall, _ = score(room + beyond)
    # The room has an area of 3.76, its ceiling 0.8, of which 0.63 is over 5 cm from a wall, and the other box 0.96.
    assert (precision, recall) == pytest.approx((100 * 2.96 / 3.92, 100 * (1 - 0.63 / 3.76)), abs=3)


def test_the_exact_scorer_finds_large_faces_and_a_wall_of_sky(monkeypatch):
    monkeypatch.setattr(exact_surface, "_POINTS", 2000)
    room = trimesh.creation.box(bounds=[(-2.5, -2, 0), (2.5, 2, 2.6)])
    clutter = trimesh.creation.icosphere(3, 0.15).apply_translation((0.2, 0.1, 0.89))
    (_, there), (seen, back) = exact_surface.distances(room + clutter, plain_room(12, (64, 48)))
    on_walls = np.abs(np.abs(seen[:, :2]) - (2.5, 2)).min(1) < 1e-4
    assert np.percentile(there, 90) < 1e-3 and np.percentile(back[on_walls], 99) < 1e-3 and back.max() > 10
    capture = street(4, (64, 48))
    road, wall = (trimesh.creation.box(bounds=[(-900, -5, -1), (900, 70, top)]) for top in (0, 900))
    assert (exact_surface.sky_hits(road, capture), exact_surface.sky_hits(wall, capture)) == (0, 100)
