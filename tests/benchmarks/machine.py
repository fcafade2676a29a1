"""Starting up, drawing, and how the kernels use the hardware."""

import json
import shutil
import time
import timeit

from tests.benchmarks.figures import Figure
from tests.benchmarks.measuring import module, nvs
from tests.benchmarks.training import profile_of
from tests.benchmarks.viewer import topped_up

_REPEATS = 3  # the best counts: other jobs on the machine only ever add time
_AVX2 = "+avx,+avx2,+fma,+bmi,+bmi2,+lzcnt,+popcnt,+f16c,+sse4.2"


def starting(bench, folder, *, row):
    project = shutil.copytree(folder.with_name(row) / "project", folder / "project")

    def first_step():
        began = time.time()
        return (
            float(module("tests.benchmarks.first_step", "train", "-p", project, "--device", bench.device).output)
            - began
        )

    limit = bench.yardstick.scaled
    return [Figure("to the end of the first step, s", min(first_step() for _ in range(_REPEATS)), at_most=limit(5))]


def compiling(bench, folder, *, row):
    project, limit = shutil.copytree(folder.with_name(row) / "project", folder / "project"), bench.yardstick.scaled
    figures = [
        Figure("nvs --help, s", min(module("nvs_cli", "--help").seconds for _ in range(_REPEATS)), at_most=limit(0.3))
    ]
    for method in ("splat", "field"):
        done = nvs(
            "train",
            "--method",
            method,
            "--steps",
            1,
            "-p",
            project,
            "--device",
            bench.device,
            kernel_cache=folder / method,
        )
        figures.append(
            Figure(f"a first use of {method}, s", done.seconds, at_most=limit(90), note="compiling, and one step")
        )
    return figures


def rendering(bench, folder, *, row):
    import nvs

    project = folder.with_name(row) / "project"
    scene = nvs.load(topped_up(project, folder / "scene.ply"), device=bench.device)
    cameras = [camera.scaled(1280 / camera.width) for camera in scene.cameras.values()][:60]
    cameras = [camera.cut((0, (camera.height - 720) // 2, 1280, (camera.height + 720) // 2)) for camera in cameras]

    def lap():
        for camera in cameras:
            scene.render(camera)

    seconds = min(timeit.repeat(lap, repeat=_REPEATS, number=1))
    rate, note = len(cameras) / seconds, f"250,000 splats, {len(cameras)} views"
    return [Figure("frames a second at 1280x720", rate, at_least=1 / bench.yardstick.scaled(1 / 15), note=note)]


def _best_steps(folder, row, *environments):
    """For each environment, its fastest profile. They take turns, so that drift spoils all alike."""
    rounds = [[profile_of(folder, row, **each) for each in environments] for _ in range(_REPEATS)]
    return [min(runs, key=lambda run: run.result["seconds"]) for runs in zip(*rounds, strict=True)]


def threads(bench, folder, *, row):
    gain, ceiling = map(float, module("tests.benchmarks.thread_gain", folder.with_name(row) / "project").output.split())
    two, many = (profile_of(folder, row, THREADS=count) for count in (2, 64))
    return [
        Figure("two threads against one", gain, at_least=1.7, note=f"a matrix product: {ceiling:.2f}"),
        Figure("memory with 64 threads against two", two.peak_gb and many.peak_gb / two.peak_gb, at_most=1.15),
    ]


def narrow_vectors(bench, folder, *, row):
    narrow = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": _AVX2, "NVS_CACHE_DIR": folder / "kernels"}
    own, avx2 = (run.result["seconds"] for run in _best_steps(folder, row, {}, narrow))
    return [Figure("a step with AVX2 alone, against this CPU's own", avx2 / own, at_most=2.5)]


def arm(bench, folder):
    portable = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "", "NVS_CACHE_DIR": folder / "kernels"}
    counts = [int(line.split()[1]) for line in module("tests.benchmarks.for_arm", **portable).output.splitlines()]
    return [
        Figure("kernels compiled for 64-bit Arm", len(counts), at_least=25, note=f"{sum(counts):,} NEON instructions")
    ]


def gpu_step(bench, folder):
    steps = json.loads(module("tests.benchmarks.gpu_step").output)
    return [Figure(f"{step}: {name}", value) for step, counts in steps.items() for name, value in counts.items()]
