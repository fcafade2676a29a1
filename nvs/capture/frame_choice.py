"""Choosing a video's frames: evenly spread by motion, and the sharpest around each place."""

from collections.abc import Iterable
from dataclasses import dataclass

import cv2
import numpy as np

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
