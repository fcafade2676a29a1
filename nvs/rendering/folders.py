"""The names and the mark of pictures that are rendered into a folder."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from nvs.formats.images.png import read_software, write_png

_MARK = "nvs render"  # in the Software tag, which tells a render from a photo
_FRAME = re.compile(r"frame_\d{5}\.png")


def frame_names(count: int) -> list[str]:
    return [f"frame_{index:05}.png" for index in range(count)]


def frames_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if _FRAME.fullmatch(path.name))


def is_render(path: Path) -> bool:
    return path.is_file() and read_software(path) == _MARK


def write_pictures(folder: Path, names: Sequence[str], pictures: Iterable[np.ndarray]) -> None:
    """Write each uint8 picture [H, W, 3] under its relative name."""
    for name, picture in zip(names, pictures, strict=True):
        write_png(folder / name, picture, _MARK)
