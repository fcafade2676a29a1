"""Passers-by and moving shadows are pasted into photos of the demo scene, so that the true masks are known."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import nvs
from nvs.distributed import SINGLE_PROCESS
from nvs.errors import NvsError
from nvs.geometry.camera import Camera
from nvs.models.splats import transient_masks
from nvs.models.splats.method import Splat
from nvs.models.splats.transient_masks import without_shadows
from nvs.models.transients import SIDE, Residual, find_transients
from nvs.project.directory import open_project
from nvs.project.runs import open_run
from nvs.training.loop import plan_batch, plan_step, take_steps
from tests.cli.running import interrupt_training_at
from tests.kernels.gpu.mock_cuda import CUDA, mock_cuda
from tests.kernels.gpu.scenarios import training_set
from tests.support.casual import cast_shadows, paste_cutouts
from tests.support.disturbed import HOLDOUT, write_disturbed_source

OPTIONS = {"steps": 240, "holdout": HOLDOUT, "device": "cpu", "appearance": False, "refine_poses": False}
OFF = {"mask_transients": False}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("transients")
    write_disturbed_source(folder / "source", 32, (96, 72))
    nvs.process(folder / "source", project=folder / "clean")
    return folder / "clean"


@pytest.fixture(scope="module", params=["cutouts", "shadows"])
def disturbed(request, clean):
    """Return the project, with the run "whole", and the true masks of its training photos."""
    project = shutil.copytree(clean, clean.with_name(request.param), ignore=shutil.ignore_patterns("runs"))
    paths = [path for index, path in enumerate(sorted((project / "images").iterdir())) if index % HOLDOUT]
    others = [project / f"other-{seed}.png" for seed in range(8)]
    for seed, path in enumerate(others):
        Image.fromarray(np.random.default_rng(seed).integers(256, size=(6, 8, 3), dtype=np.uint8)).save(path)
    truth = paste_cutouts(paths, others) if request.param == "cutouts" else cast_shadows(paths)
    nvs.train(project=project, name="whole", **OPTIONS)
    return project, np.array(truth)


def same_model(one, other):
    one, other = load_file(one), load_file(other)
    return all(torch.equal(one[name], other[name]) for name in one)


def test_the_views_of_the_run_mask_what_moved(disturbed):
    project, truth = disturbed
    run = open_run(open_project(project), "whole")
    masks = (view.read_mask() for view in run.training_views)
    found = np.array([np.zeros(truth.shape[1:], bool) if mask is None else ~mask for mask in masks])
    assert found[truth].mean() > 0.75 and found[~truth].mean() < 0.2
    assert all(view.read_mask() is None for view in run.held_out_views)


def test_held_out_views_gain(disturbed):
    plain = nvs.train(project=disturbed[0], settings=OFF, **OPTIONS)
    masked, unmasked = (nvs.eval(project=plain.project, run=run) for run in ("whole", plain.run))
    assert masked.psnr > unmasked.psnr + 0.5
    assert masked.fitted is None  # No camera was corrected.


@pytest.mark.parametrize("disturbed", ["shadows"], indirect=True)
def test_resuming_is_exact_and_damaged_masks_are_named(disturbed, monkeypatch):
    project = disturbed[0]
    interrupt_training_at(monkeypatch, 70)
    assert not nvs.train(project=project, name="broken", **OPTIONS).finished
    resumed = nvs.train(project=project, resume=True, device="cpu")
    assert same_model(resumed.model, project / "runs/whole/model.safetensors")
    path = resumed.model.with_name("corrections.json")
    content = json.loads(path.read_text())
    for damaged in ("", "AAAA", "é", 3):
        path.write_text(json.dumps(content | {"transients": {"01.png": damaged}}))
        with pytest.raises(NvsError, match=r"corrections\.json is missing or damaged"):
            nvs.eval(project=project, run="broken")


@pytest.mark.parametrize("disturbed", ["shadows"], indirect=True)
def test_on_a_gpu_steps_that_leave_out_transients_never_wait(disturbed):
    tensors = load_file(disturbed[0] / "runs/whole/model.safetensors")
    with mock_cuda() as log:
        data, method = training_set(disturbed[0], CUDA), Splat(densify_rounds=0, geometry_loss_every=0)
        trainer = method.start(data, 0, {name: values.to(CUDA) for name, values in tensors.items()})
        trainer.gpu_steps.graphs.disable()  # test_interpreted.py replays such steps.
        trainer.transients.update(trainer.model, plan_step(0, 99, 0.5, len(data.photos)), 1.0, SINGLE_PROCESS)
        for number in range(100, 108):  # The first step counts pairs.
            log.clear()
            take_steps(trainer, plan_batch(0, number, 0.5, len(data.photos)))
            assert number <= 100 or not log.waits
        assert len(trainer.transient_masks()) > 16


@pytest.mark.parametrize(("showing", "photos", "expected"), [(1, 8, [0]), (8, 8, []), (1, 2, [])])
def test_a_patch_moves_only_if_enough_other_photos_lack_it(showing, photos, expected):
    """All photos are of one wall, from one place. What the model lacks and all of them show is for it to learn."""
    wall, ones = np.full((SIDE, SIDE, 3), 0.5, np.float32), np.ones((SIDE, SIDE), np.float32)
    marked, camera = wall.copy(), Camera(SIDE, SIDE, SIDE, SIDE, SIDE / 2, SIDE / 2, np.eye(4))
    marked[20:60, 30:60] = 0.9
    pictures = [marked] * showing + [wall] * (photos - showing)
    found, _ = find_transients([Residual.between(camera, each, wall, ones, ones > 0) for each in pictures])
    assert list(found) == expected
    for cells in found.values():
        assert cells[20:60, 30:60].all() and cells.sum() < 48 * 38


def found_in_a_row(brightnesses):
    """Return the photos with transients, of a wall from places in a row. A patch has that brightness in each."""
    wall, ones = np.full((SIDE, SIDE, 3), 0.5, np.float32), np.ones((SIDE, SIDE), np.float32)
    residuals = []
    for index, brightness in enumerate(brightnesses):
        photo, pose, left = wall.copy(), np.eye(4), 20 * (index % 5)
        photo[10:40, 30:60], photo[60:90, left : left + 16] = brightness, 0  # The second makes transients common.
        pose[0, 3] = 1e-4 * index
        camera = Camera(SIDE, SIDE, SIDE, SIDE, SIDE / 2, SIDE / 2, pose)
        residuals.append(Residual.between(camera, photo, wall, ones, ones > 0))
    found, common = find_transients(residuals)
    assert common
    return [view for view, cells in found.items() if cells[25, 45]]


def test_a_reflection_that_only_the_nearest_photos_share_is_learnt_and_such_a_shadow_is_not():
    assert 0 not in found_in_a_row([0.6] * 3 + [0.5] * 8)
    assert found_in_a_row([0.4] * 3 + [0.5] * 8) == [0, 1, 2]


def test_photos_that_hide_a_place_do_not_vote_on_it():
    assert 0 not in found_in_a_row([0.6] + [0.0] * 9 + [0.5])
    assert found_in_a_row([0.6] + [0.5] * 10) == [0]


def test_a_still_scene_gets_one_look_at_a_sample_and_trains_exactly_as_without_the_search(clean, monkeypatch):
    looked, residual = [], transient_masks._residual
    monkeypatch.setattr(transient_masks, "_residual", lambda *given: looked.append(given[2]) or residual(*given))
    on, off = (nvs.train(project=clean, settings=settings, **OPTIONS).model for settings in ({}, OFF))
    assert len(looked) == len(set(looked)) == 24
    assert same_model(on, off) and not on.with_name("corrections.json").exists()


def test_a_shadow_is_brightened_and_keeps_its_detail_but_nothing_is_darkened():
    scene = torch.randint(60, 100, (3, 192, 192), generator=torch.Generator().manual_seed(0), dtype=torch.uint8) * 2
    everywhere, blurred = torch.ones(SIDE, SIDE, dtype=torch.uint8), torch.full((3, 192, 192), 160 / 255)
    relit = without_shadows(scene // 2, blurred, scene[0] > 0, everywhere)
    assert (relit.float() - scene).abs().mean() < 5  # The model's own picture is off by 20.
    assert torch.equal(without_shadows(scene, blurred / 2, scene[0] > 0, everywhere), scene)
    assert torch.equal(without_shadows(scene // 2, blurred, scene[0] > 0, 0 * everywhere), scene // 2)
