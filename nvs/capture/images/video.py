"""Keyframes are selected from a video: evenly spaced by optical flow, and the sharpest near each position."""

import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

import cv2
import numpy as np

from nvs import progress
from nvs.capture.shots import Capture, Shot, view_stems
from nvs.capture.velocities import write_adjacent_frames
from nvs.errors import NvsError
from nvs.formats.files import build_folder_once, read_json, write_json
from nvs.formats.images.photos import read_info, write_image
from nvs.formats.images.video_reader import open_video, upright
from nvs.formats.names import natural_order

_MEASURED_SIZE = 640  # of the frames that are measured

_STRIDE = 0.05  # how far the image moves from one chosen frame to the next, in long sides
_MIN_FRAMES, _MAX_FRAMES = 40, 1500  # The upper limit is a walk of several minutes.
_CORNERS = 120
_REDETECT = 0.02  # after this much motion, in long sides, corners are detected again
_OFFSET_PENALTY = 0.15  # a frame at the edge of its segment must be this much sharper than one in the middle
_PANORAMA_GAIN = 3  # a panorama is this many times as long as the views that are cut from it
_INDEX = "index.json"  # what the saved frames do not hold themselves, by their names


@dataclass(frozen=True, eq=False)
class Measures:
    sharpness: np.ndarray  # [frames]: only its ratios between nearby frames mean anything
    travel: np.ndarray  # [frames]: how far the image has moved since the start, in long sides

    @property
    def motion(self) -> float:
        return float(self.travel[-1])


def measure(frames: Iterable[np.ndarray]) -> Measures:
    """Measure grey frames, uint8 [H, W], by their Laplacian and by Lucas-Kanade tracking.

    Motion counts from where corners were last detected, not from frame to frame, so camera shake adds up to nothing.
    """
    sharpness, travel = [], []
    found: np.ndarray = np.empty((0, 1, 2), np.float32)
    before, tracked, start = None, found, 0.0
    for grey in frames:
        edges = cv2.Laplacian(cv2.GaussianBlur(grey, (3, 3), 0), cv2.CV_16S)  # The blur keeps noise from counting.
        sharpness.append(cv2.norm(edges) / grey.size**0.5)
        small, moved = cv2.pyrDown(grey), 0.0
        if before is not None and len(found):
            tracked, kept, _ = cv2.calcOpticalFlowPyrLK(before, small, tracked, tracked.copy(), winSize=(15, 15))
            found, tracked = found[kept.ravel() > 0], tracked[kept.ravel() > 0]
            # The median would fail: in an orbit the subject stands still, and on a turntable the background does.
            shifts = np.linalg.norm(tracked - found, axis=2) / max(small.shape)
            moved = min(float(np.percentile(shifts, 75)), 4 * _STRIDE) if len(found) else _REDETECT
        travel.append(start + moved)
        if moved >= _REDETECT or not len(found):
            corners = cv2.goodFeaturesToTrack(small, _CORNERS, 0.01, max(small.shape) / 30)
            found = tracked = found[:0] if corners is None else corners
            start += moved
        before = small
    return Measures(np.array(sharpness), np.maximum.accumulate(travel))


def choose_frames(measures: Measures, count: int) -> list[int]:
    """Choose one frame from each of `count` segments of equal motion, or all if there are no more."""
    total = len(measures.travel)
    count = min(count, total)
    travel = measures.travel + np.linspace(0, 1e-3, total)  # Time decides where nothing moves.
    bounds, order = np.linspace(0, travel[-1], count + 1), np.arange(count + 1)
    # Where the camera is fast, a segment borrows a frame from its neighbours.
    spare = np.maximum.accumulate(np.searchsorted(travel, bounds) - order).clip(0, total - count)
    firsts, chosen = [*(spare + order)[:-1], total], []
    for number in range(count):
        segment = slice(firsts[number], firsts[number + 1])
        offsets = (2 * (travel[segment] - bounds[number]) / (bounds[1] or 1) - 1).clip(-1, 1)
        chosen.append(int(segment.start + np.argmax(measures.sharpness[segment] / (1 + _OFFSET_PENALTY * offsets**2))))
    return chosen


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
        time, adjacent = (
            time if len(capture.videos) == 1 else None,
            (_adjacent_path(folder, name), frames[name]["span"]),
        )
        capture.shots.append(Shot(name, path, info, time=time, adjacent=adjacent))


