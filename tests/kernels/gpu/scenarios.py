"""What the interpreter's worker runs besides the comparisons. Workers cannot import test modules."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import torch

from nvs.kernels.selftest.splats import run_splat_kernels
from nvs.kernels.splat_layout import LOG_SCALE, OPACITY_LOGIT
from nvs.models.base import Viewpoint
from nvs.models.method import Batch, TrainingSet
from nvs.models.registry import make_method
from nvs.models.splats.transient_masks import TransientMasks
from nvs.models.transients import SIDE
from nvs.project.directory import open_project
from nvs.project.photos import PhotoCache
from nvs.training.camera_opt.exposure import ExposureOptimizer
from nvs.training.loop import plan_batch, plan_step, take_steps
from tests.kernels import comparisons
from tests.kernels.comparisons import random_motion
from tests.kernels.gpu.interpreter import gpu_kernels
from tests.kernels.gpu.mock_cuda import CPU, CUDA, mock_cuda
from tests.kernels.gpu.watchers import no_default_device
from tests.support.disturbed import random_corrections


def workload(geometry):
    with gpu_kernels():
        return {
            name: values.numpy() for name, values in run_splat_kernels(torch.device("cpu"), geometry=geometry).items()
        }


def training_set(root, device=CPU):
    project = open_project(root)
    return TrainingSet(PhotoCache(project.views, device), *project.read_points(), project.has_alpha)


def _small_trainer(root, device=CPU, **settings):
    data = training_set(root, device)
    trainer = make_method("splat", {"max_splats": 32}).start(data, 0, None)
    trainer.config = trainer.densifier.config = replace(trainer.config, max_splats=64, **settings)
    trainer.densifier.memory_cap = 64  # room to grow
    # A round splat's rotation has only rounding error for a gradient, and Adam would follow that at full speed.
    shapes = trainer.model.table.detach()[:, LOG_SCALE:OPACITY_LOGIT]
    shapes += 0.3 * comparisons.noise(*shapes.shape).to(device)
    return trainer, data.photos.views


def short_training(root, on_gpu):
    """Steps from all over the schedule. Returns their losses, the counts of splats, and the last model's picture."""
    trainer, views = _small_trainer(root)
    losses, counts = [], [trainer.summary()["splats"]]
    with gpu_kernels() if on_gpu else nullcontext(), no_default_device():
        for number, fraction, size in [(0, 0.0, 1), (50, 0.3, 2), (100, 0.6, 1), (101, 0.9, 1)]:
            losses.append(take_steps(trainer, plan_batch(0, number, fraction, len(views), size))[0].total.item())
            counts.append(trainer.summary()["splats"])
        picture = trainer.model.render(Viewpoint(views[0].camera)).color
    return losses, counts, picture.numpy()


def replayed_training(root, on_gpu, geometry):
    """Steps that fit the cameras too. On the mock, the kernels are interpreted, and the last steps replayed."""
    device = CUDA if on_gpu else CPU
    with mock_cuda(interpreted=True) if on_gpu else nullcontext():
        trainer, views = _small_trainer(root, device, densify_rounds=0, geometry_loss_every=int(geometry))
        maps = torch.ones(len(views), 3, SIDE, SIDE, dtype=torch.uint8)  # Each photo is in shadow, and partly hidden.
        for view, each in enumerate(maps):
            each[1, 5 * view : 5 * view + 20] = 0
        found = {"transients.views": torch.arange(len(views)), "transients.maps": maps.to(device)}
        trainer.transients = TransientMasks(trainer.data.photos, found, warm_start=False)
        poses = torch.tensor(np.array([view.camera.pose for view in views]), dtype=torch.float32, device=device)
        exposure = ExposureOptimizer(trainer.data, random_corrections(views, 0.1), 1, with_processing=True)
        processing = exposure.processing.tensor
        motions = torch.stack([random_motion(view) for view in range(len(views))]).to(device)
        fitted = {"poses": poses, "exposure": exposure, "motions": motions}
        for each in (poses, motions, *exposure.tensors()):
            each.requires_grad_().grad = torch.zeros_like(each)
        losses = []
        for number in range(7):  # The learning rates fall steeply, so stale ones would show.
            step = replace(plan_step(0, 80 + number, 0.8 + 0.03 * number, len(views)), **fitted)
            losses.append(take_steps(trainer, Batch([step]))[0].total)
        results = {"losses": torch.stack(losses), "table": trainer.model.table, "moments": trainer.moments[0]}
        results |= {"pose gradient": poses.grad, "exposure gradient": exposure.tensor.grad}
        results |= {"motion gradient": motions.grad}
        results |= {"processing gradient": processing.grad}
        replays = trainer.gpu_steps.graphs.replays if on_gpu else 0
        return replays, {name: values.detach().cpu().numpy() for name, values in results.items()}


def overflowing_step(root):
    """Hidden splats appear all at once. Returns each step's squared error, and whether it changed the model."""
    with mock_cuda(interpreted=True):
        trainer, views = _small_trainer(root, CUDA, densify_rounds=0, geometry_loss_every=0)
        table, outcomes = trainer.model.table.detach(), []
        opacities = table[:, OPACITY_LOGIT].clone()
        table[:, OPACITY_LOGIT] = -20
        for number in range(3):
            before = table.clone()
            (loss,) = take_steps(trainer, plan_batch(0, 90 + number, 0.9, len(views)))
            outcomes.append((loss.squared_error.item(), not torch.equal(table, before)))
            if not number:
                table[:, OPACITY_LOGIT] = opacities
        return outcomes
