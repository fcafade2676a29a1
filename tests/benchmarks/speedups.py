"""Measure how much sooner this checkout reaches the baseline's quality. The targets are set against commit 2f88da7."""

import shutil
from pathlib import Path

from tests.benchmarks.figures import Figure
from tests.benchmarks.measuring import CURRENT, work

_PSNR_MARGIN, _SSIM_MARGIN = 0.1, 0.005


def in_less_time(bench, folder, *, source, share, seconds=None, method="splat"):
    """The baseline trains for `seconds`, or with its default budget, and this checkout for a `share` of that time."""
    return _match(bench, folder, source, share, seconds, method)[0]


def at_the_default_size(bench, folder, *, source, share):
    """After `in_less_time`, this checkout's own default run is held against the baseline's."""
    figures, (old_trained, old_scores) = _match(bench, folder, source, share, None, "splat")
    trained, scores = _train(bench, folder, CURRENT, "splat", None)
    old_frame, frame = (_frame_seconds(bench, folder, version) for version in (bench.baseline, CURRENT))
    splats, old_splats = (each.result["counts"]["splats"] for each in (trained, old_trained))
    return [
        *figures,
        Figure("nvs with its defaults, dB", scores["psnr"], at_least=old_scores["psnr"], note=work(trained)),
        Figure("  SSIM", scores["ssim"], at_least=old_scores["ssim"] - _SSIM_MARGIN),
        Figure("  splats", splats, at_most=old_splats / 2),
        Figure("  frames a second at 1280x720", 1 / frame, at_least=3 / old_frame),
    ]


def _match(bench, folder, source, share, seconds, method):
    """Both versions train on copies of one project, so that they have the same cameras and held-out views."""
    CURRENT.nvs("process", bench.data / source, "-p", CURRENT.project(folder))
    shutil.copytree(CURRENT.project(folder), bench.baseline.project(folder))
    old_trained, old = baseline = _train(bench, folder, bench.baseline, method, seconds)
    trained, new = _train(bench, folder, CURRENT, method, share * old_trained.result["seconds"])
    figures = [
        Figure("baseline, dB", old["psnr"], note=work(old_trained)),
        Figure(f"nvs in {share:.0%} of the time, dB", new["psnr"], old["psnr"] - _PSNR_MARGIN, note=work(trained)),
        Figure("  SSIM", new["ssim"], at_least=old["ssim"] - _SSIM_MARGIN),
    ]
    return figures, baseline


def _train(bench, folder, version, method, seconds):
    common = "-p", version.project(folder), "--device", bench.device
    budget = () if seconds is None else ("--time", f"{seconds:.1f}s")
    version.nvs("train", "--method", method, "--steps", 4, *common)  # This compiles the kernels.
    return version.nvs("train", "--method", method, "--holdout", 8, *budget, *common), version.nvs(
        "eval", *common
    ).result


def _frame_seconds(bench, folder, version):
    script = Path(__file__).with_name("frame_time.py")
    return float(version.python(script, version.project(folder), bench.device).output)
