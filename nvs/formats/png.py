"""Writing pictures without loss."""

from pathlib import Path

import numpy as np
from PIL import Image

from nvs.formats.files import replacing


def write_png(path: Path, pixels: np.ndarray) -> None:
    """`pixels` is uint8 [height, width, 3 or 4]."""
    with replacing(path) as temporary:
        # Higher levels take longer than rendering the picture did, for a tenth off the size.
        Image.fromarray(pixels).save(temporary, "PNG", compress_level=1)
