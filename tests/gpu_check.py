"""What only a real GPU can show: `python -m tests.gpu_check [--project DIR]`, from a checkout. See docs/gpu.md."""

import argparse
import shutil
import statistics
import sys
import tempfile
import time
import traceback
import warnings
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

import nvs
from nvs.kernels.binning import bin_splats
from nvs.kernels.devices import choose_device, describe_machine
from nvs.kernels.loss import photometric_loss
from nvs.kernels.projection import project_splats
from nvs.kernels.rasteriser import rasterise
from nvs.kernels.splat_layout import USAGE, AdamUpdate, Rates
from nvs.kernels.trial import differences, step_once
from nvs.models.learning import TrainingSet
from nvs.models.methods import make_method
from nvs.project.directory import open_project
from nvs.project.photos import Photos
from nvs.training.loop import plan_step, take_step
from tests.kernels import comparisons


@dataclass(frozen=True)
class Sizes:
    # (splats, width, height). The last has more tiles than 16 bits can number.
    scenes: tuple = ((100_000, 641, 483), (1_000_000, 1600, 1067), (100_000, 4099, 2161))
    repeats: int = 10
    steps: int = 200  # of the training that the CPU repeats
    seconds: float = 30.0


def compare_with_twins(device):
    for seed in range(4):
        comparisons.compare_projection(device, seed, degree=3 - seed)
        comparisons.compare_adam(device, seed, degree=3 - seed)
    for count in (48, 400, 9600):
        comparisons.compare_binning(device, count, count)
    for scene in ({}, {"width": 64, "height": 32}, {"width": 3, "height": 70}, {"count": 320, "size": 0.3}):
        for geometry in (False, True):
            comparisons.compare_rasteriser(device, 0, geometry, **scene)
    for width, height in ((1, 1), (7, 30), (96, 16), (200, 270)):
        for alpha, masked in ((False, False), (True, False), (True, True)):
            comparisons.compare_loss(device, width, width, height, alpha, masked)
    comparisons.compare_selection(device, 0)
    comparisons.compare_broken_splats(device)
    comparisons.compare_nothing_in_view(device)


