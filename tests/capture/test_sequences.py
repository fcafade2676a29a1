"""RealEstate10K and CO3D, written here from their specifications, in `nvs process` and as scenes for pretraining."""

import gzip
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import nvs
from nvs.capture.loaders.source import read_source
from nvs.geometry.camera import Camera
from nvs.project.directory import open_project
from nvs.synthetic.still_life import photo_cameras
from nvs.training.stored_scenes import stored_scenes

CAMERAS = [replace(each, fy=1.1 * each.fx, cx=17.0, cy=13.5) for each in photo_cameras(6, (40, 24))]
POINTS = np.random.default_rng(0).uniform(-0.3, 0.3, (20, 3))


def write_picture(path, level, mode="RGB"):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.new("L", (40, 24), level)
    if mode == "L":  # a mask
        image.paste(0, (20, 0, 30, 24))
        image.paste(255, (30, 0, 40, 24))
    image.convert(mode).save(path)


def write_clip(folder, name="clip", names=lambda index: f"{33367 * index}.png"):
    """Frame N has the grey level 10 N."""
    lines = ["https://www.youtube.com/watch?v=example"]
    for index, c in enumerate(CAMERAS):
        matrix = np.diag([1, -1, -1]) @ np.linalg.inv(c.pose)[:3]
        numbers = c.fx / 40, c.fy / 24, c.cx / 40, c.cy / 24, 0, 0, *matrix.ravel()
        lines.append(" ".join([str(33367 * index), *(f"{each:.9f}" for each in numbers)]))
        write_picture(folder / name / names(index), 10 * index)
    (folder / f"{name}.txt").write_text("\n".join(lines) + "\n")
    return folder / f"{name}.txt"


def write_category(folder, kind):
    """It has the sequences a and b. Frame N has the grey level 10 N, and a mask whose left half is 200."""
    records, (across, down) = [], (12, 12) if kind == "ndc_isotropic" else (20, 12)
    for name in "ab":
        for index, c in enumerate(CAMERAS):
            rotation = c.pose[:3, :3] * (-1, 1, -1)  # Its columns point left, up and forward.
            viewpoint = {"R": rotation.tolist(), "T": (-c.position @ rotation).tolist()}
            viewpoint |= {"focal_length": [c.fx / across, c.fy / down]} | ({"intrinsics_format": kind} if kind else {})
            viewpoint["principal_point"] = [(20 - c.cx) / across, (12 - c.cy) / down]
            # PyTorch3D's projection, whose NDC point left and up, must give the camera's pixels.
            local = POINTS @ rotation + viewpoint["T"]
            ndc = local[:, :2] / local[:, 2:] * viewpoint["focal_length"] + viewpoint["principal_point"]
            assert np.allclose((20, 12) - ndc * (across, down), c.project(POINTS)[0])
            image, mask = (f"{name}/{part}/frame{index + 1:06}.png" for part in ("images", "masks"))
            write_picture(folder / image, 10 * index)
            write_picture(folder / mask, 200, "L")
            files = {"image": {"path": f"vase/{image}", "size": [24, 40]}, "mask": {"path": f"vase/{mask}"}}
            records.append({"sequence_name": name, "frame_number": index, "viewpoint": viewpoint, **files})
    (folder / "frame_annotations.jgz").write_bytes(gzip.compress(json.dumps(records).encode()))
    return folder


def write_set_list(path, **sets):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({key: [[name, n, ""] for n in numbers] for key, (name, numbers) in sets.items()}))
    return path


def assert_exact(cameras):
    for camera, true in zip(cameras, CAMERAS, strict=True):
        assert np.allclose(camera.project(POINTS)[0], true.project(POINTS)[0], atol=1e-4)


def cameras_of(capture):
    return [Camera(*s.size, s.lens.fx, s.lens.fy, s.lens.cx, s.lens.cy, s.pose) for s in capture.shots]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n\r\n")])
@pytest.mark.parametrize("names", [lambda n: f"{33367 * n}.png", lambda n: f"{n}.png", lambda n: f"f{n + 7}.PNG"])
def test_a_clip_is_read_by_its_file_or_its_folders(tmp_path, encoding, newline, names):
    path = write_clip(tmp_path, names=names)
    path.write_bytes(path.read_text().replace("\n", newline).encode(encoding))
    for source in (path, tmp_path, tmp_path / "clip"):
        capture = read_source(source, [])
        assert [shot.name for shot in capture.shots] == list(map(names, range(6)))
        assert_exact(cameras_of(capture))


