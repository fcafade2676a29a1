"""Measure how much sooner this checkout reaches the baseline's quality. The targets are set against commit 2f88da7."""

import shutil
from pathlib import Path

from tests.benchmarks.figures import Figure
from tests.benchmarks.measuring import CURRENT, peak, work

_PSNR_MARGIN, _SSIM_MARGIN = 0.1, 0.005


def in_less_time(bench, folder, *, source, share, seconds=None, method="splat"):
    """The baseline trains for `seconds`, or with its default budget, and this checkout for a `share` of that time."""
    CURRENT.nvs("process", bench.data / source, "-p", CURRENT.project(folder))
    _share_the_project(bench, folder)
    return _match(bench, folder, share, method, *_train(bench, folder, bench.baseline, method, seconds))


def at_the_default_size(bench, folder, *, source, share):
    """Time the four commands with their defaults, compare the two default runs, and then do as `in_less_time` does.

    Each version starts with an empty kernel cache, so that compiling counts.
    """

    def run(version, *arguments, project=None):
        cache = version.folder(folder) / "kernels"
        return version.nvs(*arguments, "-p", project or version.project(folder), NVS_CACHE_DIR=cache)

    old_job = {"process": run(bench.baseline, "process", bench.data / source, project=folder / "baseline-poses")}
    job = {"process": run(CURRENT, "process", bench.data / source)}
    _share_the_project(bench, folder)
    for version, done in ((bench.baseline, old_job), (CURRENT, job)):
        for name, *options in (("train", "--holdout", 8), ("render", "--path", "orbit"), ("export-mesh",)):
            done[name] = run(version, name, *options, "--device", bench.device)
    versions = bench.baseline, CURRENT
    old, new = (run(version, "eval", "--device", bench.device).result for version in versions)
    old_frame, frame = (_frame_seconds(bench, folder, version) for version in versions)
    old_splats, splats = (each["train"].result["counts"]["splats"] for each in (old_job, job))
    old_seconds, seconds = (sum(each.seconds for each in done.values()) for done in (old_job, job))
    return [
        *_match(bench, folder, share, "splat", old_job["train"], old),
        Figure("nvs with its defaults, dB", new["psnr"], at_least=old["psnr"], note=work(job["train"])),
        Figure("  SSIM", new["ssim"], at_least=old["ssim"] - _SSIM_MARGIN),
        Figure("  splats", splats, at_most=old_splats / 2),
        Figure("  frames a second at 1280x720", 1 / frame, at_least=3 / old_frame),
        Figure("the four commands, s", seconds, at_most=old_seconds / 2),
        *(Figure(f"  nvs {name}, s", job[name].seconds, note=f"baseline {old_job[name].seconds:.0f}") for name in job),
        Figure("  peak memory, GB", peak(*job.values())),
    ]


def _share_the_project(bench, folder):
    """Both versions train on copies of one project, so that they have the same cameras and held-out views."""
    shutil.copytree(CURRENT.project(folder), bench.baseline.project(folder))


def _match(bench, folder, share, method, old_trained, old):
    trained, new = _train(bench, folder, CURRENT, method, share * old_trained.result["seconds"])
    return [
        Figure("baseline, dB", old["psnr"], note=work(old_trained)),
        Figure(f"nvs in {share:.0%} of the time, dB", new["psnr"], old["psnr"] - _PSNR_MARGIN, note=work(trained)),
        Figure("  SSIM", new["ssim"], at_least=old["ssim"] - _SSIM_MARGIN),
    ]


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
