"""This module reads the camera files of RealEstate10K (Zhou et al. 2018), each of which describes one video clip.

The first line is the video's address. Each other line is a frame: its timestamp in microseconds; fx, fy, cx and cy as
shares of the image's width and height; two zeros; and the 3x4 world-to-camera matrix, with OpenCV's axes.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nvs.errors import NvsError
from nvs.geometry.lens import Lens
from nvs.geometry.poses import nearest_rotation, pose_from_opencv, rigid

DEPTH_BOUNDS = 1.0, 100.0  # The dataset scales each clip so that its scene lies within these.

_START = re.compile(rb"\A[^\r\n]*[\r\n]+\s*\d+(?:[ \t]+[-+.\deE]+){18}[ \t]*(?:[\r\n]|\Z)")
_HEAD_BYTES = 2048


@dataclass(frozen=True, eq=False)
class ClipFrame:
    timestamp: int
    lens: Lens  # of an image of 1x1
    pose: np.ndarray  # [4, 4], already with OpenGL axes


def is_clip_file(path: Path) -> bool:
    with suppress(OSError):
        if path.suffix.lower() == ".txt" and path.is_file():
            with path.open("rb") as file:
                return bool(_START.match(_ascii(file.read(_HEAD_BYTES))))
    return False


def frames_folder(cameras_path: Path) -> Path | None:
    """RealEstate10K has no pictures, so users cut the frames of NAME.txt out of its video into a folder NAME."""
    places = (cameras_path.parent / within / cameras_path.stem for within in ("", "frames", "images"))
    return next((place for place in places if place.is_dir()), None)


def read_clip(path: Path) -> list[ClipFrame]:
    frames = []
    for number, line in enumerate(_ascii(path.read_bytes()).splitlines(), 1):
        if not (words := line.split()) or (number == 1 and not words[0].isdigit()):
            continue
        try:
            values = np.array(words[1:], np.float64)
            matrix = values[6:].reshape(3, 4)
            rotation = nearest_rotation(matrix[:, :3])
            if not (np.isfinite(values).all() and np.allclose(rotation, matrix[:, :3], atol=0.01)):
                raise ValueError
            lens = Lens("PINHOLE", 1, 1, *values[:4].tolist())
            frames.append(ClipFrame(int(words[0]), lens, pose_from_opencv(rigid(rotation, matrix[:, 3]))))
        except ValueError as error:
            raise NvsError(
                f"Line {number} of {path} is not a timestamp and the 18 numbers of a camera. Restore the file."
            ) from error
    return frames


def _ascii(content: bytes) -> bytes:
    """Drop any byte order mark, and the zeros of UTF-16."""
    return content.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe")
