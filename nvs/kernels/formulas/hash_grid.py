"""These formulas find where a point lies in one level of a hash grid, and how much that level counts."""

from nvs.kernels.formulas.operations import Lanes, floor, minimum, where


def cell_along(coordinate: Lanes, resolution: Lanes) -> Lanes:
    """Return the cell, as a float, and the fraction within it. Coordinates are clamped to 0 to 1, and NaN is 0."""
    place = minimum(where(coordinate > 0.0, coordinate, 0.0), 1.0) * resolution
    cell = minimum(floor(place), resolution - 1.0)
    return cell, place - cell


def vertex_entry(x: Lanes, y: Lanes, z: Lanes, addressing: Lanes) -> Lanes:
    """Return a vertex's entry within its level, in wrapping int32. The vertex at x + 1 has the next entry.

    A hashed level puts each row at a scrambled place. In a dense one the scramble is 0 and the mask is all ones.
    """
    y_stride, z_stride, scramble, mask = addressing
    row = y * y_stride + z * z_stride
    return ((row ^ ((row >> 15) & scramble)) + x) & mask


def damping(footprint: Lanes, resolution: Lanes) -> Lanes:
    """Detail averages out over a pixel: a level counts half where the pixel's footprint spans two of its cells."""
    cells = footprint * resolution
    return 4.0 / (4.0 + cells * cells)
