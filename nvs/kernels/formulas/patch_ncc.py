"""These formulas warp a patch through a plane into a source image, and compare the two by weighted NCC.

A plane is (inverse depth at the patch's center, its derivative by x, its derivative by y), in the reference's pixels.
Grey values run from 0 to 255. `nvs.kernels.ops.patch_ncc` describes how the images are stored.
"""

from nvs.kernels.formulas.operations import LOG2_E, Lanes, absolute, exp2, floor, log2, maximum, minimum, sqrt, where
from nvs.kernels.formulas.vectors import Axes, Vector, clamp, cross, dot, mix, plus, scaled

PATCH_SIDE = 5  # in samples
PATCH_SAMPLES = PATCH_SIDE**2
MAX_LEVEL = 4  # of the mipmaps
SOURCE_FIELDS = 15  # the transfer matrix by columns, the width and height, and the least disparity that counts

_NOISE_VARIANCE = 0.5  # Patches with less variance than this correlate weakly with anything.
_BILATERAL_SIGMA = 20.0
_BEST_SHARE = 0.6


def warp_patch(columns: Axes, baseline: Vector, x: Lanes, y: Lanes, plane: Vector, spacing: Lanes) -> Axes:
    """Return the patch's center in the source, and the steps from sample to sample across and down, all homogeneous."""
    center = plus(mix(columns[0], x, columns[1], y), plus(columns[2], scaled(baseline, plane[0])))
    return (
        center,
        mix(columns[0], spacing, baseline, plane[1] * spacing),
        mix(columns[1], spacing, baseline, plane[2] * spacing),
    )


def sample_area(patch: Axes) -> Lanes:
    """Return the source's pixels for each sample. It is negative if the source sees the plane from behind."""
    depth = maximum(patch[0][2], 1e-3)
    return dot(patch[0], cross(patch[1], patch[2])) / (depth * depth * depth)


def mip_scale(area: Lanes) -> Lanes:
    """Return the relative size of the mipmap level at which samples are about two pixels apart."""
    return exp2(-clamp(floor(log2(maximum(area, 1e-3)) * 0.5 - 0.5), 0.0, MAX_LEVEL))


def is_usable(patch: Axes, baseline: Vector, inv_depth: Lanes, limits: Vector) -> Lanes:
    """Return whether the source shows the patch from the front, with enough disparity to tell it from infinity.

    `limits` are the source's width and height, and that disparity.
    """
    inverse = 1.0 / maximum(patch[0][2], 1e-3)
    x, y = patch[0][0] * inverse, patch[0][1] * inverse
    shift_x = (baseline[0] - x * baseline[2]) * inv_depth * inverse
    shift_y = (baseline[1] - y * baseline[2]) * inv_depth * inverse
    inside = (x > 0.0) & (x < limits[0]) & (y > 0.0) & (y < limits[1]) & (patch[0][2] > 1e-3)
    parallax = (shift_x * shift_x + shift_y * shift_y > limits[2] * limits[2]) & (inv_depth > 0.0)
    return inside & parallax & (sample_area(patch) > 0.0)


def texel(patch: Axes, across: Lanes, down: Lanes, scale: Lanes, width: Lanes, height: Lanes) -> Lanes:
    """Return the (column, row) of a sample's texel in the stack of mipmaps, and the sample's offset from there."""
    point = plus(patch[0], mix(patch[1], across, patch[2], down))
    inverse = scale / maximum(point[2], 1e-3)
    x = clamp(point[0] * inverse - 0.5, 0.0, width * scale - 1.0)
    y = clamp(point[1] * inverse - 0.5, 0.0, height * scale - 1.0)
    return (floor(x), floor(y) + 2.0 * height * (1.0 - scale)), (x - floor(x), y - floor(y))


def bilinear(square: Lanes, fractions: Lanes) -> Lanes:
    upper = square[0] + (square[1] - square[0]) * fractions[0]
    lower = square[2] + (square[3] - square[2]) * fractions[0]
    return upper + (lower - upper) * fractions[1]


def bilateral_weight(difference: Lanes) -> Lanes:
    """A sample that differs from the center may lie across an edge, on another surface (Yoon and Kweon 2006)."""
    return exp2(absolute(difference) * (-LOG2_E / _BILATERAL_SIGMA))


def add_sample(sums: Vector, weight: Lanes, reference: Lanes, value: Lanes) -> Vector:
    """Add to the weighted sums of a patch's values, of their squares, and of their products with the reference's."""
    weighted = weight * value
    return sums[0] + weighted, sums[1] + weighted * value, sums[2] + weighted * reference


def ncc(reference: Vector, source: Vector, total_weight: Lanes) -> Lanes:
    """Return the normalized cross-correlation of two patches, from their sums."""
    inverse = 1.0 / total_weight
    reference_variance = maximum(reference[1] - reference[0] * reference[0] * inverse, 0.0) * inverse
    source_variance = maximum(source[1] - source[0] * source[0] * inverse, 0.0) * inverse
    covariance = (source[2] - reference[0] * source[0] * inverse) * inverse
    return covariance / sqrt((reference_variance + _NOISE_VARIANCE) * (source_variance + _NOISE_VARIANCE))


def keep_best_two(best: Lanes, second: Lanes, value: Lanes, usable: Lanes) -> tuple[Lanes, Lanes]:
    counted = where(usable, value, 0.0)
    return maximum(best, counted), maximum(second, minimum(best, counted))


def combined_score(best: Lanes, second: Lanes) -> Lanes:
    """Only the best two sources count, since the true surface may be occluded in the others."""
    return second + (best - second) * _BEST_SHARE
