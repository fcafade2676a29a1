"""This is the photo-consistency of patches on the GPU. A program takes a few patches, with all of their samples."""

import triton.language as tl
from torch import Tensor

from nvs.kernels.formulas.operations import Lanes
from nvs.kernels.formulas.patch_ncc import (
    PATCH_SAMPLES,
    PATCH_SIDE,
    SOURCE_FIELDS,
    add_sample,
    bilateral_weight,
    bilinear,
    combined_score,
    is_usable,
    keep_best_two,
    mip_scale,
    ncc,
    sample_area,
    texel,
    warp_patch,
)
from nvs.kernels.formulas.vectors import Axes, Vector
from nvs.kernels.gpu.runtime.jit import Pointer, Unaligned, ceil_div, kernel
from nvs.kernels.gpu.runtime.memory import load3, program_items

_PATCHES = 16  # in a program
_PADDED_SAMPLES = 32


def _sample_patch(image: Pointer, width: int, height: int, patch: Axes, sample: Lanes) -> Lanes:
    """Return the values [patches, samples] for a `patch` of [patches, 1] and `sample` numbers [1, samples]."""
    across = (sample % PATCH_SIDE - PATCH_SIDE // 2).to(tl.float32)
    down = (sample // PATCH_SIDE - PATCH_SIDE // 2).to(tl.float32)
    scale = mip_scale(sample_area(patch))
    first, fractions = texel(patch, across, down, scale, tl.cast(width, tl.float32), tl.cast(height, tl.float32))
    packed = tl.load(image + first[1].to(tl.int32) * width + first[0].to(tl.int32))
    square = (
        (packed & 255).to(tl.float32),
        (packed >> 8 & 255).to(tl.float32),
        (packed >> 16 & 255).to(tl.float32),
        (packed >> 24 & 255).to(tl.float32),
    )
    return bilinear(square, fractions)


def _patch_sums(weights: Lanes, reference: Lanes, values: Lanes) -> Vector:
    terms = add_sample((0.0, 0.0, 0.0), weights, reference, values)
    return tl.sum(terms[0], 1, True), tl.sum(terms[1], 1, True), tl.sum(terms[2], 1, True)


def _vector(at: Pointer) -> Vector:
    return tl.load(at), tl.load(at + 1), tl.load(at + 2)


@kernel(warps=4)
def _patch_ncc(
    images: Unaligned,
    indices: Unaligned,
    sources: Unaligned,
    pixels: Unaligned,
    planes: Unaligned,
    scores: Unaligned,
    count: int,
    hypotheses: int,
    source_count: int,
    width: int,
    height: int,
    spacing: float,
) -> None:
    item, sample = program_items(_PATCHES)[:, None], tl.arange(0, _PADDED_SAMPLES)[None, :]
    present, size = item < count, 2 * width * height
    x, y = tl.load(pixels + item, present, 0.0), tl.load(pixels + count + item, present, 0.0)
    zero = tl.zeros_like(x)
    own = (x, y, zero + 1.0), (zero + spacing, zero, zero), (zero, zero + spacing, zero)
    reference = _sample_patch(images + tl.load(indices) * size, width, height, own, sample)
    center = tl.sum(tl.where(sample == PATCH_SAMPLES // 2, reference, 0.0), 1, True)
    reference -= center
    weights = tl.where(sample < PATCH_SAMPLES, bilateral_weight(reference), 0.0)
    total, own_sums = tl.sum(weights, 1, True), _patch_sums(weights, reference, reference)
    for hypothesis in range(hypotheses):
        plane = load3(planes + 3 * hypothesis * count + item, count, present)
        best, second = zero, zero
        for source in range(source_count):
            at = sources + source * SOURCE_FIELDS
            baseline = _vector(at + 9)
            patch = warp_patch((_vector(at), _vector(at + 3), _vector(at + 6)), baseline, x, y, plane, spacing)
            usable = is_usable(patch, baseline, plane[0], _vector(at + 12))
            values = _sample_patch(images + tl.load(indices + source + 1) * size, width, height, patch, sample)
            sums = _patch_sums(weights, reference, values - center)
            best, second = keep_best_two(best, second, ncc(own_sums, sums, total), usable)
        tl.store(scores + hypothesis * count + item, combined_score(best, second), present)


def patch_ncc(
    images: Tensor, indices: Tensor, sources: Tensor, pixels: Tensor, planes: Tensor, spacing: float
) -> Tensor:
    hypotheses, _, count = planes.shape
    scores, sizes = planes.new_empty(hypotheses, count), (len(sources), images.shape[2], images.shape[1] // 2)
    inputs = images, indices, sources, pixels, planes
    _patch_ncc(*inputs, scores, count, hypotheses, *sizes, spacing, programs=ceil_div(count, _PATCHES))
    return scores
