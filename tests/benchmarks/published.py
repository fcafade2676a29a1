"""Measure the gain that each published method's paper claims, at the method's small size."""

from pathlib import PurePosixPath
from statistics import fmean

import cv2

from nvs.project.directory import open_project
from tests.benchmarks.figures import Figure
from tests.benchmarks.measuring import module
from tests.benchmarks.scoring import psnr, read_image
from tests.benchmarks.training import Experiment, compare
from tests.support.balls import write_balls

_STRIDE = 8
_SMALL = "--size", "small", "--holdout", 8


def _longest(experiment):
    return Figure("the longest run, s", max(run.result["seconds"] for run in experiment.runs), at_most=300)


def nerf(bench, folder):
    experiment, budget = Experiment(bench, folder, write_balls(folder / "balls")), (*_SMALL, "--steps", 2000)
    note, whole = experiment.train("nerf", *budget), experiment.score()["psnr"]
    figures = [Figure("nerf, dB", whole, at_least=28, note=note)]
    for part, settings in (("encoding", {"frequencies": 0}), ("direction", {"direction_frequencies": None})):
        note = experiment.train("nerf", *budget, **settings)
        figures.append(Figure(f"  lost without the {part}", whole - experiment.score()["psnr"], at_least=1, note=note))
    return [*figures, _longest(experiment)]


def mip_nerf(bench, folder):
    sides, figures, smallest = (64, 32, 16, 8), [], []
    experiment = Experiment(bench, folder, write_balls(folder / "balls", sides))
    for method in ("nerf", "mip-nerf"):
        note, scores = experiment.train(method, *_SMALL, "--steps", 2000), experiment.score()["per_view"]
        for side in sides:
            score = fmean(each["psnr"] for each in scores if PurePosixPath(each["name"]).name.startswith(f"{side}-"))
            figures.append(Figure(f"{method} at {side}x{side}, dB", score, note=note if side == sides[0] else ""))
        smallest.append(figures[-1].value)
    return [*figures, Figure("gain at the smallest, dB", smallest[1] - smallest[0], at_least=2), _longest(experiment)]


def mip_nerf_360(bench, folder):
    figures, experiment, scored = compare(
        bench, folder, bench.data / "garden", "mip-nerf-360", 60, *_SMALL, process=("--max-size", 162)
    )
    note = experiment.train("mip-nerf", *_SMALL, "--time", "60s")
    return [
        *figures,
        Figure("  above mip-nerf by", scored.result["psnr"] - experiment.score()["psnr"], at_least=0, note=note),
    ]


def zip_nerf(bench, folder):
    """Also the figures of the other two hash grids on fox480."""
    experiment, figures, quarter = Experiment(bench, folder, bench.data / "fox480"), [], {}
    views = open_project(experiment.project).views[::8]
    size = views[0].camera.scaled(0.25).width, views[0].camera.scaled(0.25).height
    photos = [cv2.resize(view.read_picture(), size, interpolation=cv2.INTER_AREA) / 255 for view in views]
    for method in ("instant-ngp", "nerfacto", "zip-nerf"):
        note = experiment.train(method, *_SMALL, "--steps", 1000)
        figures.append(Figure(f"{method}, dB", experiment.score()["psnr"], at_least=25, note=note))
        experiment.nvs("render", "--path", "test", "--size", "{}x{}".format(*size), "-o", folder / method)
        pictures = [read_image(path) for path in sorted((folder / method).rglob("*.png"))]
        quarter[method] = fmean(psnr(a, b) for a, b in zip(pictures, photos, strict=True))
        figures.append(Figure("  at a quarter size", quarter[method]))
    gain = quarter["zip-nerf"] - quarter["nerfacto"]
    return [*figures, Figure("there zip-nerf beats nerfacto by", gain, at_least=0), _longest(experiment)]


def on_lego(bench, folder, *, method, seconds, all_pixels):
    """Scoring all pixels can take longer than training, so only the quick methods are compared with the baseline."""
    if all_pixels:
        return compare(bench, folder, bench.data / "lego", method, seconds, *_SMALL)[0]
    experiment = Experiment(bench, folder, bench.data / "lego")
    note = experiment.train(method, *_SMALL, "--time", f"{seconds}s")
    sampled = float(module("tests.benchmarks.sampled_score", experiment.project, _STRIDE).output)
    return [Figure(f"by one pixel in {_STRIDE**2}, dB", sampled, note=note)]
