"""Estimating the poses of photos: preparing them for COLMAP, running it, and trying harder when few are posed."""

import json
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import groupby
from pathlib import Path

import numpy as np

from nvs import progress
from nvs.capture.images.undistort import fitted_size, read_layers
from nvs.capture.loaders.source import FEWEST_PHOTOS
from nvs.capture.report import CameraFigures
from nvs.capture.sfm.job import EVIDENCE_FILE, JOB_FILE, PANORAMA_GAIN, RESULT, Effort, Evidence, JobPicture
from nvs.capture.shots import Capture, Shot, some_of
from nvs.errors import NvsError, RetryableError
from nvs.formats.cameras.colmap import ModelImage, SparseModel, holds_model, read_model
from nvs.formats.files import read_json, write_json
from nvs.formats.images.photos import write_image
from nvs.geometry.gps import fixes_to_enu
from nvs.resources import usable_cores
from nvs.subprocesses import last_log_line, module_command

MAX_SFM_SIZE = 1600  # pixels

_USUAL = Effort(size=1024, features=2048, contrast=0.005, partners=10)
_THOROUGH = Effort(size=MAX_SFM_SIZE, features=8192, contrast=0.002, partners=20, lenient=True)
_GOOD_SHARE, _LEAST_SHARE = 0.95, 0.5
_FEWEST_POINTS = 20  # a camera that sees fewer is not held in place
_FEW_FEATURES, _FEW_MATCHES = 100, 30
_ADVICE = "Take more photos of one still, textured scene, moving a little between them so that each overlaps the next."


@dataclass(frozen=True, eq=False)
class _Attempt:
    model: SparseModel
    evidence: dict[str, Evidence]  # both name pictures as the job does

    @property
    def placed(self) -> int:
        return len(self.model.images)


def estimate_poses(capture: Capture, scratch: Path) -> dict[str, CameraFigures]:
    """Give the capture's shots their lenses and poses, and leave out those that get none. Returns their figures."""
    _require_enough(capture)
    numbers = {shot.name: number for number, shot in enumerate(capture.shots)}
    pictures = _stage(capture, numbers, scratch, "masks")
    _require_enough(capture)
    best = _best_attempt(capture, pictures, numbers, scratch)

    names = {picture.name: name for name, picture in pictures.items()}
    posed = {names[image.name]: replace(image, name=names[image.name]) for image in best.model.images}
    unposed = {
        name: _reason(best.evidence[picture.name], capture) for name, picture in pictures.items() if name not in posed
    }
    if len(posed) < _needed(len(pictures)):
        if 2 * sum(each.turning for each in best.evidence.values()) > len(pictures):
            raise NvsError(
                "The camera stood still or turned on the spot, so the photos hold no depth. Walk round the subject, "
                "or step sideways between the photos. For an object on a turntable, give --object-masks."
            )
        outcome = f"Only {len(posed)} ({some_of(sorted(posed))})" if posed else "None"
        commonest = max(dict.fromkeys(unposed.values()), key=list(unposed.values()).count)
        raise NvsError(
            f"{outcome} of the {len(pictures)} photos could be placed together. "
            f"{some_of(name for name, reason in unposed.items() if reason == commonest)}: {commonest}. "
            "Photos from a fisheye need --lens fisheye."
        )
    capture.left_out |= unposed
    capture.shots = [
        replace(shot, lens=posed[shot.name].lens.resized(*shot.size), pose=posed[shot.name].pose)
        for shot in capture.shots
        if shot.name in posed
    ]
    capture.points, capture.colors = best.model.points, best.model.colors
    capture.reprojection_error = float(best.model.errors.mean())
    capture.estimated = replace(best.model, images=list(posed.values()))
    figures = {name: _figures(image, best.model, best.evidence[pictures[name].name]) for name, image in posed.items()}
    if again := [name for name, each in figures.items() if each.placed_again]:
        progress.note(f"Placed again, because the first pose contradicted its matches: {some_of(sorted(again))}.")
    return figures


def _figures(image: ModelImage, model: SparseModel, evidence: Evidence) -> CameraFigures:
    error = float(model.errors[image.point_indices].mean())
    return CameraFigures(len(image.pixels), error, evidence.agreement, evidence.gps_miss, evidence.placed_again)


def _needed(count: int) -> float:
    return max(FEWEST_PHOTOS, _LEAST_SHARE * count)


def _best_attempt(capture: Capture, staged: dict[str, JobPicture], numbers: dict[str, int], scratch: Path) -> _Attempt:
    pictures = list(staged.values())
    best = _attempt(scratch / "usual", pictures, _USUAL)

    def harder() -> Iterator[_Attempt]:
        if best.placed < _GOOD_SHARE * len(pictures):
            progress.note(f"Placed {best.placed} of {len(pictures)} photos. Trying again with more features.")
            yield _attempt(scratch / "thorough", pictures, _THOROUGH)
        unknown = [each for each in pictures if each.focal is None and each.optics != "equirectangular"]
        if best.placed < _needed(len(pictures)) and unknown:
            progress.note("The photos may come from different cameras or zooms. Trying again with a lens for each.")
            alone = {each.name: replace(each, group=-1 - number) for number, each in enumerate(unknown)}
            yield _attempt(scratch / "separate", [alone.get(each.name, each) for each in pictures], _THOROUGH)
        if best.placed < _needed(len(pictures)) and any(shot.object_mask for shot in capture.shots):
            progress.note("The object alone has too little texture. Trying again with its surroundings.")
            whole = Capture(capture.kind, [replace(shot, object_mask=None) for shot in capture.shots])
            _stage(whole, numbers, scratch, "wider-masks")
            wider = _attempt(scratch / "wider", pictures, replace(_THOROUGH, surroundings=True), "wider-masks")
            if wider.placed < _needed(len(pictures)):
                moved = 2 * sum(each.object_moved or each.turning for each in wider.evidence.values()) > len(pictures)
                raise NvsError(
                    "The object has too little texture to place the cameras by, and "
                    + (
                        "it moves against its surroundings, as on a turntable. "
                        if moved
                        else "so has what is round it. "
                    )
                    + "Stand it on a patterned sheet that stays with it, and let the object masks keep that sheet."
                )
            yield wider

    for attempt in harder():
        best = attempt if attempt.placed >= best.placed else best
    return best


