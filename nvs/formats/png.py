"""Writing pictures without loss."""

from pathlib import Path

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from nvs.formats.files import replacing


def write_png(path: Path, pixels: np.ndarray, software: str | None = None) -> None:
    """`pixels` is uint8 [height, width, 3 or 4]. `software` is recorded as what made the picture."""
    text = PngInfo()
    if software:
        text.add_text("Software", software)
    with replacing(path) as temporary:
        # Higher levels take longer than rendering the picture did, and save little.
        Image.fromarray(pixels).save(temporary, "PNG", compress_level=1, pnginfo=text)


def read_software(path: Path) -> str | None:
    """What a PNG says made it. None for any other file."""
    try:
        with Image.open(path, formats=["PNG"]) as image:
            return image.info.get("Software")
    except (OSError, ValueError, Image.DecompressionBombError):
        return None
