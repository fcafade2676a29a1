"""This module decodes videos with FFmpeg, and turns their frames into upright 8-bit sRGB images."""

import math
import re
import statistics
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

import av
import av.logging
import cv2
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter
from PIL import Image

from nvs.errors import NvsError
from nvs.formats.images.color import ColorSpace, choose_encoding, to_srgb, to_uint8

VIDEO_SUFFIXES = (
    *(".mp4", ".mov", ".m4v", ".qt", ".3gp", ".3g2", ".avi", ".mkv", ".webm", ".mts", ".m2ts", ".m2t", ".ts"),
    *(".mpg", ".mpeg", ".m2v", ".vob", ".wmv", ".asf", ".flv", ".ogv", ".mxf", ".dv"),
    *(".y4m", ".h264", ".h265", ".hevc"),
)
MAX_FRAMES = 216_000  # an hour at 60 a second
MAX_SIDE = 16_384
UNSPECIFIED = 2  # H.273's code, for primaries, transfer functions and matrices alike

_REMEDY = "export it as an ordinary H.264 MP4"
# FFmpeg also knows playlists, which open other files and addresses.
_CONTAINERS = "mov,matroska,avi,mpegts,mpeg,mpegvideo,asf,flv,ogg,mxf,dv,yuv4mpegpipe,h264,hevc"
_EXACT = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
_BT709, _BT2020 = 1, 9  # H.273's codes, for primaries and matrices alike
_NO_MATRIX = (0, UNSPECIFIED, 3)  # 0 is right for RGB frames, which need none, and a mistake on others; 3 is reserved
_USUAL_STEP = 1 / 30  # seconds between the frames of a stream that has no timestamps
_MAX_GAP = 10  # seconds between frames; in an MPEG stream a longer one is a jump of its clock, as FFmpeg assumes too
# Values of FFmpeg's AVFieldOrder, AVStereo3DType and AVSphericalProjection
_FIELD_PARITY = {2: "tff", 3: "bff", 4: "tff", 5: "bff"}
_SIDE_BY_SIDE, _TOP_AND_BOTTOM, _INTERLEAVED = 1, 2, (4, 5, 6, 7)
_EQUIRECTANGULAR, _OTHER_PROJECTIONS = 0, {1: "a cube map", 2: "part of a panorama", 3: "half of a panorama"}


class UnreadableVideo(NvsError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"Cannot read the video {path}: {reason}.")
        self.reason = reason


