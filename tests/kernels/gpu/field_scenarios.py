"""The scenarios of fields, for the interpreter's worker."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace
from unittest import mock

import numpy as np
import torch

from nvs.kernels.ops import mlp as networks
from nvs.kernels.ops.mlp import mlp
from nvs.kernels.selftest import compare
from nvs.kernels.selftest.fields import run_field_kernels
from nvs.models.base import Viewpoint
from nvs.models.fields import networks as heads
from nvs.models.fields.methods import base
from nvs.models.fields.samplers import occupancy_grid
from nvs.models.fields.visual_hull import VisualHull, visual_hull
from nvs.models.method import Batch
from nvs.models.registry import make_method
from nvs.training.loop import plan_batch, plan_step, take_steps
from tests.kernels.gpu.interpreter import gpu_kernels
from tests.kernels.gpu.scenarios import training_set
from tests.kernels.gpu.watchers import HostWaits, no_default_device

_TINY = {"levels": 4, "table_size": 1 << 10, "min_res": 4, "color_widths": (16,), "warmup_steps": 1}
_TINY |= {"proposal_samples": (8, 6), "proposal_table_size": 1 << 8, "num_samples": 5}
_RAYS = 16


def workload():
    with gpu_kernels():
        return {name: values.numpy() for name, values in run_field_kernels(torch.device("cpu")).items()}


def fault_of_a_network(widths, spoil_backward):
    """What its self-test finds, with the interpreter as the GPU. The gradient by the weights may be made wrong."""
    from nvs.kernels.gpu import backend as kernels

    def backward(*arguments, right=kernels.mlp_backward):
        d_inputs, d_weights = right(*arguments)
        return d_inputs, d_weights.roll(1) if spoil_backward else d_weights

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
def _tiny_field(root):
    """Yields a trainer and its views. It samples as on a GPU, but in float32, so that devices can agree closely."""
    with (
        small_hull(),
        mock.patch.dict(occupancy_grid._PROBE_ROUNDS, cpu=(4, *occupancy_grid._PROBE_ROUNDS["cuda"][1:])),
        mock.patch.object(heads, "mlp", lambda *arguments, mixed: mlp(*arguments, mixed=False)),
    ):
        data = training_set(root)
        yield make_method("field", _TINY).start(data, 0, None), data.photos.views


def short_training(root, on_gpu):
    """Steps that also move the cameras, one of which refreshes an occupancy grid."""
    with _tiny_field(root) as (trainer, views), gpu_kernels() if on_gpu else nullcontext(), no_default_device():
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
    with _tiny_field(root) as (trainer, views), gpu_kernels(), HostWaits() as waits:
        trainer.num_rays = _RAYS
        take_steps(trainer, plan_batch(0, 0, 0.0, len(views)))
    return waits.seen
