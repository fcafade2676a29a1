"""Choosing a video's frames: evenly spread by motion, and the sharpest around each place.

From a capture's videos to shots.
"""

import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

import cv2
import numpy as np

from nvs import progress
from nvs.capture.shots import Capture, Shot, view_stems
from nvs.errors import NvsError
from nvs.formats.files import build_folder_once, read_json, write_json
from nvs.formats.images.photos import read_info, write_image
from nvs.formats.images.video_reader import open_video
from nvs.formats.names import natural_order

LONG_SIDE = 640  # of the frames that are measured

_STRIDE = 0.05  # of the long side: how far the picture moves from one chosen frame to the next
_FEWEST, _MOST = 40, 300
_CORNERS = 120
_NEW_START = 0.02  # of the long side: after this much motion, corners are found afresh
_PLACE_WEIGHT = 0.15  # a frame at the edge of its stretch must be this much sharper than one in the middle


@dataclass(frozen=True, eq=False)
class Measures:
    sharpness: np.ndarray  # [frames]: only its ratios between nearby frames mean anything
    progress: np.ndarray  # [frames]: how far the picture has moved since the start, in long sides

    @property
    def motion(self) -> float:
        return float(self.progress[-1])


def measure(frames: Iterable[np.ndarray]) -> Measures:
    """`frames` are grey uint8 [H, W].

    Motion counts from where corners were last found, not from frame to frame, so trembling adds up to nothing.
    """
    sharpness, progress = [], []
    found: np.ndarray = np.empty((0, 1, 2), np.float32)
    before, tracked, start = None, found, 0.0
    for grey in frames:
        edges = cv2.Laplacian(cv2.GaussianBlur(grey, (3, 3), 0), cv2.CV_16S)  # the blur keeps noise from counting
        sharpness.append(cv2.norm(edges) / grey.size**0.5)
        small, moved = cv2.pyrDown(grey), 0.0
        if before is not None and len(found):
            tracked, kept, _ = cv2.calcOpticalFlowPyrLK(before, small, tracked, tracked.copy(), winSize=(15, 15))
            found, tracked = found[kept.ravel() > 0], tracked[kept.ravel() > 0]
            # Not the median: in an orbit the subject stands still, and on a turntable the background does.
            shifts = np.linalg.norm(tracked - found, axis=2) / max(small.shape)
            moved = min(float(np.percentile(shifts, 75)), 4 * _STRIDE) if len(found) else _NEW_START
        progress.append(start + moved)
        if moved >= _NEW_START or not len(found):
            corners = cv2.goodFeaturesToTrack(small, _CORNERS, 0.01, max(small.shape) / 30)
            found = tracked = found[:0] if corners is None else corners
            start += moved
        before = small
    return Measures(np.array(sharpness), np.maximum.accumulate(progress))


def usual_count(motion: float) -> int:
    return min(max(round(motion / _STRIDE), _FEWEST), _MOST)


def is_sparse(motion: float) -> bool:
    """Whether the usual count leaves more than a stride between frames."""
    return motion / _STRIDE > _MOST


def choose_frames(measures: Measures, count: int) -> list[int]:
    """One frame from each of `count` stretches of equal motion, or all if there are no more."""
    total = len(measures.progress)
    count = min(count, total)
    progress = measures.progress + np.linspace(0, 1e-3, total)  # time decides where nothing moves
    places, order = np.linspace(0, progress[-1], count + 1), np.arange(count + 1)
    # Where the camera is fast, a stretch borrows a frame from its neighbours.
    spare = np.maximum.accumulate(np.searchsorted(progress, places) - order).clip(0, total - count)
    firsts, chosen = [*(spare + order)[:-1], total], []
    for number in range(count):
        stretch = slice(firsts[number], firsts[number + 1])
        offsets = (2 * (progress[stretch] - places[number]) / (places[1] or 1) - 1).clip(-1, 1)
        chosen.append(int(stretch.start + np.argmax(measures.sharpness[stretch] / (1 + _PLACE_WEIGHT * offsets**2))))
    return chosen


_PANORAMA_GAIN = 3  # a panorama is this many times as long as the views that are cut from it
_INDEX = "index.json"  # what the saved frames do not hold themselves, by their names


def add_frames(capture: Capture, scratch: Path, count: int | None, long_side: int) -> None:
    """Choose `count` frames, or as many as the motion calls for, and save them in `scratch`."""
    folder = build_folder_once(
        scratch / "chosen", lambda folder: _save_frames(capture.videos, folder, count, long_side)
    )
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
    shares = np.rint(np.cumsum([0, *motions]) / motions.sum() * (count or usual_count(motions.sum())))
    if count is None and is_sparse(motions.sum()):
        progress.note(
            "The camera moves far for the usual number of frames. If few are placed, take more with --frames."
        )
    stems = view_stems(list(videos)) if len(videos) > 1 else [""]
    index = {}
    for stem, path, measured, share in zip(stems, videos.values(), measures, np.diff(shares), strict=True):
        chosen, names = set(choose_frames(measured, max(1, int(share)))), {}
        with open_video(path) as footage, progress.task("Saving frames") as task:
            for number, frame in zip(range(max(chosen) + 1), footage.frames(), strict=False):
                if number in chosen:
                    gain = _PANORAMA_GAIN if footage.is_panorama or frame.width == 2 * frame.height else 1
                    pixels = footage.picture(frame, gain * long_side)
                    names[number] = PurePosixPath(stem, f"frame_{number:06}.{'png' if pixels.shape[2] == 4 else 'jpg'}")
                    write_image(folder / "frames" / names[number], pixels)
                    task.update(number / len(measured.progress))
            seconds = footage.times().tolist()
        for number, name in names.items():
            index[str(name)] = {"seconds": seconds[number], "is_panorama": footage.is_panorama}
        progress.note(f"Chose {len(chosen)} of the {len(measured.progress):,} frames of {path.name}.")
    write_json(folder / _INDEX, index)


def _measured(path: Path) -> Measures:
    with open_video(path) as footage, progress.task("Measuring motion and sharpness") as task:

        def greys() -> Iterator[np.ndarray]:
            stated = footage.stated_frames
            for number, frame in enumerate(footage.frames()):
                task.update(min(1, number / stated) if stated else None, f"frame {number:,}")
                yield footage.grey(frame, LONG_SIDE)

        measures = measure(greys())
    if not len(measures.progress):
        raise NvsError(f"No frame of {path} can be decoded. Copy it from the camera again, or export it as MP4.")
    if footage.damaged:
        progress.note(f"{path.name} is damaged or cut short. Going on with the frames that can be read.")
    return measures
