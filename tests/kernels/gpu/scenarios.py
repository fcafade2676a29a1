"""What the interpreter's worker runs besides the comparisons. Workers cannot import test modules."""

from contextlib import nullcontext
from dataclasses import replace

import torch

from nvs.kernels.splat_layout import LOG_SCALE, OPACITY_LOGIT
from nvs.kernels.trial import run_trial
from nvs.models.interface import Viewpoint
from nvs.models.learning import TrainingSet
from nvs.models.methods import make_method
from nvs.project.directory import open_project
from nvs.project.photos import Photos
from nvs.training.steps import plan_batch, take_steps
from tests.kernels import comparisons
from tests.kernels.gpu.interpreter import gpu_kernels
from tests.kernels.gpu.watchers import HostWaits, no_default_device


def trial(geometry):
    with gpu_kernels():
        return {name: values.numpy() for name, values in run_trial(torch.device("cpu"), geometry=geometry).items()}


def training_set(root):
    project = open_project(root)
    return TrainingSet(Photos(project.views, torch.device("cpu")), *project.read_points(), project.has_alpha)


def _small_learner(root):
    data = training_set(root)
    learner = make_method("splat", {"max_splats": 32}).start(data, 0, None)
    learner.recipe, learner._ceiling = replace(learner.recipe, max_splats=64), 64  # so that it has room to grow
    # A round splat's rotation has only rounding error for a gradient, and Adam would follow that at full speed.
    shapes = learner.model.table.detach()[:, LOG_SCALE:OPACITY_LOGIT]
    shapes += 0.3 * comparisons.noise(*shapes.shape)
    return learner, data.photos.views


def short_training(root, on_gpu):
    """Steps from all over the schedule. Returns their losses, the counts of splats, and the last model's picture."""
    learner, views = _small_learner(root)
    losses, counts = [], [learner.summary()["splats"]]
    with gpu_kernels() if on_gpu else nullcontext(), no_default_device():
        for number, fraction, size in [(0, 0.0, 1), (50, 0.3, 2), (100, 0.6, 1), (101, 0.9, 1)]:
            losses.append(take_steps(learner, plan_batch(0, number, fraction, len(views), size))[0].total.item())
            counts.append(learner.summary()["splats"])
        picture = learner.model.render(Viewpoint(views[0].camera)).colour
    return losses, counts, picture.numpy()


def waits_in_a_step(root):
    learner, views = _small_learner(root)
    batch = plan_batch(0, 0, 0.0, len(views))
    learner.loss(batch.first)  # so that the photo is in the cache
    with gpu_kernels(), HostWaits() as waits:
        take_steps(learner, batch)
    return waits.seen
