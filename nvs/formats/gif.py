"""Writing a GIF that loops."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from nvs.errors import NvsError
from nvs.formats.files import replacing

USUAL_RATE = 25  # a GIF counts time in hundredths of a second, so 30 frames a second would be uneven
USUAL_SIDE = 640

_MOST_RATE = 50  # browsers slow anything faster down to ten frames a second
_MOST_PIXELS = 10**9  # Pillow holds all frames until the last, at a byte a pixel
_MARK = b"nvs render"


def write_gif(path: Path, frames: Iterable[np.ndarray], count: int, size: tuple[int, int], rate: float) -> None:
    """From `count` uint8 RGB frames [height, width, 3]."""
    if rate > _MOST_RATE:
        raise NvsError(
            f"A GIF cannot play {rate:g} frames a second. Give --fps {_MOST_RATE} or less, or write an .mp4."
        )
    if count * size[0] * size[1] > _MOST_PIXELS:
        raise NvsError(f"{count} frames of {size[0]}x{size[1]} are too much for a GIF. Lower --size, or write an .mp4.")
    milliseconds = 10 * np.diff(np.rint(100 * np.arange(count + 1) / rate))  # rounding errors do not add up
    pictures = map(_in_256_colours, frames)
    with replacing(path) as temporary:
        options = {"duration": milliseconds.tolist(), "loop": 0, "comment": _MARK, "optimize": False}
        next(pictures).save(temporary, "GIF", save_all=True, append_images=pictures, **options)


def _in_256_colours(pixels: np.ndarray) -> Image.Image:
    """Dithered. The palette comes from a sample of the pixels, since choosing it is the slow part."""
    step = max(1, max(pixels.shape) // 160)
    return Image.fromarray(pixels).quantize(palette=Image.fromarray(pixels[::step, ::step]).quantize(256))
