"""The stages. Each leaves a folder, and is not done again if that is there."""

import os
import shutil
import signal
import threading
from dataclasses import asdict
from pathlib import Path

import pycolmap

from nvs.capture.sfm.lenses import drifted, is_as_good, refined
from nvs.capture.sfm.mapping import map_pictures
from nvs.capture.sfm.matching import find_features, match
from nvs.capture.sfm.reporting import report
from nvs.capture.sfm_job import EVIDENCE_FILE, JOB_FILE, RESULT, Effort, Evidence, JobPicture
from nvs.formats.files import made_once, read_json, write_json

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
        shutil.copytree(made_once(Path("features"), search), folder, dirs_exist_ok=True)
        match(folder / _DATABASE, pictures, effort, threads)

    def place(folder: Path) -> None:
        database = made_once(Path("matches"), pair) / _DATABASE
        shutil.rmtree("features", ignore_errors=True)
        models = map_pictures(database, pictures, effort, threads)
        trusting = False
        if models and drifted(models[0], pictures):
            held = map_pictures(database, pictures, effort, threads, free_lenses=False)
            if trusting := bool(held) and is_as_good(held[0], models[0]):
                models = held
        write_json(folder / EVIDENCE_FILE, _evidence(database, models[1:]))
        if models:
            report("Refining the lenses", None)
            (models[0] if trusting else refined(models[0], threads)).write_binary(folder)
            pycolmap.Reconstruction(folder)  # writing says nothing if the disk is full

    made_once(Path(RESULT), place)
    shutil.rmtree("matches")


def _exit_with_parent() -> None:
    os.read(0, 1)  # the parent never writes, so this returns when it is gone
    os._exit(1)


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


if __name__ == "__main__":
    main()
