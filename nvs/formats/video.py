"""Writing H.264 that browsers play."""

from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path

import numpy as np

from nvs.formats.files import replacing

_BT709 = 1  # H.273's code for its primaries, its transfer curve and its matrix alike
_MARK = "nvs render"  # it tells a render from footage


def write_video(path: Path, frames: Iterable[np.ndarray], size: tuple[int, int], rate: float) -> tuple[int, int]:
    """Encode uint8 RGB frames [height, width, 3] to an MP4 as they come, and return its (width, height).

    H.264 needs even sizes, so an odd one grows by a copy of the last row or column.
    """
    import av
    from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

    width, height = (side + side % 2 for side in size)
    # An absolute path, because FFmpeg reads what comes before a colon as a protocol.
    with (
        replacing(path.absolute()) as temporary,
        av.open(str(temporary), "w", format="mp4", options={"movflags": "+faststart"}) as container,
    ):
        container.metadata["comment"] = _MARK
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
        for pixels in frames:
            padded = np.pad(pixels, ((0, height - size[1]), (0, width - size[0]), (0, 0)), mode="edge")
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(padded), format="rgb24")
            frame = to_yuv.reformat(
                frame, format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return width, height
