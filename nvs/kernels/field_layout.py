"""This module has what the field kernels of all back ends agree on.

Samples are packed: those of ray r are numbers starts[r] to starts[r + 1], nearest first, where `starts` is int32
[rays + 1], begins at 0 and ends at the number of samples. Points and directions are planar: [3, count].
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

# A hash grid's table is float32 [entries, FEATURES], level after level. Its levels are int32 [levels, LEVEL]. The
# vertices of a row along x have neighbouring entries, in hashed levels too, so a cell takes four loads and not eight.
FEATURES = 4
LEVEL = 6
RESOLUTION = 0  # cells along each side of the unit cube
FIRST_ENTRY = 1
ADDRESSING = 2  # y stride, z stride, scramble, mask: see formulas.hash_grid

# An MLP has ReLU between its layers and no biases. Its weights are one flat tensor of [inputs, outputs] matrices.
WIDTH_UNIT = 16  # every width is a multiple of this
MAX_WIDTH = 64
MAX_LAYERS = 4

MIN_RAY_TRANSMITTANCE = 1e-12  # Less counts as zero, so hidden samples get no gradient and no slow denormals arise.
MAX_MARCHING_STEPS = 2**24  # float32 can count no further, so a longer ray would be an endless loop
_HASHING = (-1640531535, 805459861, 0x1FFFF)  # two large odd strides, and the high bits that are folded into the low


def even_starts(rays: int, samples: int, device: torch.device) -> Tensor:
    """Return the `starts` of rays that all have the same number of samples."""
    return torch.arange(rays + 1, dtype=torch.int32, device=device) * samples


def grid_levels(resolutions: Sequence[int], max_entries: int) -> tuple[Tensor, int]:
    """Return the levels, on the CPU, and their table's length. A level with more vertices than entries is hashed."""
    if max_entries & (max_entries - 1) or min(resolutions) < 1:
        raise ValueError("a level needs one cell or more, and a power of two of entries")
    levels, entries = [], 0
    for resolution in resolutions:
        side = resolution + 1
        hashed = side**3 > max_entries
        levels.append((resolution, entries, *((*_HASHING, max_entries - 1) if hashed else (side, side**2, 0, -1))))
        entries += (max_entries if hashed else side**3) // 4 * 4 + 4  # the last entry has a neighbour too
    if entries * FEATURES >= 2**31:
        raise ValueError("the table is too large")
    return torch.tensor(levels, dtype=torch.int32, device="cpu"), entries


def image_level(width: int, height: int, first_entry: int) -> tuple[list[int], int]:
    """Return a level that is one row-major image, and its resolution. Texel (x, y) is at (x, y, 0) / resolution.

    The table must go on for `width` + 1 entries after it.
    """
    resolution = 1 << max(width, height).bit_length()  # a power of two, so that dividing by it is exact
    return [resolution, first_entry, width, 0, 0, -1], resolution


def weight_count(widths: Sequence[int]) -> int:
    return sum(inputs * outputs for inputs, outputs in pairwise(widths))


def weight_matrices(weights: Tensor, widths: Sequence[int]) -> list[Tensor]:
    """Return a view of each layer's matrix [inputs, outputs]."""
    shapes = list(pairwise(widths))
    parts = weights.split([inputs * outputs for inputs, outputs in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
