"""Estimating the poses of photos: preparing them for COLMAP, running it, and trying harder when few are posed."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import asdict, replace
from itertools import groupby
from pathlib import Path

import numpy as np

from nvs import progress
from nvs.capture.sfm_job import JOB_FILE, MASKS, MODEL, PICTURES, Effort, JobPicture
from nvs.capture.shots import Capture, Shot, some_of, usable_cores
from nvs.capture.undistort import read_layers
from nvs.errors import NvsError
from nvs.formats.colmap import SparseModel, read_model
from nvs.formats.files import write_json
from nvs.formats.pictures import write_picture

FEWEST_PHOTOS, MOST_PHOTOS = 3, 2000

_USUAL = Effort(size=1024, features=2048, contrast=0.005, partners=10)
_THOROUGH = Effort(size=1600, features=8192, contrast=0.002, partners=20, lenient=True)
_GOOD_SHARE, _LEAST_SHARE = 0.95, 0.5
_FEWEST_POINTS = 20  # a camera that sees fewer is not held in place
_ADVICE = "Take more photos of one still, textured scene, moving a little between them so that each overlaps the next."


def estimate_poses(capture: Capture, scratch: Path) -> None:
    """Give the capture's shots their lenses and poses, and leave out those that get none."""
    _require_enough(capture)
    pictures = _stage(capture, scratch)
    _require_enough(capture)
    best = _attempt(list(pictures.values()), _USUAL, scratch)
    if len(best.images) < _GOOD_SHARE * len(pictures):
        progress.note(f"Placed {len(best.images)} of {len(pictures)} photos. Trying again with more features.")
        best = _better(best, _attempt(list(pictures.values()), _THOROUGH, scratch))
    needed = max(FEWEST_PHOTOS, _LEAST_SHARE * len(pictures))
    if len(best.images) < needed and all(picture.focal is None for picture in pictures.values()):
        progress.note("The photos may come from different cameras. Trying again with a lens for each.")
        separate = [replace(picture, group=number) for number, picture in enumerate(pictures.values())]
        best = _better(best, _attempt(separate, _THOROUGH, scratch))
    if len(best.images) < needed and any(shot.object_mask for shot in capture.shots):
        progress.note("The object alone has too little texture. Trying again with its surroundings.")
        whole = Capture("photos", [replace(shot, object_mask=None) for shot in capture.shots])
        _stage(whole, scratch)
        best = _better(best, _attempt(list(pictures.values()), _THOROUGH, scratch))

    names = {picture.name: name for name, picture in pictures.items()}
    posed = {names[image.name]: replace(image, name=names[image.name]) for image in best.images}
    if len(posed) < needed:
        outcome = f"Only {len(posed)} ({some_of(sorted(posed))})" if posed else "None"
        raise NvsError(f"{outcome} of the {len(pictures)} photos could be placed together. {_ADVICE}")
    unposed = "it could not be placed among the others; it may be blurred, or overlap them too little"
    capture.left_out |= {shot.name: unposed for shot in capture.shots if shot.name not in posed}
    capture.shots = [
        replace(shot, lens=posed[shot.name].lens.resized(*shot.size), pose=posed[shot.name].pose)
        for shot in capture.shots
        if shot.name in posed
    ]
    capture.points, capture.colours = best.points, best.colours
    capture.reprojection_error = float(best.errors.mean())
    capture.estimated = replace(best, images=list(posed.values()))


def _require_enough(capture: Capture) -> None:
    count = len(capture.shots)
    if count < FEWEST_PHOTOS:
        lost = f" Left out: {some_of(f'{name} ({why})' for name, why in capture.left_out.items())}."
        raise NvsError(
            f"Estimating poses takes at least {FEWEST_PHOTOS} photos, and the source has {count} that can be used."
            f"{lost if capture.left_out else ''} {_ADVICE}"
        )
    if count > MOST_PHOTOS:
        raise NvsError(f"The source has {count} photos, and the limit is {MOST_PHOTOS}. Use a part of them.")


def _stage(capture: Capture, scratch: Path) -> dict[str, JobPicture]:
    """Write upright, plainly named copies, since COLMAP silently skips or misreads much else. Keyed by shot name."""
    numbers = {shot.name: number for number, shot in enumerate(capture.shots)}
    lenses = list(dict.fromkeys(map(_lens_key, capture.shots)))

    def stage(shot: Shot) -> tuple[str, JobPicture]:
        layers, name = read_layers(shot, _THOROUGH.size), f"{numbers[shot.name]:05}.jpg"
        height, width, channels = layers.pixels.shape
        write_picture(scratch / PICTURES / name, layers.pixels[..., :3])
        keep = np.full((height, width), 255, np.uint8) if layers.keep is None else layers.keep
        if channels == 4:  # on a turntable, the background would hold the cameras still
            keep = np.where(layers.pixels[..., 3] > 127, keep, 0)
        write_picture(scratch / MASKS / f"{name}.png", keep)  # COLMAP drops a picture that lacks one
        focal = None if shot.info.focal is None else shot.info.focal * width / shot.size[0]
        return shot.name, JobPicture(
            name, max(width, height), lenses.index(_lens_key(shot)), focal, (width / 2, height / 2)
        )

    return dict(capture.work_through("Reading photos", stage))


def _lens_key(shot: Shot) -> tuple:
    """Equal for shots that share a lens. Without EXIF, each folder is taken for one camera."""
    info = shot.info
    return info.upright_size, info.turns, info.mirrored, info.device, shot.path.parent if info.focal is None else None


def _better(first: SparseModel, second: SparseModel) -> SparseModel:
    return second if len(second.images) >= len(first.images) else first


def _attempt(pictures: list[JobPicture], effort: Effort, scratch: Path) -> SparseModel:
    for entry in scratch.iterdir():  # what the last attempt left
        if entry.is_file():
            entry.unlink()
        elif entry.name not in (PICTURES, MASKS):
            shutil.rmtree(entry)
    job = {"effort": asdict(effort), "pictures": [asdict(each) for each in pictures], "threads": usable_cores()}
    write_json(scratch / JOB_FILE, job)
    _run_worker(scratch)
    if not (scratch / MODEL).is_dir():
        return SparseModel([], np.empty((0, 3)), np.empty((0, 3), np.uint8), np.empty(0))
    model = read_model(scratch / MODEL)
    return replace(model, images=[image for image in model.images if len(image.pixels) >= _FEWEST_POINTS])


def _run_worker(folder: Path) -> None:
    # The worker must find the same packages as this process, though it starts in another folder.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)}
    command, log_path = [sys.executable, "-m", "nvs.capture.sfm_worker"], folder / "worker.log"
    with (
        log_path.open("wb") as log,
        subprocess.Popen(
            command, cwd=folder, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log
        ) as worker,
    ):
        try:
            assert worker.stdout is not None
            reports = (json.loads(line) for line in worker.stdout if line.startswith(b'["'))
            for title, updates in groupby(reports, key=lambda report: report[0]):
                with progress.task(title) as stage:
                    for _, fraction, detail in updates:
                        stage.update(fraction, detail)
            worker.wait()
        finally:
            worker.kill()
    if worker.returncode != 0:
        lines = log_path.read_text(encoding="utf-8", errors="replace").strip().splitlines() or ["nothing"]
        raise NvsError(
            f"Estimating poses stopped with status {worker.returncode}; its last words were: {lines[-1][:300]}\n"
            "Check that there is free memory and disk space, and that pycolmap is installed."
        )
