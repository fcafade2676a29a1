"""Reading people's JPEG and PNG pictures as 8-bit sRGB, and storing them without their metadata."""

import io
import re
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms

from nvs.errors import NvsError
from nvs.formats.files import replacing

SUFFIXES = (".jpg", ".jpeg", ".png")
MOST_PIXELS = 2 * 89_478_485  # Pillow's own limit

# EXIF orientation: (mirror left to right first, then this many quarter turns anticlockwise)
_ORIENTATIONS = {1: (False, 0), 2: (True, 0), 3: (False, 2), 4: (True, 2)}
_ORIENTATIONS |= {5: (True, 1), 6: (False, 3), 7: (True, 3), 8: (False, 1)}
_MILLIMETRES_PER_UNIT = {2: 25.4, 3: 10.0, 4: 1.0}
_FULL_FRAME_DIAGONAL = 43.27  # millimetres
_JPEG_MARKER = re.compile(rb"\xff[^\x00\xff\xd0-\xd7]")


class UnreadablePicture(NvsError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"Cannot use the picture {path}: {reason}. Replace it or remove it.")
        self.reason = reason


@dataclass(frozen=True)
class PictureInfo:
    """What a picture's header says. Sizes are those of the stored pixels."""

    width: int
    height: int
    mirrored: bool
    turns: int  # quarter turns anticlockwise that stand it upright, after any mirroring
    device: str  # equal for pictures from one camera at one zoom
    focal: float | None  # in pixels
    pitch: float | None  # a drone gimbal's, in radians above the horizon
    is_panorama: bool

    @property
    def upright_size(self) -> tuple[int, int]:
        return (self.height, self.width) if self.turns % 2 else (self.width, self.height)

    def stand_upright(self, pixels: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(np.rot90(pixels[:, ::-1] if self.mirrored else pixels, self.turns))


@dataclass(frozen=True, eq=False)
class Picture:
    pixels: np.ndarray  # uint8 sRGB [height, width, 3], or 4 if any pixel is not opaque; as stored, so not yet upright
    verbatim_suffixes: tuple[str, ...]  # under these, the file holds just these pixels, and can be copied


def read_info(path: Path) -> PictureInfo:
    with _opened(path) as image:
        # PNG keeps EXIF anywhere in the file; the base class looks no further than the header.
        exif = Image.Image.getexif(image) if image.format == "PNG" else image.getexif()
        tags = {**exif, **exif.get_ifd(ExifTags.IFD.Exif)}
        xmp, (width, height) = image.info.get("xmp", b""), image.size
    tag = ExifTags.Base
    mirrored, turns = _ORIENTATIONS.get(tags.get(tag.Orientation, 1), (False, 0))
    device = repr([tags.get(key) for key in (tag.Make, tag.Model, tag.FocalLength, tag.FocalLengthIn35mmFilm)])
    gimbal = re.search(rb'GimbalPitchDegree(?:="|>)([-+]?\d+(?:\.\d+)?)', xmp)
    degrees = float(gimbal[1]) if gimbal else 0  # some drones write 0 whatever the truth
    pitch = float(np.radians(degrees)) if 0 < abs(degrees) <= 91 else None
    is_panorama = re.search(rb'ProjectionType(?:="|>)(equirectangular|cylindrical)', xmp) is not None
    return PictureInfo(width, height, mirrored, turns, device, _focal(tags, width, height), pitch, is_panorama)


def read_picture(path: Path) -> Picture:
    with _opened(path) as image:
        image.load()
        suffixes = (".png",) if image.format == "PNG" else (".jpg", ".jpeg")
        verbatim = image.mode in ("RGB", "L") and not image.has_transparency_data
        alpha = np.asarray(image.convert("RGBA"))[..., 3] if image.has_transparency_data else None
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
            colour = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
        else:
            colour = image.convert({"L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB"))
        to_srgb = _transform_to_srgb(image.info.get("icc_profile") or b"", colour.mode)
        pixels = np.asarray(to_srgb.apply(colour) if to_srgb else colour.convert("RGB"))
        if alpha is not None and alpha.min() < 255:
            pixels, verbatim = np.dstack([pixels, alpha]), image.mode == "RGBA"
        if image.format == "PNG":
            with path.open("rb") as file:
                verbatim = verbatim and file.read(25)[24] == 8  # the bit depth, which Pillow does not tell
    return Picture(pixels, suffixes if verbatim and to_srgb is None else ())


def write_picture(path: Path, pixels: np.ndarray) -> None:
    """Write uint8 pixels, as PNG or as JPEG of high quality, whichever the suffix says."""
    with replacing(path) as temporary:
        Image.fromarray(pixels).save(temporary, quality=97, subsampling=0, compress_level=3)


def copy_without_metadata(source: Path, target: Path) -> None:
    """Copy a JPEG or PNG's compressed pixels bit for bit, and nothing else: no EXIF, XMP, comment or attachment."""
    content = source.read_bytes()
    with replacing(target) as temporary:
        temporary.write_bytes(b"".join(_png_parts(content) if content.startswith(b"\x89PNG") else _jpeg_parts(content)))


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=("JPEG", "PNG")) as image:
            yield image
    except Image.DecompressionBombError as error:
        raise UnreadablePicture(path, f"it has more than {MOST_PIXELS // 10**6} megapixels") from error
    except Image.UnidentifiedImageError as error:
        raise UnreadablePicture(path, "it is not a JPEG or PNG picture") from error
    except (OSError, SyntaxError, ValueError, EOFError, struct.error) as error:
        cause = getattr(error, "strerror", None)
        raise UnreadablePicture(path, f"it cannot be read ({cause})" if cause else "it is damaged") from error


@contextmanager
def quiet_decoding() -> Iterator[None]:
    """Keep Pillow's remarks on odd EXIF and large pictures off the screen. Enter it before starting threads."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield


def _focal(tags: dict, width: int, height: int) -> float | None:
    def positive(key: int) -> float:
        try:
            return max(0.0, float(tags.get(key, 0)))
        except (TypeError, ValueError, ZeroDivisionError):
            return 0.0

    tag = ExifTags.Base
    focal = positive(tag.FocalLengthIn35mmFilm) / _FULL_FRAME_DIAGONAL * float(np.hypot(width, height))
    if not focal:
        # The sensor's resolution counts the pixels of the original picture, which may have been larger.
        original = max(positive(tag.ExifImageWidth), positive(tag.ExifImageHeight)) or max(width, height)
        unit = _MILLIMETRES_PER_UNIT.get(tags.get(tag.FocalPlaneResolutionUnit, 2), np.inf)
        focal = positive(tag.FocalLength) * positive(tag.FocalPlaneXResolution) / unit * max(width, height) / original
    return focal if 0.2 < focal / max(width, height) < 20 else None


@lru_cache(maxsize=8)
def _transform_to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None where there is nothing to do: no usable profile, or one that is sRGB in effect."""
    try:
        target = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(io.BytesIO(profile), target, mode, "RGB", flags=ImageCms.Flags.NOCACHE)
    except (ImageCms.PyCMSError, OSError):
        return None
    probe = Image.fromarray(np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > 2 else None


def _png_parts(content: bytes) -> Iterator[bytes]:
    yield content[:8]
    start, kind = 8, b""
    while kind != b"IEND" and start + 8 <= len(content):
        length, kind = struct.unpack_from(">I4s", content, start)
        if kind in (b"IHDR", b"IDAT", b"IEND"):
            yield content[start : start + length + 12]
        start += length + 12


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
