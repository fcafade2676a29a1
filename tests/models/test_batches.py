"""Steps that are taken together, and how large a capture counts as."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from nvs.models.method import TrainingSet
from nvs.models.registry import make_method
from nvs.synthetic.still_life import photo_cameras
from nvs.training.loop import plan_batch, take_steps
from tests.kernels.gpu.scenarios import training_set


@pytest.mark.parametrize("fraction", [0.0, 0.5])
def test_a_step_by_way_of_its_packed_gradients_is_the_fused_step(trained_project, fraction):
    """The batch's second step has a loss that is not a number, so it changes nothing."""
    data, results = training_set(trained_project), []
    for size in (1, 2):
        trainer, batch = make_method("splat").start(data, 0, None), plan_batch(0, 4, fraction, len(data.photos), size)
        poses = torch.tensor(np.array([view.camera.pose for view in data.photos.views])).float().requires_grad_()
        trainer.loss = lambda step, loss=trainer.loss: replace(
            found := loss(step), total=found.total * (torch.nan if step.number > 4 else 1)
        )
        take_steps(trainer, replace(batch, steps=[replace(step, poses=poses) for step in batch.steps]))
        results.append([trainer.model.table, *trainer.moments, poses.grad])
    assert all(map(torch.equal, *results)) and results[0][1].any() and results[0][3].any()


def test_more_photos_count_for_more_only_if_they_show_more():
    class Photos(SimpleNamespace):
        def iterate(self, indices):
            return [SimpleNamespace(pixels=torch.ones(3, 1, 1), mask=None)]

    def size(count, sites, steps=np.inf):
        shifts = 100.0 * np.arange(sites)[:, None] * (1, 0, 0)
        moves = [np.pad(shift[:, None], ((0, 1), (3, 0))) for shift in shifts]
        views = [SimpleNamespace(camera=each.at(each.pose + move)) for move in moves for each in photo_cameras(count)]
        points = (shifts[:, None] + np.random.default_rng(0).uniform(-0.3, 0.3, (50, 3))).reshape(-1, 3)
        return TrainingSet(Photos(views=views, sample=[0]), points, points, False).useful_pixels(steps) / (512 * 384)

    assert [size(60, 1), size(400, 1), size(60, 5), size(200, 2)] == pytest.approx([60, 100, 300, 200])
    assert [size(60, 5, steps) for steps in (10, 2000)] == pytest.approx([200, 250])
