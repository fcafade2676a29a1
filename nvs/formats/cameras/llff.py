"""This module reads LLFF's poses_bounds.npy, which has a row for each image, in the order of their names."""

from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError

import numpy as np

from nvs.errors import NvsError
from nvs.geometry.lens import Lens
from nvs.geometry.poses import nearest_rotation, rigid

POSES_FILE = "poses_bounds.npy"

_REMEDY = "Export it again, or give the folder of pictures instead, and their poses will be estimated."


@dataclass(frozen=True, eq=False)
class PoseRow:
    lens: Lens  # of the pictures that were posed; those at hand may be smaller
    pose: np.ndarray  # [4, 4], already with OpenGL axes
    depth_bounds: tuple[float, float] | None


def read_pose_rows(path: Path) -> list[PoseRow | str]:
    """Return, for each image, its camera or the reason that it is not valid. At least one is a camera."""
    try:
        # Memory mapping runs no pickle, and does not allocate whatever size the header claims.
        table = np.array(np.lib.format.open_memmap(path, mode="r"))
    except OSError as error:
        raise NvsError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, OverflowError, TokenError) as error:
        raise NvsError(f"{path} is damaged, or is not a plain NumPy array of numbers. {_REMEDY}") from error
    if table.dtype.kind not in "fiu" or table.shape[1:] != (17,) or not len(table):
        raise NvsError(
            f"{path} holds {table.dtype.name} of shape {table.shape}, not 17 numbers for each picture. {_REMEDY}"
        )
    rows: list[PoseRow | str] = []
    for number, values in enumerate(table.astype(np.float64), 1):
        try:
            rows.append(_row(values))
        except ValueError as error:
            rows.append(f"row {number} of {POSES_FILE} is not valid: {error}")
    if all(isinstance(row, str) for row in rows):
        raise NvsError(f"{path} holds no valid camera; {rows[0]}. {_REMEDY}")
    return rows


def _row(values: np.ndarray) -> PoseRow:
    if not np.all(np.abs(values[:15]) < 1e100):
        raise ValueError("its camera has a value that is not a number")
    down, right, back, position, (height, width, focal) = values[:15].reshape(3, 5).T
    if min(height, width) < 1 or focal <= 0:
        raise ValueError("its height, width and focal length must be positive")
    axes = np.column_stack([right, -down, back])
    rotation = nearest_rotation(axes)
    if np.abs(axes - rotation).max() > 0.02:
        raise ValueError("it mirrors, scales or shears, so it is not a camera pose")
    width, height, focal = round(width), round(height), float(focal)
    lens = Lens("PINHOLE", width, height, focal, focal, width / 2, height / 2)
    # Bounds are percentiles of the points that a picture saw, and are nonsense where it saw few. Its pose still holds.
    near, far = values[15:].tolist()
    return PoseRow(lens, rigid(rotation, position), (near, far) if 0 < near < far < 1e100 else None)
