"""This module reads HEIF images (ISO/IEC 23008-12): HEIC, HIF and AVIF.

FFmpeg decodes the coded pictures. Their container is read here, because PyAV does not expose its tile grids,
transformations or EXIF.
"""

import struct
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO

import av
import cv2
import numpy as np
from av.video.reformatter import ColorRange, VideoReformatter
from PIL import Image, ImageFile

from nvs.formats.images.color import ColorSpace, to_uint8
from nvs.formats.images.video_reader import UNSPECIFIED, rgb_samples

_BRANDS = {b"mif1", b"mif2", b"heic", b"heix", b"avif"}
_DECODERS = {b"hvc1": ("hevc", b"hvcC"), b"av01": ("libdav1d", b"av1C")}  # and the property that sets each up
_ALPHA = (b"urn:mpeg:hevc:2015:auxid:1\0", b"urn:mpeg:mpegB:cicp:systems:auxiliary:alpha\0")
_TRANSFORMS = (b"clap", b"irot", b"imir")
_MAX_HEADER = 1 << 24  # bytes of the `meta` box
_MAX_TILES = 10_000  # in all; the largest photo that is read has 4,600 if they are 256 pixels a side
_MAX_DEPTH = 3  # of pictures that are derived from other pictures


class UnsupportedHeif(Exception):
    """The file is sound, but uses a part of the standard that cameras do not. The message says which."""


@dataclass(eq=False)
class _Item:
    kind: bytes = b""
    content_type: bytes = b""
    extents: list[tuple[int, int]] = field(default_factory=list)  # offset and length in the file
    properties: list[tuple[bytes, bytes]] = field(default_factory=list)  # kind and content, in the order of use
    references: dict[bytes, list["_Item"]] = field(default_factory=lambda: defaultdict(list))

    def find(self, kind: bytes, prefix: bytes | tuple[bytes, ...] = b"") -> bytes | None:
        return next((content for each, content in self.properties if each == kind and content.startswith(prefix)), None)

    def color(self, prefix: bytes | tuple[bytes, ...]) -> bytes | None:
        """Find a `colr` property. Some writers state a grid's only on its tiles."""
        found = (item.find(b"colr", prefix) for item in (self, *self.references[b"dimg"][:1]))
        return next((content[4:] for content in found if content), None)

    @property
    def size(self) -> tuple[int, int]:
        """Return the width and height before the transformations."""
        return struct.unpack_from(">4xII", self.find(b"ispe") or b"")


class _Reader:
    """This is a cursor over big-endian fields."""

    def __init__(self, content: bytes, at: int = 0) -> None:
        self.content, self.at = content, at

    def take(self, length: int) -> bytes:
        if not 0 <= length <= len(self.content) - self.at:
            raise EOFError("a box is cut short")
        self.at += length
        return self.content[self.at - length : self.at]

    def number(self, length: int) -> int:
        return int.from_bytes(self.take(length))

    def boxes(self) -> Iterator[tuple[bytes, bytes, int]]:
        """Yield the kind, content and content's offset of each box from here on."""
        while self.at + 8 <= len(self.content):
            size, kind = self.number(4), self.take(4)
            length = self.number(8) - 16 if size == 1 else size - 8 if size else len(self.content) - self.at
            yield kind, self.take(length), self.at - length


def is_heif(start: bytes) -> bool:
    """Judge by a file's first bytes: the brands in its `ftyp` box."""
    brands = start[8 : int.from_bytes(start[:4])]
    return start[4:8] == b"ftyp" and any(brands[at : at + 4] in _BRANDS for at in range(0, len(brands), 4))


