"""Training within the memory that is free."""

from itertools import count

import cv2
import numpy as np
import pytest
import torch

import nvs
from nvs.errors import is_out_of_memory
from nvs.models.fields.fused_trainer import FusedTrainer
from nvs.models.splats import config, densifier
from nvs.models.splats import trainer as splat_trainer
from nvs.training import loop
from tests.cli.running import invoke


def train(project, **options):
    return nvs.train(project=project, holdout=6, appearance=False, refine_poses=False, device="cpu", **options)


def test_the_cap_follows_free_memory_unless_it_is_given(trained_project, monkeypatch):
    roomy = train(trained_project, steps=80).counts["splats"]
    monkeypatch.setattr(config, "free_memory", lambda device: 0)
    assert train(trained_project, steps=80).counts["splats"] <= config.MIN_SPLATS < roomy
    assert 1.8 * roomy < train(trained_project, steps=80, max_splats=2 * roomy).counts["splats"] <= 2 * roomy
    assert train(trained_project, steps=0, from_run="splat-1", max_splats=100).counts["splats"] == 100
    with pytest.raises(nvs.NvsError, match="no splats"):
        train(trained_project, method="field", max_splats=100)


@pytest.mark.parametrize("stage", ["rasterize", "densify", "select_splats"])
def test_running_out_anywhere_lowers_the_cap_and_training_goes_on(trained_project, monkeypatch, stage):
    """As on a card that holds 1,800 splats, under half of the first run's."""
    module = splat_trainer if stage == "rasterize" else densifier
    work, take_steps, trainers = getattr(module, stage), loop.take_steps, []

    def cramped(*arguments, **options):
        if trainers[-1].densifier.state.count > 1800:
            raise torch.OutOfMemoryError
        return work(*arguments, **options)

    monkeypatch.setattr(loop, "take_steps", lambda *both: trainers.append(both[0]) or take_steps(*both))
    monkeypatch.setattr(module, stage, cramped)
    result = train(trained_project, steps=120, from_run="splat-1", max_splats=5000)
    assert (result.finished, result.steps) == (True, 120) and 1100 < result.counts["splats"] <= 1800
    assert nvs.eval(project=trained_project).psnr > nvs.eval(project=trained_project, run="splat-1").psnr - 1


def test_a_field_takes_fewer_rays_and_gives_up_when_that_does_not_help(trained_project, monkeypatch):
    loss, most = FusedTrainer.loss, 600

    def cramped(self, step):
        if self.num_rays > most:
            raise torch.OutOfMemoryError
        return loss(self, step)

    monkeypatch.setattr(FusedTrainer, "loss", cramped)
    result = train(trained_project, method="field", steps=5)
    assert result.finished and 256 < result.counts["rays a step"] <= most
    most = 0
    with pytest.raises(MemoryError):
        train(trained_project, method="field", steps=5)


def no_thread():
    raise RuntimeError("can't start new thread")


# No address space is this large, so these fail at once, without taking any memory.
SHORTAGES = {
    "torch": lambda: torch.empty(2**60, dtype=torch.uint8),
    "numpy": lambda: np.empty(2**60, np.uint8),
    "opencv": lambda: cv2.resize(np.zeros((2, 2, 4)), (2**27, 2**27)),
    "thread": no_thread,
}


@pytest.mark.parametrize("library", SHORTAGES)
def test_any_librarys_shortage_is_recovered_from_or_explained(trained_project, monkeypatch, library):
    rasterize, calls = splat_trainer.rasterize, count()

    def short_once(*arguments, **options):
        return SHORTAGES[library]() if next(calls) == 1 else rasterize(*arguments, **options)

    monkeypatch.setattr(splat_trainer, "rasterize", short_once)
    assert train(trained_project, steps=3, from_run="splat-1").finished and next(calls) == 4
    monkeypatch.setattr("nvs.api.eval.score_views", lambda *_: SHORTAGES[library]())
    with pytest.raises(nvs.NvsError, match="Out of memory"):
        nvs.eval(project=trained_project)
    assert "Error: Out of memory" in invoke("eval", "-p", trained_project, status=1).stderr


def test_other_errors_are_not_taken_for_a_shortage():
    name = "CUDA out of memory.jpg"
    errors = [RuntimeError("shape mismatch"), nvs.NvsError(name), FileNotFoundError(2, "No such file", name)]
    assert not any(map(is_out_of_memory, errors))
