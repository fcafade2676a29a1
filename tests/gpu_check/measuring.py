"""What the checks of splats and of fields share."""

import statistics
import time
import warnings
from collections import defaultdict
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import torch

from nvs.models.method import TrainingSet
from nvs.models.registry import METHODS
from nvs.project.directory import open_project
from nvs.project.photos import PhotoCache


@dataclass(frozen=True)
class Sizes:
    # (splats, width, height). The last has more tiles than 16 bits can number.
    scenes: tuple = ((100_000, 641, 483), (1_000_000, 1600, 1067), (100_000, 4099, 2161))
    rays: int = 20_011  # of a field, with about 30 samples each
    repeats: int = 10
    steps: int = 200  # of the training that the CPU repeats
    picture: tuple = (320, 240)  # that the CPU draws too
    seconds: float = 20.0
    # lumigraph makes a mesh, with a package that a GPU machine may lack.
    methods: tuple = tuple(name for name in METHODS if name != "lumigraph" or find_spec("skimage"))


def training_set(device, root):
    project = open_project(root)
    return TrainingSet(PhotoCache(project.views, device), *project.read_points(), project.has_alpha)


def host_waits(work):
    """Prints and returns the places where `work()` waits for the GPU."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [
        f"{Path(wait.filename).name}:{wait.lineno}" for wait in caught if "called a synchronizing" in str(wait.message)
    ]
    print(f"  {len(waits)} in a step: {', '.join(waits)}")
    return waits


def stage_times(device, stages, repeats):
    """The median milliseconds of each, in words. `stages()` yields the name of each stage when it has been launched."""

    def clock():
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() * 1000

    times = defaultdict(list)
    for _ in range(repeats):
        began = clock()
        for stage in stages():
            times[stage].append(clock() - began)
            began = clock()
        list(stages())
        times["all without waiting"].append(clock() - began)
    return ", ".join(f"{stage} {statistics.median(values):.2f}" for stage, values in times.items())
