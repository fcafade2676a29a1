"""The scenarios of fields, for the interpreter's worker."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace
from unittest import mock

import numpy as np
import torch

from nvs.kernels import mlp as networks
from nvs.kernels import selftest
from nvs.kernels.field_trial import run_field_trial
from nvs.kernels.mlp import mlp
from nvs.models.fields import composition, heads, occupancy
from nvs.models.fields.hull import Hull, visual_hull
from nvs.models.interface import Viewpoint
from nvs.models.learning import Batch
from nvs.models.methods import make_method
from nvs.training.steps import plan_batch, plan_step, take_steps
from tests.kernels.gpu.interpreter import gpu_kernels
from tests.kernels.gpu.scenarios import training_set
from tests.kernels.gpu.watchers import HostWaits, no_default_device

_TINY = {"levels": 4, "entries": 1 << 10, "coarsest": 4, "colour_widths": (16,), "warm_up_steps": 1}
_TINY |= {"proposals": (8, 6), "proposal_entries": 1 << 8, "samples": 5}
_RAYS = 16


def trial():
    with gpu_kernels():
        return {name: values.numpy() for name, values in run_field_trial(torch.device("cpu")).items()}


def fault_of_a_network(widths, spoil_backward):
    """What its self-test finds, with the interpreter as the GPU. The gradient by the weights may be made wrong."""
    from nvs.kernels.gpu import mlp as kernels

    def backward(*arguments, right=kernels.mlp_backward):
        d_inputs, d_weights = right(*arguments)
        return d_inputs, d_weights.roll(1) if spoil_backward else d_weights

    def trial(function, draws, *arguments, real=networks.network_trial):
        with gpu_kernels() if draws.device.type == "cuda" else nullcontext():
            return real(function, selftest.Draws(torch.device("cpu")), *arguments)

    with (
        mock.patch.multiple(networks, network_trial=trial, _SELF_TEST_ROWS=70),
        mock.patch.object(kernels, "mlp_backward", backward),
        mock.patch.object(selftest, "_certificate", lambda *_: None),
    ):
        return networks.network_fault.__wrapped__(torch.device("cuda", 0), widths, True)


@contextmanager
def small_hull():
    """Photos with alpha get a small occupancy grid, even if their subject overflows them and so has no visual hull."""

    def hull_or_ball(photos, points, side):
        ball = np.linalg.norm(np.indices((side,) * 3) - side / 2, axis=0) < side / 2
        return visual_hull(photos, points, side) or Hull(np.zeros(3), 1.2, ball)

    with mock.patch.object(occupancy, "SIDE", 16), mock.patch.object(composition, "visual_hull", hull_or_ball):
        yield


@contextmanager
def _tiny_field(root):
    """Yields a learner and its views. It samples as on a GPU, but in float32, so that devices can agree closely."""
    with (
        small_hull(),
        mock.patch.dict(occupancy._ROUNDS, cpu=(0, 4, *occupancy._ROUNDS["cuda"][2:])),
        mock.patch.object(heads, "mlp", lambda *arguments, mixed: mlp(*arguments, mixed=False)),
    ):
        data = training_set(root)
        yield make_method("field", _TINY).start(data, 0, None), data.photos.views


def short_training(root, on_gpu):
    """Steps that also move the cameras, one of which refreshes an occupancy grid."""
    with _tiny_field(root) as (learner, views), gpu_kernels() if on_gpu else nullcontext(), no_default_device():
        poses = torch.from_numpy(np.array([view.camera.pose for view in views], np.float32)).requires_grad_()
        losses = []
        for number in (0, occupancy._REFRESH_STEPS - 1, 100):
            learner.rays = _RAYS
            batch = Batch([replace(plan_step(0, number, number / 200, len(views)), poses=poses)])
            losses.append(take_steps(learner, batch)[0].total.item())
        picture = learner.model.render(Viewpoint(views[0].camera.scaled(0.25)), geometry=True)
    results = {"colour": picture.colour, "alpha": picture.alpha, "pose gradient": poses.grad}
    return type(learner.model.sampler).__name__, losses, {name: values.numpy() for name, values in results.items()}


def waits_in_a_step(root):
    with _tiny_field(root) as (learner, views), gpu_kernels(), HostWaits() as waits:
        learner.rays = _RAYS
        take_steps(learner, plan_batch(0, 0, 0.0, len(views)))
    return waits.seen
