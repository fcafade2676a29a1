"""What is measured, and the targets."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tests.benchmarks import image_based, published, special_cases
from tests.benchmarks.captures import own_capture
from tests.benchmarks.corrections import disturbed_exposures, disturbed_poses
from tests.benchmarks.figures import Figure
from tests.benchmarks.machine import arm, compiling, gpu_step, narrow_vectors, rendering, starting, threads
from tests.benchmarks.measuring import nvs, peak, work
from tests.benchmarks.meshes import default_export, demo_surface, lego_mesh, lego_surface, lego_texture
from tests.benchmarks.peers import peers
from tests.benchmarks.references import Scorer, Yardstick
from tests.benchmarks.scale import many_photos, many_pictures, many_splats, two_ranks
from tests.benchmarks.splat_files import splat_files
from tests.benchmarks.training import long_run, quality, short_runs, step_profile, untuned
from tests.benchmarks.viewer import in_chromium, viewer_speed, watching_cost


@dataclass(frozen=True)
class Bench:
    data: Path
    yardstick: Yardstick
    scorer: Scorer
    share: float  # of the yardstick's seconds, which nvs may train for
    device: str
    opensplat: Path | None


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
        Figure("PSNR on the training photos, dB", steps["train"].result["training_psnr"], note=work(steps["train"])),
        Figure("peak memory, GB", peak(*steps.values())),
    ]


def demo(bench, folder):
    allowed = bench.yardstick.scaled(3 * 60)
    done = nvs("demo", "-p", folder / "project", "--device", bench.device, kernel_cache=folder / "kernels")
    return [
        Figure("wall time, s", done.seconds, at_most=allowed, note="with compiling"),
        Figure("held-out PSNR, dB", done.result["psnr"]),
        Figure("peak memory, GB", done.peak_gb),
    ]


def _long_row(scene, method, minutes, least_psnr):
    measure = partial(long_run, scene=scene, method=method, minutes=minutes, least_psnr=least_psnr)
    return Row(measure, (scene,), by_default=False)


def _published(method, minutes, least_psnr):
    return Row(
        partial(published.on_lego, method=method, minutes=minutes, least_psnr=least_psnr), ("lego",), None, False
    )


def _after(row, measure, *scenes, **options):
    """A row that runs only by name, on what another has left."""
    return Row(partial(measure, row=row, **options), scenes, row, False)


_cubes = partial(lego_mesh, method="marching-cubes", least_on_surface=80, most_stray=2)
_MARKED = "fox480", "garden", "lego"  # the scenes that the yardstick trains
_TWO_MINUTES = dict.fromkeys(("nerf", "mip-nerf", "mip-nerf-360", "nerfacto", "zip-nerf", "plenoxels", "tensorf-cp"))
_TWO_MINUTES |= {"instant-ngp": 28, "tensorf": 27}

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
    "lego-export": _after("lego", default_export, "lego"),
    "lego-texture": _after("lego-export", lego_texture, "lego"),
    "garden-export": _after("garden", default_export, "garden"),
    "fox-export": _after("fox-main-job", default_export, "fox"),
    "lego-surface": Row(partial(lego_surface, method="splat", least_on_surface=90), ("lego",), by_default=False),
    "demo-surface": Row(demo_surface, (), by_default=False),
    "banana": Row(partial(own_capture, source="banana", least_posed=100), ("banana",), by_default=False),
    "beach": Row(partial(own_capture, source="beach", least_posed=100, gps=True), ("beach",), by_default=False),
    "can": Row(partial(own_capture, source="can/can.mp4", least_posed=95), ("can",), by_default=False),
    "splat-files": _after("garden", splat_files, "garden"),
    "viewer-speed": _after("garden", viewer_speed, "garden"),
    "viewer-browser": _after("garden", in_chromium, "garden"),
    "train-view": _after("fox480", watching_cost, "fox480"),
    **{f"{scene}-short": _after(scene, short_runs, scene) for scene in _MARKED},
    **{f"{scene}-step": _after(scene, step_profile, scene) for scene in _MARKED},
    **{f"{scene}-start": _after(scene, starting, scene) for scene in _MARKED},
    **{f"{scene}-peers": _after(scene, peers, scene) for scene in ("fox480", "garden")},
    "lego-10m": _long_row("lego", "splat", 10, 35.5),
    "garden-10m": _long_row("garden", "splat", 10, 28),
    "fox480-10m": _long_row("fox480", "splat", 10, 32.7),
    "fern-10m": _long_row("fern", "splat", 10, 24),
    **{
        f"{source.split('/')[0]}-untuned": Row(
            partial(untuned, source=source), (source.split("/")[0],), by_default=False
        )
        for source in ("banana", "can/can.mp4", "fountain/images")
    },
    "compiling": _after("fox480", compiling, "fox480"),
    "rendering": _after("garden", rendering, "garden"),
    "threads": _after("garden", threads, "garden"),
    "avx2": _after("garden", narrow_vectors, "garden"),
    "arm": Row(arm, (), by_default=False),
    "gpu-step": Row(gpu_step, (), by_default=False),
    "many-photos": Row(many_photos, (), by_default=False),
    "many-pictures": Row(many_pictures, (), by_default=False),
    "many-splats": Row(many_splats, (), by_default=False),
    "two-ranks": Row(two_ranks, ("fox480",), by_default=False),
    "field-fox480-2m": _long_row("fox480", "field", 2, 24),
    "field-step-open": _after("field-fox480-2m", step_profile, "fox480", most_ms=300),
    "field-lego": _long_row("lego", "field", 10, 32.5),
    "field-step-object": _after("field-lego", step_profile, "lego"),
    "field-lego-cubes": _after("field-lego", _cubes, "lego"),
    "field-lego-surface": Row(partial(lego_surface, method="field", least_on_surface=None), ("lego",), None, False),
    "field-fern": _long_row("fern", "field", 10, 23.5),
    "field-garden": _long_row("garden", "field", 10, 23),
    "field-fox480": _long_row("fox480", "field", 10, 27),
    "nerf": Row(published.nerf, (), by_default=False),
    "mip-nerf": Row(published.mip_nerf, (), by_default=False),
    "mip-nerf-360": Row(published.mip_nerf_360, ("garden",), by_default=False),
    "zip-nerf": Row(published.zip_nerf, ("fox480",), by_default=False),
    "splat-lego-2m": _long_row("lego", "splat", 2, None),
    "field-lego-2m": _long_row("lego", "field", 2, None),
    **{f"{method}-lego-2m": _published(method, 2, least) for method, least in _TWO_MINUTES.items()},
    "plenoxels-lego-5m": _published("plenoxels", 5, 27),
    "nerf-w-statue": Row(special_cases.statue, ("statue",), by_default=False),
    "nerf-w-occluders": Row(special_cases.occluders, (), by_default=False),
    "barf": Row(special_cases.barf, (), by_default=False),
    "d-nerf": Row(special_cases.d_nerf, (), by_default=False),
    "neus": Row(special_cases.neus, (), by_default=False),
    "neus-surface": Row(partial(special_cases.neus, options=["--surface"]), (), by_default=False),
    "warp-cards": Row(image_based.warp_cards, (), by_default=False),
    "warp-fern": Row(image_based.warp_fern, ("fern",), by_default=False),
    "mpi-fern": Row(image_based.mpi_fern, ("fern",), by_default=False),
    "refine-poses": Row(partial(disturbed_poses, method="splat"), (), by_default=False),
    "appearance": Row(partial(disturbed_exposures, method="splat"), (), by_default=False),
    "field-refine-poses": Row(partial(disturbed_poses, method="field"), (), by_default=False),
    "field-appearance": Row(partial(disturbed_exposures, method="field"), (), by_default=False),
}
