"""Structure from motion with pycolmap: the program that `estimation` runs in a process of its own.

pycolmap brings its own OpenMP and zlib, logs to the terminal and is slow to interrupt, so nothing else imports it.
Each stage leaves a folder, and is not done again if that is there.
Progress goes to stdout, one JSON list [title, fraction, detail] a line.
"""

import zlib  # noqa: F401  # isort: skip  # loaded after pycolmap, zlib corrupts the heap

import copy
import json
import os
import shutil
import signal
import threading
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import count, groupby
from pathlib import Path
from typing import TypeVar

import numpy as np
import pycolmap

from nvs.capture.pairs import choose_pairs
from nvs.capture.sfm_job import EVIDENCE_FILE, JOB_FILE, PANORAMA_GAIN, PICTURES, RESULT, Effort, Evidence, JobPicture
from nvs.formats.files import made_once, read_json, write_json

Item = TypeVar("Item")

_DATABASE = "database.db"
# Richer models often fail to start, so they come only at the end.
_FIRST_MODELS = {
    "perspective": "SIMPLE_RADIAL",
    "fisheye": "SIMPLE_RADIAL_FISHEYE",
    "equirectangular": "EQUIRECTANGULAR",
}
_RICHER_MODELS = {"SIMPLE_RADIAL": "RADIAL", "SIMPLE_RADIAL_FISHEYE": "RADIAL_FISHEYE"}
_USUAL_FISHEYE = 0.42  # its focal length over its long side: about 135 degrees along that
_MOST_DRIFT = 0.1
_PICTURES_FOR_A_FULL_LENS = 8


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which ends this process
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    pycolmap.logging.logtostderr = True  # rather than to files in the temporary folder
    job = read_json(Path(JOB_FILE))
    effort, threads = Effort(**job["effort"]), job["threads"]
    pictures = [JobPicture(**each) for each in job["pictures"]]

    def find_features(folder: Path) -> None:
        _find_features(folder / _DATABASE, pictures, job["masks"], effort, threads)

    def match(folder: Path) -> None:
        shutil.copytree(made_once(Path("features"), find_features), folder, dirs_exist_ok=True)
        _match(folder / _DATABASE, pictures, effort, threads)

    def place(folder: Path) -> None:
        database = made_once(Path("matches"), match) / _DATABASE
        shutil.rmtree("features", ignore_errors=True)
        models = _map(database, len(pictures), effort, threads)
        trusting = False
        if models and _drifted(models[0], pictures):
            held = _map(database, len(pictures), effort, threads, free_lenses=False)
            if trusting := bool(held) and _is_as_good(held[0], models[0]):
                models = held
        write_json(folder / EVIDENCE_FILE, _evidence(database, models[1:]))
        if models:
            _report("Refining the lenses", None)
            (models[0] if trusting else _refined(models[0], threads)).write_binary(folder)
            pycolmap.Reconstruction(folder)  # writing says nothing if the disk is full

    made_once(Path(RESULT), place)
    shutil.rmtree("matches")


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


def _find_features(database: Path, pictures: list[JobPicture], masks: str, effort: Effort, threads: int) -> None:
    pycolmap.Database.open(database).close()
    for _, members in groupby(sorted(pictures, key=lambda each: each.group), key=lambda each: each.group):
        first, *others = members
        lens, focal = pycolmap.ImageReaderOptions(camera_model=_FIRST_MODELS[first.optics]), first.focal
        if first.optics == "fisheye" and focal is None:
            focal = _USUAL_FISHEYE * max(first.width, first.height)
        if first.optics != "equirectangular" and focal is not None:
            lens.camera_params = f"{focal},{first.width / 2},{first.height / 2},0"
        names = [each.name for each in (first, *others)]
        pycolmap.import_images(database, PICTURES, pycolmap.CameraMode.SINGLE, names, lens)

    def search(picture: JobPicture) -> tuple[int, bool]:
        """Its gain, and whether it is so small as to be searched at twice its size."""
        gain = PANORAMA_GAIN if picture.optics == "equirectangular" else 1
        return gain, max(picture.width, picture.height) < 0.7 * gain * effort.size

    reader = pycolmap.ImageReaderOptions(mask_path=masks)
    options = pycolmap.FeatureExtractionOptions(num_threads=min(threads, 8))
    options.sift.peak_threshold = effort.contrast
    for batch in _batches("Finding features", pictures, 4 * options.num_threads):
        for (gain, doubled), alike in groupby(sorted(batch, key=search), key=search):
            options.max_image_size, options.sift.max_num_features = gain * effort.size, gain * effort.features
            options.sift.first_octave = -1 if doubled else 0
            names = [each.name for each in alike]
            pycolmap.extract_features(database, PICTURES, names, reader_options=reader, extraction_options=options)


