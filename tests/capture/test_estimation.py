import subprocess
from contextlib import contextmanager

import numpy as np
import pytest

from nvs import progress
from nvs.api.process import process
from nvs.errors import NvsError
from nvs.geometry.poses import fit_similarity, transform_poses
from nvs.project.directory import open_project
from nvs.synthetic.still_life import photo_cameras, still_life
from tests.capture.datasets import ask_pycolmap, save


def write_noise(folder, count):
    for index in range(count):
        save(folder / f"{index}.png", np.random.default_rng(index).integers(256, size=(60, 80, 3), dtype=np.uint8))
    return folder


def test_an_untidy_folder_of_photos_is_posed(tmp_path):
    scene, cameras = still_life(), photo_cameras(30, (400, 300))[:9]
    names = [f"my photos é/{(4 * index) % 9} a.jpg" for index in range(9)]
    for name, camera in zip(names, cameras, strict=True):
        pixels = np.rint(255 * scene.picture(camera)[..., :3]).astype(np.uint8)
        save(tmp_path / "source" / name, np.rot90(pixels), orientation=6, comment="secret")
    (tmp_path / "source/cut.jpg").write_bytes((tmp_path / "source" / names[0]).read_bytes()[:3000])
    save(tmp_path / "source/blank.png", np.full((90, 120), 200, np.uint8))

    result = process(tmp_path / "source", project=tmp_path / "source/projet é", max_size=200)

    assert [(name, reason.split(";")[0]) for name, reason in result.left_out.items()] == [
        ("blank.png", "it has almost no detail"),
        ("cut.jpg", "it is damaged"),
    ]
    assert all(reason in result.report.read_text() for reason in result.left_out.values())
    project = open_project(result.project)
    views = {view.name: view for view in project.views}
    found, truth = np.array([views[name].camera.pose for name in names]), np.array([each.pose for each in cameras])
    similarity = fit_similarity(found[:, :3, 3], truth[:, :3, 3])
    np.testing.assert_allclose(transform_poses(similarity, found), truth, atol=0.04)
    assert similarity[2, 2] / np.linalg.norm(similarity[2, :3]) > np.cos(np.radians(4))
    assert project.views[0].camera.fx == pytest.approx(cameras[0].fx / 2, rel=0.03)
    assert project.views[0].read_picture().shape == (150, 200, 3)
    assert not any(b"secret" in view.picture_path.read_bytes() for view in project.views)
    np.testing.assert_array_equal(project.source_to_project, np.eye(4))

    code = """
model = pycolmap.Reconstruction(sys.argv[1])
model.update_point_3d_errors()
centres = {image.name: image.projection_center().tolist() for image in model.images.values()}
answer = model.compute_mean_reprojection_error(), centres
"""
    error, centres = ask_pycolmap(code, project.root / "colmap")
    assert 0 < error < 0.4
    np.testing.assert_allclose([centres[name] for name in names], found[:, :3, 3], atol=1e-9)


@pytest.mark.parametrize("count, message", [(2, "at least 3 photos"), (3, "None of the 3 photos")])
def test_unrelated_photos_get_one_message_and_leave_nothing(tmp_path, capfd, count, message):
    with pytest.raises(NvsError, match=message):
        process(write_noise(tmp_path / "source", count), project=tmp_path / "new/project")
    assert not (tmp_path / "new").exists()
    assert capfd.readouterr() == ("", "")


def test_an_interruption_ends_the_worker_and_leaves_no_project(tmp_path, monkeypatch):
    class Interrupting(progress.Reporter):
        @contextmanager
        def task(self, title):
            if title == "Finding features":
                raise KeyboardInterrupt
            yield progress.Task()

    workers, start = [], subprocess.Popen
    monkeypatch.setattr(
        subprocess, "Popen", lambda *args, **kwargs: workers.append(start(*args, **kwargs)) or workers[-1]
    )
    with progress.reporting_to(Interrupting()), pytest.raises(KeyboardInterrupt):
        process(write_noise(tmp_path / "source", 3), project=tmp_path / "project")
    assert workers[0].poll() not in (None, 0)
    assert [path.name for path in (tmp_path / "project").iterdir()] == [".process"]
