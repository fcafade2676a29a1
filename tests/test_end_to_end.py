"""Photos to a mesh through the real COLMAP, held against the exact scene that the photos were generated from."""

import json
import shutil
from pathlib import Path

import av
import numpy as np
import pytest
import trimesh
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

import nvs
from nvs.synthetic.still_life import photo_cameras, still_life
from tests.cli.running import interrupt_training_at, invoke, suggested
from tests.cli.sources import snapshot

TRUE_POSES = np.array([camera.pose for camera in photo_cameras()])


@pytest.fixture(scope="module")
def demo_result(tmp_path_factory):
    """The demo, through the real COLMAP, on a budget of steps so that it does not depend on the machine's speed."""
    return nvs.demo(project=tmp_path_factory.mktemp("demo"), steps=1500, device="cpu")


@pytest.fixture(scope="module")
def poses(demo_result):
    frames = json.loads((demo_result.project / "transforms.json").read_text())["frames"]
    return np.array([frame["transform_matrix"] for frame in sorted(frames, key=lambda f: Path(f["file_path"]).name)])


@pytest.fixture(scope="module")
def alignment(poses):
    """The rotation from the project's frame to the scene's, and the function that carries points over."""
    assert len(poses) == len(TRUE_POSES)
    ours, truth = poses[:, :3, 3], TRUE_POSES[:, :3, 3]
    spread, true_spread = ours - ours.mean(0), truth - truth.mean(0)
    rotation, _ = Rotation.align_vectors(true_spread, spread)
    scale = np.linalg.norm(true_spread) / np.linalg.norm(spread)
    return rotation, lambda points: scale * rotation.apply(points - ours.mean(0)) + truth.mean(0)


@pytest.fixture(scope="module")
def mesh_points(demo_result, alignment):
    """Points spread evenly over the mesh, whose flat parts have few vertices."""
    x, up, back = trimesh.sample.sample_surface(trimesh.load_mesh(demo_result.mesh, process=False), 10**6, seed=0)[0].T
    return alignment[1](np.column_stack([x, -back, up]))


def test_every_photo_is_posed_where_it_was_taken(poses, alignment):
    rotation, to_scene = alignment
    truth = TRUE_POSES[:, :3, 3]
    radius = np.sqrt(np.mean(np.sum((truth - truth.mean(0)) ** 2, axis=1)))
    errors = np.linalg.norm(to_scene(poses[:, :3, 3]) - truth, axis=1) / radius
    turns = rotation * Rotation.from_matrix(poses[:, :3, :3]) * Rotation.from_matrix(TRUE_POSES[:, :3, :3]).inv()
    assert np.median(errors) < 0.001
    assert errors.max() < 0.002
    assert np.degrees(turns.magnitude()).max() < 0.2


def test_the_scene_stands_upright(alignment):
    assert np.degrees(np.arccos(alignment[0].apply([0, 0, 1])[2])) < 0.3


def test_held_out_photos_are_reproduced(demo_result):
    assert demo_result.psnr > 29.5
    assert demo_result.ssim > 0.94


def test_the_mesh_lies_on_the_subject(mesh_points):
    """In the scene's units: a pixel covers about 0.005, and the plinth has a radius of 1 and its top at 0.

    Its side is seen only at a slant, and is rougher. The floor, at -0.3, is too plain for splats to place.
    """
    near = mesh_points[np.linalg.norm(mesh_points[:, :2], axis=1) < 1.2]
    for lowest, median, nearly_all in ((-0.03, 0.007, 0.035), (-0.25, 0.015, 0.09)):
        distances = still_life().distance(near[near[:, 2] > lowest])
        assert np.median(distances) < median
        assert np.percentile(distances, 95) < nearly_all


def test_the_mesh_covers_the_subject(mesh_points):
    seen = []
    for camera in photo_cameras(7, (64, 48)):
        rays = camera.directions(camera.pixel_centres()).reshape(-1, 3)
        reach = still_life().surface(camera).depth.reshape(-1) / (rays @ -camera.pose[:3, 2])
        seen.extend(camera.position + rays * reach[:, None])
    gaps, _ = KDTree(mesh_points).query([point for point in seen if np.linalg.norm(point[:2]) < 1.01])
    assert np.percentile(gaps, 95) < 0.04


def test_the_video_goes_round_and_comes_back(demo_result):
    with av.open(str(demo_result.video)) as video:
        frames = np.array([frame.to_ndarray(format="gray")[::4, ::4] for frame in video.decode(video=0)], np.float32)
    opposite, closing = (np.abs(frames[index] - frames[0]).mean() for index in (len(frames) // 2, -1))
    assert len(frames) == 180
    assert closing < 0.6 * opposite


def test_the_score_is_of_photos_that_were_held_out(demo_result):
    metrics = json.loads(demo_result.model.with_name("metrics.json").read_text())
    assert (metrics["split"], metrics["psnr"], demo_result.views) == ("test", demo_result.psnr, 4)
    assert [view["name"][:9] for view in metrics["per_view"]] == [f"photo_{index:03}" for index in (0, 8, 16, 24)]


def test_an_interrupted_demo_stops_and_leaves_the_current_project_alone(demo_result, trained_project, monkeypatch):
    monkeypatch.chdir(trained_project)
    before = snapshot(trained_project)
    shutil.copytree(demo_result.project, "nvs-demo")
    interrupt_training_at(monkeypatch, 0)
    stopped = nvs.demo()
    assert (stopped.run, stopped.finished, stopped.psnr, stopped.video) == ("splat-2", False, None, None)
    shutil.rmtree("nvs-demo")
    assert snapshot(trained_project) == before


def test_a_second_demo_keeps_the_work_of_the_first(demo_result, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(demo_result.project, "nvs-demo")
    steps = json.loads(Path("nvs-demo/runs/splat-1/config.json").read_text())["steps"]
    output = invoke("demo", "--steps", steps, "--device", "cpu").stdout
    assert output.count("Kept") == 3
    assert f"PSNR {demo_result.psnr:.2f} dB" in output
    assert suggested(output) == [["render", "--path", "spiral", "-p", "nvs-demo"]]
    assert [path.name for path in Path().iterdir()] == ["nvs-demo"]
