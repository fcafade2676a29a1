"""The fused step of `field`, against autograd on the same model and rays."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from nvs.distributed import SINGLE_PROCESS
from nvs.models.fields.networks import FusedMlp
from nvs.models.fields.trainer import FieldTrainer
from nvs.models.registry import make_method
from nvs.training.camera_opt.exposure import ExposureOptimizer
from nvs.training.loop import plan_batch, plan_step, take_steps
from tests.kernels.gpu.field_scenarios import small_hull
from tests.kernels.gpu.scenarios import training_set
from tests.support.disturbed import random_corrections
from tests.support.small_project import small_project

_SMALL = {"levels": 4, "table_size": 1 << 12, "min_res": 4, "proposal_table_size": 1 << 10, "num_rays": 256}


@pytest.fixture(scope="module", params=["object", "room"])
def data(request, tmp_path_factory):
    data = training_set(small_project(tmp_path_factory.mktemp("photos"), alpha=request.param == "object", count=8))
    with small_hull():
        yield replace(
            data,
            points=np.random.default_rng(0).uniform(-0.8, 0.8, (200, 3)),
            point_colors=np.zeros((200, 3), np.uint8),
        )


def partly_trained(data, **settings):
    """In float32, and with so many draws that nearly every sample is picked."""
    trainer = make_method("field").updated(_SMALL | {"backward_share": 100.0} | settings).start(data, 0, None)
    for module in trainer.model.modules():
        if isinstance(module, FusedMlp):
            module.mixed = False
    for number in range(10):
        take_steps(trainer, plan_batch(0, number, 0.0, len(data.photos)))
    return trainer


def losses_and_gradients(trainer, loss, number=10):
    views = trainer.data.photos.views
    poses = torch.from_numpy(np.array([view.camera.pose for view in views], np.float32)).requires_grad_()
    exposure = ExposureOptimizer(trainer.data, random_corrections(views, 0.2), 1.0)
    exposure.tensor.requires_grad_().grad = torch.zeros_like(exposure.tensor)
    result = loss(trainer, replace(plan_step(0, number, 0.1, len(views)), poses=poses, exposure=exposure)).backward()
    named = [*trainer.model.named_parameters(), ("poses", poses), ("exposures", exposure.tensor)]
    gradients = {name: values.grad.clone() for name, values in named}
    trainer.optimizer.zero_grad()
    return result, gradients


def assert_alike(ours, theirs, tolerance):
    assert ours.keys() == theirs.keys()
    for name, truth in theirs.items():
        assert (ours[name] - truth).abs().sum() < tolerance * truth.abs().sum(), name


def test_it_has_the_losses_and_gradients_of_autograd(data):
    trainer = partly_trained(data, proposal_samples=(24,), proposal_period=1)
    trainer.prepare(plan_batch(0, 10, 0.1, len(data.photos)))
    assert trainer.model.is_fused and trainer.model.box.bounded == data.has_alpha
    fused, fused_gradients = losses_and_gradients(trainer, type(trainer).loss)
    plain, gradients = losses_and_gradients(trainer, FieldTrainer.loss)
    assert "depth" in plain.terms and torch.equal(fused.rays[0], plain.rays[0])
    assert_alike(*({**each.terms, "mse": each.squared_error, "rays": each.rays[1]} for each in (fused, plain)), 2e-3)
    assert_alike(fused_gradients, gradients, 0.02)


def test_sizes_that_cannot_be_fused_are_trained_by_autograd(data):
    trainer = partly_trained(data, color_widths=(24,))
    assert not trainer.model.is_fused and "backward_share" in trainer.config.ignored_settings(trainer.model)
    assert trainer.model.density.encoding.table.abs().max() > 0.01


def test_without_memory_a_fixed_number_of_rays_takes_several_passes_to_the_same_gradient(data):
    trainer = partly_trained(data, deferred_shading=False, num_rays=1000, proposal_period=1)
    trainer.prepare(plan_batch(0, 10, 0.1, len(data.photos)))
    with mock.patch.object(torch, "rand", lambda *shape, **_: torch.full(shape, 0.4)):  # whichever pass a ray is in
        whole, whole_gradients = losses_and_gradients(trainer, FieldTrainer.loss)
        notes = [trainer.recover_from_oom(SINGLE_PROCESS) for _ in range(2)]
        with mock.patch.object(trainer.model, "trace", wraps=trainer.model.trace) as trace:
            parts, gradients = losses_and_gradients(trainer, FieldTrainer.loss)
    assert "passes of at most 256 rays" in notes[1] and trainer.num_rays == 1000
    assert [len(call.args[0]) for call in trace.call_args_list] == [250] * 4
    assert_alike(*({**each.terms, "rays": each.rays[1]} for each in (parts, whole)), 1e-4)
    assert_alike(gradients, whole_gradients, 1e-4)
    with pytest.raises(MemoryError):
        trainer.recover_from_oom(SINGLE_PROCESS)


def test_its_steps_do_not_depend_on_the_number_of_threads(data):
    models, before = [], torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            models.append(partly_trained(data, num_rays=2100, backward_share=0.3).model.tensors())
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(values, models[1][name]) for name, values in models[0].items())
