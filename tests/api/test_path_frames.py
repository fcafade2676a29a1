"""A camera path ends up where it was meant to be, or is refused with the cause."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import nvs
from nvs.formats.splats.io import write_splats
from nvs.formats.splats.metadata import SplatMetadata
from nvs.geometry.poses import rigid, transform_poses
from nvs.project.reference_poses import frame_change
from nvs.synthetic.still_life import still_life
from tests.support.exact_model import ExactModel
from tests.support.exact_run import exact_run, exact_views, serve
from tests.support.nerfstudio import nerfstudio_frame
from tests.support.notes import collected_notes
from tests.support.properties import examples
from tests.support.splats import random_splats

MODEL = ExactModel(still_life(backdrop=False))
POSE = nvs.look_at((3, 1, 2), (0, 0, 0.3)).pose
CURRENT = rigid(np.array([[1, 0, 0], [0, 0, 1], [0, -1, 0]]), np.zeros(3))
OLDER = rigid(np.array([[0, 1, 0], [1, 0, 0], [0, 0, -1]]), np.zeros(3))
VIEWER = {"keyframes": [], "smoothness_value": 0.0, "is_cycle": False, "camera_type": "perspective"}


def similarity(seed, scale=1.0):
    random = np.random.default_rng(seed)
    return rigid(scale * Rotation.from_rotvec(random.normal(size=3)).as_matrix(), random.normal(size=3))


@pytest.fixture
def run(tmp_path, monkeypatch):
    """The source's origin is the middle of its cameras, as COLMAP's is, so centring cannot tell its frames apart."""
    views = exact_views(MODEL, tmp_path / "project", size=(8, 6))
    from_source = rigid(similarity(0)[:3, :3], np.mean([view.camera.position for view in views], axis=0))
    run = exact_run(MODEL, tmp_path / "project", views, ["ring/0.png"], from_source)
    serve(monkeypatch, "render", run, MODEL)
    monkeypatch.chdir(tmp_path)
    return run


def photos(run):
    return np.array([view.camera.pose for view in run.project.views])


def write(name, content):
    Path(name).write_text(json.dumps(content, default=np.ndarray.tolist))


def write_path(pose, **keys):
    frames = [{"camera_to_world": pose.ravel(), "fov": 50}]
    write("path.json", {"render_width": 8, "render_height": 6, "camera_path": frames, **keys})


def used_poses(*file, path="path.json", **options):
    saved = nvs.render(*file, path=path, output="used.json", **options).output
    return np.reshape([each["camera_to_world"] for each in json.loads(saved.read_text())["camera_path"]], (-1, 4, 4))


def train_nerfstudio(run, to_dataset, applied, **options):
    """Write the dataparser of a training on the photos in that frame, and POSE as a path from its viewer."""
    transform, scale = nerfstudio_frame(to_dataset @ photos(run), **options)
    write("parser.json", {"transform": (transform @ applied)[:3].astype(np.float32), "scale": scale})
    write_path(transform_poses(np.diag([scale, scale, scale, 1]) @ transform @ to_dataset, POSE), **VIEWER)


@pytest.mark.parametrize(
    "options",
    [{}, {"orientation": "pca"}, {"orientation": None}, {"centre": "focus"}, {"centre": None}, {"scale_factor": 3}],
)
@pytest.mark.parametrize("applied", [None, np.eye(4), CURRENT, OLDER])
def test_the_photos_show_which_frame_nerfstudio_trained_on(run, applied, options):
    if applied is None:
        train_nerfstudio(run, np.eye(4), np.eye(4), **options)
    else:
        train_nerfstudio(run, np.linalg.inv(run.project.source_to_project), applied, **options)
    np.testing.assert_allclose(used_poses(dataparser="parser.json")[0], POSE, atol=1e-4)


@pytest.mark.parametrize("dataparser", ["parser.json", None])
def test_a_dataset_with_a_colmap_model_has_nerfstudios_assumed_transform(run, tmp_path, dataparser):
    to_source = np.linalg.inv(run.project.source_to_project)
    write("transforms.json", {"frames": [{"transform_matrix": pose} for pose in to_source @ photos(run)]})
    (tmp_path / "colmap/sparse/0").mkdir(parents=True)
    train_nerfstudio(run, to_source, OLDER)
    if dataparser is None:
        write_path(np.linalg.inv(OLDER) @ to_source @ POSE)
    np.testing.assert_allclose(used_poses(dataparser=dataparser, path_frame="transforms.json")[0], POSE, atol=1e-4)


def test_a_nerfstudio_path_needs_its_own_dataparser(run):
    train_nerfstudio(run, np.linalg.inv(run.project.source_to_project), CURRENT)
    with pytest.raises(nvs.NvsError, match=r"from nerfstudio.*--dataparser"):
        used_poses()
    with pytest.raises(nvs.NvsError, match="fits with --path-frame source"):
        used_poses(dataparser="parser.json", path_frame="project")
    write("other.json", {"frames": [{"transform_matrix": pose} for pose in similarity(1) @ photos(run)]})
    with pytest.raises(nvs.NvsError, match="not this project's source"):
        used_poses(dataparser="parser.json", path_frame="other.json")
    for seed in range(1, 20):
        train_nerfstudio(run, similarity(seed), np.eye(4))
        with pytest.raises(nvs.NvsError, match="a training on other poses"):
            used_poses(dataparser="parser.json")
    write("parser.json", {"transform": np.eye(4)[:3], "scale": 1})
    with pytest.raises(nvs.NvsError, match="does not show whether"):
        used_poses(dataparser="parser.json")


def test_a_path_without_references_is_used_as_it_is(run):
    for keys, options in (({}, {}), (VIEWER | {"generator": "nvs"}, {}), (VIEWER, {"path_frame": "project"})):
        write_path(POSE, **keys)
        np.testing.assert_allclose(used_poses(**options)[0], POSE, atol=1e-9)


def test_nerfstudios_crop_is_named(run):
    write_path(POSE, crop={"crop_center": [0, 0, 0]})
    with collected_notes() as notes:
        used_poses(path_frame="project")
    assert "sets crop" in notes[0]


@pytest.mark.parametrize("saved_in", [None, "source"])
def test_a_saved_path_follows_the_scene_into_a_new_frame(run, monkeypatch, saved_in):
    def process_again(poses):
        views = [
            replace(view, camera=view.camera.at(pose)) for view, pose in zip(run.project.views, poses, strict=True)
        ]
        serve(monkeypatch, "render", replace(run, project=replace(run.project, views=views)), MODEL)

    before, change = used_poses(path="orbit", frames=3), similarity(5, scale=2.5)
    nvs.render(frames=3, output="path.json", path_frame=saved_in)
    poses = transform_poses(change, photos(run))
    poses[4] = similarity(6)  # one photo is placed differently this time
    process_again(poses)
    np.testing.assert_allclose(used_poses(), transform_poses(change, before), atol=1e-9)
    process_again([similarity(seed) for seed in range(len(poses))])
    with pytest.raises(nvs.NvsError, match="made for other photos"):
        used_poses()


@examples(30)
@given(st.integers(0, 10**6), st.integers(3, 12), st.floats(-3, 3))
def test_a_change_of_frame_is_found_despite_noise(seed, count, log_scale):
    change, random = similarity(seed, 10**log_scale), np.random.default_rng(seed)
    before = {str(index): similarity(seed + 1 + index) for index in range(count)}
    noisy = {name: rigid(np.eye(3), random.normal(0, 1e-4, 3)) @ pose for name, pose in before.items()}
    found = frame_change(before, {name: transform_poses(change, pose) for name, pose in noisy.items()})
    np.testing.assert_allclose(found, change, atol=5e-3 * 10**log_scale)


def test_paths_for_a_splat_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_splats(tmp_path / "a.ply", random_splats(5), SplatMetadata())
    in_file = used_poses("a.ply", path="orbit", frames=2, up="x", path_frame="source")
    nvs.render("a.ply", frames=2, up="x", output="path.json")
    np.testing.assert_allclose(used_poses("a.ply", up="z"), in_file, atol=1e-9)

    write_path(POSE, **VIEWER)
    with pytest.raises(nvs.NvsError, match="from nerfstudio"):
        used_poses("a.ply")
    stated = b"comment Generated by Nerstudio 1.1.5\ncomment Vertical Axis: z\nelement"
    (tmp_path / "a.ply").write_bytes((tmp_path / "a.ply").read_bytes().replace(b"element", stated, 1))
    np.testing.assert_allclose(used_poses("a.ply")[0], POSE, atol=1e-9)
