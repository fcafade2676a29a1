"""Large sets are mapped by global SfM (GLOMAP, Pan et al. 2024), and others incrementally. Each backs up the other."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import numpy as np
import pycolmap

from nvs.capture.sfm.job import IMAGES, Job, report
from nvs.capture.sfm.match_graph import MIN_MATCHES, MatchGraph, fits_more_matches, verified_pairs
from nvs.geometry.view_graph import largest_component

_MIN_GLOBAL_IMAGES = 300  # with fewer, there is little time to save
_TRACKS_PER_IMAGE = 150  # with 50, real captures come apart
_MIN_REGISTERED = 0.98
_SUSPECT, _OUTLIER = 0.25, 0.5  # shares of an image's partners that disagree with it
_MAX_SUSPECTS = 2  # images; the edge of a displaced block has more


def map_images(database: Path, job: Job) -> list[pycolmap.Reconstruction]:
    """Return the models, the largest first."""
    is_large = len(job.images) >= _MIN_GLOBAL_IMAGES
    if is_large and (models := _try_globally(database, job)) and passes_check(models[0], database):
        return models
    models = map_incrementally(database, job)
    return models if is_large or not models else _straightened(models, database, job)


def _straightened(models: list[pycolmap.Reconstruction], database: Path, job: Job) -> list[pycolmap.Reconstruction]:
    """If the largest incremental model contradicts many pairs, return global ones that fit clearly more matches.

    Incremental mapping takes its focal length from the first few images, and a wrong one bends all that follows.
    """
    pairs, matches, inliers = MatchGraph(models[0], database).pairs()
    is_bent = np.count_nonzero(_disagreement(pairs, 2 * inliers >= matches) >= _SUSPECT) > _MAX_SUSPECTS
    if not (is_bent and (rivals := _try_globally(database, job))):
        return models
    is_whole = rivals[0].num_reg_images() >= models[0].num_reg_images()
    return rivals if is_whole and fits_more_matches(rivals[0], models[0], database) else models


def _try_globally(database: Path, job: Job) -> list[pycolmap.Reconstruction]:
    if all(each.projection == "perspective" for each in job.images):
        with suppress(ValueError):  # COLMAP raises this when its own checks fail.
            return map_globally(database, job)
    return []


def _disagreement(pairs: np.ndarray, consistent: np.ndarray) -> np.ndarray:
    """Return, by image id, the share of its `pairs` [P, 2] that are not `consistent` [P] with the model."""
    partners = np.bincount(pairs.ravel())
    return np.bincount(pairs[~consistent].ravel(), minlength=len(partners)) / partners.clip(1)


def map_globally(database: Path, job: Job) -> list[pycolmap.Reconstruction]:
    """Position the cameras by a few long tracks, and only then triangulate all matches of the largest model."""
    report("Global mapping", None)
    calibrated = Path(shutil.copy(database, "calibrated.db"))
    calibration = pycolmap.ViewGraphCalibrationOptions(random_seed=0, reestimate_relative_pose=False)
    pycolmap.calibrate_view_graph(calibrated, calibration)
    options = pycolmap.GlobalPipelineOptions(num_threads=job.threads, random_seed=0)
    mapper, adjustment = options.mapper, options.mapper.bundle_adjustment
    mapper.track_required_tracks_per_view, mapper.ba_num_iterations, mapper.skip_retriangulation = (
        _TRACKS_PER_IMAGE,
        2,
        True,
    )
    adjustment.refine_focal_length = job.refine_focal
    adjustment.ceres.solver_options.max_num_iterations, adjustment.ceres.solver_options.function_tolerance = 50, 1e-6
    models = _largest_first(pycolmap.global_mapping(calibrated, IMAGES, "models", options))
    if models:
        report("Finding points", None)
        triangulation = pycolmap.IncrementalPipelineOptions(
            num_threads=job.threads, random_seed=0, ba_global_max_refinements=1, ba_global_function_tolerance=1e-4
        )
        models[0] = pycolmap.triangulate_points(models[0], calibrated, IMAGES, "models", options=triangulation)
    calibrated.unlink()
    return models


def passes_check(model: pycolmap.Reconstruction, database: Path) -> bool:
    """Tell whether the model has nearly all images and no displaced block. A few outliers are deregistered."""
    report("Checking the cameras", None)
    pairs, matches, inliers = MatchGraph(model, database).pairs()
    consistent = 2 * inliers >= matches
    disagreeing = _disagreement(pairs, consistent)
    if np.count_nonzero(disagreeing >= _SUSPECT) > _MAX_SUSPECTS:
        return False
    connected = largest_component(pairs[consistent])  # A weakly attached block has too few images at its edge to count.
    for image_id in list(model.reg_image_ids()):
        if image_id not in connected or disagreeing[image_id] > _OUTLIER:
            model.deregister_frame(model.image(image_id).frame_id)
    pairs, matches = verified_pairs(database)
    return bool(model.num_reg_images() >= _MIN_REGISTERED * len(largest_component(pairs[matches >= MIN_MATCHES])))


def incremental_options(job: Job) -> pycolmap.IncrementalPipelineOptions:
    options = pycolmap.IncrementalPipelineOptions(
        num_threads=job.threads,
        random_seed=0,
        extract_colors=False,
        min_model_size=3,
        max_num_models=8,
        ba_refine_focal_length=job.refine_focal,
        ba_global_frames_ratio=1.4,
        ba_global_points_ratio=1.4,
        ba_global_max_refinements=2,
        ba_local_max_refinements=1,
        ba_global_function_tolerance=1e-6,
        ba_local_function_tolerance=1e-4,
    )
    if job.preset.thorough:
        options.mapper.init_min_tri_angle, options.mapper.init_max_forward_motion = 8, 1.0
        options.mapper.abs_pose_min_num_inliers = 20
    elif job.refine_focal:  # The intrinsics are then refined at the end, by a tighter bundle adjustment.
        options.ba_global_function_tolerance, options.ba_local_function_tolerance = 1e-4, 1e-3
    return options


@contextmanager
def open_mapper(model: pycolmap.Reconstruction, database: Path) -> Iterator[pycolmap.IncrementalMapper]:
    """Provide a mapper that works on `model` in place. Afterwards the model holds only its registered images."""
    with pycolmap.Database.open(database) as opened:
        cache = pycolmap.DatabaseCache.create(opened, pycolmap.DatabaseCacheOptions(load_all_images=True))
    mapper = pycolmap.IncrementalMapper(cache)
    mapper.begin_reconstruction(model)
    yield mapper
    mapper.end_reconstruction(False)


def bundle_adjust(mapper: pycolmap.IncrementalMapper, job: Job) -> None:
    """Merge tracks, triangulate again, and bundle-adjust everything."""
    options = incremental_options(job)
    mapper.iterative_global_refinement(
        options.ba_global_max_refinements,
        options.ba_global_max_refinement_change,
        options.get_mapper(),
        options.get_global_bundle_adjustment(),
        options.get_triangulation(),
    )


def map_incrementally(
    database: Path, job: Job, start: pycolmap.Reconstruction | None = None
) -> list[pycolmap.Reconstruction]:
    """With a model to `start` from, only that one is extended."""
    options, total, registered, start_folder = incremental_options(job), len(job.images), count(3), ""
    if start is not None:
        options.multiple_models, registered, start_folder = False, count(start.num_reg_images() + 1), "start"
        Path(start_folder).mkdir(exist_ok=True)
        start.write_binary(start_folder)

    def on_start() -> None:
        nonlocal registered
        registered = count(3)

    def on_image() -> None:
        done = min(next(registered), total)
        report("Registering photos", done / total, f"{done}/{total}")

    report("Registering photos", 0.0)
    models = pycolmap.incremental_mapping(database, IMAGES, "models", options, start_folder, on_start, on_image)
    return _largest_first(models)


def _largest_first(models: dict[int, pycolmap.Reconstruction]) -> list[pycolmap.Reconstruction]:
    """Sort the models by size, since the one that was begun first can be a false start."""
    return sorted(models.values(), key=lambda model: -model.num_reg_images())
