"""These formulas give a voxel's truncated signed distance (TSDF) from one depth map. Lengths are in voxels.

Voxel (i, j, k) of a block is its element (i BLOCK_SIDE + j) BLOCK_SIDE + k.
"""

from nvs.kernels.formulas.operations import Lanes, floor, maximum, minimum, where
from nvs.kernels.formulas.vectors import Vector, clamp, dot, scaled

BLOCK_SIDE = 8
BLOCK_VOXELS = BLOCK_SIDE**3


def uncontracted(voxel: Vector, growth: Lanes) -> tuple[Vector, Lanes]:
    """Return where a voxel of a grid that is contracted about the origin lies, and its length away from there."""
    square = dot(voxel, voxel) * growth
    return scaled(voxel, square + 1.0), square * 3.0 + 1.0


def pixel_square(projected: Vector, width: Lanes, height: Lanes) -> Lanes:
    """Return the (column, row) of the first of the four pixels around a voxel, and its offset from there.

    `projected` is (x depth, y depth, depth). What is outside the image, or behind the camera, goes to its border.
    """
    inverse = where(projected[2] > 1e-3, 1.0 / maximum(projected[2], 1e-3), 0.0)
    x = clamp(projected[0] * inverse - 0.5, 0.0, width - 1.01)
    y = clamp(projected[1] * inverse - 0.5, 0.0, height - 1.01)
    return (floor(x), floor(y)), (x - floor(x), y - floor(y))


def truncated_sdf(depths: Lanes, fractions: Lanes, depth: Lanes, truncation: Lanes) -> tuple[Lanes, Lanes]:
    """Return how far in front of the surface a voxel is, in truncations, and a weight for that from 0 to 1.

    `depths` are the four pixels', by rows. Across an edge, the nearest pixel's stands for them. `truncation` is along
    the ray, so it is longer where the surface is seen at a slant.
    """
    a, b, c, d = depths
    across, down = fractions
    upper, lower = a + (b - a) * across, c + (d - c) * across
    nearest = where(down < 0.5, where(across < 0.5, a, b), where(across < 0.5, c, d))
    jump = maximum(maximum(a, b), maximum(c, d)) - minimum(minimum(a, b), minimum(c, d))
    surface = where(jump < truncation * 2.0, upper + (lower - upper) * down, nearest)
    distance = clamp((surface - depth) / truncation, -1.0, 1.0)
    # Space in front of a surface is known to be empty, but the weight falls off with depth behind it.
    return distance, minimum(distance * 2.0 + 2.0, 1.0)