def keep_frames(capture: Capture, folder: Path) -> None:
    """Copy the frames as they were filmed into `folder`: masks must be drawn on these, not on undistorted ones."""
    for shot in capture.shots:
        (folder / shot.name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(shot.path, folder / shot.name)


def _save_frames(videos: dict[str, Path], folder: Path, count: int | None, long_side: int) -> None:
    measures = [_measure_video(path) for path in videos.values()]
    motions = np.array([each.motion for each in measures]) + 1e-9
    strides = motions.sum() / _STRIDE
    shares = np.rint(
        np.cumsum([0, *motions]) / motions.sum() * (count or min(max(round(strides), _MIN_FRAMES), _MAX_FRAMES))
    )
    if count is None and strides > _MAX_FRAMES:
        progress.note(f"The camera moves far for {_MAX_FRAMES:,} frames. If few register, take more with --frames.")
    stems = view_stems(list(videos)) if len(videos) > 1 else [""]
    index = {}
    for stem, path, measured, share in zip(stems, videos.values(), measures, np.diff(shares), strict=True):
        chosen, names, last = set(choose_frames(measured, max(1, int(share)))), {}, len(measured.travel) - 1
        spans = {number: (max(number - 1, 0), number, min(number + 1, last)) for number in chosen}
        latest = {}  # three frames, by their numbers
        with open_video(path) as reader, progress.task("Saving frames") as task:
            for number, frame in zip(range(max(chosen) + 2), reader.frames(), strict=False):
                if number in chosen:
                    gain = _PANORAMA_GAIN if reader.is_panorama or frame.width == 2 * frame.height else 1
                    pixels = reader.picture(frame, gain * long_side)
                    names[number] = PurePosixPath(stem, f"frame_{number:06}.{'png' if pixels.shape[2] == 4 else 'jpg'}")
                    write_image(folder / "frames" / names[number], pixels)
                    task.update(number / len(measured.travel))
                latest[number] = frame
                latest.pop(number - 3, None)
                for middle in chosen & {number - 1, number}:
                    if spans[middle][2] == number:
                        greys = [upright(reader.grey(latest[k], _MEASURED_SIZE), latest[middle]) for k in spans[middle]]
                        write_adjacent_frames(_adjacent_path(folder, names[middle]), greys)
            seconds = reader.times().tolist()
        for number, name in names.items():
            span = seconds[spans[number][2]] - seconds[spans[number][0]]
            index[str(name)] = {"seconds": seconds[number], "span": span, "is_panorama": reader.is_panorama}
        progress.note(f"Chose {len(chosen)} of the {len(measured.travel):,} frames of {path.name}.")
    write_json(folder / _INDEX, index)


def _adjacent_path(folder: Path, name: str | PurePosixPath) -> Path:
    return (folder / "adjacent" / name).with_suffix(".jpg")


def _measure_video(path: Path) -> Measures:
    with open_video(path) as reader, progress.task("Measuring motion and sharpness") as task:

        def greys() -> Iterator[np.ndarray]:
            stated = reader.stated_frames
            for number, frame in enumerate(reader.frames()):
                task.update(min(1, number / stated) if stated else None, f"frame {number:,}")
                yield reader.grey(frame, _MEASURED_SIZE)

        measures = measure(greys())
    if not len(measures.travel):
        raise NvsError(f"No frame of {path} can be decoded. Copy it from the camera again, or export it as MP4.")
    if reader.damaged:
        progress.note(f"{path.name} is damaged or cut short. Going on with the frames that can be read.")
    return measures
