import json

import numpy as np
import pytest

from nvs.api.process import process
from nvs.errors import NvsError
from nvs.project.directory import open_project
from tests.capture import datasets
from tests.capture.datasets import edit_json, photograph, ring, save, sky_error, write_transforms_scene


def imported(source, **options):
    return open_project(process(source, project=source.parent / "project", **options).project)


@pytest.mark.parametrize(
    "scene, max_size, size",
    [
        ({}, 1600, (64, 48)),
        ({"k1": 0.3, "cx": 29, "cy": 26}, 1600, (64, 48)),
        ({"k1": -0.15}, 1600, (64, 48)),
        ({"k1": 0.2, "size": (256, 192)}, 96, (96, 72)),
        ({"orientation": 6, "cx": 29, "cy": 26}, 1600, (48, 64)),
        ({"orientation": 3, "cx": 29, "k1": 0.1}, 1600, (64, 48)),
    ],
)
def test_every_pixel_shows_what_its_camera_sees(tmp_path, scene, max_size, size):
    project = imported(write_transforms_scene(tmp_path / "source", **scene), max_size=max_size)
    assert {(view.camera.width, view.camera.height) for view in project.views} == {size}
    mean, worst = sky_error(project)
    assert mean < 0.7  # half a pixel off would be about 3
    assert worst < 5  # so there is no border either


def test_a_scene_in_map_coordinates_is_centred_stood_upright_and_keeps_its_scale(tmp_path):
    motion = datasets.random_motion(0)
    motion[:3, 3] += 5e6
    project = imported(write_transforms_scene(tmp_path / "source", motion @ ring()))
    poses = np.array([view.camera.pose for view in project.views])
    np.testing.assert_allclose(poses, project.source_to_project @ motion @ ring(), atol=1e-6)
    np.testing.assert_allclose(poses[:, 2, 3], 1, atol=0.01)
    np.testing.assert_allclose(np.hypot(poses[:, 0, 3], poses[:, 1, 3]), 3, atol=0.01)


@pytest.mark.parametrize(
    "place, given", [("sparse/0", "."), ("sparse", "."), ("colmap/sparse/1", "."), ("sparse/0", "sparse/0")]
)
def test_colmap_models_are_found_and_undistorted(tmp_path, place, given):
    source, names = tmp_path / "source", ["a b.png", "left/é.png", "right/é.png", "gone.png"]
    datasets.write_colmap_text(source / place, ring(), names, k1=0.2)
    datasets.write_colmap_text(source / "colmap/sparse/0", ring()[:1], names[:1])  # a false start
    for name, pose in zip(names[:3], ring(), strict=False):
        save(source / "images" / name, photograph(pose, k1=0.2))
    result = process(source / given, project=tmp_path / "project")
    project = open_project(result.project)
    assert [view.name for view in project.views] == names[:3]
    assert result.left_out == project.manifest["left_out"] == {"gone.png": "the file is missing"}
    assert sky_error(project)[0] < 0.7
    points, colours = project.read_points()
    np.testing.assert_allclose(points[colours[:, 0] == 1][0], (project.source_to_project @ (0.1, 0.2, 0.3, 1))[:3])


def test_a_blender_scene_keeps_its_frame_splits_times_and_bytes(tmp_path):
    source, poses = tmp_path / "source", {"test": datasets.random_motion(0), "train": datasets.random_motion(1)}
    for split, pose in poses.items():
        save(source / split / "r_0.png", np.dstack([photograph(pose), np.full((48, 64), 200, np.uint8)]))
        frames = [{"file_path": f"./{split}/r_0", "time": 0.5, "transform_matrix": pose.tolist()}]
        scene = {"camera_angle_x": 2 * np.arctan(32 / 60), "frames": frames}
        (source / f"transforms_{split}.json").write_text(json.dumps(scene))
    project = imported(source)
    assert project.has_alpha
    assert sky_error(project)[1] <= 0.51
    for view, split in zip(project.views, poses, strict=True):
        assert (view.name, view.split, view.time) == (f"{split}/r_0.png", split, 0.5)
        np.testing.assert_array_equal(view.camera.pose, poses[split])
        assert view.picture_path.read_bytes() == (source / view.name).read_bytes()
    assert {"train_filenames", "val_filenames", "test_filenames"} < set(
        json.loads((project.root / "transforms.json").read_text())
    )


def test_bad_pictures_are_left_out_by_name_and_the_rest_go_on(tmp_path):
    source = write_transforms_scene(
        tmp_path / "source", ring(5), ["a.jpg", "a.png", "cut.png", "square.png", "text.png"]
    )
    (source / "cut.png").write_bytes((source / "cut.png").read_bytes()[:500])
    (source / "text.png").write_text("text")
    save(source / "square.png", np.zeros((48, 48, 3), np.uint8))
    project = imported(source)
    assert [view.name for view in project.views] == ["a.jpg", "a_2.png"]
    assert sorted(project.manifest["left_out"]) == ["cut.png", "square.png", "text.png"]
    assert str(tmp_path) not in (project.root / "nvs.json").read_text()


def test_a_picture_with_two_poses_is_refused(tmp_path):
    source = write_transforms_scene(tmp_path / "source")
    edit_json(source / "transforms.json", lambda scene: scene["frames"][1].update(file_path="images/0.png"))
    with pytest.raises(NvsError, match="two different cameras"):
        imported(source)


def test_accents_may_be_spelled_differently_on_disk(tmp_path):
    source = write_transforms_scene(tmp_path / "source", ring(2), ["\u00e9.png", "b.png"])
    edit_json(source / "transforms.json", lambda scene: scene["frames"][0].update(file_path="e\u0301.png"))
    root = imported(source).root
    edit_json(root / "transforms.json", lambda scene: scene["frames"][1].update(file_path="images/e\u0301.png"))
    assert [view.read_picture().shape for view in open_project(root).views] == [(48, 64, 3)] * 2
