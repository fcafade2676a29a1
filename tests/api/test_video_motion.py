"""Rolling shutter and motion blur, on a portrait video that is sampled in time from the exact scene."""

import json
import shutil
import signal

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

import nvs
from nvs.geometry.shutter import READOUT, TIME_VARIANCE, VELOCITY
from nvs.project.directory import open_project
from nvs.project.runs import open_run
from nvs.training import loop
from tests.formats.samples import write_video
from tests.support.handheld import FPS, HandheldVideo, frame_number

VIDEO = HandheldVideo(frames=36, size=(320, 240), readout=0.025, exposure=1 / 60, samples=3)
HOLDOUT = 5


@pytest.fixture(scope="module")
def processed(tmp_path_factory):
    """A tag turns the frames a quarter anticlockwise, so the sensor's rows are read from left to right."""
    folder = tmp_path_factory.mktemp("handheld")
    write_video(str(folder / "a.mp4"), [VIDEO.picture(k / FPS) for k in range(VIDEO.frames)], rotation=(90, False))
    return nvs.process(folder / "a.mp4", project=folder / "project", frames=18).project


@pytest.fixture
def project(processed, tmp_path):
    return shutil.copytree(processed, tmp_path / "project")


def train(project, **options):
    return nvs.train(project=project, holdout=HOLDOUT, device="cpu", **options)


def readout_seconds(readout, camera):
    return readout * (camera.width / camera.fx, camera.height / camera.fy)


def test_process_measures_the_velocities_and_the_readout(processed):
    opened = open_project(processed)
    assert readout_seconds(opened.readout, opened.views[0].camera) == pytest.approx([VIDEO.readout, 0], abs=0.004)
    exact = []
    for view in opened.views:
        before, after = (VIDEO.camera((frame_number(view) + k) / FPS).pose[:3, :3] for k in (-0.5, 0.5))
        x, y, z = Rotation.from_matrix(before.T @ after).as_rotvec() * FPS
        exact.append((-y, x, z))
    errors = np.array([view.velocity[:3] for view in opened.views]) - exact
    assert np.linalg.norm(errors) < 0.3 * np.linalg.norm(exact)


def test_training_finds_the_exposure_and_predicts_held_out_frames_better(project):
    train(project, steps=400, settings={"camera_motion": False})
    without = nvs.eval(project=project).psnr
    train(project, steps=400)
    run, scores = open_run(open_project(project)), nvs.eval(project=project)
    assert scores.psnr > without + 1.5
    view = run.held_out_views[1]
    motion = run.corrections.motions[view.name]
    assert np.sqrt(12 * motion[TIME_VARIANCE]) == pytest.approx(VIDEO.exposure, rel=0.3)
    assert readout_seconds(motion[READOUT], view.camera) == pytest.approx([VIDEO.readout, 0], abs=0.005)
    assert np.array_equal(motion[VELOCITY], view.velocity)

    child = train(project, from_run=run.name, steps=0)
    inherited = open_run(open_project(project), child.run).corrections.motions
    assert all(np.allclose(inherited[name], motion) for name, motion in run.corrections.motions.items())


@pytest.mark.parametrize("batch", [1, 2])
def test_resuming_is_exact_and_held_out_frames_have_no_influence(project, monkeypatch, batch):
    def files_of(result):
        return [result.model.read_bytes(), result.model.with_name("corrections.json").read_bytes()]

    options, take_steps = {"steps": 30, "batch": batch, "refine_poses": True, "appearance": False}, loop.take_steps
    whole, views = train(project, **options), open_project(project).views
    assert json.loads(files_of(whole)[1])["motions"][views[1].name][VELOCITY] != views[1].velocity.tolist()
    for view in views[::HOLDOUT]:
        Image.new("RGB", (view.camera.width, view.camera.height), "red").save(view.picture_path)

    def interrupted(trainer, batch):
        if batch.first.number == 14:
            signal.raise_signal(signal.SIGINT)
        return take_steps(trainer, batch)

    monkeypatch.setattr(loop, "take_steps", interrupted)
    assert not train(project, **options).finished
    assert files_of(nvs.train(project=project, resume=True, device="cpu")) == files_of(whole)
