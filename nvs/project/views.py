"""A view: one photo of the project, with its camera."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from nvs.errors import NvsError
from nvs.formats.transforms import Split
from nvs.geometry.camera import Camera


@dataclass(frozen=True, eq=False)
class View:
    name: str  # the picture's path below images/, with forward slashes; unique even without its suffix
    camera: Camera
    picture_path: Path
    mask_path: Path | None = None
    split: Split | None = None  # the dataset's own
    time: float | None = None
    depth_bounds: tuple[float, float] | None = None
    panorama: str | None = None  # the name of the one that it was cut from

    def read_picture(self) -> np.ndarray:
        """uint8 sRGB [height, width, 3], or [height, width, 4] with straight alpha, where clear means empty space."""
        return self._read(self.picture_path, None)

    def read_mask(self) -> np.ndarray | None:
        """bool [height, width], false where the picture is to be ignored."""
        return None if self.mask_path is None else self._read(self.mask_path, "L") > 127

    def _read(self, path: Path, mode: str | None) -> np.ndarray:
        remedy = "Restore it, or run `nvs process` again with --force."
        try:
            with Image.open(path) as image:
                pixels = np.array(image.convert(mode or ("RGBA" if image.has_transparency_data else "RGB")))
        except (OSError, SyntaxError, ValueError) as error:
            raise NvsError(f"The project's picture {path} is missing or damaged. {remedy}") from error
        if pixels.shape[:2] != (self.camera.height, self.camera.width):
            raise NvsError(f"The project's picture {path} is not the size that transforms.json gives. {remedy}")
        return pixels
