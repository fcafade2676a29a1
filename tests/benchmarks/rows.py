"""What is measured, and the targets."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tests.benchmarks.captures import own_capture
from tests.benchmarks.corrections import disturbed_exposures, disturbed_poses
from tests.benchmarks.figures import Figure
from tests.benchmarks.measuring import measure, nvs
from tests.benchmarks.meshes import default_export, demo_surface, lego_mesh, lego_surface, lego_texture
from tests.benchmarks.references import Scorer, Yardstick
from tests.benchmarks.splat_files import splat_files
from tests.benchmarks.viewer import in_chromium, viewer_speed, watching_cost

_MOST_GB = 3
_MOST_FIELD_GB = 4


@dataclass(frozen=True)
class Bench:
    data: Path
    yardstick: Yardstick
    scorer: Scorer
    share: float  # of the yardstick's seconds, which nvs may train for
    device: str


@dataclass(frozen=True)
class Row:
    measure: Callable  # (bench, an empty folder of the row's own) to figures
    scenes: tuple[str, ...]  # the data folders that it reads
    after: str | None = None  # the row whose folder it reads
    by_default: bool = True


def poses(bench, folder, *, scene, truth, photos, most_error, most_seconds=None):
    allowed = most_seconds and bench.yardstick.scaled(most_seconds)
    processed = nvs("process", bench.data / scene / "images", "-p", folder / "project")
    score = bench.scorer.score("poses", folder / "project/transforms.json", bench.data / scene / truth)
    return [
        Figure("photos posed", processed.result["views"], at_least=photos),
        Figure("median position error, %", score.get("median_position_pct"), at_most=most_error),
        Figure("median rotation error, degrees", score.get("median_rotation_deg")),
        Figure("wall time, s", processed.seconds, at_most=allowed),
        Figure("peak memory, GB", processed.peak_gb),
    ]


def quality(bench, folder, *, scene, least_psnr):
    mark, common = bench.yardstick.mark(scene), ("-p", folder / "project", "--device", bench.device)
    processed = nvs("process", bench.data / scene, "-p", folder / "project")
    trained = nvs("train", "--holdout", 8, "--time", f"{mark.seconds * bench.share:.1f}s", *common)
    scored = nvs("eval", *common)
    rendered = nvs("render", "--path", "test", "-o", folder / "test", *common)
    psnr, second_opinion = scored.result["psnr"], bench.scorer.score("views", folder / "test", bench.data / scene)
    seconds = None if mark.psnr is None else mark.seconds
    return [
        Figure("held-out PSNR, dB", psnr, at_least=least_psnr, note=f"{scored.result['views']} views"),
        Figure("held-out SSIM", scored.result["ssim"]),
        Figure(
            "the scorer differs by, dB", abs(second_opinion["psnr"] - psnr) if second_opinion else None, at_most=0.02
        ),
        Figure("training loop, s", trained.result["seconds"], at_most=seconds, note=_work(trained)),
        Figure("nvs train, wall time, s", trained.seconds),
        Figure("peak memory, GB", _peak(processed, trained, scored, rendered), at_most=_MOST_GB),
        Figure("yardstick's PSNR, dB", mark.psnr),
        Figure("yardstick's training loop, s", seconds),
    ]


def field_quality(bench, folder, *, scene, minutes, least_psnr):
    seconds, common = bench.yardstick.scaled(60 * minutes), ("-p", folder / "project", "--device", bench.device)
    processed = nvs("process", bench.data / scene, "-p", folder / "project")
    trained = nvs("train", "--method", "field", "--holdout", 8, "--time", f"{seconds:.0f}s", *common)
    scored = nvs("eval", *common)
    return [
        Figure("held-out PSNR, dB", scored.result["psnr"], at_least=least_psnr, note=f"{scored.result['views']} views"),
        Figure("held-out SSIM", scored.result["ssim"]),
        Figure("training loop, s", trained.result["seconds"], note=_work(trained)),
        Figure("nvs eval, wall time, s", scored.seconds),
        Figure("peak memory, GB", _peak(processed, trained, scored), at_most=_MOST_FIELD_GB),
    ]


def field_step(bench, folder, *, row, most_ms=None):
    allowed = most_ms and bench.yardstick.scaled(most_ms)
    timed = measure([sys.executable, "-m", "tests.benchmarks.field_step", folder.with_name(row) / "project"]).result
    work = f"{timed['samples']:,} samples, {timed['rays']:,} rays, on the CPU"
    return [
        Figure("a step, ms", 1000 * timed["seconds"], at_most=allowed, note=work),
        *(Figure(f"  {stage}", 1000 * seconds) for stage, seconds in timed["stages"].items()),
    ]


def main_job(bench, folder):
    allowed, device = bench.yardstick.scaled(15 * 60), ("--device", bench.device)
    commands = {
        "process": [bench.data / "fox/images"],
        "train": device,
        "render": ["--path", "orbit", *device],
        "export-mesh": device,
    }
    steps = {
        name: nvs(name, *arguments, "-p", folder / "project", kernel_cache=folder / "kernels")
        for name, arguments in commands.items()
    }
    return [
        Figure("wall time, s", sum(step.seconds for step in steps.values()), at_most=allowed, note="with compiling"),
        *(Figure(f"nvs {name}, s", step.seconds) for name, step in steps.items()),
        Figure("PSNR on the training photos, dB", steps["train"].result["training_psnr"], note=_work(steps["train"])),
        Figure("peak memory, GB", _peak(*steps.values())),
    ]


def demo(bench, folder):
    allowed = bench.yardstick.scaled(3 * 60)
    done = nvs("demo", "-p", folder / "project", "--device", bench.device, kernel_cache=folder / "kernels")
    return [
        Figure("wall time, s", done.seconds, at_most=allowed, note="with compiling"),
        Figure("held-out PSNR, dB", done.result["psnr"]),
        Figure("peak memory, GB", done.peak_gb),
    ]


def _peak(*measurements):
    return max((each.peak_gb for each in measurements if each.peak_gb is not None), default=None)


def _work(trained):
    counts = {"steps": trained.result["steps"], **trained.result["counts"]}
    fitted = [option for option in ("refine_poses", "appearance") if trained.result[option]]
    return ", ".join([*(f"{count:,} {name}" for name, count in counts.items()), *fitted])


def _field_row(scene, minutes, least_psnr):
    return Row(partial(field_quality, scene=scene, minutes=minutes, least_psnr=least_psnr), (scene,), by_default=False)


_cubes = partial(lego_mesh, method="marching-cubes", least_on_surface=80, most_stray=2)

ROWS = {
    "poses-fox": Row(
        partial(poses, scene="fox", truth="transforms.json", photos=50, most_error=0.3, most_seconds=60), ("fox",)
    ),
    "poses-fountain": Row(partial(poses, scene="fountain", truth="truth", photos=11, most_error=0.2), ("fountain",)),
    "fox480": Row(partial(quality, scene="fox480", least_psnr=30.8), ("fox480",)),
    "garden": Row(partial(quality, scene="garden", least_psnr=26.2), ("garden",)),
    "lego": Row(partial(quality, scene="lego", least_psnr=34.3), ("lego",)),
    "lego-mesh": Row(
        partial(lego_mesh, row="lego", method="tsdf", least_on_surface=86, most_stray=0.7), ("lego",), "lego"
    ),
    "lego-cubes": Row(partial(_cubes, row="lego"), ("lego",), "lego"),
    "demo": Row(demo, ()),
    "fox-main-job": Row(main_job, ("fox",), by_default=False),
    "lego-export": Row(partial(default_export, row="lego"), ("lego",), "lego", False),
    "lego-texture": Row(partial(lego_texture, row="lego-export"), ("lego",), "lego-export", False),
    "garden-export": Row(partial(default_export, row="garden"), ("garden",), "garden", False),
    "fox-export": Row(partial(default_export, row="fox-main-job"), ("fox",), "fox-main-job", False),
    "lego-surface": Row(partial(lego_surface, method="splat", least_on_surface=90), ("lego",), by_default=False),
    "demo-surface": Row(demo_surface, (), by_default=False),
    "banana": Row(partial(own_capture, source="banana", least_posed=100), ("banana",), by_default=False),
    "beach": Row(partial(own_capture, source="beach", least_posed=100, gps=True), ("beach",), by_default=False),
    "can": Row(partial(own_capture, source="can/can.mp4", least_posed=95), ("can",), by_default=False),
    "splat-files": Row(partial(splat_files, row="garden"), ("garden",), "garden", False),
    "viewer-speed": Row(partial(viewer_speed, row="garden"), ("garden",), "garden", False),
    "viewer-browser": Row(partial(in_chromium, row="garden"), ("garden",), "garden", False),
    "train-view": Row(partial(watching_cost, row="fox480"), ("fox480",), "fox480", False),
    "field-fox480-2m": _field_row("fox480", 2, 24),
    "field-step-open": Row(
        partial(field_step, row="field-fox480-2m", most_ms=300), ("fox480",), "field-fox480-2m", False
    ),
    "field-lego": _field_row("lego", 10, 31),
    "field-step-object": Row(partial(field_step, row="field-lego"), ("lego",), "field-lego", False),
    "field-lego-cubes": Row(partial(_cubes, row="field-lego"), ("lego",), "field-lego", False),
    "field-lego-surface": Row(partial(lego_surface, method="field", least_on_surface=None), ("lego",), None, False),
    "field-fern": _field_row("fern", 10, 23.5),
    "field-garden": _field_row("garden", 10, 23),
    "field-fox480": _field_row("fox480", 10, 27),
    "refine-poses": Row(partial(disturbed_poses, method="splat"), (), by_default=False),
    "appearance": Row(partial(disturbed_exposures, method="splat"), (), by_default=False),
    "field-refine-poses": Row(partial(disturbed_poses, method="field"), (), by_default=False),
    "field-appearance": Row(partial(disturbed_exposures, method="field"), (), by_default=False),
}
