"""This module writes PNG, and reads the chunks of it that Pillow does not."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from nvs.formats.files import atomic_write


def write_png(path: Path, pixels: np.ndarray, software: str | None = None) -> None:
    """Write uint8 [height, width, 3 or 4]. `software` goes into the Software tag."""
    text = PngInfo()
    if software:
        text.add_text("Software", software)
    with atomic_write(path) as temporary:
        # Higher levels take longer than rendering the picture did, and save little.
        Image.fromarray(pixels).save(temporary, "PNG", compress_level=1, pnginfo=text)


def read_software(path: Path) -> str | None:
    """Return a PNG's Software tag, or None for any other file."""
    try:
        with Image.open(path, formats=["PNG"]) as image:
            return image.info.get("Software")
    except (OSError, ValueError, Image.DecompressionBombError):
        return None


def png_chunks(file: IO[bytes]) -> Iterator[tuple[bytes, int, int]]:
    """Yield each chunk's kind, and the offset and length of its data. The file stands at that offset meanwhile."""
    start, kind = 8, b""
    while kind != b"IEND" and file.seek(start) and len(header := file.read(8)) == 8:
        length, kind = struct.unpack(">I4s", header)
        yield kind, start + 8, length
        start += length + 12


def read_skipped_chunks(path: Path) -> dict[str, Any]:
    """Return additions to Pillow's `info`: the bit depth, cICP, and EXIF wherever it lies in the file."""
    found: dict[str, Any] = {}
    with path.open("rb") as file:
        for kind, _, length in png_chunks(file):
            if kind == b"IHDR":
                found["bit_depth"] = file.read(9)[8]
            elif kind == b"cICP" and length == 4:
                found |= {"cicp": file.read(4), "icc_profile": None}  # it takes precedence over a profile
            elif kind == b"eXIf":
                found["exif"] = file.read(min(length, path.stat().st_size))
    return found
