"""Writing rendered pictures into a folder that may hold other things.

Every picture is marked as a render, and only marked files are ever replaced or removed: a photo is safe wherever it is.
"""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from nvs.errors import NvsError
from nvs.formats.png import read_software, write_png

_MARK = "nvs render"
_FRAME = re.compile(r"frame_\d{5}\.png")


def frame_names(count: int) -> list[str]:
    return [f"frame_{index:05}.png" for index in range(count)]


def frames_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if _FRAME.fullmatch(path.name))


def write_pictures(folder: Path, names: Sequence[str], pictures: Iterable[np.ndarray], stale: Sequence[Path]) -> None:
    """Write each picture under its relative name, and remove the `stale` files. Nothing changes until all are drawn."""
    for path in [*stale, *(folder / name for name in names)]:
        if path.exists() and read_software(path) != _MARK:
            raise NvsError(f"{path} is in the way, and `nvs render` did not write it. Choose another folder with -o.")
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".partial-", dir=folder) as staging:
        for name, picture in zip(names, pictures, strict=True):
            write_png(Path(staging, name), picture, _MARK)
        move_in(Path(staging), folder, names, stale)


def move_in(staging: Path, folder: Path, names: Sequence[str], stale: Sequence[Path]) -> None:
    for path in stale:
        path.unlink(missing_ok=True)
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (staging / name).replace(folder / name)
