"""A cube map bakes values onto a shape, so that a ray costs one look-up however costly they were to compute."""

from collections.abc import Callable

import numpy as np

from nvs.synthetic.shapes import Shape

_BATCH = 1 << 15  # This many points keep the temporaries in the cache.
_INSET = 1 - 1e-4  # This keeps a face's border texels on its own side of a cuboid's edges.


class CubeMap:
    """Face 2a looks down axis a of the shape's unit frame, and face 2a + 1 looks up it."""

    def __init__(self, shape: Shape, texel: float, paint: Callable[[np.ndarray], np.ndarray]) -> None:
        """Sample `paint`, from world points [3, N] to values [C, N], about every `texel` along the surface."""
        self._shape = shape
        counts = [max(2, round(2 * half / texel)) for half in shape.half_size]
        self._rows = np.repeat(np.roll(counts, -1), 2).astype(np.int32)
        self._columns = np.repeat(np.roll(counts, -2), 2).astype(np.int32)
        sizes = self._rows * self._columns
        self._starts = (np.cumsum(sizes) - sizes).astype(np.int32)
        directions = np.concatenate([self._directions(face) for face in range(6)], axis=1)
        batches = np.array_split(directions, directions.shape[1] // _BATCH + 1, axis=1)
        values = [paint(shape.surface_towards(batch)) for batch in batches]
        self._values = np.ascontiguousarray(np.concatenate(values, axis=1), np.float32)

    def _directions(self, face: int) -> np.ndarray:
        down, across = (np.linspace(-_INSET, _INSET, count[face]) for count in (self._rows, self._columns))
        grid = np.meshgrid(1.0 if face % 2 else -1.0, down, across, indexing="ij")
        return np.roll(np.reshape(grid, (3, -1)), face // 2, axis=0).astype(np.float32)

    def at(self, points: np.ndarray) -> np.ndarray:
        """Interpolate the values [C, N] at points [3, N] of the surface."""
        unit = self._shape.to_unit(points)
        (x, y, z), (size_x, size_y, size_z) = unit, np.abs(unit)
        on_z = size_z >= np.maximum(size_x, size_y)
        on_y = ~on_z & (size_y > size_x)
        major, down, across = (np.where(on_z, c, np.where(on_y, b, a)) for a, b, c in ((x, y, z), (y, z, x), (z, x, y)))
        face = 4 * on_z + 2 * on_y + (major > 0)
        scale = 0.5 * _INSET / np.abs(major)
        columns = self._columns.take(face)
        row = (down * scale + 0.5) * (self._rows - 1).astype(np.float32).take(face)
        column = (across * scale + 0.5) * (columns - 1).astype(np.float32)
        top, left = np.floor(row), np.floor(column)
        corner = self._starts.take(face) + top.astype(np.intp) * columns + left.astype(np.intp)

        def along_row(start: np.ndarray) -> np.ndarray:
            first = self._values.take(start, axis=1)
            return first + (self._values.take(start + 1, axis=1) - first) * (column - left)

        upper = along_row(corner)
        return upper + (along_row(corner + columns) - upper) * (row - top)
