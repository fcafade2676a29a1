"""Files that no installed library writes for us: HEIC, a Display P3 profile, and videos with chosen tags."""

import io
import struct

import av
import numpy as np
from PIL import ImageCms

_OPTIONS = {"libx264": {"crf": "6", "preset": "ultrafast"}}
_OPTIONS["libx265"] = _OPTIONS["libx264"] | {"x265-params": "log-level=none:bframes=0"}


def write_video(path, frames, codec="libx264", pixels="yuv444p", rotation=None, aspect=None, **tags):
    """`frames` are RGB arrays, or frames already in the format `pixels`. `rotation` is (anticlockwise, mirrored)."""
    with av.open(path, "w", format=None if isinstance(path, str) else "mp4") as container:
        stream = container.add_stream(codec, rate=30, options=dict(_OPTIONS.get(codec, {})))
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


def box(kind, layout="", *values, rest=b""):
    content = struct.pack(f">{layout}", *values) + rest
    return struct.pack(">I4s", 8 + len(content), kind) + content


def add_to_sample_entry(path, boxes):
    """Append boxes to the H.264 sample entry of an MP4 whose index comes last."""
    content = bytearray(path.read_bytes())
    at = content.rindex(b"moov")
    for kind in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        at = content.index(kind, at)
        size = int.from_bytes(content[at - 4 : at])
        content[at - 4 : at] = (size + len(boxes)).to_bytes(4)
    path.write_bytes(content[: at - 4 + size] + boxes + content[at - 4 + size :])


def hdr_frame(*signals):
    """A 10-bit frame of limited range, with a grey band of 64x64 pixels for each signal level from 0 to 1."""
    planes = np.full((96, 64 * len(signals)), 512, np.uint16)
    planes[:64] = np.rint(64 + 876 * np.repeat(signals, 64))
    return av.VideoFrame.from_ndarray(planes, "yuv420p10le")


def write_heic(path, pixels, turns=0, primaries=1, transfer=13, tile=None, properties=(), exif=None):
    """HEVC in the least container that ISO 23008-12 allows, to be shown `turns` anticlockwise.

    `pixels` is an RGB array, or a frame. With `tile`, the picture is a grid of squares of that side. The boxes in
    `properties` apply before the turn.
    """

    def coded(picture):
        is_array = hasattr(picture, "ndim")
        write_video(movie := io.BytesIO(), [picture], "libx265", "yuv420p" if is_array else picture.format.name)
        with av.open(io.BytesIO(movie.getvalue())) as container:
            codec = container.streams.video[0].codec_context
            own = [box(b"hvcC", rest=codec.extradata), box(b"ispe", "III", 0, codec.width, codec.height)]
            return b"hvc1", bytes(next(container.demux())), own

    links = b""
    if tile:
        height, width = pixels.shape[:2]
        padded = np.pad(pixels, ((0, -height % tile), (0, -width % tile), (0, 0)))
        rows, columns = padded.shape[0] // tile, padded.shape[1] // tile
        grid = struct.pack(">2xBBHH", rows - 1, columns - 1, width, height)
        items = [(b"grid", grid, [box(b"ispe", "III", 0, width, height)])]
        items += [coded(each) for row in np.vsplit(padded, rows) for each in np.hsplit(row, columns)]
        links += box(b"dimg", f"{len(items) + 1}H", 1, len(items) - 1, *range(2, len(items) + 1))
    else:
        items = [coded(pixels)]
    items[0][2].extend([box(b"colr", "4sHHHB", b"nclx", primaries, transfer, 6, 0), *properties])
    items[0][2].append(box(b"irot", "B", turns))
    if exif is not None:
        items.append((b"Exif", struct.pack(">I", 6) + exif.tobytes(), []))
        links += box(b"cdsc", "3H", len(items), 1, 1)

    def head(offset):
        names, places, listed, uses = b"", b"", [], b""
        for number, (kind, content, own) in enumerate(items, 1):
            names += box(b"infe", "IHH4sx", 2 << 24, number, 0, kind)
            places += struct.pack(">HHHII", number, 0, 1, offset, len(content))
            uses += struct.pack(">HB", number, len(own)) + bytes(0x81 + len(listed) + at for at in range(len(own)))
            offset, listed = offset + len(content), listed + own
        parts = [
            box(b"hdlr", "II4s13x", 0, 0, b"pict"),
            box(b"pitm", "IH", 0, 1),
            box(b"iloc", "IBBH", 0, 0x44, 0, len(items), rest=places),
            box(b"iinf", "IH", 0, len(items), rest=names),
            box(b"iref", "I", 0, rest=links),
            box(b"iprp", rest=box(b"ipco", rest=b"".join(listed)) + box(b"ipma", "II", 0, len(items), rest=uses)),
        ]
        return box(b"ftyp", "4sI8s", b"heic", 0, b"mif1heic") + box(b"meta", "I", 0, rest=b"".join(parts))

    path.write_bytes(head(len(head(0)) + 8) + box(b"mdat", rest=b"".join(content for _, content, _ in items)))
    return path


def display_p3_profile():
    """An sRGB profile with the primaries of Display P3, as adapted to D50."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    primaries = {b"r": (0.5151, 0.2412, -0.0011), b"g": (0.2920, 0.6922, 0.0419), b"b": (0.1571, 0.0666, 0.7841)}
    for channel, xyz in primaries.items():
        (start,) = struct.unpack_from(">I", profile, profile.index(channel + b"XYZ") + 4)
        struct.pack_into(">3i", profile, start + 8, *(round(65536 * value) for value in xyz))
    return bytes(profile)
