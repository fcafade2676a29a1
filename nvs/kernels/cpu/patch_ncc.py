"""This is the photo-consistency of patches on the CPU. Each lane is one patch."""

import numpy as np
from torch import Tensor

from nvs.kernels.cpu.runtime.jit import Jobs, Kernel, bind, inline
from nvs.kernels.cpu.runtime.memory import (
    Memory,
    broadcast3,
    load,
    load_bytes,
    load_row,
    scratch,
    scratch_ints,
    store,
    store_row,
)
from nvs.kernels.cpu.runtime.simd import LANES, Vec, any_lane, full, truncated
from nvs.kernels.formulas import patch_ncc as formulas
from nvs.kernels.formulas.patch_ncc import PATCH_SAMPLES, PATCH_SIDE, SOURCE_FIELDS

_JOB = 16 * LANES  # patches
_RADIUS = PATCH_SIDE // 2
_PATCH_FLOATS = PATCH_SAMPLES * LANES

_warp_patch, _sample_area, _mip_scale = bind(formulas.warp_patch), bind(formulas.sample_area), bind(formulas.mip_scale)
_is_usable, _texel, _bilinear = bind(formulas.is_usable), bind(formulas.texel), bind(formulas.bilinear)
_bilateral_weight, _add_sample, _ncc = bind(formulas.bilateral_weight), bind(formulas.add_sample), bind(formulas.ncc)
_keep_best_two, _combined_score = bind(formulas.keep_best_two), bind(formulas.combined_score)


@inline
def _sample_patch(image: Memory, width: int, height: int, patch: Vec, values: Memory) -> None:
    """Write the patch's samples to `values`.

    The texels are fetched in a scalar loop of their own, which is faster than taking the lanes out of a vector.
    """
    scale, at = _mip_scale(_sample_area(patch)), 0
    texels, across, down = scratch_ints(_PATCH_FLOATS), scratch(_PATCH_FLOATS), scratch(_PATCH_FLOATS)
    for y in range(-_RADIUS, _RADIUS + 1):
        for x in range(-_RADIUS, _RADIUS + 1):
            (column, row), fractions = _texel(patch, full(x), full(y), scale, full(width), full(height))
            store(texels, at, truncated(row) * width + truncated(column))
            store(across, at, fractions[0])
            store(down, at, fractions[1])
            at += LANES
    for at in range(0, _PATCH_FLOATS, LANES):
        for lane in range(LANES):
            texels[at + lane] = image[np.uint32(texels[at + lane])]
    for at in range(0, _PATCH_FLOATS, LANES):
        store(values, at, _bilinear(load_bytes(texels, at), (load(across, at), load(down, at))))


@Kernel
def _patch_ncc(
    jobs: Jobs,
    images: Memory,
    indices: Memory,
    sources: Memory,
    pixels: Memory,
    planes: Memory,
    scores: Memory,
    width: int,
    height: int,
    spacing: float,
) -> None:
    count, size, zero, step = len(pixels) // 2, 2 * width * height, full(0.0), full(spacing)
    reference, weights, values = scratch(_PATCH_FLOATS), scratch(_PATCH_FLOATS), scratch(_PATCH_FLOATS)
    for job in jobs:
        for first in range(job * _JOB, min(count, job * _JOB + _JOB), LANES):
            x, y = load_row(pixels, 0, first, count), load_row(pixels, count, first, count)
            own = (x, y, full(1.0)), (step, zero, zero), (zero, step, zero)
            _sample_patch(images[indices[0] * size :], width, height, own, reference)
            # Values are taken relative to the center's, which keeps the sums of squares small.
            center, total, own_sums = load(reference, PATCH_SAMPLES // 2 * LANES), zero, (zero, zero, zero)
            for at in range(0, _PATCH_FLOATS, LANES):
                value = load(reference, at) - center
                weight = _bilateral_weight(value)
                total, own_sums = total + weight, _add_sample(own_sums, weight, value, value)
                store(reference, at, value)
                store(weights, at, weight)
            for row in range(0, len(scores), count):
                plane = (
                    load_row(planes, 3 * row, first, count),
                    load_row(planes, 3 * row + count, first, count),
                    load_row(planes, 3 * row + 2 * count, first, count),
                )
                best, second = zero, zero
                for source in range(len(indices) - 1):
                    at = source * SOURCE_FIELDS
                    columns = broadcast3(sources, at), broadcast3(sources, at + 3), broadcast3(sources, at + 6)
                    baseline = broadcast3(sources, at + 9)
                    patch = _warp_patch(columns, baseline, x, y, plane, step)
                    usable = _is_usable(patch, baseline, plane[0], broadcast3(sources, at + 12))
                    if any_lane(usable):
                        _sample_patch(images[indices[source + 1] * size :], width, height, patch, values)
                        sums = zero, zero, zero
                        for at in range(0, _PATCH_FLOATS, LANES):
                            sums = _add_sample(sums, load(weights, at), load(reference, at), load(values, at) - center)
                        best, second = _keep_best_two(best, second, _ncc(own_sums, sums, total), usable)
                store_row(scores, row, first, count, _combined_score(best, second))


def patch_ncc(
    images: Tensor, indices: Tensor, sources: Tensor, pixels: Tensor, planes: Tensor, spacing: float
) -> Tensor:
    scores = planes.new_empty(len(planes), pixels.shape[1])
    sizes = images.shape[2], images.shape[1] // 2
    _patch_ncc(images, indices, sources, pixels, planes, scores, *sizes, spacing, jobs=-(-pixels.shape[1] // _JOB))
    return scores
