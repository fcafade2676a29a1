"""How good a picture training gives, and how soon."""

from tests.benchmarks.figures import Figure
from tests.benchmarks.measuring import module, nvs, peak, work

_MOST_GB = {"splat": 3, "field": 4}


def _trained(bench, project, scene, method, seconds, least_psnr=None):
    """The held-out PSNR as a figure, and the two measurements."""
    common = ("-p", project, "--device", bench.device)
    trained = nvs("train", "--method", method, "--holdout", 8, "--time", f"{seconds:.1f}s", *common)
    scored, seconds = nvs("eval", *common), trained.result["seconds"]
    name, curve = f"{method} for {seconds:.0f} s, dB", (scene, f"nvs {method}", seconds)
    return Figure(name, scored.result["psnr"], at_least=least_psnr, note=work(trained), curve=curve), trained, scored


def _details(method, trained, scored):
    return [
        Figure("SSIM", scored.result["ssim"], note=f"{scored.result['views']} held-out views"),
        Figure("nvs train, wall time, s", trained.seconds),
        Figure("peak memory, GB", peak(trained, scored), at_most=_MOST_GB[method]),
    ]


def quality(bench, folder, *, scene, least_psnr):
    """Splats, for a share of the yardstick's time."""
    mark, project = bench.yardstick.mark(scene), folder / "project"
    nvs("process", bench.data / scene, "-p", project)
    psnr, trained, scored = _trained(bench, project, scene, "splat", mark.seconds * bench.share, least_psnr)
    nvs("render", "--path", "test", "-o", folder / "test", "-p", project, "--device", bench.device)
    second_opinion = bench.scorer.score("views", folder / "test", bench.data / scene)
    return [
        Figure(f"yardstick for {mark.seconds:.0f} s, dB", mark.psnr, curve=(scene, "yardstick", mark.seconds)),
        psnr,
        Figure(
            "the scorer differs by, dB",
            abs(second_opinion["psnr"] - psnr.value) if second_opinion else None,
            at_most=0.02,
        ),
        *_details("splat", trained, scored),
    ]


def short_runs(bench, folder, *, row):
    """Every schedule runs on the budget, so each point of a curve needs a run of its own."""
    seconds, project = bench.yardstick.mark(row).seconds, folder / "project"
    nvs("process", bench.data / row, "-p", project)
    runs = ("splat", 1 / 12), ("splat", 1 / 6), ("field", 1 / 3)
    return [_trained(bench, project, row, method, seconds * share)[0] for method, share in runs]


def long_run(bench, folder, *, scene, method, minutes, least_psnr):
    seconds = bench.yardstick.scaled(60 * minutes)
    nvs("process", bench.data / scene, "-p", folder / "project")
    psnr, trained, scored = _trained(bench, folder / "project", scene, method, seconds, least_psnr)
    return [psnr, *_details(method, trained, scored)]


def untuned(bench, folder, *, source):
    """A capture that no setting was chosen on, from its photos."""
    nvs("process", bench.data / source, "--max-size", 800, "-p", folder / "project")
    psnr, trained, scored = _trained(
        bench, folder / "project", source.split("/")[0], "splat", bench.yardstick.scaled(60)
    )
    return [psnr, *_details("splat", trained, scored)]


def profile_of(folder, row, **environment):
    return module("tests.benchmarks.step_profile", folder.with_name(row) / "project", **environment)


def step_profile(bench, folder, *, row, most_ms=None):
    allowed, timed = most_ms and bench.yardstick.scaled(most_ms), profile_of(folder, row).result
    counts = ", ".join(f"{count:,} {name}" for name, count in timed["counts"].items())
    return [
        Figure("a step on the CPU, ms", 1000 * timed["seconds"], at_most=allowed, note=counts),
        *(Figure(f"  {stage}", 1000 * seconds) for stage, seconds in timed["stages"].items()),
    ]
