"""An environment map holds the color that the photos show at infinity, on a grid of elevation and azimuth."""

from dataclasses import dataclass

import cv2
import numpy as np
from scipy import ndimage

_ROWS, _COLUMNS = 90, 180
_ELEVATION_COST = 8  # A sky's color changes with elevation so many times as fast as with azimuth.
_BLUR = 15, 5  # columns and rows


@dataclass(frozen=True, eq=False)
class EnvironmentMap:
    colors: np.ndarray  # [cells, 3]; NaN where no photo shows infinity

    @classmethod
    def of(cls, cells: list[np.ndarray], colors: list[np.ndarray]) -> "EnvironmentMap":
        """Average the `colors` [N, 3] of each photo, which lie in the `cells` [N] that `direction_cells` gives."""
        all_cells, channels = np.concatenate(cells), np.concatenate(colors).T
        counts = np.bincount(all_cells, minlength=_ROWS * _COLUMNS)
        sums = np.stack([np.bincount(all_cells, channel, len(counts)) for channel in channels], 1)
        return cls(sums / np.where(counts, counts, np.nan)[:, None])

    def extended(self) -> "EnvironmentMap":
        """Return the map in which each empty cell has the color of a near one, preferably of the same elevation."""
        grid = np.tile(self.colors.reshape(_ROWS, _COLUMNS, 3), (1, 3, 1))  # The azimuth wraps round.
        empty = np.isnan(grid[..., 0])
        rows, columns = ndimage.distance_transform_edt(empty, (_ELEVATION_COST, 1), return_indices=True)[1]
        grid[empty] = cv2.blur(grid[rows, columns], _BLUR)[empty]
        return EnvironmentMap(grid[:, _COLUMNS : 2 * _COLUMNS].reshape(-1, 3))


def direction_cells(directions: np.ndarray) -> np.ndarray:
    """Return the cells [...] of unit `directions` [..., 3]."""
    x, y, z = np.moveaxis(directions, -1, 0)
    rows = (np.arccos(z.clip(-1, 1)) * (_ROWS / np.pi)).astype(int).clip(max=_ROWS - 1)
    return rows * _COLUMNS + ((np.arctan2(y, x) / np.pi + 1) * (_COLUMNS / 2)).astype(int) % _COLUMNS
