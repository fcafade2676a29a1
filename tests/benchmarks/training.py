"""Measure the quality that training reaches in a given time, and the time of a step."""

import json
import shutil

from nvs.project.directory import open_project
from nvs.project.runs import open_run
from tests.benchmarks.figures import Figure, no_slower, no_worse
from tests.benchmarks.measuring import CURRENT, module, peak, work
from tests.benchmarks.scoring import mean_psnr
from tests.support.disturbed import write_disturbed_source
from tests.support.scenes import write_moving

_MAX_GB = {"splat": 3, "field": 4}
_STEPS = {"splat": 400, "field": 60, "d-nerf": 60, "nerf-w": 60}


class Experiment:
    """A project on which one version of nvs trains and scores runs."""

    def __init__(self, bench, folder, source, *options, version=CURRENT):
        self.version, self.project, self.runs = version, version.project(folder), []
        self.common = "-p", self.project, "--device", bench.device
        version.nvs("process", source, "-p", self.project, *options)

    def nvs(self, *arguments):
        return self.version.nvs(*arguments, *self.common)

    def train(self, method, *options, **ablated):
        """Train a run, and describe it. Only this checkout can change a method's settings for an ablation."""
        arguments = "train", "--method", method, *options
        if ablated:
            done = module("tests.benchmarks.ablation", method, json.dumps(ablated), *arguments, *self.common, "--json")
        else:
            done = self.nvs(*arguments)
        self.runs.append(done)
        return work(done)

    def score(self, *options):
        scores = self.nvs("eval", *options).result
        assert "--right-half" in options or not scores.get("right_half"), "a run in changing light is not comparable"
        return scores

    @property
    def run(self):
        return open_run(open_project(self.project))


def compare(bench, folder, source, method, seconds, *options, process=(), scene=None):
    """Train both versions for the same time. Return the PSNR figures, and this checkout's experiment and `nvs eval`."""

    def run(version, _):
        experiment = Experiment(bench, folder, source, *process, version=version)
        experiment.train(method, "--steps", 4, *options)  # This compiles the kernels.
        experiment.train(method, "--time", f"{seconds}s", *options)
        trained, scored = experiment.runs[-1], experiment.nvs("eval")
        curve = scene and (scene, f"{version.name} {method}", trained.result["seconds"])
        name = f"{version.name}, {method} for {seconds} s, dB"
        return Figure(name, scored.result["psnr"], note=work(trained), curve=curve), experiment, scored

    (new,), (old,) = bench.interleave(run)
    return [old[0], no_worse(new[0], old[0])], *new[1:]


def quality(bench, folder, *, source, seconds, method="splat", process=(), rescore=False):
    """With `rescore`, the held-out views are also rendered and scored without nvs, which checks `nvs eval`."""
    scene, source = source.split("/")[0], bench.data / source
    figures, experiment, scored = compare(
        bench, folder, source, method, seconds, "--holdout", 8, process=process, scene=scene
    )
    if rescore:
        experiment.nvs("render", "--path", "test", "-o", folder / "test")
        difference = abs(mean_psnr(folder / "test", source) - scored.result["psnr"])
        figures.append(Figure("an independent PSNR differs by, dB", difference, at_most=0.02))
    return [
        *figures,
        Figure("SSIM", scored.result["ssim"], note=f"{scored.result['views']} held-out views"),
        Figure("nvs train, wall time, s", experiment.runs[-1].seconds),
        Figure("peak memory, GB", peak(experiment.runs[-1], scored), at_most=_MAX_GB[method]),
    ]


def short_runs(bench, folder, *, scene, seconds):
    """Every schedule depends on the budget, so each point of a curve needs a run of its own."""
    runs, figures = (("splat", seconds / 4), ("splat", seconds / 2), ("field", seconds)), []
    for index, (method, budget) in enumerate(runs):
        figures += compare(bench, folder / str(index), bench.data / scene, method, budget, "--holdout", 8, scene=scene)[
            0
        ]
    return figures


def steps(bench, folder, *, counts=_STEPS, width=320, repeats=5):
    """Time the same seeded steps in both versions, on copies of one project that the baseline made."""
    write_disturbed_source(folder / "still", 16, (width, 3 * width // 4))
    write_moving(folder / "moving", width // 2, (24, 2))
    for scene in ("still", "moving"):
        project = bench.baseline.project(folder / f"{scene}-runs")
        bench.baseline.nvs("process", folder / scene, "-p", project)
        shutil.copytree(project, CURRENT.project(folder / f"{scene}-runs"))

    def time_steps(method, count):
        def train(version, repeat):  # The first, short run compiles the kernels and does not count.
            project = version.project(folder / ("moving-runs" if method == "d-nerf" else "still-runs"))
            options = "--method", method, "--steps", count if repeat else 4, "--seed", 0, "--device", bench.device
            return version.nvs("train", "-p", project, *options)

        new, old = (runs[1:] for runs in bench.interleave(train, 1 + repeats))
        times = ([run.result["seconds"] / run.result["steps"] for run in runs] for runs in (new, old))
        return [
            no_slower(f"{method}: a step, s", *times, margin=1.05),
            Figure("  peak memory against the baseline", peak(*new) and peak(*new) / peak(*old), at_most=1.1),
        ]

    return [figure for method, count in counts.items() for figure in time_steps(method, count)]


def profile_of(folder, row, **environment):
    return module("tests.benchmarks.step_profile", folder.with_name(row) / "project", **environment)


def step_profile(bench, folder, *, row, max_ms=None):
    timed = profile_of(folder, row).result
    counts = ", ".join(f"{count:,} {name}" for name, count in timed["counts"].items())
    return [
        Figure("a step on the CPU, ms", 1000 * timed["seconds"], at_most=max_ms, note=counts),
        *(Figure(f"  {stage}", 1000 * seconds) for stage, seconds in timed["stages"].items()),
    ]
