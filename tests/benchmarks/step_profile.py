"""Time the late steps of a project's run, by stage. Prints JSON. A field's steps have 2**18 samples.

python -m tests.benchmarks.step_profile PROJECT [RUN]
"""

import json
import os
import sys
from collections import Counter
from time import perf_counter

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import torch

from nvs.kernels.cpu.runtime.jit import Kernel
from nvs.models.fields.trainer import FieldTrainer
from nvs.models.load import load_run
from nvs.models.method import TrainingSet
from nvs.models.registry import make_method
from nvs.models.splats.trainer import SplatTrainer
from nvs.project.photos import PhotoCache
from nvs.training.loop import plan_batch, take_steps

_SAMPLES = 1 << 18
_WARM_UP, _STEPS = 8, 64  # multiples of the periods of all upkeep
_STAGES = {  # by a kernel's module and name, or by its module alone
    "projection._forward": "projection",
    "projection": "projection, backward, and Adam",
    "binning": "binning",
    "rasterize": "rasterising",
    "rasterize_backward": "rasterising, backward",
    "l1_ssim": "L1 and SSIM",
    "exposure": "exposure",
    "normal_consistency": "depth-normal consistency",
    "hash_grid._encode": "hash grid",
    "hash_grid": "hash grid, backward",
    "mlp._mlp": "MLPs",
    "mlp": "MLPs, backward",
    "marching": "marching or resampling",
    "proposal": "marching or resampling",
    "compositing": "compositing",
    "adam": "Adam",
    "rmsprop": "RMSProp",
    "hash_field": "forward pass of the density fields",
    "deferred_shading": "compositing",
    "gradient_sampling": "picking samples for the backward pass",
}


def timing_kernels():
    """From now on, the seconds in each stage are added to the result."""
    spent, launch = Counter(), Kernel.__call__

    def timed(kernel, *arguments, jobs):
        began, function = perf_counter(), kernel.compiled.py_func
        launch(kernel, *arguments, jobs=jobs)
        module = function.__module__.rpartition(".")[2]
        spent[_STAGES.get(f"{module}.{function.__name__}") or _STAGES.get(module, module)] += perf_counter() - began

    Kernel.__call__ = timed
    return spent


def late_learner(project, name=None):
    """One that goes on from the run's model, with its photos in memory."""
    run, model = load_run(project, name, "cpu")
    data = TrainingSet(PhotoCache(run.training_views, model.device), *run.project.read_points(), run.project.has_alpha)
    for index in range(len(data.photos)):
        data.photos.get(index)
    trainer = make_method(run.config.method, run.config.settings).start(data, 0, model.tensors())
    if isinstance(trainer, SplatTrainer):
        trainer.densifier.state.rounds = trainer.config.densify_rounds  # they are over
    return trainer


def late_step(trainer, number):
    take_steps(trainer, plan_batch(0, 10_000 + number, 0.99, len(trainer.data.photos)))


def main(project, name=None):
    torch.set_num_threads(int(os.environ.get("THREADS", torch.get_num_threads())))  # even more than there are cores
    trainer = late_learner(project, name)
    spent, num_rays = timing_kernels(), 4096
    for number in range(_WARM_UP + _STEPS):
        if number == _WARM_UP:
            spent.clear()
            began = perf_counter()
        if isinstance(trainer, FieldTrainer):
            trainer.num_rays = num_rays = round(num_rays * _SAMPLES / (trainer.num_samples or _SAMPLES))
        late_step(trainer, number)
    whole = perf_counter() - began
    spent["Python and torch"] = whole - spent.total()
    stages = {name: seconds / _STEPS for name, seconds in spent.items()}
    print(json.dumps({"seconds": whole / _STEPS, "counts": trainer.summary(), "stages": stages}))


if __name__ == "__main__":
    main(*sys.argv[1:])