class HeifImage(ImageFile.ImageFile):
    """This is a HEIF's primary image. Pillow sees its size and metadata; its pixels come from `decode`."""

    format = "HEIF"

    def _open(self) -> None:
        assert self.fp is not None
        self._file = self.fp
        self._primary, items = _read_items(self._file)
        self._mode = "RGB"
        self._size = _transformed(np.broadcast_to(0, self._primary.size[::-1]), self._primary).shape[::-1]
        if Image.MAX_IMAGE_PIXELS and any(_pixel_count(item) > 2 * Image.MAX_IMAGE_PIXELS for item in items):
            raise Image.DecompressionBombError
        self.info["icc_profile"] = self._primary.color((b"prof", b"rICC"))
        self._alpha = None
        for item in items:
            if self._primary in item.references[b"auxl"] and (item.find(b"auxC") or b"")[4:].startswith(_ALPHA):
                self._alpha = item
            elif item.kind == b"Exif" and item.references[b"cdsc"][:1] in ([], [self._primary]):
                content = self._content(item)
                self.info["exif"] = content[4 + int.from_bytes(content[:4]) :]
            elif item.content_type == b"application/rdf+xml" and self._primary in item.references[b"cdsc"]:
                self.info["xmp"] = self._content(item)

    def decode(self) -> tuple[np.ndarray, np.ndarray | None, ColorSpace]:
        """Return upright uint8 or uint16 RGB [height, width, 3], any uint8 alpha [height, width], and the space."""
        self._converter, self._space = VideoReformatter(), ColorSpace()
        self._tile_count = 0
        color = self._decode_item(self._primary, self._primary.color(b"nclx"), False)
        if self._alpha is None:
            return color, None, self._space
        alpha = self._decode_item(self._alpha, None, True)[..., 0]
        if not any(kind in _TRANSFORMS for kind, _ in self._alpha.properties):  # older writers state them only once
            alpha = _transformed(cv2.resize(alpha, self._primary.size), self._primary)
        alpha = to_uint8(cv2.resize(np.ascontiguousarray(alpha), self.size))
        if self._alpha in self._primary.references[b"prem"]:
            straight = color * (np.float32(255) / np.maximum(alpha, 1))[..., None]
            color = np.rint(straight.clip(0, np.iinfo(color.dtype).max)).astype(color.dtype)
        return color, alpha, self._space

    def _decode_item(self, item: _Item, nclx: bytes | None, is_alpha: bool, depth: int = 0) -> np.ndarray:
        (width, height), sources = item.size, item.references[b"dimg"]
        if item.kind in _DECODERS:
            pixels = self._decode_coded(item, nclx, is_alpha)
        elif item.kind not in (b"grid", b"iden"):
            raise UnsupportedHeif(f"it is a HEIF of the kind {item.kind.decode('latin-1')!a}")
        else:
            rows, columns = (count + 1 for count in self._content(item)[2:4]) if item.kind == b"grid" else (1, 1)
            if len(sources) != rows * columns or depth == _MAX_DEPTH:
                raise ValueError("a derived picture has the wrong sources")
            if sum(map(_pixel_count, sources)) > 4 * max(width * height, 1 << 20):
                raise ValueError("the tiles are far larger than their picture")
            self._tile_count += len(sources)
            if self._tile_count > _MAX_TILES:
                raise UnsupportedHeif(f"it is made of more than {_MAX_TILES:,} tiles")
            tiles = [self._decode_item(each, nclx, is_alpha, depth + 1) for each in sources]
            pixels = np.vstack([np.hstack(tiles[row * columns : (row + 1) * columns]) for row in range(rows)])
        if pixels.shape[0] < height or pixels.shape[1] < width:
            raise ValueError("a picture is smaller than stated")
        if not (pixels := _transformed(pixels[:height, :width], item)).size:
            raise ValueError("a picture is empty")
        return pixels

    def _decode_coded(self, item: _Item, nclx: bytes | None, is_alpha: bool) -> np.ndarray:
        name, setup = _DECODERS[item.kind]
        decoder = av.CodecContext.create(name, "r")
        decoder.extradata, decoder.thread_count = item.find(setup), 1  # photos are read in threads already
        decoder.options = {"err_detect": "explode", "max_pixels": str(4 * max(_pixel_count(item), 1 << 16))}
        try:
            frames = [*decoder.decode(av.Packet(self._content(item))), *decoder.decode(None)]  # type: ignore[attr-defined]
        except av.FFmpegError as error:
            raise ValueError("a picture cannot be decoded") from error
        if not frames or frames[0].is_corrupt:
            raise ValueError("a picture is damaged")
        frame = frames[0]
        if is_alpha:
            frame.colorspace, frame.color_range = UNSPECIFIED, ColorRange.JPEG
        else:
            if nclx:  # it overrides what the coded picture says
                primaries, transfer, matrix, flags = struct.unpack_from(">HHHB", nclx)
                frame.color_range = ColorRange.JPEG if flags >> 7 else ColorRange.MPEG
                for tag, code in ("color_primaries", primaries), ("color_trc", transfer), ("colorspace", matrix):
                    if code != UNSPECIFIED:
                        setattr(frame, tag, code)
            self._space = ColorSpace.from_codes(frame.color_primaries, frame.color_trc)
        try:
            return rgb_samples(frame, self._converter, threads=1)
        except av.FFmpegError as error:
            raise UnsupportedHeif(f"its colours use matrix {frame.colorspace} of H.273") from error

    def _content(self, item: _Item) -> bytes:
        parts, end = [], self._file.seek(0, 2)
        if sum(length for _, length in item.extents) > end or any(sum(extent) > end for extent in item.extents):
            raise EOFError("the file is cut short")
        for offset, length in item.extents:
            self._file.seek(offset)
            parts.append(self._file.read(length))
        return b"".join(parts)


