"""The table of benchmark rows, with their budgets and targets."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from nvs.synthetic.hard_scenes import HARD_SCENES
from tests.benchmarks import (
    captures,
    casual,
    feed_forward,
    few_shot,
    ibrnet,
    image_based,
    maps,
    meshes,
    objects,
    published,
    special_cases,
    true_size,
    video,
    walks,
)
from tests.benchmarks.corrections import disturbed_exposures, disturbed_poses
from tests.benchmarks.machine import arm, compiling, gpu_budget, gpu_step, narrow_vectors, rendering, starting, threads
from tests.benchmarks.object_masks import statue_masks, turntable_poses
from tests.benchmarks.peers import peers
from tests.benchmarks.scale import many_photos, many_pictures, many_splats, two_ranks
from tests.benchmarks.speedups import at_the_default_size, in_less_time
from tests.benchmarks.splat_files import splat_files
from tests.benchmarks.training import quality, short_runs, step_profile, steps
from tests.benchmarks.viewer import in_chromium, viewer_speed, watching_cost
from tests.benchmarks.web_formats import sog_quality, web_formats
from tests.support.casual import few_photos, one_ring
from tests.support.tabletops import TABLETOPS


@dataclass(frozen=True)
class Row:
    measure: Callable  # (bench, an empty folder of the row's own) to figures
    scenes: tuple[str, ...] = ()  # the data folders that it reads
    after: str | None = None  # the row whose folder it reads
    reuses: bool = False  # whether it takes its model from the folder of projects, if one is given


def _on(source, measure, **options):
    """Return a row that reads a path within one data set."""
    return Row(partial(measure, source=source, **options), (source.split("/")[0],))


def _after(row, measure, *scenes, **options):
    """Return a row that reads the folder which another row has left."""
    return Row(partial(measure, row=row, **options), scenes, row)


def _published(method, seconds, all_pixels):
    return Row(partial(published.on_lego, method=method, seconds=seconds, all_pixels=all_pixels), ("lego",))


def _mesh(scene, check, *scenes, **options):
    """Return a row that meshes a scene with the defaults."""
    return Row(partial(meshes.default_mesh, scene=scene, check=check, **options), scenes, reuses=True)


def _regions(scene, max_mb=None, **limits):
    check = partial(meshes.in_regions, scene=scene, **limits)
    return _mesh(scene, check, scene, "regions", source=_CAPTURES.get(scene), max_mb=max_mb)


_fox_truth = partial(captures.against_truth, truth="fox/transforms.json", max_error=0.3)
_fountain_truth = partial(captures.against_truth, truth="fountain/truth", max_error=0.2)
_SECONDS = {"fox480": 14, "garden": 65, "lego": 97}
_CAPTURES = {"fox": "fox/images", "can": "can/can.mp4", "flowerpot": "flowerpot"}
# The target is a quarter as the geometric mean, with none above a third.
_SHARES = {"fox": 1 / 3, "can": 9 / 64, "flowerpot": 1 / 3}
_SLOW_TO_SCORE = "nerf", "mip-nerf", "mip-nerf-360", "nerfacto", "zip-nerf", "plenoxels", "tensorf-cp"

DEFAULT_ROWS = "steps", "demo", "poses-fox", "poses-fountain", *_SECONDS, "lego-mesh", "lego-cubes"
ROWS = {
    "steps": Row(steps),
    "demo": Row(captures.demo),
    "poses-fox": _on("fox/images", captures.poses, check=_fox_truth, min_posed=50),
    "poses-fountain": _on("fountain/images", captures.poses, check=_fountain_truth, min_posed=11),
    "poses-lund": _on("lund", captures.poses, check=captures.against_gps, min_posed=27, repeats=5),
    "poses-bonsai": _on("bonsai", captures.poses, check=captures.against_roll, min_posed=95, repeats=5),
    "poses-can": _on("can/can.mp4", captures.poses, check=captures.against_jumps, share=2 / 3),
    "poses-office": _on("office", walks.walk, pattern="*.png", check=walks.on_one_floor),
    "poses-kitchen": _on("kitchen", walks.walk, pattern="*.color.jpg", check=walks.against_the_kinect),
    "poses-flowerpot": _on("flowerpot", captures.poses, check=lambda poses, data: [], share=1 / 3),
    "masks-statue": Row(statue_masks, ("statue",)),
    "masks-turntable": Row(partial(turntable_poses, turned_over=False)),
    "masks-turned-over": Row(partial(turntable_poses, turned_over=True)),
    **{scene: _on(scene, quality, seconds=seconds, rescore=True) for scene, seconds in _SECONDS.items()},
    "lego-mesh": _mesh("lego", meshes.on_lego, "lego", options=("--faces", 200_000)),
    "lego-cubes": _after("lego", meshes.lego_cubes, "lego"),
    **{f"{name}-speedup": _on(source, at_the_default_size, share=_SHARES[name]) for name, source in _CAPTURES.items()},
    "garden1297-speedup": _on("garden1297", in_less_time, share=1 / 2),
    **{f"{scene}-speedup": _on(scene, in_less_time, share=2 / 3, seconds=60) for scene in _SECONDS},
    **{
        f"field-{scene}-speedup": _on(scene, in_less_time, share=1 / 2, seconds=300, method="field")
        for scene in ("lego", "garden")
    },
    "lego-export": _after("lego", meshes.default_export, "lego"),
    "lego-texture": _after("lego-mesh", meshes.lego_texture, "lego"),
    "garden-export": _after("garden", meshes.default_export, "garden"),
    "fox-export": _after("fox-speedup", meshes.default_export, "fox"),
    "fox-mesh": _regions("fox", rms=0.2, normal=4, max_mb=10),
    "flowerpot-mesh": _regions("flowerpot", rms=0.4, normal=5, slope=2, max_mb=10),
    "flowerpot-object": Row(objects.printed_pot, ("flowerpot",), reuses=True),
    **{
        f"{source.split('/')[0]}-object": replace(_on(source, objects.alone), reuses=True)
        for source in ("can/can.mp4", "banana", "bonsai")
    },
    **{f"{scene}-object": Row(partial(objects.generated, scene=scene), reuses=True) for scene in TABLETOPS},
    "flowerpot-scale": Row(true_size.flowerpot, ("flowerpot",), reuses=True),
    "markers": Row(true_size.markers),
    "can-mesh": _regions("can", rms=0.4, normal=5, slope=3),
    "lund-mesh": _regions("lund", rms=1, normal=12, slope=4),
    "beach-points": Row(meshes.beach_points, ("beach",), reuses=True),
    "beach-map": Row(maps.beach_map, ("beach",), reuses=True),
    "flight-map": Row(maps.flight_map, reuses=True),
    "kitchen-mesh": _mesh("kitchen", meshes.in_the_kitchen, "kitchen"),
    "demo-mesh": _mesh("demo", meshes.on_the_demo),
    **{f"{scene}-mesh": _mesh(scene, partial(meshes.on_a_hard_scene, scene=scene)) for scene in HARD_SCENES},
    **{f"{name}-psnr": _on(source, meshes.cost_in_psnr) for name, source in (_CAPTURES | {"lund": "lund"}).items()},
    "banana": _on("banana", captures.own_capture, min_posed=100),
    "beach": _on("beach", captures.own_capture, min_posed=100, gps=True),
    "can": _on("can/can.mp4", captures.own_capture, min_posed=95),
    "splat-files": _after("garden", splat_files, "garden"),
    "sog": _after("garden", sog_quality, "garden"),
    "web-formats": _after("garden", web_formats, "garden"),
    "viewer-speed": _after("garden", viewer_speed, "garden"),
    "viewer-browser": _after("garden", in_chromium, "garden"),
    "train-view": _after("fox480", watching_cost, "fox480"),
    **{
        f"{scene}-short": Row(partial(short_runs, scene=scene, seconds=_SECONDS[scene]), (scene,)) for scene in _SECONDS
    },
    **{f"{scene}-step": _after(scene, step_profile, scene) for scene in _SECONDS},
    **{f"{scene}-start": _after(scene, starting, scene) for scene in _SECONDS},
    **{f"{scene}-peers": _after(scene, peers, scene) for scene in ("fox480", "garden")},
    **{f"{scene}-10m": _on(scene, quality, seconds=600) for scene in (*_SECONDS, "fern")},
    "banana-untuned": _on("banana", quality, seconds=60, process=("--max-size", 800)),
    "compiling": _after("fox480", compiling, "fox480"),
    "rendering": _after("garden", rendering, "garden"),
    "threads": _after("garden", threads, "garden"),
    "avx2": _after("garden", narrow_vectors, "garden"),
    "arm": Row(arm),
    "gpu-budget": Row(gpu_budget, ("garden1297",)),
    "gpu-step": Row(gpu_step),
    "many-photos": Row(many_photos),
    "many-pictures": Row(many_pictures),
    "many-splats": Row(many_splats),
    "two-ranks": Row(two_ranks, ("fox480",)),
    "field-fox480-2m": _on("fox480", quality, method="field", seconds=120),
    "field-step-open": _after("field-fox480-2m", step_profile, "fox480", max_ms=300),
    "field-lego": _on("lego", quality, method="field", seconds=600),
    "field-step-object": _after("field-lego", step_profile, "lego"),
    "field-lego-cubes": _after("field-lego", meshes.lego_cubes, "lego"),
    "field-fern": _on("fern", quality, method="field", seconds=600),
    "field-garden": _on("garden", quality, method="field", seconds=600),
    "field-fox480": _on("fox480", quality, method="field", seconds=600),
    "nerf": Row(published.nerf),
    "mip-nerf": Row(published.mip_nerf),
    "mip-nerf-360": Row(published.mip_nerf_360, ("garden",)),
    "zip-nerf": Row(published.zip_nerf, ("fox480",)),
    "splat-lego-2m": _on("lego", quality, method="splat", seconds=120),
    "field-lego-2m": _on("lego", quality, method="field", seconds=120),
    **{f"{method}-lego-2m": _published(method, 120, False) for method in _SLOW_TO_SCORE},
    **{f"{method}-lego-2m": _published(method, 120, True) for method in ("instant-ngp", "tensorf")},
    "plenoxels-lego-5m": _published("plenoxels", 300, True),
    **{
        f"{scene}-transients": Row(
            partial(casual.transients, source=scene, seconds=_SECONDS[scene]), (scene, *casual.CUTOUT_SCENES)
        )
        for scene in ("fox480", "garden")
    },
    "fern-3": _on("fern", casual.split, choose=partial(few_photos, count=3), seconds=60, gain=1.5),
    "garden-12": _on("garden", casual.split, choose=partial(few_photos, count=12), seconds=60, gain=1.5),
    **{
        f"{scene}-ring": _on(scene, casual.split, choose=one_ring, seconds=60, gain=1) for scene in ("garden", "bonsai")
    },
    "video-generated": Row(video.generated),
    "video-can": _on("can/can.mp4", video.real, seconds=60),
    "nerf-w-statue": Row(special_cases.statue, ("statue",)),
    "nerf-w-occluders": Row(special_cases.occluders),
    "barf": Row(special_cases.barf),
    "d-nerf": Row(special_cases.d_nerf),
    "neus": Row(special_cases.neus),
    "warp-cards": Row(image_based.warp_cards),
    "warp-fern": Row(image_based.warp_fern, ("fern",)),
    "light-field-grid": Row(image_based.light_field_grid),
    "light-field-fern": Row(image_based.light_field_fern, ("fern",)),
    "lumigraph-fern": Row(partial(image_based.lumigraph, scene="fern"), ("fern",)),
    "lumigraph-fox480": Row(partial(image_based.lumigraph, scene="fox480"), ("fox480",)),
    "mpi-fern": Row(image_based.mpi_fern, ("fern",)),
    **{f"ibrnet-{scene}": _on(scene, ibrnet.untuned) for scene in ("fern", "fox480")},
    "ibrnet-fern-5m": Row(ibrnet.tuned_on_fern, ("fern",)),
    "ibrnet-pretrain": Row(ibrnet.from_scratch, ("fox480",)),
    "stereo-generated": Row(feed_forward.stereo_magnification),
    **{f"stereo-{scene}": _on(scene, feed_forward.stereo_magnification) for scene in ("fern", "fox480")},
    "pixelnerf": Row(few_shot.pixelnerf),
    "srt": Row(few_shot.srt),
    "refine-poses": Row(partial(disturbed_poses, method="splat")),
    "appearance": Row(partial(disturbed_exposures, method="splat")),
    "field-refine-poses": Row(partial(disturbed_poses, method="field")),
    "field-appearance": Row(partial(disturbed_exposures, method="field")),
}
