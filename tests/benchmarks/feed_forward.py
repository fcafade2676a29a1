"""Pretraining for the rows of feed-forward methods, and the rows of stereo magnification."""

from statistics import fmean

import numpy as np

import nvs
from nvs.geometry.view_selection import evenly_spaced
from nvs.project.directory import open_project
from nvs.synthetic.procedural.scenes import random_capture
from tests.benchmarks import store
from tests.benchmarks.figures import Figure
from tests.benchmarks.measuring import CURRENT
from tests.benchmarks.scoring import psnr
from tests.support.exact_project import write_project

_STEREO_STEPS = 2000
_UNSEEN = 0, 0, 0, 1  # This starts the seeds of scored scenes. Those of pretraining have only three numbers.
_BEYOND = 0.5, 3.0  # how far a target lies beyond the pair, along its baseline and in units of it


def pretrained(bench, method, scenes, steps, *options):
    """Return weights, and a figure of the time that they took. They are stored for as long as the code is the same."""
    words = "--method", method, scenes, "--steps", steps, "--device", bench.device, *options
    weights = store.STORE / "weights" / f"{method}-{store.key_of(list(map(str, words)), [])}.safetensors"
    if not (result := weights.with_suffix(".seconds")).is_file():
        start = ("--resume",) if weights.with_name(f"{weights.name}.run").is_dir() else words
        result.write_text(str(CURRENT.nvs("pretrain", "-o", weights, *start).result["seconds"]))
    return weights, Figure("pretraining, minutes", float(result.read_text()) / 60, at_most=60, note=f"{steps:,} steps")


def extrapolations(cameras, count):
    """Return up to `count` triples of indices: a pair, and a target that lies beyond the pair's baseline.

    The pair is the camera nearest to the target, and the nearest to that one on its far side.
    """
    positions, triples = np.array([camera.position for camera in cameras]), []
    for target, place in enumerate(positions):
        first = np.argsort(np.linalg.norm(positions - place, axis=1))[1]
        baselines = positions[first] - positions
        lengths = np.linalg.norm(baselines, axis=1)
        beyond = baselines @ (place - positions[first]) / lengths.clip(1e-12) ** 2
        if len(seconds := np.flatnonzero((beyond >= _BEYOND[0]) & (beyond <= _BEYOND[1]))):
            triples.append((first, seconds[lengths[seconds].argmin()], target))
    return [triples[index] for index in evenly_spaced(len(triples), count)]


def against_warp(project, weights, count, device):
    """Return rows of four PSNRs: stereo magnification's and `warp`'s, and both on the pixels that `warp` covers."""
    views, rows = open_project(project).views, []
    for *pair, target in extrapolations([view.camera for view in views], count):
        pictures, photo = [], views[target].read_picture() / 255
        for options in ({"weights": weights}, {"method": "warp"}):
            nvs.train(project=project, sources=[views[index].name for index in pair], device=device, **options)
            pictures.append(nvs.load(project=project, device=device).render(views[target].camera))
        covered = pictures[1].alpha > 0.5
        rows.append([psnr(each.rgb[where], photo[where]) for where in (..., covered) for each in pictures])
    return rows


def generated_pairs(folder, weights, device, scenes=12):
    rows = []
    for index in range(scenes):
        capture = random_capture(np.random.default_rng([*_UNSEEN, index]), 12, 320, 240, "forward")
        project = write_project(folder / str(index), capture.cameras, capture.images, capture.depths[-1])
        rows += against_warp(project, weights, 1, device)
    return rows


def stereo_magnification(bench, folder, *, source=None):
    """Score views beyond a pair's baseline, in unseen generated scenes or in a real `source`."""
    weights, minutes = pretrained(bench, "stereo-magnification", "generated:scenes", _STEREO_STEPS)
    if source is None:
        rows = generated_pairs(folder, weights, bench.device)
    else:
        CURRENT.nvs("process", bench.data / source, "-p", folder / "project")
        rows = against_warp(folder / "project", weights, 6, bench.device)
    own, warp, own_covered, warp_covered = map(fmean, zip(*rows, strict=True))
    return [
        minutes,
        Figure("stereo-magnification, dB", own, note=f"{len(rows)} views"),
        Figure("  above warp from the same pair by", own - warp, at_least=1),
        Figure("  and where warp has no holes, by", own_covered - warp_covered),
    ]
