"""Which box an export is cut to, and which frame it is written in."""

from collections.abc import Sequence

import numpy as np

from nvs import progress
from nvs.arguments import check_number
from nvs.errors import NvsError
from nvs.geometry.box import OrientedBox
from nvs.project.crop import CROP, MAX_COORDINATE, read_crop
from nvs.project.directory import Project

FRAMES = ("upright", "source")


def check_bounds(bounds: Sequence[float] | None) -> None:
    if bounds is None:
        return
    if len(bounds) != 6:
        raise NvsError(f"--bounds must be six numbers, X0,Y0,Z0,X1,Y1,Z1, not {bounds!r}.")
    for value in bounds:
        check_number("Each number of --bounds", value, -MAX_COORDINATE, MAX_COORDINATE)
    if any(low >= high for low, high in zip(bounds[:3], bounds[3:], strict=True)):
        raise NvsError("--bounds is the lowest corner and then the highest: each of X1, Y1 and Z1 must be the greater.")


def choose_box(project: Project, bounds: Sequence[float] | None, frame: str, crop: bool) -> OrientedBox | None:
    """In the project frame. `bounds` are in that frame too, or the source's if `frame` is; they replace crop.json."""
    if bounds is not None:
        box = OrientedBox.between(*np.array(bounds, float).reshape(2, 3))
        return box.transformed(project.source_to_project) if frame == "source" else box
    saved = read_crop(project) if crop else None
    if saved is not None:
        progress.note(f"Cropping to the box in {CROP}. --no-crop exports everything.")
    return saved


def project_to_file(project: Project, frame: str, upright: np.ndarray) -> np.ndarray:
    """[4, 4]. `upright` leads from Z up to the axes customary for the format."""
    return upright if frame == "upright" else np.linalg.inv(project.source_to_project)
