"""Structure from motion with pycolmap: the program that `estimation` runs in a process of its own.

pycolmap brings its own OpenMP and zlib, logs to the terminal and is slow to interrupt, so nothing else imports it.
Progress goes to stdout, one JSON list [title, fraction, detail] a line.
"""

import zlib  # noqa: F401  # isort: skip  # loaded after pycolmap, zlib corrupts the heap

import copy
import json
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from itertools import count, groupby
from pathlib import Path
from typing import TypeVar

import numpy as np
import pycolmap

from nvs.capture.pairs import choose_pairs
from nvs.capture.sfm_job import JOB_FILE, MASKS, MODEL, PICTURES, Effort, JobPicture
from nvs.formats.files import read_json

Item = TypeVar("Item")

_DATABASE, _PAIRS = Path("features.db"), Path("pairs.txt")
_PICTURES_FOR_A_FULL_LENS = 8


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which ends this process
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    pycolmap.logging.logtostderr = True  # rather than to files in the temporary folder
    job = read_json(Path(JOB_FILE))
    effort, pictures, threads = (
        Effort(**job["effort"]),
        [JobPicture(**each) for each in job["pictures"]],
        job["threads"],
    )
    _find_features(pictures, effort, threads)
    _match(pictures, effort, threads)
    if (model := _map(len(pictures), effort, threads)) is not None:
        _report("Refining the lenses", None)
        Path(MODEL).mkdir()
        _refined(model, threads).write_binary(MODEL)


def _exit_with_parent() -> None:
    os.read(0, 1)  # the parent never writes, so this returns when it is gone
    os._exit(1)


def _report(title: str, fraction: float | None, detail: str = "") -> None:
    os.write(1, json.dumps([title, fraction, detail]).encode() + b"\n")


def _batches(title: str, items: Sequence[Item], size: int) -> Iterator[Sequence[Item]]:
    """pycolmap reports nothing while it extracts or matches, so it gets the work in portions."""
    for start in range(0, len(items), size):
        _report(title, start / len(items), f"{start}/{len(items)}")
        yield items[start : start + size]
    _report(title, 1.0, f"{len(items)}/{len(items)}")


def _find_features(pictures: list[JobPicture], effort: Effort, threads: int) -> None:
    pycolmap.Database.open(_DATABASE).close()
    for _, members in groupby(sorted(pictures, key=lambda each: each.group), key=lambda each: each.group):
        group = list(members)
        lens = pycolmap.ImageReaderOptions(camera_model="SIMPLE_RADIAL")  # richer models often fail to start
        if group[0].focal is not None:
            lens.camera_params = ",".join(map(str, (group[0].focal, *group[0].centre, 0)))
        pycolmap.import_images(_DATABASE, PICTURES, pycolmap.CameraMode.SINGLE, [each.name for each in group], lens)

    reader = pycolmap.ImageReaderOptions()
    if Path(MASKS).is_dir():
        reader.mask_path = MASKS
    options = pycolmap.FeatureExtractionOptions(max_image_size=effort.size, num_threads=min(threads, 8))
    options.sift.max_num_features, options.sift.peak_threshold = effort.features, effort.contrast
    for batch in _batches("Finding features", pictures, 4 * options.num_threads):
        for doubled in (False, True):  # small pictures are searched at twice their size
            options.sift.first_octave = -1 if doubled else 0
            if names := [each.name for each in batch if (each.long_side < 0.7 * effort.size) == doubled]:
                pycolmap.extract_features(_DATABASE, PICTURES, names, reader_options=reader, extraction_options=options)


def _match(pictures: list[JobPicture], effort: Effort, threads: int) -> None:
    with pycolmap.Database.open(_DATABASE) as database:
        ids = [database.read_image_with_name(each.name).image_id for each in pictures]
        pairs = choose_pairs(
            len(ids),
            lambda index: np.array(database.read_descriptors(ids[index]).data).reshape(-1, 128),
            effort.partners,
        )
    options = pycolmap.FeatureMatchingOptions(num_threads=threads)
    verification = pycolmap.TwoViewGeometryOptions()
    verification.ransac.random_seed = 0
    pairing = pycolmap.ImportedPairingOptions(match_list_path=_PAIRS)
    for batch in _batches("Matching photos", pairs, 40 * threads):
        _PAIRS.write_text("".join(f"{pictures[a].name} {pictures[b].name}\n" for a, b in batch), encoding="ascii")
        pycolmap.match_image_pairs(_DATABASE, options, pairing, verification)


def _map(total: int, effort: Effort, threads: int) -> pycolmap.Reconstruction | None:
    """The largest model: the first can be a false start."""
    options = pycolmap.IncrementalPipelineOptions(
        num_threads=threads,
        random_seed=0,
        min_model_size=3,
        max_num_models=8,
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
    placed = count(3)

    def on_start() -> None:
        nonlocal placed
        placed = count(3)

    def on_picture() -> None:
        done = min(next(placed), total)
        _report("Placing cameras", done / total, f"{done}/{total}")

    _report("Placing cameras", 0.0)
    models = pycolmap.incremental_mapping(
        _DATABASE, PICTURES, "models", options, initial_image_pair_callback=on_start, next_image_callback=on_picture
    )
    return max(models.values(), key=lambda model: model.num_reg_images(), default=None)


def _refined(model: pycolmap.Reconstruction, threads: int) -> pycolmap.Reconstruction:
    """Free the principal point and more distortion for lenses that took many pictures, if that explains them better."""
    model.update_point_3d_errors()
    richer, config = copy.deepcopy(model), pycolmap.BundleAdjustmentConfig()
    for image_id in richer.reg_image_ids():
        config.add_image(image_id)
    config.fix_gauge(pycolmap.BundleAdjustmentGauge.TWO_CAMS_FROM_WORLD)
    users = [richer.image(image_id).camera_id for image_id in richer.reg_image_ids()]
    freed = []
    for camera_id in set(users):
        if users.count(camera_id) < _PICTURES_FOR_A_FULL_LENS:
            config.set_constant_cam_intrinsics(camera_id)
        else:
            camera = richer.camera(camera_id)
            camera.model, camera.params = pycolmap.CameraModelId.RADIAL, [*camera.params, 0.0]
            freed.append(camera)
    if not freed:
        return model
    options = pycolmap.BundleAdjustmentOptions(refine_principal_point=True, print_summary=False)
    options.ceres.loss_function_type = pycolmap.LossFunctionType.SOFT_L1
    options.ceres.loss_function_scale = 0.5
    solver = options.ceres.solver_options
    solver.num_threads, solver.max_num_iterations, solver.function_tolerance = threads, 30, 1e-6
    pycolmap.create_default_bundle_adjuster(options, config, richer).solve()
    richer.update_point_3d_errors()
    centred = all(
        np.hypot(each.principal_point_x - each.width / 2, each.principal_point_y - each.height / 2)
        < 0.03 * max(each.width, each.height)
        for each in freed
    )
    return (
        richer
        if centred and richer.compute_mean_reprojection_error() < model.compute_mean_reprojection_error()
        else model
    )


if __name__ == "__main__":
    main()
