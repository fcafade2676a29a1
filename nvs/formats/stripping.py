"""Copying a JPEG or PNG without its metadata."""

import io
import re
from collections.abc import Iterator
from pathlib import Path

from nvs.formats.files import replacing
from nvs.formats.png import png_chunks

_JPEG_MARKER = re.compile(rb"\xff[^\x00\xff\xd0-\xd7]")


def copy_without_metadata(source: Path, target: Path) -> None:
    """Copy a JPEG or PNG's compressed pixels bit for bit, and nothing else: no EXIF, XMP, comment or attachment."""
    content = source.read_bytes()
    with replacing(target) as temporary:
        temporary.write_bytes(b"".join(_png_parts(content) if content.startswith(b"\x89PNG") else _jpeg_parts(content)))


def _png_parts(content: bytes) -> Iterator[bytes]:
    yield content[:8]
    for kind, start, length in png_chunks(io.BytesIO(content)):
        if kind in (b"IHDR", b"IDAT", b"IEND"):
            yield content[start - 8 : start + length + 4]


def _jpeg_parts(content: bytes) -> Iterator[bytes]:
    yield content[:2]
    start = 2
    while (marker := _JPEG_MARKER.search(content, start)) and (kind := marker[0][1]) != 0xD9:
        start = marker.end() + int.from_bytes(content[marker.end() : marker.end() + 2])
        if kind == 0xDA:  # a scan: its coded pixels run on to the next marker
            following = _JPEG_MARKER.search(content, start)
            start = following.start() if following else len(content)
        segment = content[marker.start() : start]
        if segment[4:9] == b"JFIF\0" and kind == 0xE0:  # it fixes the colour coding; its thumbnail goes
            yield b"\xff\xe0\x00\x10" + segment[4:16] + b"\0\0"
        elif kind < 0xE0 or (kind == 0xEE and segment[4:9] == b"Adobe"):  # so does Adobe's segment
            yield segment
    yield b"\xff\xd9"
