"""This module defines a view, which is one photo of the project with its camera, and reads its pixels."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import ClassVar

import numpy as np
from PIL import Image

from nvs.errors import NvsError
from nvs.formats.cameras.transforms import Split
from nvs.formats.names import fold_name, portable_name
from nvs.geometry.camera import Camera


@dataclass(frozen=True, eq=False)
class View:
    name: str  # the picture's path below images/, with forward slashes; unique even without its suffix
    camera: Camera
    picture_path: Path
    mask_path: Path | None = None
    split: Split | None = None  # as the dataset states it
    time: float | None = None
    depth_bounds: tuple[float, float] | None = None
    panorama: str | None = None  # the name of the panorama that it was cut from
    depth_path: Path | None = None  # measured by a sensor
    velocity: np.ndarray | None = None  # [6], of a video's frame: the camera's twist in a second
    exposure_value: float | None = None  # from EXIF, at ISO 100: one more means half as much light on the picture
    transients: np.ndarray | None = None  # bool, stretched over the picture: where a run found things that move
    owner: ClassVar[str] = "project"  # this and the next are for the message about a damaged file
    remedy: ClassVar[str] = "Restore it, or run `nvs process` again with --force."

    def read_picture(self) -> np.ndarray:
        """Return uint8 sRGB [height, width, 3], or 4 channels with straight alpha, where 0 means empty space.

        Empty space is black, so that what a user masked away cannot reach a filter, a stored model or an export.
        """
        with self._open(self.picture_path) as image:
            mode = "RGBA" if image.has_transparency_data else "RGB"
            pixels = np.array(image if image.mode == mode else image.convert(mode))
        if mode == "RGBA":
            words = pixels.view("<u4")  # This is faster than indexing. Alpha is the highest byte.
            words *= words >= 1 << 24
        return pixels

    def read_unmasked(self) -> np.ndarray:
        """Return uint8 sRGB [height, width, 3] with whatever alpha hides, such as a ruler beside the object."""
        with self._open(self.picture_path) as image:
            return np.array(image.convert("RGB"))

    def read_reduced(self, width: int, height: int) -> np.ndarray | None:
        """Decode at a reduced size, to uint8 sRGB [height, width, 3]. Return None if the format cannot do that."""
        with self._open(self.picture_path) as image:
            if (draft := image.draft("RGB", (width, height))) is None:
                return None
            # The box leaves out the padding that a reduced JPEG has where its sides do not divide evenly.
            return np.array(image.convert("RGB").resize((width, height), Image.Resampling.BICUBIC, box=draft[1]))

    def read_mask(self) -> np.ndarray | None:
        """Return bool [height, width], which is false where the picture is to be ignored."""
        kept = None
        if self.mask_path is not None:
            with self._open(self.mask_path) as image:
                kept = np.array(image.convert("L")) > 127
        if self.transients is not None:
            size = self.camera.width, self.camera.height
            still = ~np.array(Image.fromarray(self.transients).resize(size, Image.Resampling.NEAREST))
            kept = still if kept is None else kept & still
        return kept

    def read_depth(self) -> np.ndarray | None:
        """Return the measured depth, float32 [h, w] at its own resolution. It is 0 where nothing was measured."""
        if self.depth_path is None:
            return None
        with self._open(self.depth_path, any_size=True) as image:
            return np.array(image.convert("F")) / 1000

    @contextmanager
    def _open(self, path: Path, *, any_size: bool = False) -> Iterator[Image.Image]:
        picture, remedy = f"The {self.owner}'s picture {path}", self.remedy
        try:
            with Image.open(path) as image:
                if not any_size and image.size != (self.camera.width, self.camera.height):
                    raise NvsError(f"{picture} is not the size that transforms.json gives. {remedy}")
                yield image
        except (OSError, SyntaxError, ValueError) as error:
            raise NvsError(f"{picture} is missing or damaged. {remedy}") from error


def view_named(views: Sequence[View], name: str) -> View:
    """Find the view that a user means by `name`, which may be a longer path that ends in the view's name.

    The suffix, letter case and forbidden characters do not count, since `process` may change them.
    """

    def parts(path: str) -> tuple[str, ...]:
        return tuple(fold_name(portable_name(part)) for part in re.split(r"[/\\]", path))

    def without_suffix(path: tuple[str, ...]) -> tuple[str, ...]:
        name = PurePosixPath(path[-1])  # The number in "frame.12" is part of the name, and no suffix.
        return (*path[:-1], name.name if name.suffix[1:].isdecimal() else name.stem)

    given, known = parts(name), {parts(view.name): view for view in views}
    known = {without_suffix(path): view for path, view in known.items()} | known
    for first in range(len(given)):
        if view := known.get(given[first:]) or known.get(without_suffix(given[first:])):
            return view
    raise NvsError(f"The project has no photo called {name!r}. Name one as in its images/, such as {views[0].name}.")
