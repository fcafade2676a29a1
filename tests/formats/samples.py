"""Files that no installed library writes for us: HEIC, a Display P3 profile, and videos with chosen tags."""

import io
import struct

import av
import numpy as np
from PIL import ImageCms


def write_video(path, frames, codec="libx264", pixels="yuv444p", rotation=None, aspect=None, **tags):
    """`frames` are RGB arrays, or frames already in the format `pixels`. `rotation` is (anticlockwise, mirrored)."""
    with av.open(path, "w", format=None if isinstance(path, str) else "mp4") as container:
        options = {"crf": "6", "preset": "ultrafast", "x265-params": "log-level=none:bframes=0"}
        stream = container.add_stream(codec, rate=30, options=options)
        for number, frame in enumerate(frames):
            frame = (
                av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24") if hasattr(frame, "ndim") else frame
            )
            if number == 0:
                context = stream.codec_context
                context.width, context.height, context.pix_fmt = frame.width, frame.height, pixels
                for name, value in (tags | ({"sample_aspect_ratio": aspect} if aspect else {})).items():
                    setattr(context, name, value)
                if rotation:
                    stream.set_display_rotation(rotation[0], hflip=rotation[1])
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def write_heic(path, pixels, turns=0, primaries=1):
    """One HEVC picture in the least container that ISO 23008-12 allows, to be shown `turns` anticlockwise."""
    write_video(movie := io.BytesIO(), [pixels], "libx265", "yuv420p")
    with av.open(io.BytesIO(movie.getvalue())) as container:
        setup, picture = container.streams.video[0].codec_context.extradata, bytes(next(container.demux()))

    def box(kind, layout="", *values, rest=b""):
        content = struct.pack(f">{layout}", *values) + rest
        return struct.pack(">I4s", 8 + len(content), kind) + content

    def head(offset):
        properties = box(b"hvcC", rest=setup) + box(b"ispe", "III", 0, pixels.shape[1], pixels.shape[0])
        properties += box(b"colr", "4sHHHB", b"nclx", primaries, 13, 6, 0) + box(b"irot", "B", turns)
        parts = [
            box(b"hdlr", "II4s13x", 0, 0, b"pict"),
            box(b"pitm", "IH", 0, 1),
            box(b"iloc", "IBBHHHHII", 0, 0x44, 0, 1, 1, 0, 1, offset, len(picture)),
            box(b"iinf", "IH", 0, 1, rest=box(b"infe", "IHH4sx", 2 << 24, 1, 0, b"hvc1")),
            box(b"iprp", rest=box(b"ipco", rest=properties) + box(b"ipma", "IIH5B", 0, 1, 1, 4, 0x81, 2, 3, 0x84)),
        ]
        return box(b"ftyp", "4sI8s", b"heic", 0, b"mif1heic") + box(b"meta", "I", 0, rest=b"".join(parts))

    path.write_bytes(head(len(head(0)) + 8) + box(b"mdat", rest=picture))
    return path


def display_p3_profile():
    """An sRGB profile with the primaries of Display P3, as adapted to D50."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    primaries = {b"r": (0.5151, 0.2412, -0.0011), b"g": (0.2920, 0.6922, 0.0419), b"b": (0.1571, 0.0666, 0.7841)}
    for channel, xyz in primaries.items():
        (start,) = struct.unpack_from(">I", profile, profile.index(channel + b"XYZ") + 4)
        struct.pack_into(">3i", profile, start + 8, *(round(65536 * value) for value in xyz))
    return bytes(profile)
