"""What shows that each published method is that method, at its small size."""

import json
from pathlib import PurePosixPath
from statistics import fmean

import cv2
import numpy as np
from PIL import Image

from nvs.project.directory import open_project
from tests.benchmarks.figures import Figure
from tests.benchmarks.measuring import module, nvs, work
from tests.support.balls import write_balls

_STRIDE = 8


class _Trials:
    """Runs on one project."""

    def __init__(self, bench, folder, source, *options):
        self.bench, self.project, self.seconds = bench, folder / "project", []
        self.common = "-p", self.project, "--device", bench.device
        nvs("process", source, "-p", self.project, *options)

    def train(self, method, *budget, **settings):
        """Returns what it got done, in words."""
        options = "--method", method, "--size", "small", "--holdout", 8, *budget, *self.common, "--json"
        trained = module("tests.benchmarks.ablation", method, json.dumps(settings), "train", *options)
        self.seconds.append(trained.result["seconds"])
        return f"{self.seconds[-1]:.0f} s, {work(trained)}"

    def score(self):
        return nvs("eval", *self.common).result

    def longest(self):
        return Figure("the longest run, s", max(self.seconds), at_most=self.bench.yardstick.scaled(300))


def nerf(bench, folder):
    trials, budget = _Trials(bench, folder, write_balls(folder / "balls")), ("--steps", 2000)
    note, whole = trials.train("nerf", *budget), trials.score()["psnr"]
    figures = [Figure("nerf, dB", whole, at_least=28, note=note)]
    for part, settings in (("encoding", {"frequencies": 0}), ("direction", {"direction_frequencies": None})):
        note = trials.train("nerf", *budget, **settings)
        figures.append(Figure(f"  lost without the {part}", whole - trials.score()["psnr"], at_least=1, note=note))
    return [*figures, trials.longest()]


def mip_nerf(bench, folder):
    sides, figures, smallest = (64, 32, 16, 8), [], []
    trials = _Trials(bench, folder, write_balls(folder / "balls", sides))
    for method in ("nerf", "mip-nerf"):
        note, scores = trials.train(method, "--steps", 2000), trials.score()["per_view"]
        for side in sides:
            psnr = fmean(each["psnr"] for each in scores if PurePosixPath(each["name"]).name.startswith(f"{side}-"))
            figures.append(Figure(f"{method} at {side}x{side}, dB", psnr, note=note if side == sides[0] else ""))
        smallest.append(figures[-1].value)
    return [*figures, Figure("gain at the smallest, dB", smallest[1] - smallest[0], at_least=2), trials.longest()]


def mip_nerf_360(bench, folder):
    trials = _Trials(bench, folder, bench.data / "garden", "--max-size", 162)
    budget = "--time", f"{bench.yardstick.scaled(60):.1f}s"
    (base_note, base), (note, psnr) = (
        (trials.train(method, *budget), trials.score()["psnr"]) for method in ("mip-nerf", "mip-nerf-360")
    )
    return [
        Figure("mip-nerf-360, dB", psnr, at_least=21, note=note),
        Figure("  above mip-nerf by", psnr - base, at_least=0, note=base_note),
    ]


def zip_nerf(bench, folder):
    """Also the figures of the other two hash grids on fox480."""
    trials, figures, quarter = _Trials(bench, folder, bench.data / "fox480"), [], {}
    views = open_project(trials.project).views[::8]
    size = views[0].camera.scaled(0.25).width, views[0].camera.scaled(0.25).height
    photos = [cv2.resize(view.read_picture(), size, interpolation=cv2.INTER_AREA) / 255 for view in views]
    for method in ("instant-ngp", "nerfacto", "zip-nerf"):
        note = trials.train(method, "--steps", 1000)
        figures.append(Figure(f"{method}, dB", trials.score()["psnr"], at_least=25, note=note))
        nvs("render", "--path", "test", "--size", "{}x{}".format(*size), "-o", folder / method, *trials.common)
        pictures = [np.asarray(Image.open(path))[..., :3] / 255 for path in sorted((folder / method).rglob("*.png"))]
        quarter[method] = fmean(-10 * np.log10(np.mean((a - b) ** 2)) for a, b in zip(pictures, photos, strict=True))
        figures.append(Figure("  at a quarter size", quarter[method]))
    gain = quarter["zip-nerf"] - quarter["nerfacto"]
    return [*figures, Figure("there zip-nerf beats nerfacto by", gain, at_least=0), trials.longest()]


def on_lego(bench, folder, *, method, minutes, least_psnr=None):
    """Every pixel is scored only where there is a target, since that can take longer than the training."""
    trials = _Trials(bench, folder, bench.data / "lego")
    note = trials.train(method, "--time", f"{bench.yardstick.scaled(60 * minutes):.1f}s")
    sampled = float(module("tests.benchmarks.sampled_score", trials.project, _STRIDE).output)
    exact = [] if least_psnr is None else [Figure("  by all pixels", trials.score()["psnr"], at_least=least_psnr)]
    return [Figure(f"by one pixel in {_STRIDE**2}, dB", sampled, note=note), *exact]
