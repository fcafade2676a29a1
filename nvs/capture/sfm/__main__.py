"""The stages. Each leaves a folder, and is not done again if that is there."""

import os
import shutil
import signal
import threading
from dataclasses import asdict
from pathlib import Path

import pycolmap

from nvs.capture.sfm.backbone import is_sounder, map_along_backbone, tears
from nvs.capture.sfm.diagnostics import gather_evidence, object_moves
from nvs.capture.sfm.intrinsics import drifted, drop_unsupported_distortion, is_as_good, refined
from nvs.capture.sfm.job import EVIDENCE_FILE, JOB_FILE, OBJECT_MASKS, RESULT, Effort, JobPicture, report
from nvs.capture.sfm.mapping import incremental_options, map_pictures
from nvs.capture.sfm.matching import find_features, match
from nvs.capture.sfm.repair import Checks, repair
from nvs.formats.files import build_folder_once, read_json, write_json

_DATABASE = "database.db"


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which ends this process
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    pycolmap.logging.logtostderr = True  # rather than to files in the temporary folder
    job = read_json(Path(JOB_FILE))
    effort, threads = Effort(**job["effort"]), job["threads"]
    pictures = [JobPicture(**each) for each in job["pictures"]]

    def search(folder: Path) -> None:
        find_features(folder / _DATABASE, pictures, job["masks"], effort, threads)

    def pair(folder: Path) -> None:
        shutil.copytree(build_folder_once(Path("features"), search), folder, dirs_exist_ok=True)
        match(folder / _DATABASE, pictures, effort, threads)
        drop_unsupported_distortion(folder / _DATABASE)

    def place(folder: Path) -> None:
        database = build_folder_once(Path("matches"), pair) / _DATABASE
        shutil.rmtree("features", ignore_errors=True)
        models, checks = _reconstruct(database, pictures, effort, threads, free_lenses=True)
        trusting = False
        if models and drifted(models[0], pictures):
            held, held_checks = _reconstruct(database, pictures, effort, threads, free_lenses=False)
            if trusting := bool(held) and is_as_good(held[0], models[0]):
                models, checks = held, held_checks
        moved = bool(models) and effort.surroundings and object_moves(models[0], database, Path(OBJECT_MASKS))
        evidence = gather_evidence(database, models, checks, object_moved=moved)
        write_json(folder / EVIDENCE_FILE, {name: asdict(each) for name, each in evidence.items()})
        if models and not moved:
            report("Refining the lenses", None)
            (models[0] if trusting else refined(models[0], threads)).write_binary(folder)
            pycolmap.Reconstruction(folder)  # writing says nothing if the disk is full

    build_folder_once(Path(RESULT), place)
    shutil.rmtree("matches")


def _exit_with_parent() -> None:
    os.read(0, 1)  # the parent never writes, so this returns when it is gone
    os._exit(1)


def _reconstruct(
    database: Path, pictures: list[JobPicture], effort: Effort, threads: int, *, free_lenses: bool
) -> tuple[list[pycolmap.Reconstruction], Checks]:
    """The models, of which the first is the largest and has been checked."""
    job, options = (database, pictures, effort, threads, free_lenses), incremental_options(effort, threads, free_lenses)
    # A video's backbone is known, and is quicker to map. Photos come to it only if all their pairs tear the model.
    is_video = all(each.is_frame for each in pictures)
    found = map_along_backbone(*job) if is_video else None
    models, believed = (map_pictures(*job), database) if found is None else ([found[0]], found[1])
    if not models:
        return [], Checks()
    checks = repair(models[0], believed, pictures, options)
    is_torn = tears(models[0], believed, pictures) > 0
    found = map_along_backbone(*job) if is_torn and not is_video else None
    if found is not None and is_sounder(found[0], models[0], database, pictures):
        models, believed, checks = [found[0]], found[1], Checks()
    if is_torn:
        earlier, checks = checks, repair(models[0], believed, pictures, options, blocks=True)
        checks.faults |= earlier.faults
        checks.placed_again |= earlier.placed_again
    return (models if models[0].num_reg_images() > 1 else []), checks


if __name__ == "__main__":
    main()
