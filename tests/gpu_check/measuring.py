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
from nvs.training.loop import plan_batch, take_steps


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


def train_with_and_without_graphs(method, data, steps, graphs_of):
    """Times the same steps both ways. The graphs must be accepted, and must train alike."""
    psnrs = []
    for enabled in (False, True):
        trainer = method.start(data, 0, None)
        graphs = graphs_of(trainer)
        graphs.enabled = enabled
        for first in (steps, 2 * steps):  # the first half reads photos and captures graphs
            began = time.perf_counter()
            batches = (plan_batch(0, first + number, 0.3, len(data.photos)) for number in range(steps))
            errors = torch.stack([take_steps(trainer, batch)[0].squared_error for batch in batches]).cpu()
        each = 1000 * (time.perf_counter() - began) / steps
        psnrs.append(float(-10 * errors[errors > 0].mean().log10()))
        counts = f"{graphs.replays} replays, {int((errors < 0).sum())} overflows"
        print(f"  {trainer.summary()}, {counts}: {each:.2f} ms a step, {psnrs[-1]:.2f} dB")
    assert graphs.enabled and graphs.replays, "graphs were given up"
    assert abs(psnrs[0] - psnrs[1]) < 0.3, "replayed steps train differently"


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
