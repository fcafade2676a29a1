"""This module encodes rendered frames as an H.264 MP4 that browsers play, or as a looping GIF."""

from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path

import numpy as np
from PIL import Image

from nvs.errors import NvsError
from nvs.formats.files import atomic_write
from nvs.pipelining import map_ahead

DEFAULT_GIF_FPS = 25  # a GIF counts time in hundredths of a second, so 30 frames a second would be uneven
DEFAULT_GIF_SIDE = 640

_MAX_GIF_FPS = 50  # browsers slow anything faster down to ten frames a second
_MAX_GIF_PIXELS = 10**9  # Pillow holds all frames until the last, at a byte a pixel
_BT709 = 1  # H.273's code for its primaries, its transfer curve and its matrix alike
_COMMENT = "nvs render"  # it tells a render from footage


def write_video(path: Path, frames: Iterable[np.ndarray], size: tuple[int, int], rate: float) -> tuple[int, int]:
    """Encode uint8 RGB frames [height, width, 3] to an MP4 as they come, and return its (width, height).

    Another thread encodes each frame while the next ones are made, so a frame must not change once it is given.
    H.264 needs even sizes, so an odd one grows by a copy of the last row or column.
    """
    import av
    from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

    width, height = (side + side % 2 for side in size)
    # The path is absolute, because FFmpeg reads what comes before a colon as a protocol.
    with (
        atomic_write(path.absolute()) as temporary,
        av.open(str(temporary), "w", format="mp4", options={"movflags": "+faststart"}) as container,
    ):
        container.metadata["comment"] = _COMMENT
        stream = container.add_stream(
            "libx264", rate=Fraction(rate).limit_denominator(1001), options={"crf": "18", "preset": "veryfast"}
        )
        assert isinstance(stream, av.VideoStream)
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = width, height, "yuv420p"
        codec.color_primaries = codec.color_trc = codec.colorspace = _BT709
        codec.color_range = ColorRange.MPEG
        # `frame.reformat` shares a converter between calls. Its worker threads do not survive a fork, so a forked
        # process would wait for them for ever.
        to_yuv = VideoReformatter()

        def encode(pixels: np.ndarray) -> None:
            if (width, height) != size:
                pixels = np.pad(pixels, ((0, height - size[1]), (0, width - size[0]), (0, 0)), mode="edge")
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            frame = to_yuv.reformat(
                frame, format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
            )
            container.mux(stream.encode(frame))

        for _ in map_ahead(encode, frames):
            pass
        container.mux(stream.encode())
    return width, height


def write_gif(path: Path, frames: Iterable[np.ndarray], count: int, size: tuple[int, int], rate: float) -> None:
    """Encode `count` uint8 RGB frames [height, width, 3]."""
    if rate > _MAX_GIF_FPS:
        raise NvsError(
            f"A GIF cannot play {rate:g} frames a second. Give --fps {_MAX_GIF_FPS} or less, or write an .mp4."
        )
    if count * size[0] * size[1] > _MAX_GIF_PIXELS:
        raise NvsError(f"{count} frames of {size[0]}x{size[1]} are too much for a GIF. Lower --size, or write an .mp4.")
    milliseconds = 10 * np.diff(np.rint(100 * np.arange(count + 1) / rate))  # rounding errors do not add up
    images = map_ahead(_quantize, frames)
    with atomic_write(path) as temporary:
        options = {"duration": milliseconds.tolist(), "loop": 0, "comment": _COMMENT, "optimize": False}
        next(images).save(temporary, "GIF", save_all=True, append_images=images, **options)


def _quantize(pixels: np.ndarray) -> Image.Image:
    """Dither to 256 colours. The palette comes from a sample of the pixels, since choosing it is the slow part."""
    step = max(1, max(pixels.shape) // 160)
    return Image.fromarray(pixels).quantize(palette=Image.fromarray(pixels[::step, ::step]).quantize(256))