def _reason(evidence: Evidence, capture: Capture) -> str:
    if evidence.fault:
        return f"its camera contradicts {evidence.fault}, and no better pose was found; take more from places nearby"
    if capture.videos and evidence.features >= _FEW_FEATURES:
        return "it could not be placed among the other frames; take more with --frames, or film again more slowly"
    if evidence.elsewhere:
        return "it belongs to a separate group of photos; take some that show both groups' parts of the scene"
    if evidence.features < _FEW_FEATURES:
        return "it has almost no detail; take it again, sharp and well lit, with more texture in view"
    if evidence.matches < _FEW_MATCHES:
        return "it matches no other photo; take photos in between, so that each overlaps the next"
    return "it matches other photos, but could not be placed; take more from places nearby, and keep the scene still"


def _require_enough(capture: Capture) -> None:
    count = len(capture.shots)
    if count < FEWEST_PHOTOS:
        lost = f" Left out: {some_of(f'{name} ({why})' for name, why in capture.left_out.items())}."
        raise NvsError(
            f"Estimating poses takes at least {FEWEST_PHOTOS} photos, and the source has {count} that can be used."
            f"{lost if capture.left_out else ''} {_ADVICE}"
        )


def _stage(capture: Capture, numbers: dict[str, int], scratch: Path, masks: str) -> dict[str, JobPicture]:
    """Write upright, plainly named copies, since COLMAP silently skips or misreads much else. Keyed by shot name."""
    groups = {key: group for group, key in enumerate(dict.fromkeys(map(_lens_key, capture.shots)))}
    orders = _orders(capture)
    located = {shot.name: shot.info.gps for shot in capture.shots if shot.info.gps}
    fixes = dict(zip(located, fixes_to_enu(np.array(list(located.values())))[0].tolist(), strict=True))

    def stage(shot: Shot) -> tuple[str, JobPicture]:
        name, long_side = f"{numbers[shot.name]:05}.jpg", MAX_SFM_SIZE * (PANORAMA_GAIN if shot.is_panorama else 1)
        (width, height), mask_path = fitted_size(shot, long_side), scratch / masks / f"{name}.png"
        if not mask_path.exists():
            layers = read_layers(shot, long_side)
            write_image(scratch / "pictures" / name, layers.pixels[..., :3])
            keep = np.full((height, width), 255, np.uint8) if layers.keep is None else layers.keep
            if layers.pixels.shape[-1] == 4:  # on a turntable, the background would hold the cameras still
                keep = np.where(layers.pixels[..., 3] > 127, keep, 0)
            write_image(mask_path, keep)  # COLMAP drops a picture that lacks one
        focal = None if shot.info.focal is None else shot.info.focal * width / shot.size[0]
        lens = groups[_lens_key(shot)], shot.optics, focal
        history = orders[shot.name], bool(capture.videos), fixes.get(shot.name)
        return shot.name, JobPicture(name, width, height, *lens, *history)

    return dict(capture.work_through("Reading photos", stage))


def _orders(capture: Capture) -> dict[str, int]:
    """See `JobPicture.order`. Each folder is a sequence, in the order of its photos' times if all have one."""
    folders = defaultdict(list)
    for shot in capture.shots:
        folders[shot.path.parent].append(shot)
    orders: dict[str, int] = {}
    for number, shots in enumerate(folders.values()):
        if all(shot.info.taken is not None for shot in shots):
            shots.sort(key=lambda shot: shot.info.taken or 0)
        orders |= {shot.name: order for order, shot in enumerate(shots, 3 * number * len(capture.shots))}
    return orders


def _lens_key(shot: Shot) -> tuple:
    """Equal for shots that share a lens. Without EXIF, each folder is taken for one camera."""
    info, folder = shot.info, shot.path.parent if shot.info.focal is None else None
    return info.upright_size, info.turns, info.mirrored, info.device, shot.optics, folder


def _attempt(folder: Path, pictures: list[JobPicture], effort: Effort, masks: str = "masks") -> _Attempt:
    if not (folder / RESULT).exists():
        if folder.exists():
            progress.note("Going on from the last stage that was finished.")
        job = {"effort": asdict(effort), "pictures": [asdict(each) for each in pictures], "masks": f"../{masks}"}
        write_json(folder / JOB_FILE, job | {"threads": usable_cores()})
        _run_worker(folder)
    evidence = {name: Evidence(**each) for name, each in read_json(folder / RESULT / EVIDENCE_FILE).items()}
    if not holds_model(folder / RESULT):
        return _Attempt(SparseModel([], np.empty((0, 3)), np.empty((0, 3), np.uint8), np.empty(0)), evidence)
    model = read_model(folder / RESULT)
    return _Attempt(
        replace(model, images=[each for each in model.images if len(each.pixels) >= _FEWEST_POINTS]), evidence
    )


def _run_worker(folder: Path) -> None:
    (command, environment), log_path = module_command("nvs.capture.sfm"), folder / "worker.log"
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
        raise RetryableError(
            f"Estimating poses stopped with status {worker.returncode}; its last words were: {last_log_line(log_path)}\n"
            "Check that there is free memory and disk space, and that pycolmap is installed. The same command goes on."
        )
