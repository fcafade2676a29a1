"""Reading people's videos."""

import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
from av.video.reformatter import Colorspace, Interpolation, VideoReformatter

from nvs.errors import NvsError

VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".avi", ".mkv", ".webm", ".mts", ".m2ts")
MOST_FRAMES = 216_000  # an hour at 60 a second
MOST_SIDE = 16_384

_EXPORT = "export it as an ordinary H.264 MP4"
_CONTAINERS = "mov,matroska,avi,mpegts"  # FFmpeg also knows playlists, which open other files and addresses
_EXACT = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
# Codes of H.273
_UNSPECIFIED, _BT709, _SRGB_CURVE = 2, 1, 13
_HDR_CURVES, _WIDE_PRIMARIES = (16, 18), (9, 11, 12)


class UnreadableVideo(NvsError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"Cannot read the video {path}: {reason}.")
        self.reason = reason


@dataclass
class Footage:
    """An open video, to be read once."""

    path: Path
    container: Any
    stream: Any
    damaged: bool = False  # whether frames were lost so far

    def __post_init__(self) -> None:
        self._to_grey, self._to_colour = VideoReformatter(), VideoReformatter()  # each keeps its tables

    @property
    def size(self) -> tuple[int, int]:
        return _size(self.stream)

    @property
    def stated_frames(self) -> int:
        """0 if the file does not say."""
        seconds = (self.container.duration or 0) / av.time_base
        return self.stream.frames or round(seconds * float(self.stream.average_rate or 0))

    def frames(self) -> Iterator[av.VideoFrame]:
        """Those that can be decoded."""
        count = 0
        try:
            for packet in self.container.demux(self.stream):
                for frame in self._decoded(packet):
                    if (count := count + 1) > MOST_FRAMES:
                        raise _too_long(self.path)
                    yield frame
        except av.FFmpegError:
            self.damaged = True

    def _decoded(self, packet: Any) -> list[av.VideoFrame]:
        self.damaged |= packet.is_corrupt
        try:
            return [frame for frame in packet.decode() if not frame.is_corrupt]
        except av.InvalidDataError:
            self.damaged = True
            return []

    def grey(self, frame: av.VideoFrame, long_side: int) -> np.ndarray:
        """uint8 [H, W], as stored and of one size throughout: quick, and only for comparing frames."""
        width, height = _fitted(*self.size, long_side)
        return self._to_grey.reformat(frame, width, height, "gray", interpolation=Interpolation.AREA).to_ndarray()

    def picture(self, frame: av.VideoFrame, long_side: int) -> np.ndarray:
        """uint8 sRGB [H, W, 3] as a player shows it: upright, with square pixels. It is at most `long_side` long."""
        options: dict[str, Any] = {}
        if frame.color_trc in _HDR_CURVES or frame.color_primaries in _WIDE_PRIMARIES:
            options = {"dst_color_trc": _SRGB_CURVE, "dst_color_primaries": _BT709}
        elif frame.colorspace == _UNSPECIFIED and max(frame.width, frame.height) >= 1280:  # as players assume
            options = {"src_colorspace": Colorspace.ITU709}
        pixels: np.ndarray = self._to_colour.reformat(
            frame, format="rgb24", interpolation=_EXACT, **options
        ).to_ndarray()
        size = _fitted(frame.width * float(self.stream.sample_aspect_ratio or 1), frame.height, long_side)
        pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
        if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
            return pixels
        x_to_x, x_to_y, _, y_to_x, y_to_y = struct.unpack_from("=5i", bytes(matrix))
        if abs(x_to_y) > abs(x_to_x):
            pixels, x_to_x, y_to_y = pixels.swapaxes(0, 1), y_to_x, x_to_y
        return np.ascontiguousarray(pixels[:: -1 if y_to_y < 0 else 1, :: -1 if x_to_x < 0 else 1])


def open_container(path: Path) -> av.container.InputContainer:
    """Open a local video file with FFmpeg, whatever the encoding of its metadata."""
    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "file"}
    # PyAV 18 must be told to tolerate metadata that is not UTF-8. PyAV 19 always does, and has no such argument.
    lenient: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}
    # An absolute path, because FFmpeg reads what comes before a colon as a protocol.
    return av.open(str(path.absolute()), "r", container_options=options, **lenient)


@contextmanager
def open_footage(path: Path) -> Iterator[Footage]:
    try:
        container = open_container(path)
    except av.FFmpegError as error:
        raise UnreadableVideo(path, "it is damaged, cut short or not a video; copy it from the camera again") from error
    with container:
        streams = [each for each in container.streams.video if each.codec_context and min(_size(each))]
        streams = [each for each in streams if not each.disposition & av.stream.Disposition.attached_pic]
        if not streams:
            raise UnreadableVideo(path, f"it holds no pictures that can be decoded; {_EXPORT}")
        footage = Footage(path, container, max(streams, key=lambda each: math.prod(_size(each))))
        footage.stream.codec_context.thread_type = "AUTO"
        if footage.stated_frames > MOST_FRAMES:
            raise _too_long(path)
        if max(footage.size) > MOST_SIDE:
            raise NvsError(f"The video {path} is more than {MOST_SIDE} pixels long or high. Export it smaller.")
        try:
            yield footage
        except av.FFmpegError as error:
            raise UnreadableVideo(path, f"its kind of colour cannot be converted; {_EXPORT}") from error


def _size(stream: Any) -> tuple[int, int]:
    return stream.codec_context.width, stream.codec_context.height


def _too_long(path: Path) -> NvsError:
    return NvsError(f"The video {path} has more than {MOST_FRAMES:,} frames. Cut out the part that shows the scene.")


def _fitted(width: float, height: float, long_side: int) -> tuple[int, int]:
    scale = min(1, long_side / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))