def _large_scene(device, count, width, height):
    """(table, pose, lens, photo). Splats shrink as they multiply, so that rays pass through many of them."""
    table, pose, lens = comparisons.random_scene(0, count, width, height, size=1.5 / count**0.5)
    photo = torch.randint(256, (3, height, width), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    return table.to(device), pose.to(device), lens, photo.to(device)


def look_for_races(device, sizes):
    """Against the CPU, a few pixels fall on the other side of a threshold. Between repeats, only the order of the
    atomic additions may change, and the forward pass has none."""
    for index, size in enumerate(sizes.scenes):
        scene, geometry = _large_scene(device, *size), index % 2 == 0
        first = step_once(*scene, geometry)
        found = differences(first, step_once(*_large_scene("cpu", *size), geometry))
        print(f"  {_name(size)}, from the CPU:", ", ".join(f"{name} {share:.0e}" for name, share in found.items()))
        assert all(share < 2e-2 for share in found.values()), "the GPU differs from the CPU"
        for _ in range(sizes.repeats):
            again = step_once(*scene, geometry)
            assert all(torch.equal(again[name], first[name]) for name in ("picture", "loss")), "a forward pass varies"
            found = differences(again, first)
            assert all(share < 1e-3 for share in found.values()), f"a backward pass varies: {found}"
            torch.testing.assert_close(again["usage"], first["usage"], rtol=1e-3, atol=1e-9)  # a lost addition shows


def count_host_waits(device, root):
    project = open_project(root)
    data = TrainingSet(Photos(project.views, device), *project.read_points(), project.has_alpha)
    learner, step = make_method("splat").start(data, 0, None), plan_step(0, 0, 0.0, len(project.views))
    take_step(learner, step)  # brings the photo to the device
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            take_step(learner, step)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [f"{wait.filename}:{wait.lineno}" for wait in caught if "called a synchronizing" in str(wait.message)]
    print(f"  {len(waits)} in a step: {', '.join(waits)}")
    assert len(waits) == 1, "a step should wait once, for the number of pairs"


def _stages_of_a_step(table, pose, lens, photo, update, usage):
    """Yields the name of each stage when it has been launched."""
    projected = project_splats(table, pose, lens, 3, update)
    yield "project"
    tiles = bin_splats(projected)
    yield "bin"
    records = projected.records.detach().requires_grad_()
    planes = rasterise(replace(projected, records=records), tiles, comparisons.BACKGROUND, usage=usage)
    yield "rasterise"
    loss, _ = photometric_loss(planes, photo, None, comparisons.BACKGROUND, 0.2)
    yield "loss"
    (d_records,) = torch.autograd.grad(loss, records)
    yield "rasterise backward"
    projected.records.backward(d_records)
    yield "project backward and Adam"


def time_stages(device, sizes):
    def clock():
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() * 1000

    for size in sizes.scenes:
        table, pose, lens, photo = _large_scene(device, *size)
        update = AdamUpdate(torch.zeros_like(table), torch.zeros_like(table), Rates(*[0.0] * len(Rates._fields)))
        step = partial(
            _stages_of_a_step, table.requires_grad_(), pose, lens, photo, update, table.new_zeros(size[0], USAGE)
        )
        times = defaultdict(list)
        for _ in range(sizes.repeats):
            began = clock()
            for stage in step():
                times[stage].append(clock() - began)
                began = clock()
            list(step())
            times["whole step"].append(clock() - began)
        pairs = int(bin_splats(project_splats(table, pose, lens, 0)).starts[-1])
        figures = ", ".join(f"{stage} {statistics.median(values):.2f}" for stage, values in times.items())
        print(f"  {_name(size)}, {pairs:,} pairs, in ms: {figures}")


def run_the_main_job(device, root, sizes):
    with tempfile.TemporaryDirectory() as folder:
        results = {root / name for name in ("runs", "renders", "exports")}
        copy = shutil.copytree(
            root,
            Path(folder, "project"),
            ignore=lambda at, names: [name for name in names if Path(at, name) in results],
        )

        def train(on, **budget):
            run = nvs.train(project=copy, holdout=8, device=on, **budget)
            psnr = nvs.eval(project=copy, run=run.run, device=on).psnr
            print(f"  {run.device}: {run.steps:,} steps in {run.seconds:.1f} s, {run.counts}, {psnr:.2f} dB held out")
            return run.run, psnr

        (_, on_cpu), (_, short) = train("cpu", steps=sizes.steps), train(str(device), steps=sizes.steps)
        assert abs(short - on_cpu) < 0.7, "the same training scores differently on the CPU"
        run, psnr = train(str(device), time=sizes.seconds)
        assert psnr > short or sizes.seconds < Sizes.seconds, "more training gave no better pictures"
        assert abs(nvs.eval(project=copy, run=run, device="cpu").psnr - psnr) < 0.05, "the CPU draws this differently"

        options = {"project": copy, "run": run, "device": str(device)}
        for channel in ("rgb", "depth", "normal", "alpha"):
            output = Path(folder, channel)
            nvs.render(path="orbit", frames=sizes.repeats, channel=channel, output=output, **options)
            assert len(list(output.glob("*.png"))) == sizes.repeats, f"pictures of {channel} are missing"
        if find_spec("skimage") and find_spec("trimesh") and sizes.seconds >= Sizes.seconds:
            print(f"  mesh: {nvs.export_mesh(resolution=128, **options).faces:,} faces")
        else:
            print("  mesh: not made; it needs scikit-image, trimesh and a full run")


def _name(size):
    return "{:,} splats at {}x{}".format(*size)


def stages(device, root, sizes):
    return {
        "Kernels against their twins": partial(compare_with_twins, device),
        "Large scenes against the CPU, repeated": partial(look_for_races, device, sizes),
        "Host waits": partial(count_host_waits, device, root),
        "Times": partial(time_stages, device, sizes),
        "Training, scoring and rendering": partial(run_the_main_job, device, root, sizes),
    }


def run_stages(named_stages):
    """Returns the names of those that failed. All run, since time on a GPU is scarce."""
    failed = []
    for name, stage in named_stages.items():
        print(name, flush=True)
        began = time.perf_counter()
        try:
            stage()
        except Exception:
            traceback.print_exc(file=sys.stdout)
            failed.append(name)
        print(f"  {'FAILED' if name in failed else 'passed'} in {time.perf_counter() - began:.0f} s", flush=True)
    return failed


def main():
    parser = argparse.ArgumentParser(description="Check the GPU kernels on a real GPU. The project is only read.")
    parser.add_argument("--project", help="a processed project; by default the one that nvs would take")
    parser.add_argument("--device", default="cuda", help="cuda or cuda:N")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit(f"This check needs a GPU. {describe_machine().why_no_gpu} `make test` checks what it can without one.")
    if not arguments.device.startswith("cuda"):
        parser.error("--device must be cuda or cuda:N")
    try:
        root = open_project(arguments.project).root
    except nvs.NvsError as error:
        sys.exit(str(error))

    failed = run_stages({"First use, with any compiling": partial(choose_device, arguments.device)})
    device, machine = torch.device(arguments.device), describe_machine()
    print(f"{torch.cuda.get_device_name(device)}, torch {machine.torch_version}, Triton {machine.triton_version}")
    failed += run_stages(stages(device, root, Sizes()))
    if failed:
        sys.exit(f"Failed: {'; '.join(failed)}.")
    print("All passed.")


if __name__ == "__main__":
    main()