def test_a_missing_frame_never_shifts_the_poses(tmp_path):
    named, counted = write_clip(tmp_path), write_clip(tmp_path, "counted", lambda index: f"{index}.png")
    (tmp_path / "clip/33367.png").unlink()
    (tmp_path / "counted/1.png").unlink()
    capture = read_source(named, [])
    assert len(capture.left_out) == 1 and np.allclose(capture.shots[1].pose, CAMERAS[2].pose, atol=1e-6)
    with pytest.raises(nvs.NvsError, match=r"6 cameras, and .* 5 pictures"):
        read_source(counted, [])
    with pytest.raises(nvs.NvsError, match="2 clips"):
        read_source(tmp_path, [])
    named.write_text(named.read_text()[:-30])
    with pytest.raises(nvs.NvsError, match="Line 7"):
        read_source(named, [])


@pytest.mark.parametrize("kind", [None, "ndc_norm_image_bounds", "ndc_isotropic"])
def test_both_kinds_of_ndc_give_the_exact_cameras(tmp_path, kind):
    assert_exact(cameras_of(read_source(write_category(tmp_path, kind) / "b", [])))
    scene = stored_scenes([tmp_path / "b"], 0, 64)(0)
    assert_exact(scene.cameras)
    image = scene.image(3)
    assert np.allclose(image.rgba[:, 5, 5], np.array([30, 30, 30, 255]) * 200 / 255**2)
    depths = image.camera.project(POINTS)[1]
    assert image.bounds[0] < depths.min() < depths.max() < image.bounds[1]


def test_a_sequence_becomes_a_project_with_alpha_and_its_split(tmp_path):
    category = write_category(tmp_path / "vase", "ndc_isotropic")
    write_set_list(category / "set_lists/set_lists_manyview_dev_0.json", train=("a", range(4)), test=("a", (4, 5)))
    assert nvs.process(category / "a", project=tmp_path / "project").kind == "co3d"
    project = open_project(tmp_path / "project")
    assert project.has_alpha and [view.split for view in project.views] == ["train"] * 4 + ["test"] * 2
    assert len(stored_scenes([project.root], 0, 64)(0).cameras) == 4
    with pytest.raises(nvs.NvsError, match="one of its sequences"):
        read_source(category, [])
    (category / "frame_annotations.jgz").write_bytes(b"[]")
    with pytest.raises(nvs.NvsError, match="damaged"):
        read_source(category / "a", [])


def test_pretraining_visits_each_scene_once_an_epoch_and_keeps_to_the_training_frames(tmp_path):
    write_clip(tmp_path / "clips")
    shutil.rmtree(write_clip(tmp_path / "clips", "gone").with_suffix(""))
    category = write_category(tmp_path / "co3d/vase", None)
    write_set_list(category / "set_lists/set_lists_fewview_train.json", train=("a", range(4)), test=("b", range(6)))
    supply = stored_scenes([tmp_path], 0, 20)
    for epoch in range(3):
        assert sorted(len(supply(2 * epoch + turn).cameras) for turn in range(2)) == [4, 6]
    assert supply(0).image(0).rgba.shape == (4, 12, 20)
    other = write_set_list(category / "set_lists.json", train_known=("b", range(3)), train_unseen=("b", (3, 4)))
    assert len(stored_scenes([other], 0, 20)(0).cameras) == 3


def test_a_datasets_test_split_is_trained_on_only_if_it_is_named(tmp_path):
    write_clip(tmp_path / "clips/train")
    (write_clip(tmp_path / "clips/Test").with_suffix("") / "0.png").unlink()
    for folder, photos in (("clips", 6), ("clips/Test", 5)):
        supply = stored_scenes([tmp_path / folder], 0, 20)
        assert {len(supply(number).cameras) for number in range(2)} == {photos}
    category = write_category(tmp_path / "vase", None)
    write_set_list(category / "set_lists/set_lists_manyview_dev_0.json", train=("a", range(4)), test=("a", (4, 5)))
    for path, counts in ((category, {4, 6}), (category / "a", {4})):
        supply = stored_scenes([path], 0, 20)
        assert {len(supply(number).cameras) for number in range(2)} == counts


def test_a_scene_that_cannot_be_used_gives_its_turn_to_another(tmp_path):
    write_clip(tmp_path)
    for picture in sorted(write_clip(tmp_path, "short").with_suffix("").iterdir())[2:]:
        picture.unlink()
    supply = stored_scenes([tmp_path], 0, 64)
    assert [len(supply(number).cameras) for number in range(4)] == [6] * 4
    with pytest.raises(nvs.NvsError, match="None of the stored scenes"):
        stored_scenes([tmp_path / "short.txt"], 0, 64)
