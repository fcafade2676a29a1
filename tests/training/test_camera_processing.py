"""The camera's response, EXIF, tone curves, local gains and light, on photos of an exact scene with known ones."""

import json
import signal
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import nvs
from nvs import progress
from nvs.geometry.camera import Camera
from nvs.models.base import Geometry, Model, Rendering, Viewpoint
from nvs.models.exposure import with_exposure
from nvs.models.exposure_fit import PhotoSample, fit_exposure_to
from nvs.models.method import Batch, Step, TrainingSet
from nvs.project.corrections import PART_SIZES, Corrections, Exposure
from nvs.project.directory import open_project
from nvs.project.photos import PhotoCache
from nvs.project.runs import open_run
from nvs.project.views import View
from nvs.synthetic.still_life import photo_cameras, still_life
from nvs.training import loop
from nvs.training.camera_opt import processing
from nvs.training.camera_opt.exposure import ExposureOptimizer, stated_log_gains
from nvs.training.camera_opt.optimizer import CameraOptimizer
from tests.support.disturbed import HOLDOUT, random_corrections, write_disturbed_source

COUNT, SIZE = 17, (80, 60)
CAMERAS = list(photo_cameras(COUNT, SIZE))


@cache
def exact(camera: Camera):
    """Return the scene's colour and normals, [H, W, 3] each. The colour leaves room for brighter photos."""
    scene = still_life()
    return 0.75 * scene.picture(camera)[..., :3], scene.surface(camera).normal


class ExactModel(Model):
    device = torch.device("cpu")

    def render(self, viewpoint, *, geometry=False):
        camera = next(each for each in CAMERAS if np.allclose(each.pose, viewpoint.camera.pose))
        color, normal = (torch.from_numpy(each).permute(2, 0, 1).contiguous() for each in exact(camera))
        ones = torch.ones_like(color[0])
        return Rendering(color, ones, Geometry(ones, ones, normal))


def photographed(camera, random, parts=()):
    """Return uint8 [H, W, 3]. None of these changes has the form that nvs gives it, except for the light."""
    color, normal = exact(camera)
    if "light" in parts:
        color = color * np.exp(normal @ random.normal(0, 0.25, 3))[..., None]
    if "local_gains" in parts:
        angle, places = random.uniform(0, 2 * np.pi), camera.pixel_centres() / SIZE - 0.5
        color = color * (1 + 0.3 * np.sin(3 * places @ [np.cos(angle), np.sin(angle)]))[..., None]
    if "tone" in parts:
        color = 0.45 * (color / 0.45) ** random.choice([0.6, 1.5])
    return np.rint(255 * color.clip(0, 1)).astype(np.uint8)


def write_views(folder, parts):
    random, views = np.random.default_rng(0), []
    for index, camera in enumerate(CAMERAS[:8]):
        Image.fromarray(photographed(camera, random, parts)).save(folder / f"{index}.png")
        views.append(View(f"{index}.png", camera, folder / f"{index}.png"))
    return views


@pytest.mark.parametrize("parts", [(), ("tone",), ("local_gains",), ("local_gains", "light"), tuple(PART_SIZES)])
def test_only_the_parts_that_the_photos_need_are_chosen(tmp_path, parts):
    views = write_views(tmp_path, parts)
    plain = Corrections({}, {view.name: np.zeros(3) for view in views}, np.zeros(2))
    assert processing.choose_parts(ExactModel(), views, plain, False) == [part in parts for part in PART_SIZES]


