"""What the interpreter's worker runs besides the comparisons. Workers cannot import test modules."""

from contextlib import nullcontext
from dataclasses import replace

import torch

from nvs.kernels.selftest.splats import run_splat_kernels
from nvs.kernels.splat_layout import LOG_SCALE, OPACITY_LOGIT
from nvs.models.base import Viewpoint
from nvs.models.method import TrainingSet
from nvs.models.registry import make_method
from nvs.project.directory import open_project
from nvs.project.photos import PhotoCache
from nvs.training.loop import plan_batch, take_steps
from tests.kernels import comparisons
from tests.kernels.gpu.interpreter import gpu_kernels
from tests.kernels.gpu.watchers import HostWaits, no_default_device


def workload(geometry):
    with gpu_kernels():
        return {
            name: values.numpy() for name, values in run_splat_kernels(torch.device("cpu"), geometry=geometry).items()
        }


def training_set(root):
    project = open_project(root)
    return TrainingSet(PhotoCache(project.views, torch.device("cpu")), *project.read_points(), project.has_alpha)


def _small_learner(root):
    data = training_set(root)
    trainer = make_method("splat", {"max_splats": 32}).start(data, 0, None)
    trainer.config, trainer._memory_cap = replace(trainer.config, max_splats=64), 64  # so that it has room to grow
    # A round splat's rotation has only rounding error for a gradient, and Adam would follow that at full speed.
    shapes = trainer.model.table.detach()[:, LOG_SCALE:OPACITY_LOGIT]
    shapes += 0.3 * comparisons.noise(*shapes.shape)
    return trainer, data.photos.views


def short_training(root, on_gpu):
    """Steps from all over the schedule. Returns their losses, the counts of splats, and the last model's picture."""
    trainer, views = _small_learner(root)
    losses, counts = [], [trainer.summary()["splats"]]
    with gpu_kernels() if on_gpu else nullcontext(), no_default_device():
        for number, fraction, size in [(0, 0.0, 1), (50, 0.3, 2), (100, 0.6, 1), (101, 0.9, 1)]:
            losses.append(take_steps(trainer, plan_batch(0, number, fraction, len(views), size))[0].total.item())
            counts.append(trainer.summary()["splats"])
        picture = trainer.model.render(Viewpoint(views[0].camera)).color
    return losses, counts, picture.numpy()


def waits_in_a_step(root):
    trainer, views = _small_learner(root)
    batch = plan_batch(0, 0, 0.0, len(views))
    trainer.loss(batch.first)  # so that the photo is in the cache
    with gpu_kernels(), HostWaits() as waits:
        take_steps(trainer, batch)
    return waits.seen
