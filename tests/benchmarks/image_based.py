"""Measure the image-based methods, `warp`, `light-field`, `lumigraph` and `mpi`."""

from statistics import fmean

import numpy as np

import nvs
from tests.benchmarks.figures import Figure
from tests.benchmarks.scoring import psnr
from tests.benchmarks.training import Experiment, compare
from tests.support.camera_grid import psnr_at_the_focal_plane, sharpest_depths
from tests.support.exact_warp import warp_against_cross_fade


def warp_cards(bench, folder):
    warped, faded, holes = warp_against_cross_fade(512, 6, bench.device)
    return [
        Figure("on covered pixels, dB", warped, at_least=35, note=f"{holes:.2%} holes"),
        Figure("  above a cross-fade by", warped - faded, at_least=10),
    ]


def warp_fern(bench, folder):
    """Holes count, in the model's background colour."""
    experiment = Experiment(bench, folder, bench.data / "fern")
    experiment.train("warp", "--holdout", 8)
    return _above_the_most_similar_photo("warp", experiment, 3)


def light_field_grid(bench, folder):
    focused, defocused = psnr_at_the_focal_plane(folder / "cards", 256, 5, bench.device).T
    focuses = np.array([2.2, 2.6, 3.0, 3.6, 4.4])
    sharpest = sharpest_depths(folder / "wall", 256, 5, focuses, bench.device)
    return [
        Figure("at the focal plane, dB", float(focused.min()), at_least=30, note=f"the worst of {_listed(focused)}"),
        Figure("  focused elsewhere, dB", float(defocused.max()), note=f"the best of {_listed(defocused)}"),
        Figure(
            "the sharpest depth misses the focus by, %",
            100 * float(np.abs(sharpest / focuses - 1).max()),
            at_most=5,
            note=f"{_listed(sharpest)} for {_listed(focuses)}",
        ),
    ]


def light_field_fern(bench, folder):
    experiment = Experiment(bench, folder, bench.data / "fern")
    experiment.train("light-field", "--holdout", 8)
    return _above_the_most_similar_photo("light-field", experiment, 1)


def lumigraph(bench, folder, *, scene):
    """The project has no export, so stereo makes the mesh, from the training photos."""
    experiment = Experiment(bench, folder, bench.data / scene)
    experiment.train("warp", "--holdout", 8)
    warp = experiment.score()["psnr"]
    work = experiment.train("lumigraph", "--holdout", 8)
    scores, model = experiment.score(), nvs.load(project=experiment.project, device=bench.device)
    errors = [
        np.abs(model.render(view.camera).pixels.astype(int) - view.read_picture()).max()
        for view in experiment.run.training_views[::4]
    ]
    return [
        Figure("lumigraph, dB", scores["psnr"], note=work),
        Figure("  above warp by", scores["psnr"] - warp, at_least=1),
        Figure("a photo at its own pose differs by, levels", int(max(errors)), at_most=1, note=f"{len(errors)} photos"),
    ]


def mpi_fern(bench, folder):
    return compare(bench, folder, bench.data / "fern", "mpi", 120, "--holdout", 8)[0]


def _above_the_most_similar_photo(method, experiment, at_least):
    scores, run = experiment.score(), experiment.run

    def by_the_best_photo(view):
        photo = view.read_picture() / 255
        return max(psnr(each.read_picture() / 255, photo) for each in run.training_views)

    nearest = fmean(map(by_the_best_photo, run.held_out_views))
    return [
        Figure(f"{method}, dB", scores["psnr"], note=f"{scores['holes']:.2%} holes"),
        Figure("  above the most similar photo by", scores["psnr"] - nearest, at_least=at_least),
    ]


def _listed(values):
    return ", ".join(f"{value:.2f}" for value in values)
