"""How time and memory grow with the photos, the splats and the ranks."""

import json

import numpy as np

from tests.benchmarks.figures import Figure
from tests.benchmarks.measuring import module, nvs, work
from tests.benchmarks.scoring import pose_errors, read_poses
from tests.support import ranks

_SPLATS = 200_000, 2_000_000


def _flight(folder, count, width):
    """Generated in a process of its own: a child's peak memory starts at its parent's."""
    module("tests.support.flight", folder / f"flight-{count}", count, width)
    return folder / f"flight-{count}"


def many_photos(bench, folder):
    figures, seconds = [], []
    for count in (100, 1000):
        source, project = _flight(folder, count, 720), folder / f"project-{count}"
        processed = nvs("process", source / "images", "-p", project)
        errors, _ = pose_errors(read_poses(project / "transforms.json"), read_poses(source / "transforms.json"))
        seconds.append(processed.seconds)
        figures += [
            Figure(f"{count} photos: posed, %", 100 * processed.result["views"] / count, at_least=98),
            Figure("  median position error, %", np.median(errors)),
            Figure("  worst position error, %", errors.max(), at_most=1),
            Figure("  wall time, s", processed.seconds),
            Figure("  peak memory, GB", processed.peak_gb),
        ]
    return [*figures, Figure("ten times the photos take", seconds[1] / seconds[0], at_most=15)]


def many_pictures(bench, folder):
    for count in (100, 2000):
        nvs("process", _flight(folder, count, 1600), "-p", folder / f"project-{count}")
    figures = []
    for method, steps in (("splat", 600), ("field", 400)):
        options = "--method", method, "--steps", steps, "--device", bench.device
        few, many = (nvs("train", "-p", folder / f"project-{count}", *options) for count in (100, 2000))
        figures += [
            Figure(f"{method}, 100 pictures: a step, ms", 1000 * few.result["seconds"] / steps, note=work(few)),
            Figure("  peak memory, GB", few.peak_gb),
            Figure("  2,000 pictures: a step takes", _ratio(many, few), at_most=1.3, note=work(many)),
            Figure("  peak memory, GB", many.peak_gb, at_most=4),
        ]
    return figures


def many_splats(bench, folder):
    """The start has as many points as the larger cap, so each run has its number of splats throughout."""
    module("tests.support.flight", folder / "flight", 100, 720, _SPLATS[1] // 100)
    nvs("process", folder / "flight", "-p", folder / "project")
    options = "--steps", 100, "-p", folder / "project", "--device", bench.device
    few, many = (nvs("train", "--max-splats", count, *options) for count in _SPLATS)
    extra = few.peak_gb and 1e9 * (many.peak_gb - few.peak_gb) / (_SPLATS[1] - _SPLATS[0])
    return [
        Figure("a step, ms", 10 * few.result["seconds"], note=work(few)),
        Figure("ten times the splats: a step takes", _ratio(many, few), at_most=11, note=work(many)),
        Figure("  and the memory", few.peak_gb and many.peak_gb / few.peak_gb, at_most=11),
        Figure("  bytes for each further splat", extra),
    ]


def _ratio(trained, other):
    return trained.result["seconds"] / other.result["seconds"]


def two_ranks(bench, folder):
    nvs("process", bench.data / "fox480", "-p", project := folder / "project")
    (_, *arguments), environment = ranks.torchrun()
    common, figures = ("-p", project, "--device", bench.device), []
    for method, steps in (("splat", 1000), ("field", 200)):
        options = {"method": method, "steps": steps, "holdout": 8, "batch": 2}
        everything = json.dumps(options | {"project": str(project), "device": bench.device})
        module(*arguments, "-m", ranks.__name__, folder, everything, **environment)
        ((leader, follower),), two = ranks.reports(folder), nvs("eval", *common).result["psnr"]
        alone = nvs("train", *(f"--{name}={value}" for name, value in options.items()), *common)
        one = nvs("eval", *common).result["psnr"]
        figures += [
            Figure(f"{method}, one process, dB", one, note=work(alone)),
            Figure("  two ranks differ by, dB", abs(two - one), at_most=0.1),
            Figure("  different states among the ranks", len({leader["digest"], follower["digest"]}) - 1, at_most=0),
            Figure("  exchanged for each step, MB", leader["bytes_a_step"] / 1e6),
            Figure("  their time against one process's", leader["seconds"] / alone.result["seconds"]),
        ]
    return figures
