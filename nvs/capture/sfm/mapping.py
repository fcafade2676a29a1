"""From matches to cameras: all at once for a large set, if that proves sound, and otherwise one by one."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import numpy as np
import pycolmap

from nvs.capture.sfm.job import PICTURES, Effort, JobPicture, report
from nvs.capture.sfm.match_graph import FEWEST_MATCHES, MatchGraph, verified_pairs
from nvs.geometry.view_graph import largest_component

_LARGE = 300  # pictures; with fewer, there is little time to save
_TRACKS = 150  # through each picture; with 50, real captures come apart
_NEARLY_ALL = 0.98
_TORN, _MISPLACED = 0.25, 0.5  # shares of a picture's partners that disagree with it
_MOST_TORN = 2  # pictures; the edge of a displaced block has more


def map_pictures(
    database: Path, pictures: list[JobPicture], effort: Effort, threads: int, free_lenses: bool = True
) -> list[pycolmap.Reconstruction]:
    """The largest model first."""
    if len(pictures) >= _LARGE and all(each.optics == "perspective" for each in pictures):
        with suppress(ValueError):  # COLMAP's own checks of its results
            models = map_globally(database, threads, free_lenses)
            if models and passes_check(models[0], database):
                return models
    return map_incrementally(database, len(pictures), effort, threads, free_lenses)


def map_globally(database: Path, threads: int, free_lenses: bool = True) -> list[pycolmap.Reconstruction]:
    """The cameras are placed by a few long tracks, and only then do all matches of the largest model become points."""
    report("Placing all cameras at once", None)
    calibrated = Path(shutil.copy(database, "calibrated.db"))
    calibration = pycolmap.ViewGraphCalibrationOptions(random_seed=0, reestimate_relative_pose=False)
    pycolmap.calibrate_view_graph(calibrated, calibration)
    options = pycolmap.GlobalPipelineOptions(num_threads=threads, random_seed=0)
    mapper, adjustment = options.mapper, options.mapper.bundle_adjustment
    mapper.track_required_tracks_per_view, mapper.ba_num_iterations, mapper.skip_retriangulation = _TRACKS, 2, True
    adjustment.refine_focal_length = free_lenses
    adjustment.ceres.solver_options.max_num_iterations, adjustment.ceres.solver_options.function_tolerance = 50, 1e-6
    models = _largest_first(pycolmap.global_mapping(calibrated, PICTURES, "models", options))
    if models:
        report("Finding points", None)
        finding = pycolmap.IncrementalPipelineOptions(
            num_threads=threads, random_seed=0, ba_global_max_refinements=1, ba_global_function_tolerance=1e-4
        )
        models[0] = pycolmap.triangulate_points(models[0], calibrated, PICTURES, "models", options=finding)
    calibrated.unlink()
    return models


def passes_check(model: pycolmap.Reconstruction, database: Path) -> bool:
    """Whether it has nearly all pictures, and no displaced block. A few misplaced cameras are taken out."""
    report("Checking the cameras", None)
    pairs, matches, explained = MatchGraph(model, database).pairs()
    agreed = 2 * explained >= matches
    partners = np.bincount(pairs.ravel())
    disagreeing = np.bincount(pairs[~agreed].ravel(), minlength=len(partners)) / partners.clip(1)
    if np.count_nonzero(disagreeing >= _TORN) > _MOST_TORN:
        return False
    held = largest_component(pairs[agreed])  # a block that hangs by a thread has too few pictures at its edge to count
    for image_id in list(model.reg_image_ids()):
        if image_id not in held or disagreeing[image_id] > _MISPLACED:
            model.deregister_frame(model.image(image_id).frame_id)
    pairs, matches = verified_pairs(database)
    return bool(model.num_reg_images() >= _NEARLY_ALL * len(largest_component(pairs[matches >= FEWEST_MATCHES])))


def incremental_options(effort: Effort, threads: int, free_lenses: bool) -> pycolmap.IncrementalPipelineOptions:
    options = pycolmap.IncrementalPipelineOptions(
        num_threads=threads,
        random_seed=0,
        min_model_size=3,
        max_num_models=8,
        ba_refine_focal_length=free_lenses,
        ba_global_frames_ratio=1.4,
        ba_global_points_ratio=1.4,
        ba_global_max_refinements=2,
        ba_local_max_refinements=1,
        ba_global_function_tolerance=1e-6,
        ba_local_function_tolerance=1e-4,
    )
    if effort.lenient:
        options.mapper.init_min_tri_angle, options.mapper.init_max_forward_motion = 8, 1.0
        options.mapper.abs_pose_min_num_inliers = 20
    return options


@contextmanager
def reopened(
    model: pycolmap.Reconstruction, database: Path, options: pycolmap.IncrementalPipelineOptions
) -> Iterator[pycolmap.IncrementalMapper]:
    """A mapper that works on `model` in place. Afterwards the model holds only its registered images."""
    with pycolmap.Database.open(database) as opened:
        cache = pycolmap.DatabaseCache.create(opened, pycolmap.DatabaseCacheOptions(load_all_images=True))
    mapper = pycolmap.IncrementalMapper(cache)
    mapper.begin_reconstruction(model)
    yield mapper
    mapper.end_reconstruction(False)
    model.extract_colors_for_all_images(PICTURES)


def adjust(mapper: pycolmap.IncrementalMapper, options: pycolmap.IncrementalPipelineOptions) -> None:
    """Merge tracks, triangulate again, and bundle-adjust everything."""
    mapper.iterative_global_refinement(
        options.ba_global_max_refinements,
        options.ba_global_max_refinement_change,
        options.get_mapper(),
        options.get_global_bundle_adjustment(),
        options.get_triangulation(),
    )


def map_incrementally(
    database: Path,
    total: int,
    effort: Effort,
    threads: int,
    free_lenses: bool = True,
    start: pycolmap.Reconstruction | None = None,
) -> list[pycolmap.Reconstruction]:
    """With a model to `start` from, only that one is extended."""
    options, placed, start_folder = incremental_options(effort, threads, free_lenses), count(3), ""
    if start is not None:
        options.multiple_models, placed, start_folder = False, count(start.num_reg_images() + 1), "start"
        Path(start_folder).mkdir(exist_ok=True)
        start.write_binary(start_folder)

    def on_start() -> None:
        nonlocal placed
        placed = count(3)

    def on_picture() -> None:
        done = min(next(placed), total)
        report("Placing cameras", done / total, f"{done}/{total}")

    report("Placing cameras", 0.0)
    models = pycolmap.incremental_mapping(database, PICTURES, "models", options, start_folder, on_start, on_picture)
    return _largest_first(models)


def _largest_first(models: dict[int, pycolmap.Reconstruction]) -> list[pycolmap.Reconstruction]:
    """The one that was begun first can be a false start."""
    return sorted(models.values(), key=lambda model: -model.num_reg_images())