@pytest.mark.parametrize("is_masked", [True, False])
def test_shadows_that_the_trainer_has_masked_switch_on_no_part(tmp_path, is_masked):
    views, shadows = write_views(tmp_path, ()), {}
    for index, view in enumerate(views):
        shadows[view.name] = shadow = np.roll(np.arange(SIZE[0]) < 25, 7 * index)[None].repeat(SIZE[1], 0)
        Image.fromarray(view.read_picture() // (1 + shadow[..., None]).astype(np.uint8)).save(view.picture_path)
    data = TrainingSet(PhotoCache(views, torch.device("cpu")), np.zeros((0, 3)), np.zeros((0, 3)), False)
    config = SimpleNamespace(method="splat", settings={}, held_out=[], refine_poses=False, appearance=True)
    run = SimpleNamespace(config=config, project=SimpleNamespace(views=views))
    trainer = SimpleNamespace(model=ExactModel(), transient_masks=lambda: shadows if is_masked else {})
    optimizer = CameraOptimizer(run, data, Corrections.none(), trainer)
    optimizer.step(Batch([Step(99, 0.25, 0, np.random.default_rng(0))]))
    assert bool(optimizer.corrections().parts) != is_masked


def test_the_left_half_predicts_the_right_without_a_look_at_it(tmp_path):
    views = write_views(tmp_path, ("light",))
    view, model, photo = views[0], ExactModel(), views[0].read_picture()
    others = [random_corrections(views, 0.3).exposure(each) for each in views]
    others = [replace(each, parts={"light": each.parts["light"]}) for each in others]
    start = Exposure(np.zeros(3), np.zeros(2), parts={"light": np.zeros(3)})
    Image.fromarray(np.where(np.arange(SIZE[0])[:, None] < SIZE[0] // 2, photo, 0)).save(view.picture_path)
    fitted = fit_exposure_to(PhotoSample(model, view, False, left_half=True), start, others)

    def error(exposure):
        color = with_exposure(model, exposure, False).render(Viewpoint(view.camera)).color
        return np.abs(255 * color.permute(1, 2, 0).numpy() - photo)[:, SIZE[0] // 2 :].mean()

    assert error(fitted) < 1 < 5 < error(start)


def test_the_optimizer_gives_a_step_each_photos_own_values(tmp_path):
    views = write_views(tmp_path, ())
    data = TrainingSet(PhotoCache(views, torch.device("cpu")), np.zeros((0, 3)), np.zeros((0, 3)), False)
    given = random_corrections(views, 0.2)
    params = ExposureOptimizer(data, given, 1.0, with_processing=True).photo_params(torch.tensor([5]))
    exposure = given.exposure(views[5])
    assert np.allclose(params.coeffs, [*exposure.log_gains, *exposure.vignetting, *exposure.curve])
    grid = exposure.parts["local_gains"]
    assert np.allclose(params.local_gains, grid - grid.mean(), atol=1e-6)
    assert np.allclose(views[5].camera.pose[:3, :3] @ params.light.numpy(), exposure.parts["light"], atol=1e-6)


def test_photos_with_one_exposure_state_no_gains():
    for count in range(3, 40):
        views = [View("a.png", CAMERAS[0], Path(), exposure_value=9.644)] * count
        assert not stated_log_gains(views, views).any()


def test_a_run_from_another_keeps_gains_that_disagree_with_exif(tmp_path):
    """The earlier run found that automatic exposure only followed the light."""
    views = [replace(view, exposure_value=index / 2) for index, view in enumerate(write_views(tmp_path, ()))]
    data = TrainingSet(PhotoCache(views, torch.device("cpu")), np.zeros((0, 3)), np.zeros((0, 3)), False)
    start = Corrections({}, {view.name: np.zeros(3) for view in views}, np.zeros(2))
    optimizer = ExposureOptimizer(data, start, 1.0)
    for _ in range(5):  # These gradients only tint all photos alike, which the gauge takes out again.
        optimizer.step(np.append(np.repeat([1.0, 0, -1], len(views)), [0, 0]), 0)
    assert np.allclose(list(optimizer.added_to(start, []).log_gains.values()), 0)


def process(folder, photos, exposure_values=()):
    write_disturbed_source(folder / "source", COUNT, SIZE, points=2000)
    for index, photo in enumerate(photos):
        exif = Image.Exif()
        if len(exposure_values):
            exif.get_ifd(0x8769).update({0x829A: 16 / 2 ** exposure_values[index], 0x829D: 4.0, 0x8827: 100})
        Image.fromarray(photo).save(folder / f"source/images/{index:02}.png", exif=exif.tobytes())
    return nvs.process(folder / "source", project=folder / "project").project


def train(project, **options):
    return nvs.train(project=project, holdout=HOLDOUT, refine_poses=False, device="cpu", **options)


@pytest.mark.parametrize("is_true", [True, False])
def test_exif_predicts_held_out_exposures_if_the_training_photos_bear_it_out(tmp_path, is_true):
    """It is not borne out where automatic exposure only followed the light, so that all photos look alike."""
    stops = np.random.default_rng(0).permutation(np.linspace(-1.5, 1.5, COUNT))
    stops[::HOLDOUT] = 1.4, -1.4, 1.0
    stops -= np.delete(stops, np.s_[::HOLDOUT]).mean()
    log_gains, photos = stops * np.log(2) / 2.2 * is_true, []
    for camera, log_gain in zip(CAMERAS, log_gains, strict=True):
        light = exact(camera)[0] / (1 - 0.6 * exact(camera)[0]) * np.exp(log_gain)
        photos.append(np.rint(255 * light / (1 + 0.6 * light)).clip(0, 255).astype(np.uint8))
    project = process(tmp_path, photos, 10 - stops)
    assert train(project, steps=500).appearance
    run = open_run(open_project(project))
    assert not run.corrections.parts
    for view, log_gain in zip(run.held_out_views, log_gains[::HOLDOUT], strict=True):
        assert run.corrections.log_gains[view.name].mean() == pytest.approx(log_gain, abs=0.06)
    if is_true:  # It starts at 0. The scene has few highlights, and so short a run gets only some of the way to 0.6.
        assert 0.3 < run.corrections.shoulder < 0.7


def test_changing_light_is_fitted_kept_out_of_the_scene_and_resumed_exactly(tmp_path, monkeypatch):
    random, take_steps = np.random.default_rng(0), loop.take_steps
    project = process(tmp_path, [photographed(camera, random, PART_SIZES) for camera in CAMERAS])
    # The normals of so small a model tell little about the light. The other two parts must be found as usual.
    monkeypatch.setitem(processing._PARTS, "light", processing._PARTS["light"]._replace(min_share=0, min_change=0))
    whole = train(project, steps=400, appearance=True)
    run = open_run(open_project(project))
    assert list(run.corrections.parts) == list(PART_SIZES)
    for by_view in run.corrections.parts.values():
        assert np.allclose(np.mean([by_view[view.name] for view in run.training_views], 0), 0)
    monkeypatch.setattr(progress, "note", (notes := []).append)
    scores = nvs.eval(project=project)
    assert scores.right_half and any("fitted to its left half" in note for note in notes)

    def interrupted(trainer, batch):
        if batch.first.number == 250:
            signal.raise_signal(signal.SIGINT)
        return take_steps(trainer, batch)

    monkeypatch.setattr(loop, "take_steps", interrupted)
    assert not train(project, steps=400, appearance=True).finished
    resumed = nvs.train(project=project, resume=True, device="cpu")
    assert resumed.model.read_bytes() == whole.model.read_bytes()

    stored = json.loads((path := resumed.model.with_name("corrections.json")).read_text())
    path.write_text(json.dumps({key: stored[key] for key in ("twists", "log_gains", "vignetting")}))
    assert nvs.eval(project=project, right_half=True).psnr < scores.psnr - 1
