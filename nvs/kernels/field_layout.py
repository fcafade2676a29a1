"""This module has what the field kernels of all back ends agree on.

Samples are packed: those of ray r are numbers starts[r] to starts[r + 1], nearest first, where `starts` is int32
[rays + 1], begins at 0 and ends at the number of samples. Points and directions are planar: [3, count].
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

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
NO_LIMIT = 2**31 - 1  # on the samples of a marched ray
MAX_BINS = 1024  # of a ray's histogram that is resampled
_HASHING = (-1640531535, 805459861, 0x1FFFF)  # two large odd strides, and the high bits that are folded into the low

# Training pixels are float32 [rays, PIXEL], with these columns. `PixelBatch` in the fields' pixel pool explains them.
PIXEL = 11
VIEW, COORDS, PIXEL_ANGLE, SQUARED_RADIUS, MASK, COLOR, ALPHA, SPARSE_DEPTH = 0, 1, 3, 4, 5, 6, 9, 10

RAY = 7  # Rays are float32 [RAY, rays]: the origin in the scene box, the unit direction and the pixel's angle.

# The numbers that change from step to step are one float32 tensor, so that no launch has to change with them.
SCHEDULE = 4
BLUR = 0  # the factor on footprints
RANDOMNESS = 1  # of the background: 0 is grey, and 1 is any colour
DEPTH_WEIGHT = 2
PADDING = 3  # of the proposals

# Deferred shading composites SHADING_FEATURES outputs of the density network, of which the first is replaced by 1. The
# colour network's inputs are those, divided by the ray's alpha, and then as many spherical harmonics.
SHADING_FEATURES = 16

# A step's results for each ray are float32 [RAY_STATS, rays], with these rows.
RAY_STATS = 10
COLOR_LOSS, DISTORTION_LOSS, DEPTH_LOSS = 0, 1, 2  # weighted, and divided by the number of rays
SQUARED_ERROR, COUNTED = 3, 4  # the mean over the channels, and the mask, which is never quite 0
D_VIGNETTING, D_LOG_GAINS = 5, 7  # gradients by the two coefficients, and by the three gains of the ray's photo


class HashField(NamedTuple):
    """This density field is a hash grid and an MLP, whose first output plus `shift` is the density's logarithm."""

    table: Tensor
    levels: Tensor
    weights: Tensor
    widths: tuple[int, ...]
    mixed: bool
    outputs: int  # 1 or SHADING_FEATURES
    shift: float
    # With 0, space is the cube from -1 to 1, and samples are measured in distance. Otherwise space is contracted, and
    # samples are measured by s = distance / (distance + half_way).
    half_way: float


class FieldSamples(NamedTuple):
    """These are packed samples, with what a `HashField` gave for them."""

    starts: Tensor
    middles: Tensor  # [N] of the intervals, in the measure of `HashField.half_way`
    widths: Tensor  # [N]
    alphas: Tensor  # [N]
    slopes: Tensor  # [N]: the alphas' derivatives by the first output
    outputs: Tensor  # [N, outputs]


class Marching(NamedTuple):
    clearance: Tensor  # as `clearance_grid` makes it
    near: float
    step: float
    min_weight: float  # Samples with no more weight than this are transparent.


class SampleGradients(NamedTuple):
    """The gradient by a sample's outputs is its weight times its ray's `d_features`, except in the first column."""

    d_alphas: Tensor  # [N]
    weights: Tensor  # [N]
    d_features: Tensor  # [rays, outputs]
    feature_norms: Tensor  # [N] of those products


class PickedSamples(NamedTuple):
    rays: Tensor  # int64 [K]
    distances: Tensor  # [K]
    points: Tensor  # [3, K] in the unit cube
    footprints: Tensor  # [K]
    d_outputs: Tensor  # [K, outputs], divided by each sample's chance of being picked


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
