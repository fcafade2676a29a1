"""This module reads a photo's EXIF, XMP and colour tags, and copies a JPEG or PNG without its metadata."""

import io
import math
import re
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from nvs.formats.files import atomic_write
from nvs.formats.images.color import SRGB_PRIMARIES, ColorSpace, are_primaries
from nvs.formats.images.png import png_chunks

# Each EXIF orientation says whether to mirror left to right, and then how many quarter turns to make anticlockwise.
_ORIENTATIONS = {1: (False, 0), 2: (True, 0), 3: (False, 2), 4: (True, 2)}
_ORIENTATIONS |= {5: (True, 1), 6: (False, 3), 7: (True, 3), 8: (False, 1)}
_MILLIMETRES_PER_UNIT = {2: 25.4, 3: 10.0, 4: 1.0}
_FULL_FRAME_DIAGONAL = 43.27  # millimetres
_BROKEN_EXIF = (SyntaxError, ValueError, TypeError, AttributeError, OSError, struct.error)
_ADOBE_RGB = ColorSpace((0.3127, 0.3290, 0.64, 0.33, 0.21, 0.71, 0.15, 0.06), 563 / 256)
_JPEG_MARKER = re.compile(rb"\xff[^\x00\xff\xd0-\xd7]")


@dataclass(frozen=True)
class ImageInfo:
    """Sizes are those of the stored pixels. A HEIC counts as stored upright, since its turn is part of its coding."""

    width: int
    height: int
    mirrored: bool
    turns: int  # quarter turns anticlockwise that stand it upright, after any mirroring
    device: str  # equal for pictures from one camera at one zoom
    focal: float | None  # in pixels
    pitch: float | None  # a drone gimbal's, in radians above the horizon
    gps: tuple[float, float, float] | None  # degrees north and east, and metres up or NaN
    is_panorama: bool  # according to its XMP; it may cover less than the whole sphere
    taken: float | None = None  # seconds since 1970 on the camera's own clock, so only for ordering one device's photos
    exposure_value: float | None = None  # EV at ISO 100

    @property
    def upright_size(self) -> tuple[int, int]:
        return (self.height, self.width) if self.turns % 2 else (self.width, self.height)

    def apply_orientation(self, pixels: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(np.rot90(pixels[:, ::-1] if self.mirrored else pixels, self.turns))

    def undo_orientation(self, upright: np.ndarray) -> np.ndarray:
        """Undo `apply_orientation`."""
        return np.ascontiguousarray(np.rot90(upright, -self.turns)[:, :: -1 if self.mirrored else 1])


def parse_info(image: Image.Image) -> ImageInfo:
    """Describe an image from its header alone."""
    tags, gps_tags = _tags(image)
    tag, zoom = ExifTags.Base, max(1.0, _number(tags.get(ExifTags.Base.DigitalZoomRatio)))
    lens = [tags.get(key) for key in (tag.Make, tag.Model, tag.FocalLength, tag.FocalLengthIn35mmFilm)]
    # A HEIF's EXIF only repeats the turn that its container states.
    mirrored, turns = _ORIENTATIONS.get(1 if image.format == "HEIF" else tags.get(tag.Orientation, 1), (False, 0))
    width, height = image.size[:: -1 if image.format == "TIFF" and turns % 2 else 1]  # Pillow gives a TIFF's upright
    xmp = image.info.get("xmp") or b""
    xmp = xmp.encode() if isinstance(xmp, str) else xmp
    gimbal = re.search(rb'GimbalPitchDegree(?:="|>)([-+]?\d+(?:\.\d+)?)', xmp)
    degrees = float(gimbal[1]) if gimbal else 0  # some drones write 0 whatever the truth
    return ImageInfo(
        width,
        height,
        mirrored,
        turns,
        device=repr([*lens, round(zoom, 2)]),
        focal=_focal(tags, *image.size),
        pitch=math.radians(degrees) if 0 < abs(degrees) <= 91 else None,
        gps=_gps(gps_tags),
        is_panorama=re.search(rb'ProjectionType(?:="|>)(equirectangular|cylindrical)', xmp) is not None,
        taken=_capture_time(tags),
        exposure_value=_exposure_value(tags),
    )


def stated_space(image: Image.Image) -> ColorSpace:
    """Find the colour space that a picture names other than by an ICC profile: in PNG's chunks, or else in EXIF."""
    if codes := image.info.get("cicp"):
        return ColorSpace.from_codes(codes[0], codes[1], limited_range=codes[3] == 0)
    if "srgb" in image.info:
        return ColorSpace()
    gamma = image.info.get("gamma")  # gAMA is the exponent that encodes
    if not (space := _color_space(image.info.get("chromaticity", ()), 1 / gamma if gamma else math.nan)).is_srgb:
        return space
    tags, tag = _tags(image)[0], ExifTags.Base
    if tags.get(tag.ColorSpace) == 1:  # an editor that converts to sRGB sets this, and may leave the other tags stale
        return ColorSpace()
    # Cameras embed no profile for Adobe RGB. They mark the file as DCF's "option file", and a few write the code 2.
    if tags.get(tag.ColorSpace) == 2 or str(tags.get(tag.InteropIndex)).startswith("R03"):
        return _ADOBE_RGB
    stated = [tags.get(key) for key in (tag.WhitePoint, tag.PrimaryChromaticities)]
    return _color_space(
        [value for each in stated if isinstance(each, tuple) for value in each], _number(tags.get(tag.Gamma))
    )


def _color_space(chromaticities: Iterable[Any], exponent: float) -> ColorSpace:
    """Whatever is missing or impossible is taken from sRGB."""
    primaries = tuple(map(_number, chromaticities))
    return ColorSpace(
        primaries if are_primaries(primaries) else SRGB_PRIMARIES, exponent if 0.1 < exponent < 10 else "srgb"
    )


def _tags(image: Image.Image) -> tuple[dict[int, Any], dict[int, Any]]:
    """Return the general tags and the GPS tags. Broken EXIF counts as none, since the pixels may still be sound."""
    try:
        # PNG's own method would decode the pixels, to look for EXIF behind them.
        exif = Image.Image.getexif(image) if image.format == "PNG" else image.getexif()
        tags = {**exif, **exif.get_ifd(ExifTags.IFD.Exif)}
        if ExifTags.IFD.Interop in exif.get_ifd(ExifTags.IFD.Exif):
            with suppress(*_BROKEN_EXIF):  # editors often leave its offset stale
                tags[ExifTags.Base.InteropIndex] = exif.get_ifd(ExifTags.IFD.Interop).get(ExifTags.Base.InteropIndex)
        return tags, exif.get_ifd(ExifTags.IFD.GPSInfo)
    except _BROKEN_EXIF:
        return {}, {}


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, ZeroDivisionError):
        return math.nan


