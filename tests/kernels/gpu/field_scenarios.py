"""The scenarios of fields, for the interpreter's worker."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace
from unittest import mock

import numpy as np
import torch

from nvs.kernels.ops import mlp as networks
from nvs.kernels.selftest import compare
from nvs.models.base import Viewpoint
from nvs.models.fields.methods import base
from nvs.models.fields.networks import FusedMlp
from nvs.models.fields.samplers import occupancy_grid
from nvs.models.fields.visual_hull import VisualHull, visual_hull
from nvs.models.method import Batch
from nvs.models.registry import make_method
from nvs.project.corrections import Corrections
from nvs.training.camera_opt.exposure import ExposureOptimizer
from nvs.training.loop import plan_batch, plan_step, take_steps
from nvs.training.photo_errors import PhotoErrors
from tests.kernels.gpu.interpreter import gpu_kernels
from tests.kernels.gpu.mock_cuda import CPU, CUDA, mock_cuda
from tests.kernels.gpu.scenarios import training_set
from tests.kernels.gpu.watchers import HostWaits, no_default_device

_TINY = {"levels": 4, "table_size": 1 << 10, "min_res": 4, "color_widths": (16,), "warmup_steps": 1}
_TINY |= {"proposal_samples": (8, 6), "proposal_table_size": 1 << 8, "num_samples": 5}
# The draws for the backward pass follow the number of samples evaluated, so with marching every device evaluates all.
_TINY |= {"min_weight": 0.0, "backward_share": 4.0}
_RAYS = 16


def workload(run):
    with gpu_kernels():
        return {name: values.numpy() for name, values in run(torch.device("cpu")).items()}


def fault_of_a_network(widths, spoil_backward):
    """What its self-test finds, with the interpreter as the GPU. The gradient by the weights may be made wrong."""
    from nvs.kernels.gpu import backend as kernels

    def backward(*arguments, right=kernels.mlp_backward):
        d_inputs, d_weights = right(*arguments), arguments[-1]
        if spoil_backward:
            d_weights.copy_(d_weights.roll(1))
        return d_inputs

    def workload(function, rng, *arguments, real=networks.run_mlp):
        with gpu_kernels() if rng.device.type == "cuda" else nullcontext():
            return real(function, compare.RandomInputs(torch.device("cpu")), *arguments)

    with (
        mock.patch.multiple(networks, run_mlp=workload, _SELF_TEST_ROWS=70),
        mock.patch.object(kernels, "mlp_backward", backward),
        mock.patch.object(compare, "_pass_marker", lambda *_: None),
    ):
        return networks.network_fault.__wrapped__(torch.device("cuda", 0), widths, True)


@contextmanager
def small_hull():
    """Photos with alpha get a small occupancy grid, even if their subject overflows them and so has no visual hull."""

    def hull_or_ball(photos, points, side):
        ball = np.linalg.norm(np.indices((side,) * 3) - side / 2, axis=0) < side / 2
        return visual_hull(photos, points, side) or VisualHull(np.zeros(3), 1.2, ball)

    with mock.patch.object(occupancy_grid, "SIDE", 16), mock.patch.object(base, "visual_hull", hull_or_ball):
        yield


@contextmanager
def _tiny_field(root, device=CPU, **settings):
    """Yields a trainer and its views. It samples as on a GPU, but in float32, so that devices can agree closely."""
    with (
        small_hull(),
        mock.patch.dict(occupancy_grid._PROBE_ROUNDS, cpu=(4, *occupancy_grid._PROBE_ROUNDS["cuda"][1:])),
    ):
        data = training_set(root, device)
        trainer = make_method("field").updated(_TINY | settings).start(data, 0, None)
        for module in trainer.model.modules():
            if isinstance(module, FusedMlp):
                module.mixed = False
        yield trainer, data.photos.views


def short_training(root, is_fused, on_gpu):
    """Steps that also move the cameras, one of which refreshes an occupancy grid."""
    with (
        _tiny_field(root, deferred_shading=is_fused) as (trainer, views),
        gpu_kernels() if on_gpu else nullcontext(),
        no_default_device(),
    ):
        poses = torch.from_numpy(np.array([view.camera.pose for view in views], np.float32)).requires_grad_()
        losses = []
        for number in (0, occupancy_grid._UPDATE_PERIOD - 1, 100):
            trainer.num_rays = _RAYS
            batch = Batch([replace(plan_step(0, number, number / 200, len(views)), poses=poses)])
            losses.append(take_steps(trainer, batch)[0].total.item())
        picture = trainer.model.render(Viewpoint(views[0].camera.scaled(0.25)), geometry=True)
    results = {"colour": picture.color, "alpha": picture.alpha, "pose gradient": poses.grad}
    return type(trainer.model.sampler).__name__, losses, {name: values.numpy() for name, values in results.items()}


def waits_in_a_step(root):
    with _tiny_field(root, deferred_shading=False) as (trainer, views), gpu_kernels(), HostWaits() as waits:
        trainer.num_rays = _RAYS
        take_steps(trainer, plan_batch(0, 0, 0.0, len(views)))
    return waits.seen


def work_of_fused_steps(root):
    """The waits and launches of default steps, with exposure compensation and the record of each photo's error."""
    with small_hull(), mock_cuda() as log:
        data, work = training_set(root, CUDA), []
        trainer, views = make_method("field").updated({"table_size": 1 << 10}).start(data, 0, None), len(data.photos)
        trainer.graphs.disable()
        errors = PhotoErrors(data.photos.views, CUDA)
        exposure = ExposureOptimizer(data, Corrections.none(), 1.0)
        exposure.tensor.requires_grad_().grad = torch.zeros_like(exposure.tensor)
        for number in range(3):
            log.clear()
            trainer.num_rays = _RAYS
            batch = Batch([replace(plan_step(0, number, 0.6, views), exposure=exposure)])
            errors.add(batch, take_steps(trainer, batch))
            work.append((log.waits.copy(), log.launches.copy()))
    return work[1:]  # The first step uploads constants.


def steps_with_graphs(root, enabled):
    """The number of replays in six steps, of which three come before the capture and one checks it; and the model."""
    with (
        mock_cuda(interpreted=True),
        _tiny_field(root, CUDA, proposal_samples=(6,), backward_share=0.5) as (trainer, views),
    ):
        trainer.graphs.enabled = enabled
        for number in range(6):
            trainer.num_rays = 4
            take_steps(trainer, plan_batch(0, number, number / 10, len(views)))
        return trainer.graphs.replays, torch.cat(
            [each.detach().flatten() for each in trainer.model.parameters()]
        ).cpu().numpy()
