"""Reading people's pictures as 8-bit sRGB."""

import io
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import pi_heif
from PIL import Image, ImageCms

from nvs.errors import NvsError
from nvs.formats.files import replacing
from nvs.formats.picture_info import PictureInfo, describe
from nvs.formats.srgb import to_linear

JPEG_SUFFIXES = (".jpg", ".jpeg")
LOSSY_SUFFIXES = (*JPEG_SUFFIXES, ".heic", ".heif", ".hif", ".webp")
SUFFIXES = (".png", *LOSSY_SUFFIXES, ".tif", ".tiff")
FORMAT_NAMES = "JPEG, PNG, HEIC, WebP or TIFF"
MOST_PIXELS = 300_000_000

_P3_PRIMARIES = 12  # in H.273
# Linear Display P3 to linear sRGB, from their primaries. The two share their white and their curve.
_P3_TO_SRGB = np.array([[1.22494, -0.22494, 0], [-0.04206, 1.04206, 0], [-0.01964, -0.07864, 1.09828]], np.float32)

pi_heif.register_heif_opener()


class UnreadablePicture(NvsError):
    def __init__(self, path: Path, cause: str, remedy: str = "copy it from the camera again, or remove it") -> None:
        self.reason = f"{cause}; {remedy}"
        super().__init__(f"Cannot use the picture {path}: {self.reason}.")


@dataclass(frozen=True, eq=False)
class Picture:
    pixels: np.ndarray  # uint8 sRGB [height, width, 3], or 4 if any pixel is not opaque; as stored, so not yet upright
    verbatim_suffixes: tuple[str, ...]  # under these, the file holds just these pixels, and can be copied


def read_info(path: Path) -> PictureInfo:
    with _opened(path) as image:
        return describe(image)


def read_picture(path: Path, enough: int | None = None, *, labels: bool = False) -> Picture:
    """A JPEG may come out shrunk by a whole factor, which is far quicker, but to no less than `enough` pixels long.

    With `labels`, 16-bit grey that never passes 255 keeps its values.
    """
    with _opened(path) as image:
        (width, height), suffixes = image.size, {"PNG": (".png",), "JPEG": JPEG_SUFFIXES, "MPO": JPEG_SUFFIXES}
        fitting = [n for n in (8, 4, 2) if enough and width % n == height % n == 0 and max(width, height) >= n * enough]
        if fitting and image.format in ("JPEG", "MPO"):
            image.draft(None, (width // fitting[0], height // fitting[0]))
        turned = describe(image) if image.format == "TIFF" else None  # loading stands a TIFF upright
        image.load()
        verbatim = image.mode in ("RGB", "L") and not image.has_transparency_data and not fitting
        alpha = np.asarray(image.convert("RGBA"))[..., 3] if image.has_transparency_data else None
        if image.mode in ("F", "I"):
            raise UnreadablePicture(path, "its pixels have 32 bits", "export it with 8 or 16")
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
            grey = np.asarray(image)
            colour = Image.fromarray(np.rint(grey / (1 if labels and grey.max() < 256 else 257)).astype(np.uint8))
        else:
            colour = image.convert({"L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB"))
        to_srgb = _transform_to_srgb(image.info.get("icc_profile") or b"", colour.mode)
        pixels = np.asarray(to_srgb.apply(colour) if to_srgb else colour.convert("RGB"))
        if (
            not image.info.get("icc_profile")
            and image.info.get("nclx_profile", {}).get("color_primaries") == _P3_PRIMARIES
        ):
            pixels = _p3_to_srgb(pixels)
        if alpha is not None and alpha.min() < 255:
            pixels, verbatim = np.dstack([pixels, alpha]), image.mode == "RGBA"
        if turned is not None:
            pixels = np.ascontiguousarray(np.rot90(pixels, -turned.turns)[:, :: -1 if turned.mirrored else 1])
        if image.format == "PNG":
            with path.open("rb") as file:
                verbatim = verbatim and file.read(25)[24] == 8  # the bit depth, which Pillow does not tell
    return Picture(pixels, suffixes.get(image.format or "", ()) if verbatim and to_srgb is None else ())


def write_picture(path: Path, pixels: np.ndarray) -> None:
    """Write uint8 pixels, as PNG or as JPEG of high quality, whichever the suffix says."""
    with replacing(path) as temporary:
        Image.fromarray(pixels).save(temporary, quality=97, subsampling=0, compress_level=3)


@contextmanager
def decoding_photos() -> Iterator[None]:
    """Admit the largest photos, and keep Pillow's remarks off the screen. Enter it before starting threads."""
    theirs, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MOST_PIXELS // 2  # Pillow refuses at twice its figure
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"PIL\.")
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = theirs


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=("JPEG", "PNG", "HEIF", "WEBP", "TIFF")) as image:
            yield image
    except Image.DecompressionBombError as error:
        raise UnreadablePicture(path, f"it has more than {MOST_PIXELS // 10**6} megapixels", "shrink it") from error
    except Image.UnidentifiedImageError as error:
        raise UnreadablePicture(path, f"it is damaged, or is not a {FORMAT_NAMES} picture") from error
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError, struct.error) as error:
        cause = getattr(error, "strerror", None)
        raise UnreadablePicture(path, f"it cannot be read ({cause})" if cause else "it is damaged") from error


def _p3_to_srgb(pixels: np.ndarray) -> np.ndarray:
    levels = np.arange(256, dtype=np.float32) / 255
    linear = to_linear(levels)
    steps = (linear[1:] + linear[:-1]) / 2
    return np.stack([np.searchsorted(steps, linear[row] @ _P3_TO_SRGB.T).astype(np.uint8) for row in pixels])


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
