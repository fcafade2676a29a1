"""The table of splat formats, and reading and writing a file by its suffix."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from nvs.errors import NvsError
from nvs.formats.files import replacing
from nvs.formats.splats.notes import Notes
from nvs.formats.splats.ply import read_ply, write_ply
from nvs.formats.splats.records import read_records, write_records
from nvs.formats.splats.spz import LOG_SCALES, read_spz, write_spz
from nvs.formats.splats.values import MalformedError, Splats

_TO_Y_DOWN = np.array([[1.0, 0, 0, 0], [0, 0, -1, 0], [0, 1, 0, 0], [0, 0, 0, 1]])


@dataclass(frozen=True, eq=False)
class SplatFormat:
    read: Callable[[BinaryIO, int], tuple[Splats, Notes]]  # from a file and its size in bytes
    write: Callable[[BinaryIO, Splats, Notes], None]
    upright: np.ndarray  # [4, 4] from Z up to the format's customary axes
    keeps_notes: bool = True
    log_scales: tuple[float, float] = (-np.inf, np.inf)  # the range that it holds


SPLAT_FORMATS = {
    ".ply": SplatFormat(read_ply, write_ply, _TO_Y_DOWN),
    ".splat": SplatFormat(read_records, write_records, _TO_Y_DOWN, keeps_notes=False),
    ".spz": SplatFormat(read_spz, write_spz, _TO_Y_DOWN.T, log_scales=LOG_SCALES),
}


def write_splats(path: Path, splats: Splats, notes: Notes) -> None:
    """With the coordinates as they are. The splats must be `visible`."""
    try:
        with replacing(path) as temporary, temporary.open("wb") as file:
            SPLAT_FORMATS[path.suffix.lower()].write(file, splats, notes)
    except OverflowError as error:
        raise NvsError(f"Cannot write {path}: {error}. Crop the scene with --bounds, or write a .ply.") from error


def read_splats(path: Path) -> tuple[Splats, Notes]:
    """The file's visible splats, in its own coordinates. There is at least one."""
    if path.suffix.lower() not in SPLAT_FORMATS:
        raise NvsError(f"{path} is not a splat file that nvs reads. Give one ending in {', '.join(SPLAT_FORMATS)}.")
    try:
        with path.open("rb") as file, np.errstate(all="ignore"):
            splats, notes = SPLAT_FORMATS[path.suffix.lower()].read(file, path.stat().st_size)
            splats = splats.visible()
        if not len(splats):
            raise MalformedError("it holds no splat that can be seen")
    except OSError as error:
        raise NvsError(f"Cannot read {path}: {error.strerror}. Check its name and permissions.") from error
    except MalformedError as error:
        raise NvsError(f"Cannot read {path}: {error}. Export the splats again as .ply, .splat or .spz.") from error
    return splats, notes