def _capture_time(tags: dict[int, Any]) -> float | None:
    """Read DateTimeOriginal and SubSecTimeOriginal. A camera whose clock was never set writes zeros or blanks."""
    fields = re.findall(r"[0-9]+", str(tags.get(ExifTags.Base.DateTimeOriginal)))
    try:
        year, month, day, hour, minute, second = map(int, fields[:6])
        whole = datetime(year, month, day, hour, minute, second, tzinfo=UTC).timestamp()
    except (ValueError, OverflowError):
        return None
    decimals = re.match(r"\s*([0-9]+)", str(tags.get(ExifTags.Base.SubsecTimeOriginal)))
    return whole + (float(f"0.{decimals[1]}") if decimals else 0)


def _exposure_value(tags: dict[int, Any]) -> float | None:
    """Combine the exposure time, the f-number and the ISO speed. A camera writes 0 for one that it does not know."""
    tag = ExifTags.Base
    speed = tags.get(tag.ISOSpeedRatings)
    speed = _number(speed[0] if isinstance(speed, tuple) and speed else speed)
    seconds, f_number = _number(tags.get(tag.ExposureTime)), _number(tags.get(tag.FNumber))
    if not (1e-6 < seconds < 1e4 and 1 < speed < 1e7 and 0.5 < f_number < 100):
        return None
    return round(math.log2(f_number**2 / seconds * 100 / speed), 3)


def _focal(tags: dict[int, Any], width: int, height: int) -> float | None:
    def positive(key: int) -> float:
        return max(0.0, _number(tags.get(key)))

    tag = ExifTags.Base
    focal = positive(tag.FocalLengthIn35mmFilm) / _FULL_FRAME_DIAGONAL * math.hypot(width, height)
    if not focal:
        # The sensor's resolution counts the pixels of the original picture, which may have been larger.
        original = max(positive(tag.ExifImageWidth), positive(tag.ExifImageHeight)) or max(width, height)
        unit = _MILLIMETRES_PER_UNIT.get(tags.get(tag.FocalPlaneResolutionUnit, 2), math.inf)
        focal = positive(tag.FocalLength) * positive(tag.FocalPlaneXResolution) / unit * max(width, height) / original
    return focal if 0.2 < focal / max(width, height) < 20 else None


def _gps(tags: dict[int, Any]) -> tuple[float, float, float] | None:
    def angle(key: int, side: int, negative: str) -> float:
        parts = tags[key] if isinstance(tags.get(key), tuple) else (tags.get(key),)
        degrees = sum(_number(part) / 60**place for place, part in enumerate(parts))
        return -abs(degrees) if str(tags.get(side)).upper().startswith(negative) else degrees

    tag = ExifTags.GPS
    north, east = angle(tag.GPSLatitude, tag.GPSLatitudeRef, "S"), angle(tag.GPSLongitude, tag.GPSLongitudeRef, "W")
    if not (abs(north) <= 90 and abs(east) <= 180) or north == east == 0:  # a receiver without a fix writes zeros
        return None
    # EXIF 3.0 has 0 and 1 for above and below the ellipsoid, and 2 and 3 for above and below sea level.
    below = tags.get(tag.GPSAltitudeRef) in (1, 3, b"\x01", b"\x03")
    altitude = -abs(_number(tags.get(tag.GPSAltitude))) if below else _number(tags.get(tag.GPSAltitude))
    return north, east, altitude if abs(altitude) < 1e6 else math.nan


def copy_without_metadata(source: Path, target: Path) -> None:
    """Copy a JPEG or PNG's compressed pixels bit for bit, and nothing else: no EXIF, XMP, comment or attachment."""
    content = source.read_bytes()
    with atomic_write(target) as temporary:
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