@dataclass
class VideoReader:
    """This is an open video, which can be read once."""

    path: Path
    container: Any
    stream: Any
    damaged: bool = False  # whether frames were lost so far
    is_panorama: bool = False  # whether the frames so far were tagged as equirectangular
    _timestamps: list[float] = field(default_factory=list)  # of the frames so far, in seconds; NaN where there is none

    def __post_init__(self) -> None:
        self._to_grey, self._to_color = VideoReformatter(), VideoReformatter()  # each keeps its tables
        self._decoder = _decoder(self.stream)
        self._margins = _stated_margins(self.container, self.stream)
        self._window: tuple[av.VideoFrame | None, ...] = (None, None, None)  # the latest frame, between its neighbours
        self._flags_fields = False  # whether the codec has marked any frame as interlaced
        self._packing: int | None = None  # how the views of a 3D video share a frame
        self._grey_size: tuple[int, int] | None = None

    @property
    def size(self) -> tuple[int, int]:
        """Return the width and height as coded."""
        return _size(self.stream)

    @property
    def stated_frames(self) -> int:
        """Return the number of frames that the file states, or 0."""
        seconds = (self.container.duration or 0) / av.time_base
        return self.stream.frames or round(seconds * float(self.stream.average_rate or 0))

    @property
    def clock_may_jump(self) -> bool:
        """MPEG streams are joined by concatenation, after which their timestamps and stated length mean little."""
        return self.container.format.name in ("mpegts", "mpeg")

    def times(self) -> np.ndarray:
        """Return when each frame so far is shown: seconds from the first [frames], always rising.

        Where a timestamp is missing, or the clock goes back or jumps, the usual time between frames is taken.
        """
        longest = _MAX_GAP if self.clock_may_jump else math.inf
        steps = [later - earlier for earlier, later in pairwise(self._timestamps)]
        usual = statistics.median([step for step in steps if 0 < step < longest] or [_USUAL_STEP])
        return np.cumsum([0.0, *(step if 0 < step < longest else usual for step in steps)])[: len(self._timestamps)]

    def frames(self) -> Iterator[av.VideoFrame]:
        """Yield the frames that can be decoded. One frame is read ahead, for deinterlacing."""
        before = None
        for frame, after in pairwise(chain(self._decode_all(), [None])):
            assert frame is not None
            if len(self._timestamps) == MAX_FRAMES:
                raise _too_long(self.path)
            ticks = frame.best_effort_timestamp
            self._timestamps.append(math.nan if ticks is None else float(ticks * self.stream.time_base))
            self._flags_fields |= frame.interlaced_frame
            self._window, before = (before, frame, after), frame
            yield frame

    def _decode_all(self) -> Iterator[av.VideoFrame]:
        # MP4 and Matroska state their length exactly, which shows a cut. It is that of their longest stream.
        states_length, reached = self.container.format.name.startswith(("mov", "matroska")), -math.inf
        try:
            for packet in self.container.demux() if states_length else self.container.demux(self.stream):
                if packet.pts is not None and packet.time_base:
                    reached = max(reached, (packet.pts + (packet.duration or 0)) * float(packet.time_base))
                if packet.stream.index == self.stream.index:
                    yield from map(self._apply_tags, self._decode_packet(packet))
        except av.FFmpegError:
            self.damaged = True
        if states_length:
            self.damaged |= reached < 0.95 * (self.container.duration or 0) / av.time_base - 0.2

    def _decode_packet(self, packet: Any) -> list[av.VideoFrame]:
        try:
            frames = self._decoder.decode(packet)
        except av.InvalidDataError:
            self.damaged = True
            return []
        self.damaged |= packet.is_corrupt or any(frame.is_corrupt for frame in frames)
        return [frame for frame in frames if not frame.is_corrupt]

    def _apply_tags(self, frame: av.VideoFrame) -> av.VideoFrame:
        """Take the layout from the first frame's tags, and give an untagged frame the matrix that players assume."""
        if frame.colorspace in _NO_MATRIX and not frame.format.is_rgb:
            by_size = _BT709 if max(frame.width, frame.height) >= 1280 else UNSPECIFIED
            frame.colorspace = _BT2020 if frame.color_primaries == _BT2020 else by_size
        if self._packing is None:
            self._packing, (projection,) = _side_data(frame, "STEREO3D", 1)[0] or 0, _side_data(frame, "SPHERICAL", 1)
            if self._packing in _INTERLEAVED:
                raise UnreadableVideo(self.path, "it is 3D, with both eyes' pixels interleaved; export one eye's view")
            if projection in _OTHER_PROJECTIONS:
                remedy = "export it as a whole equirectangular panorama, or as an ordinary video"
                raise UnreadableVideo(self.path, f"each frame is {_OTHER_PROJECTIONS[projection]}; {remedy}")
            self.is_panorama = projection == _EQUIRECTANGULAR
        return frame

    def grey(self, frame: av.VideoFrame, long_side: int) -> np.ndarray:
        """Return uint8 [H, W] quickly, for comparing frames. It is not turned upright, and has one size throughout."""
        left, top, right, bottom = self._clean_aperture(frame)
        size = self._grey_size = self._grey_size or _fit_size(right - left, bottom - top, long_side)
        across, down = size[0] / (right - left), size[1] / (bottom - top)
        width, height = round(frame.width * across), round(frame.height * down)
        whole = self._to_grey.reformat(frame, width, height, "gray", interpolation=Interpolation.AREA).to_ndarray()
        return whole[int(top * down) :, int(left * across) :][: size[1], : size[0]]

    def picture(self, frame: av.VideoFrame, long_side: int) -> np.ndarray:
        """Return the frame as a player shows it: deinterlaced, cropped, upright and with square pixels.

        It is uint8 sRGB [H, W, 3], or 4 if any pixel is not opaque, and at most `long_side` long.
        """
        left, top, right, bottom = self._clean_aperture(frame)
        has_alpha = any(component.is_alpha for component in frame.format.components)
        samples = rgb_samples(self._deinterlace(frame), self._to_color, has_alpha)[top:bottom, left:right]
        width = (right - left) * float(self.stream.sample_aspect_ratio or 1)
        size = _fit_size(2 * (bottom - top) if self.is_panorama else width, bottom - top, long_side)
        profile = frame.side_data.get("ICC_PROFILE")
        space = ColorSpace.from_codes(frame.color_primaries, frame.color_trc)
        encoding = choose_encoding(None if profile is None else bytes(profile), space, 3)
        if has_alpha and (alpha := to_uint8(samples[..., 3])).min() < 255:
            whole = Image.fromarray(np.dstack([to_srgb(samples[..., :3], encoding), alpha]))
            pixels = np.asarray(whole.resize(size, Image.Resampling.BOX))  # Pillow weighs colours by their alpha
        else:
            pixels = to_srgb(cv2.resize(samples[..., :3], size, interpolation=cv2.INTER_AREA), encoding)
        return upright(pixels, frame)

    def _clean_aperture(self, frame: av.VideoFrame) -> tuple[int, int, int, int]:
        """Return the left, top, right and bottom edges of the clean aperture; in 3D, of the first view in it."""
        left, right, top, bottom = self._margins
        right, bottom = frame.width - right, frame.height - bottom
        if left >= right or top >= bottom:
            left, top, right, bottom = 0, 0, frame.width, frame.height
        if self._packing == _SIDE_BY_SIDE:
            right -= (right - left) // 2
        elif self._packing == _TOP_AND_BOTTOM:
            bottom -= (bottom - top) // 2
        return left, top, right, bottom

    def _deinterlace(self, frame: av.VideoFrame) -> av.VideoFrame:
        """Keep the frame's first field, and rebuild the other where the picture moves, with FFmpeg's bwdif.

        A filter is made for each frame, since few are chosen, and filtering all would take as long as decoding them.
        """
        # Codecs that cannot mark a frame leave it to the container.
        parity = None if self._flags_fields else _FIELD_PARITY.get(self.stream.codec_context.field_order)
        if not (frame.interlaced_frame or parity) or min(frame.width, frame.height) < 8:
            return frame
        before, _, after = self._window if self._window[1] is frame else (None, None, None)
        before, after = (
            each if each is not None and _layout(each) == _layout(frame) else None for each in (before, after)
        )
        graph, (width, height, pixel_format) = av.filter.Graph(), _layout(frame)
        graph.threads = 1
        source = graph.add(
            "buffer",
            video_size=f"{width}x{height}",
            pix_fmt=pixel_format,
            time_base="1/1000",
            colorspace=str(frame.colorspace),
            range=str(frame.color_range),
        )
        # bwdif sees motion by comparing both neighbours. At the ends of a video, estdif interpolates all of a field.
        inputs = [frame] if before is None or after is None else [before, frame, after]
        name, mode = ("estdif", "frame") if len(inputs) == 1 else ("bwdif", "send_frame")
        deinterlacer = graph.add(name, mode=mode, parity=parity or "auto", deint="all")
        graph.link_nodes(source, deinterlacer, graph.add("buffersink")).configure()
        for each in (*inputs, None):
            graph.vpush(each)
        return [graph.vpull() for _ in inputs][len(inputs) // 2]


def upright(pixels: np.ndarray, frame: av.VideoFrame) -> np.ndarray:
    """Turn and mirror an image [H, W, ...] of the frame, as its display matrix says."""
    x_to_x, x_to_y, _, y_to_x, y_to_y = (number or 0 for number in _side_data(frame, "DISPLAYMATRIX", 5))
    if abs(x_to_y) > abs(x_to_x):
        pixels, x_to_x, y_to_y = pixels.swapaxes(0, 1), y_to_x, x_to_y
    return np.ascontiguousarray(pixels[:: -1 if y_to_y < 0 else 1, :: -1 if x_to_x < 0 else 1])


def rgb_samples(frame: av.VideoFrame, converter: VideoReformatter, alpha: bool = False, threads: int = 0) -> np.ndarray:
    """Undo the frame's matrix and range, but not its transfer function.

    The result is [H, W, 3], or 4 with `alpha`: uint16 if the frame has more than 8 bits, and else uint8.
    """
    deep = frame.format.components[0].bits > 8
    target = ("rgba64le" if deep else "rgba") if alpha else ("rgb48le" if deep else "rgb24")
    return converter.reformat(frame, format=target, interpolation=_EXACT, threads=threads).to_ndarray()


def _open_container(path: Path) -> av.container.InputContainer:
    """Open a local video file with FFmpeg, whatever the encoding of its metadata."""
    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "file"}
    # PyAV 18 must be told to tolerate metadata that is not UTF-8. PyAV 19 always does, and has no such argument.
    lenient: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}
    # An absolute path, because FFmpeg reads what comes before a colon as a protocol.
    return av.open(str(path.absolute()), "r", container_options=options, **lenient)


