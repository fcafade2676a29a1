"""Long runs on few photos are regularized, by dropout and a limit on size, and start from finer stereo."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import nvs
from nvs.kernels.ops.projection import project_splats
from nvs.kernels.ops.rasterize import bin_splats, rasterize
from nvs.kernels.splat_layout import BLOCK, OPACITY_LOGIT, Intrinsics
from nvs.models.init import survey
from nvs.models.splats import config
from nvs.models.splats.clearance import limit_scales
from nvs.models.splats.method import Splat
from nvs.models.splats.model import pack, unpack
from nvs.synthetic.capture import SyntheticCapture
from nvs.synthetic.still_life import photo_cameras, still_life
from nvs.training.loop import plan_batch, take_steps
from tests.cli.running import interrupt_training_at
from tests.kernels.gpu.mock_cuda import CUDA, mock_cuda
from tests.kernels.gpu.scenarios import training_set
from tests.support.sparse_points import in_memory

LENS = Intrinsics(40, 40, 16, 16, 32, 32, 0.1)


def table_of(positions, scales):
    count = len(positions)
    shapes = {"positions": positions, "log_scales": scales.log(), "quaternions": torch.eye(4)[[0] * count]}
    return pack(shapes | {"opacity_logits": torch.full((count,), -1.0), "harmonics": torch.zeros(count, 16, 3)})


def draw(table, dropout=None):
    projected = project_splats(table, torch.eye(4), LENS, 0, dropout=dropout)
    return rasterize(projected, bin_splats(projected), (0, 0, 0))


def test_dropout_draws_as_a_model_with_those_opacities_does_and_leaves_the_dropped_without_a_gradient():
    generator = torch.Generator().manual_seed(0)
    positions = torch.rand(2 * BLOCK, 3, generator=generator) - torch.tensor([0.5, 0.5, 3])
    table, factors = table_of(positions, torch.full_like(positions, 0.1)), 1.25 * (torch.arange(2 * BLOCK) % 3 > 0)
    scaled = table.clone()
    scaled[:, OPACITY_LOGIT] = (table[:, OPACITY_LOGIT].sigmoid() * factors.view(2, BLOCK)).logit(eps=1e-9)
    image = draw(table.requires_grad_(), factors)
    assert torch.allclose(image, draw(scaled), atol=0.01) and not torch.allclose(image, draw(table), atol=0.1)
    image.sum().backward()
    assert torch.equal(table.grad[:, OPACITY_LOGIT].flatten() != 0, factors > 0)


def test_a_needle_that_reaches_the_camera_no_longer_veils_it_and_other_splats_stay():
    table = table_of(torch.tensor([[20, 0, -2], [0.1, 0, -3]]), torch.tensor([[40, 4, 4], [0.01, 0.01, 0.01]]))
    assert draw(table)[3].median() > 0.1
    small = unpack(table)["log_scales"][1]
    limit_scales(table, torch.zeros(1, 3), LENS.near)
    assert draw(table)[3].median() < 0.01 and torch.equal(unpack(table)["log_scales"][1], small)


@pytest.mark.parametrize(
    ("photos", "steps", "expected"),
    [(3, 3000, 1), (12, 3000, 1), (12, 300, 0), (13, 3000, 0), (43, 30_000, 1), (160, 30_000, 0)],
)
def test_only_runs_that_are_long_for_their_photos_are_regularized(photos, steps, expected):
    assert Splat().overfitting(steps, photos) == expected


def test_stereo_on_few_photos_is_finer_and_its_points_anchor_the_depth(monkeypatch):
    capture = SyntheticCapture(still_life(), photo_cameras(72, (320, 240))[:3])
    data, camera = in_memory(capture, lambda points: points[:, 2] > -1), capture.cameras[1]
    fine = survey.survey_scene(data, 10**6, np.random.default_rng(0))
    monkeypatch.setattr(survey, "_MAX_ZOOM", 1)
    coarse, truth = survey.survey_scene(data, 10**6, np.random.default_rng(0)), capture.scene.surface(camera).depth

    def error(points):
        pixels, depths = camera.project(points[camera.sees(points)])
        return np.median(np.abs(truth[tuple(pixels.astype(int).T[::-1])] / depths - 1))

    assert len(fine.points) > 2 * len(coarse.points) and error(fine.points) < error(coarse.points)
    assert len(fine.anchors) > len(coarse.anchors) + 5000 and error(fine.anchors[:, :3]) < 0.02


def test_resuming_with_dropout_is_exact(trained_project, monkeypatch):
    monkeypatch.setattr(config, "_FEW_PHOTO_OVERFITTING_EPOCHS", (0, 1))
    options = {"project": trained_project, "steps": 30, "device": "cpu"}
    whole, without = (
        load_file(nvs.train(**options, settings={"dropout": share}).model) for share in (Splat.dropout, 0)
    )
    interrupt_training_at(monkeypatch, 12)
    nvs.train(**options)
    resumed = load_file(nvs.train(project=trained_project, resume=True, device="cpu").model)
    assert all(torch.equal(whole[name], resumed[name]) for name in whole)
    assert not torch.equal(whole["positions"], without["positions"])


def test_on_a_gpu_those_steps_never_wait(trained_project):
    with mock_cuda() as log:
        data = training_set(trained_project, CUDA)
        trainer = replace(Splat(), densify_rounds=0).start(data, 0, None)
        trainer.gpu_steps.graphs.disable()
        for number in range(1998, 2003):  # The first step counts pairs, and the third limits the scales.
            log.clear()
            take_steps(trainer, plan_batch(0, number, 0.5, len(data.photos)))
            assert number == 1998 or not log.waits