def _match(path: Path, pictures: list[JobPicture], effort: Effort, threads: int) -> None:
    with pycolmap.Database.open(path) as database:
        ids = [database.read_image_with_name(each.name).image_id for each in pictures]
        pairs = choose_pairs(
            len(ids),
            lambda index: np.array(database.read_descriptors(ids[index]).data).reshape(-1, 128),
            effort.partners,
        )
    options, listing = pycolmap.FeatureMatchingOptions(num_threads=threads), path.with_name("pairs.txt")
    verification = pycolmap.TwoViewGeometryOptions()
    verification.ransac.random_seed = 0
    for batch in _batches("Matching photos", pairs, 40 * threads):
        listing.write_text("".join(f"{pictures[a].name} {pictures[b].name}\n" for a, b in batch), encoding="ascii")
        pycolmap.match_image_pairs(
            path, options, pycolmap.ImportedPairingOptions(match_list_path=listing), verification
        )


def _evidence(path: Path, lesser_models: list[pycolmap.Reconstruction]) -> dict[str, dict[str, int]]:
    elsewhere = {image_id for model in lesser_models for image_id in model.reg_image_ids()}
    matches: dict[int, int] = {}
    with pycolmap.Database.open(path) as database:
        for pair, inliers in zip(*database.read_two_view_geometry_num_inliers(), strict=True):
            for image_id in pycolmap.pair_id_to_image_pair(pair):
                matches[image_id] = max(matches.get(image_id, 0), inliers)
        names = {image.image_id: image.name for image in database.read_all_images()}
        return {
            name: asdict(Evidence(database.num_keypoints_for_image(each), matches.get(each, 0), each in elsewhere))
            for each, name in names.items()
        }


def _map(
    database: Path, total: int, effort: Effort, threads: int, free_lenses: bool = True
) -> list[pycolmap.Reconstruction]:
    """The largest model first: the one that was begun first can be a false start."""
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
    placed = count(3)

    def on_start() -> None:
        nonlocal placed
        placed = count(3)

    def on_picture() -> None:
        done = min(next(placed), total)
        _report("Placing cameras", done / total, f"{done}/{total}")

    _report("Placing cameras", 0.0)
    models = pycolmap.incremental_mapping(
        database, PICTURES, "models", options, initial_image_pair_callback=on_start, next_image_callback=on_picture
    )
    return sorted(models.values(), key=lambda model: -model.num_reg_images())


def _drifted(model: pycolmap.Reconstruction, pictures: list[JobPicture]) -> bool:
    """Whether a focal length is far from EXIF's. Either that is wrong, or a flat scene leaves the length open."""
    stated = {each.name: each.focal for each in pictures if each.optics != "equirectangular"}
    images = [model.image(image_id) for image_id in model.reg_image_ids()]
    ratios = [image.camera.mean_focal_length() / focal for image in images if (focal := stated.get(image.name))]
    return any(abs(np.log(ratio)) > _MOST_DRIFT for ratio in ratios)


def _is_as_good(model: pycolmap.Reconstruction, rival: pycolmap.Reconstruction) -> bool:
    for each in (model, rival):
        each.update_point_3d_errors()
    return bool(
        model.num_reg_images() >= rival.num_reg_images()
        and model.compute_num_observations() > 0.97 * rival.compute_num_observations()
        and model.compute_mean_reprojection_error() < 1.1 * rival.compute_mean_reprojection_error()
    )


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
        camera = richer.camera(camera_id)
        if users.count(camera_id) < _PICTURES_FOR_A_FULL_LENS or camera.model.name not in _RICHER_MODELS:
            config.set_constant_cam_intrinsics(camera_id)
        else:
            camera.model, camera.params = (
                pycolmap.CameraModelId(_RICHER_MODELS[camera.model.name]),
                [*camera.params, 0.0],
            )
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
