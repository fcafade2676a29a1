"""From a capture's videos to shots."""

import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np

from nvs import progress
from nvs.capture import frame_choice
from nvs.capture.shots import Capture, Shot, view_stems
from nvs.errors import NvsError
from nvs.formats.files import made_once, read_json, write_json
from nvs.formats.footage import open_footage
from nvs.formats.names import natural_order
from nvs.formats.pictures import read_info, write_picture

_PANORAMA_GAIN = 3  # a panorama is this many times as long as the views that are cut from it
_INDEX = "index.json"  # what the saved frames do not hold themselves, by their names


def add_frames(capture: Capture, scratch: Path, count: int | None, long_side: int) -> None:
    """Choose `count` frames, or as many as the motion calls for, and save them in `scratch`."""
    folder = made_once(scratch / "chosen", lambda folder: _save_frames(capture.videos, folder, count, long_side))
    frames = read_json(folder / _INDEX)
    names = sorted(frames, key=natural_order)
    seconds = np.array([frames[name]["seconds"] for name in names])
    times = (seconds - seconds.min()) / (np.ptp(seconds) or 1)
    capture.shots = []
    for name, time in zip(names, times.tolist(), strict=True):
        path = folder / "frames" / name
        info = replace(read_info(path), is_panorama=frames[name]["is_panorama"])
        # Nothing says how the times of several videos relate.
        capture.shots.append(Shot(name, path, info, time=time if len(capture.videos) == 1 else None))


def keep_frames(capture: Capture, folder: Path) -> None:
    """Copy the frames as they were filmed into `folder`: masks must be drawn on these, not on undistorted ones."""
    for shot in capture.shots:
        (folder / shot.name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(shot.path, folder / shot.name)


def _save_frames(videos: dict[str, Path], folder: Path, count: int | None, long_side: int) -> None:
    measures = [_measured(path) for path in videos.values()]
    motions = np.array([each.motion for each in measures]) + 1e-9
    shares = np.rint(np.cumsum([0, *motions]) / motions.sum() * (count or frame_choice.usual_count(motions.sum())))
    if count is None and frame_choice.is_sparse(motions.sum()):
        progress.note(
            "The camera moves far for the usual number of frames. If few are placed, take more with --frames."
        )
    stems = view_stems(list(videos)) if len(videos) > 1 else [""]
    index = {}
    for stem, path, measured, share in zip(stems, videos.values(), measures, np.diff(shares), strict=True):
        chosen, names = set(frame_choice.choose_frames(measured, max(1, int(share)))), {}
        with open_footage(path) as footage, progress.task("Saving frames") as task:
            for number, frame in zip(range(max(chosen) + 1), footage.frames(), strict=False):
                if number in chosen:
                    gain = _PANORAMA_GAIN if footage.is_panorama or frame.width == 2 * frame.height else 1
                    pixels = footage.picture(frame, gain * long_side)
                    names[number] = PurePosixPath(stem, f"frame_{number:06}.{'png' if pixels.shape[2] == 4 else 'jpg'}")
                    write_picture(folder / "frames" / names[number], pixels)
                    task.update(number / len(measured.progress))
            seconds = footage.times().tolist()
        for number, name in names.items():
            index[str(name)] = {"seconds": seconds[number], "is_panorama": footage.is_panorama}
        progress.note(f"Chose {len(chosen)} of the {len(measured.progress):,} frames of {path.name}.")
    write_json(folder / _INDEX, index)


def _measured(path: Path) -> frame_choice.Measures:
    with open_footage(path) as footage, progress.task("Measuring motion and sharpness") as task:

        def greys() -> Iterator[np.ndarray]:
            stated = footage.stated_frames
            for number, frame in enumerate(footage.frames()):
                task.update(min(1, number / stated) if stated else None, f"frame {number:,}")
                yield footage.grey(frame, frame_choice.LONG_SIDE)

        measures = frame_choice.measure(greys())
    if not len(measures.progress):
        raise NvsError(f"No frame of {path} can be decoded. Copy it from the camera again, or export it as MP4.")
    if footage.damaged:
        progress.note(f"{path.name} is damaged or cut short. Going on with the frames that can be read.")
    return measures