@contextmanager
def open_video(path: Path) -> Iterator[VideoReader]:
    try:
        container = _open_container(path)
    except av.FFmpegError as error:
        raise UnreadableVideo(path, "it is damaged, cut short or not a video; copy it from the camera again") from error
    with container:
        streams = [each for each in container.streams.video if each.codec_context and min(_size(each))]
        streams = [each for each in streams if not each.disposition & av.stream.Disposition.attached_pic]
        if not streams:
            raise UnreadableVideo(path, f"it holds no pictures that can be decoded; {_REMEDY}")
        video = VideoReader(path, container, max(streams, key=lambda each: math.prod(_size(each))))
        if video.stated_frames > MAX_FRAMES and not (video.clock_may_jump and _is_short(path, video.stream.index)):
            raise _too_long(path)
        if max(video.size) > MAX_SIDE:
            raise NvsError(f"The video {path} is more than {MAX_SIDE} pixels long or high. Export it smaller.")
        try:
            yield video
        except av.FFmpegError as error:
            raise UnreadableVideo(path, f"its kind of colour cannot be converted; {_REMEDY}") from error


def _size(stream: Any) -> tuple[int, int]:
    return stream.codec_context.width, stream.codec_context.height


def _decoder(stream: Any) -> Any:
    """WebM keeps alpha in a second bitstream, which libvpx decodes and FFmpeg's own decoders pass over."""
    decoder = stream.codec_context
    has_alpha = any(key.lower() == "alpha_mode" and value == "1" for key, value in stream.metadata.items())
    if has_alpha and decoder.name in ("vp8", "vp9"):
        decoder = av.CodecContext.create("libvpx" if decoder.name == "vp8" else "libvpx-vp9", "r")
    decoder.thread_type = "AUTO"
    return decoder