def _pixel_count(item: _Item) -> int:
    return item.size[0] * item.size[1] if item.find(b"ispe") else 0


def _transformed(pixels: np.ndarray, item: _Item) -> np.ndarray:
    """Crop, rotate and mirror [height, width, ...] as the item's properties say, in their order."""
    for kind, content in item.properties:
        if kind == b"irot":
            pixels = np.rot90(pixels, content[0] & 3)
        elif kind == b"imir":
            pixels = np.flip(pixels, content[0] & 1)
        elif kind == b"clap":  # four fractions: the size, and the offset of its centre from the picture's
            terms = struct.unpack_from(">IIIIiIiI", content)
            width, height, right, down = (
                above / (below or 1) for above, below in zip(terms[::2], terms[1::2], strict=True)
            )
            left, top = int((pixels.shape[1] - width) / 2 + right), int((pixels.shape[0] - height) / 2 + down)
            pixels = pixels[max(top, 0) : top + round(height), max(left, 0) : left + round(width)]
    return pixels


def _read_items(file: IO[bytes]) -> tuple[_Item, list[_Item]]:
    """Parse the `meta` box into its primary item and all of its items."""
    start, content = _find_meta(file)
    parts = {kind: (content, start + at) for kind, content, at in _Reader(content, 4).boxes()}
    items: dict[int, _Item] = defaultdict(_Item)
    names = parts[b"iinf"][0]
    for _, entry, _ in _Reader(names, 8 if names[0] else 6).boxes():
        reader = _Reader(entry, 4)
        item, _ = items[reader.number(4 if entry[0] > 2 else 2)], reader.take(2)
        item.kind = reader.take(4)
        item.content_type = [*entry[reader.at :].split(b"\0"), b""][1]
    links = parts.get(b"iref", (b"\0", 0))[0]
    for kind, link, _ in _Reader(links, 4).boxes():
        reader, width = _Reader(link), 4 if links[0] else 2
        item = items[reader.number(width)]
        item.references[kind] += [items[reader.number(width)] for _ in range(reader.number(2))]
    _read_locations(parts[b"iloc"][0], parts.get(b"idat", (b"", 0))[1], items)
    _read_properties(parts[b"iprp"][0], items)
    primary = parts[b"pitm"][0]
    return items[_Reader(primary, 4).number(4 if primary[0] else 2)], list(items.values())


def _find_meta(file: IO[bytes]) -> tuple[int, bytes]:
    """Return the offset and the content of the `meta` box, which may follow the coded pictures."""
    start = 0
    while True:
        file.seek(start)
        size, kind = struct.unpack(">I4s", file.read(8))
        size = int.from_bytes(file.read(8)) if size == 1 else size
        if kind == b"meta" and size <= _MAX_HEADER:
            return file.tell(), file.read(max(0, start + (size or _MAX_HEADER) - file.tell()))
        if size < 8:
            raise EOFError("there is no meta box")
        start += size


def _read_locations(content: bytes, inline_start: int, items: dict[int, _Item]) -> None:
    """Parse the `iloc` box. An item's offsets count from the start of the file, or of the `idat` box."""
    reader, version = _Reader(content, 4), content[0]
    offset_width, length_width, base_width, index_width = (
        half for _ in range(2) for half in divmod(reader.number(1), 16)
    )
    id_width = 4 if version > 1 else 2
    for _ in range(reader.number(id_width)):
        item, method = items[reader.number(id_width)], reader.number(2) & 15 if version else 0
        reader.take(2)
        base = reader.number(base_width) + (inline_start if method == 1 else 0)
        for _ in range(reader.number(2) if length_width else min(reader.number(2), 1)):
            reader.take(index_width if version else 0)
            item.extents.append((base + reader.number(offset_width), reader.number(length_width)))


def _read_properties(content: bytes, items: dict[int, _Item]) -> None:
    """Parse the `iprp` box: a list of properties, and for each item the numbers of its own, which count from 1."""
    boxes = [(kind, inner) for kind, inner, _ in _Reader(content).boxes()]
    properties = [(kind, inner) for kind, inner, _ in _Reader(dict(boxes)[b"ipco"]).boxes()]
    for table in (inner for kind, inner in boxes if kind == b"ipma"):
        reader, width = _Reader(table, 4), 2 if table[3] & 1 else 1
        for _ in range(reader.number(4)):
            item = items[reader.number(4 if table[0] else 2)]
            numbers = [reader.number(width) % (1 << 8 * width - 1) for _ in range(reader.number(1))]
            item.properties += [properties[number - 1] for number in numbers if number]
