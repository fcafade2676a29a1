"""What shows `warp` and `mpi`."""

from statistics import fmean

import numpy as np

from tests.benchmarks.figures import Figure
from tests.benchmarks.special_cases import Contest
from tests.support.exact_warp import warp_against_cross_fade


def warp_cards(bench, folder):
    warped, faded, holes = warp_against_cross_fade(512, 6, bench.device)
    return [
        Figure("on covered pixels, dB", warped, at_least=35, note=f"{holes:.2%} holes"),
        Figure("  above a cross-fade by", warped - faded, at_least=10),
    ]


def warp_fern(bench, folder):
    """Holes count, in the model's background colour."""
    contest = Contest(bench, folder, None, bench.data / "fern")
    contest.train("warp", "--holdout", 8)
    scores, run = contest.score(), contest.run

    def by_the_best_photo(view):
        photo = view.read_picture() / 255
        return max(-10 * np.log10(np.mean((each.read_picture() / 255 - photo) ** 2)) for each in run.training_views)

    nearest = fmean(map(by_the_best_photo, run.held_out_views))
    return [
        Figure("warp, dB", scores["psnr"], note=f"{scores['holes']:.2%} holes"),
        Figure("  above the most similar photo by", scores["psnr"] - nearest, at_least=3),
    ]


def mpi_fern(bench, folder):
    contest = Contest(bench, folder, 120, bench.data / "fern")
    note = contest.train("mpi", "--holdout", 8)
    return [Figure("mpi, dB", contest.score()["psnr"], at_least=22, note=note)]
