"""Measure `ibrnet` with its shipped weights, and with those that the documented command makes."""

from tests.benchmarks.feed_forward import pretrained
from tests.benchmarks.figures import Figure
from tests.benchmarks.training import Experiment

PRETRAINING_STEPS = 6000


def untuned(bench, folder, *, source, weights=()):
    experiment = Experiment(bench, folder, bench.data / source)
    experiment.train("warp", "--holdout", 8)
    warp = experiment.score()["psnr"]
    experiment.train("ibrnet", "--steps", 0, "--holdout", 8, *weights)
    scored = experiment.nvs("eval")
    return [
        Figure("ibrnet with no step, dB", scored.result["psnr"], note=f"SSIM {scored.result['ssim']:.3f}"),
        Figure("  above warp by", scored.result["psnr"] - warp, at_least=1.5),
        Figure("nvs eval, s a view", scored.seconds / scored.result["views"]),
    ]


def tuned_on_fern(bench, folder):
    experiment = Experiment(bench, folder, bench.data / "fern")
    work = experiment.train("ibrnet", "--time", "5m", "--holdout", 8)
    return [Figure("ibrnet after 5 minutes, dB", experiment.score()["psnr"], at_least=24.5, note=work)]


def from_scratch(bench, folder):
    weights, minutes = pretrained(
        bench, "ibrnet", "generated:scenes", PRETRAINING_STEPS, "--size", "small", "--seed", 0
    )
    return [minutes, *untuned(bench, folder, source="fox480", weights=("--weights", weights))]