def _layout(frame: av.VideoFrame) -> tuple[int, int, str]:
    return frame.width, frame.height, frame.format.name


def _side_data(frame: av.VideoFrame, kind: str, count: int) -> tuple[int | None, ...]:
    """Read the first integers of one kind of side data. They are None if the frame has none of it."""
    found = frame.side_data.get(kind)
    return (None,) * count if found is None else struct.unpack_from(f"={count}i", bytes(found))


def _stated_margins(container: Any, stream: Any) -> tuple[int, ...]:
    """Return the pixels to crop at the left, right, top and bottom, by MP4's `clap` or Matroska's PixelCrop."""
    if hasattr(stream.codec_context, "coded_side_data"):
        found = stream.codec_context.coded_side_data.get("frame_cropping", bytes(16))
        top, bottom, left, right = struct.unpack_from("<4I", found)
        return left, right, top, bottom
    # PyAV 18 shows them only in FFmpeg's description of the file, which goes through the log.
    level = av.logging.get_level()
    av.logging.set_level(av.logging.INFO)
    try:
        description = container.dumps_format()
    finally:
        av.logging.set_level(level)
    section = description.partition(f"  Stream #0:{stream.index}")[2].partition("  Stream #0:")[0]
    found = re.search(r"^ +Frame Cropping: (\d+)/(\d+)/(\d+)/(\d+)", section, re.MULTILINE | re.IGNORECASE)
    return tuple(map(int, found.groups())) if found else (0, 0, 0, 0)


def _is_short(path: Path, index: int) -> bool:
    """Count a stream's packets, which is far quicker than decoding them, to see whether it is within the limit."""
    with _open_container(path) as container, suppress(av.FFmpegError):
        return next(islice(container.demux(container.streams[index]), MAX_FRAMES + 1, None), None) is None
    return True


def _too_long(path: Path) -> NvsError:
    return NvsError(f"The video {path} has more than {MAX_FRAMES:,} frames. Cut out the part that shows the scene.")


def _fit_size(width: float, height: float, long_side: int) -> tuple[int, int]:
    scale = min(1, long_side / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))
