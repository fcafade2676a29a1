"""Measure `pixelnerf` and `srt` on generated objects that they have not seen."""

from dataclasses import replace
from statistics import fmean

import numpy as np
import torch

import nvs
from nvs.project.directory import open_project
from nvs.project.runs import open_run
from nvs.synthetic.procedural.objects import generated_objects, unseen_object
from tests.benchmarks.feed_forward import pretrained
from tests.benchmarks.figures import Figure
from tests.benchmarks.scoring import psnr
from tests.support.exact_project import write_object_project

_SCENES = "generated:objects"
_OBJECTS = 25
_HOLDOUT = 4  # Of an object's 16 photos, 4 are scored, and `--sources` chooses among the other 12.


def pixelnerf(bench, folder):
    weights, minutes = pretrained(bench, "pixelnerf", _SCENES, 9000, "--size", "small")
    projects, supply = _projects(folder), generated_objects(0)
    (one, runs), (three, _) = (_score(projects, weights, sources, bench.device) for sources in (1, 3))
    pictures = [supply(number).image(view).color for number in range(128) for view in range(8)]
    mean_picture = torch.stack(pictures).mean(0).permute(1, 2, 0).numpy()
    baseline = fmean(psnr(mean_picture, _photo(view)) for run in runs for view in run.held_out_views)
    return [
        minutes,
        Figure("from three photos, dB", three, at_least=22),
        Figure("from one photo, dB", one),
        Figure("  above the mean picture by", one - baseline, at_least=3),
    ]


def srt(bench, folder):
    """It is pretrained in two runs, of which the second starts from the first one's weights."""
    first, earlier = pretrained(bench, "srt", _SCENES, 6500, "--size", "small")
    weights, minutes = pretrained(bench, "srt", _SCENES, 5000, "--weights", first, "--seed", 1, "--set", "lr=2e-3")
    five, runs = _score(_projects(folder), weights, 5, bench.device)

    def by_the_nearest_photo(view, sources):
        nearest = min(sources, key=lambda each: np.linalg.norm(each.camera.position - view.camera.position))
        return psnr(_photo(nearest), _photo(view))

    baseline = fmean(by_the_nearest_photo(view, run.training_views) for run in runs for view in run.held_out_views)
    return [
        replace(minutes, value=earlier.value + minutes.value, note=f"{earlier.note}, then {minutes.note}"),
        Figure("from five photos, dB", five),
        Figure("  above the nearest photo by", five - baseline, at_least=3),
    ]


def _projects(folder):
    return [write_object_project(folder / str(index), unseen_object(index)) for index in range(_OBJECTS)]


def _score(projects, weights, sources, device):
    """Return the mean PSNR of all held-out views, and each project's run."""
    scores, runs = [], []
    for project in projects:
        trained = nvs.train(project=project, weights=weights, sources=sources, holdout=_HOLDOUT, device=device)
        scores.append(nvs.eval(project=project, device=device).psnr)
        runs.append(open_run(open_project(project), trained.run))
    return fmean(scores), runs


def _photo(view):
    """Return it over white."""
    rgba = view.read_picture() / 255
    return 1 + (rgba[..., :3] - 1) * rgba[..., 3:]
