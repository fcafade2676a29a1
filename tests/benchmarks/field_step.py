"""Time a step of 2**18 samples of a project's latest run, which is a field, by stage. Prints JSON."""

import json
import os
import sys
from collections import Counter
from time import perf_counter

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

from nvs.api.loading import load_run
from nvs.kernels.cpu.compiling import Kernel
from nvs.models.learning import TrainingSet
from nvs.models.methods import make_method
from nvs.project.photos import Photos
from nvs.training.loop import plan_step, take_step

_SAMPLES = 1 << 18
_WARM_UP, _STEPS = 8, 32  # a multiple of the periods of the samplers' own upkeep
_STAGES = {
    "hash_grid._look_up": "hash grid, forward",
    "hash_grid": "hash grid, backward",
    "mlp._mlp": "MLPs, forward",
    "mlp": "MLPs, backward",
    "marching": "marching or resampling",
    "histograms": "marching or resampling",
    "compositing": "compositing",
    "adam": "Adam",
}


def main(project):
    run, model = load_run(project, None, "cpu")
    data = TrainingSet(Photos(run.training_views, model.device), *run.project.read_points(), run.project.has_alpha)
    learner = make_method(run.config.method, run.config.settings).start(data, 0, model.tensors())
    spent, launch = Counter(), Kernel.__call__

    def timed(kernel, *arguments, jobs):
        began, function = perf_counter(), kernel.compiled.py_func
        launch(kernel, *arguments, jobs=jobs)
        module = function.__module__.rpartition(".")[2]
        spent[_STAGES.get(f"{module}.{function.__name__}", _STAGES[module])] += perf_counter() - began

    Kernel.__call__, rays, samples = timed, 4096, 0
    for number in range(_WARM_UP + _STEPS):
        if number == _WARM_UP:
            spent.clear()
            began, samples = perf_counter(), 0
        learner.rays = rays
        take_step(learner, plan_step(0, 10_000 + number, 0.99, len(data.photos)))
        rays, samples = round(rays * _SAMPLES / learner.samples), samples + learner.samples
    whole = perf_counter() - began
    spent["torch: rays, warp, loss"] = whole - spent.total()
    stages = {name: seconds / _STEPS for name, seconds in sorted(spent.items())}
    print(json.dumps({"seconds": whole / _STEPS, "samples": samples // _STEPS, "rays": rays, "stages": stages}))


if __name__ == "__main__":
    main(sys.argv[1])
