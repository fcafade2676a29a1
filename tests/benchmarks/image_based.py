"""Measure the image-based methods, `warp` and `mpi`."""

from statistics import fmean

from tests.benchmarks.figures import Figure
from tests.benchmarks.scoring import psnr
from tests.benchmarks.training import Experiment, compare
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
    scores, run = experiment.score(), experiment.run

    def by_the_best_photo(view):
        photo = view.read_picture() / 255
        return max(psnr(each.read_picture() / 255, photo) for each in run.training_views)

    nearest = fmean(map(by_the_best_photo, run.held_out_views))
    return [
        Figure("warp, dB", scores["psnr"], note=f"{scores['holes']:.2%} holes"),
        Figure("  above the most similar photo by", scores["psnr"] - nearest, at_least=3),
    ]


def mpi_fern(bench, folder):
    return compare(bench, folder, bench.data / "fern", "mpi", 120, "--holdout", 8)[0]
