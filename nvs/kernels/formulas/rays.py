"""These formulas make a field's rays, and find where their samples lie. A ray is (origin, direction, pixel angle)."""

from nvs.kernels.field_layout import MAX_MARCHING_STEPS
from nvs.kernels.formulas.operations import Lanes, absolute, floor, maximum, minimum, sqrt, where
from nvs.kernels.formulas.vectors import Vector, plus, scaled


def along_pixel(row: Vector, x: Lanes, y: Lanes) -> Lanes:
    """Return one coordinate of the unit direction through (x, y) on the image plane, from its `row` of the pose."""
    return (row[0] * x + row[1] * y - row[2]) * (1.0 / sqrt(1.0 + x * x + y * y))


def interval(middle: Lanes, width: Lanes, half_way: Lanes) -> Lanes:
    """Return the distance to an interval's midpoint, and its length. `HashField.half_way` says how it is measured."""
    bend, low = where(half_way > 0.0, 1.0, 0.0), middle - width * 0.5
    past_high = 1.0 - bend * (low + width)
    stretch = where(half_way > 0.0, half_way, 1.0) / ((1.0 - bend * low) * past_high)
    return (low * past_high + width * 0.5) * stretch, width * stretch


def contraction_scale(inv_norm: Lanes) -> Lanes:
    """Return the factor of scene contraction (Barron et al. 2022) into the unit cube, from 1 / max(1, the norm)."""
    return inv_norm * (0.5 - 0.25 * inv_norm)


def sample_in_cube(ray: Lanes, middle: Lanes, width: Lanes, half_way: Lanes) -> Lanes:
    """Return an interval's midpoint, the pixel's footprint there, and its length, all in the unit cube."""
    distance, length = interval(middle, width, half_way)
    x, y, z = plus(ray[0], scaled(ray[1], distance))
    norm = maximum(maximum(absolute(x), absolute(y)), maximum(absolute(z), 1.0))
    scale = where(half_way > 0.0, contraction_scale(1.0 / norm), 0.5)
    return (x * scale + 0.5, y * scale + 0.5, z * scale + 0.5), ray[2] * distance * scale, length * scale


def _slab(origin: Lanes, direction: Lanes) -> Lanes:
    """Return the distances at which one coordinate enters and leaves -1 to 1."""
    inverse = 1.0 / where(absolute(direction) < 1e-9, 1e-9, direction)
    return -origin * inverse - absolute(inverse), -origin * inverse + absolute(inverse)


def steps_in_cube(ray: Lanes, jitter: Lanes, near: Lanes, step: Lanes) -> Lanes:
    """Return the distance of a ray's first marching step within the cube from -1 to 1, and its number of steps."""
    x, y, z = _slab(ray[0][0], ray[1][0]), _slab(ray[0][1], ray[1][1]), _slab(ray[0][2], ray[1][2])
    first = maximum(maximum(x[0], y[0]), maximum(z[0], near)) + jitter * step
    steps = -floor((first - minimum(minimum(x[1], y[1]), z[1])) / step)
    return first, minimum(where(steps > 0.0, steps, 0.0), MAX_MARCHING_STEPS * 1.0)


def ray_in_cells(ray: Lanes, first: Lanes, step: Lanes, side: Lanes) -> Lanes:
    """Return the point at the distance `first`, and the stride of one step, in cells of a grid over that cube."""
    x, y, z = plus(ray[0], scaled(ray[1], first))
    return scaled((x + 1.0, y + 1.0, z + 1.0), side * 0.5), scaled(ray[1], step * side * 0.5)
