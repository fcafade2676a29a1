"""These kernels make a field's training rays on the CPU, 16 at a time, and the functions here read them."""

import numpy as np
import torch
from torch import Tensor

from nvs.kernels.cpu.runtime import buffers
from nvs.kernels.cpu.runtime.jit import Jobs, Kernel, bind, inline
from nvs.kernels.cpu.runtime.memory import Memory, gather, load, store_row
from nvs.kernels.cpu.runtime.simd import LANES, Vec, minimum, truncated
from nvs.kernels.field_layout import BLUR, COORDS, PIXEL, PIXEL_ANGLE, RAY, VIEW
from nvs.kernels.formulas import rays as formulas
from nvs.kernels.formulas.operations import Lanes

LANE_NUMBERS = np.arange(LANES, dtype=np.float32)
_JOB = 4096  # rays

_along_pixel = bind(formulas.along_pixel)


@inline
def numbers_from(first: int, count: int) -> Vec:
    """Return the 16 integers from `first` on, but none beyond `count` - 1."""
    return truncated(minimum(load(LANE_NUMBERS, 0), count - 1 - first)) + first


@inline
def gather_rays(rays: Memory, numbers: Vec) -> Lanes:
    count = len(rays) // RAY
    origin = gather(rays, numbers), gather(rays, numbers + count), gather(rays, numbers + 2 * count)
    at = numbers + 3 * count
    return (
        origin,
        (gather(rays, at), gather(rays, at + count), gather(rays, at + 2 * count)),
        gather(rays, at + 3 * count),
    )


@Kernel
def _cast(
    jobs: Jobs, pixels: Memory, poses: Memory, box: Memory, schedule: Memory, rays: Memory, views: Memory
) -> None:
    count = len(views)
    for job in jobs:
        for first in range(job * _JOB, min(job * _JOB + _JOB, count), LANES):
            pixel = numbers_from(first, count) * PIXEL
            view, x, y = (
                gather(pixels, pixel + VIEW),
                gather(pixels, pixel + COORDS),
                gather(pixels, pixel + (COORDS + 1)),
            )
            for axis in range(3):
                at = truncated(view) * 16 + 4 * axis
                row = gather(poses, at), gather(poses, at + 1), gather(poses, at + 2)
                store_row(rays, axis * count, first, count, (gather(poses, at + 3) - box[axis]) / box[3])
                store_row(rays, (3 + axis) * count, first, count, _along_pixel(row, x, y))
            store_row(rays, 6 * count, first, count, gather(pixels, pixel + PIXEL_ANGLE) * schedule[BLUR])
            for ray in range(first, min(first + LANES, count)):
                views[ray] = pixels[ray * PIXEL + VIEW]


def cast_rays(pixels: Tensor, poses: Tensor, box: Tensor, schedule: Tensor) -> tuple[Tensor, Tensor]:
    results = buffers.empty(RAY, len(pixels)), buffers.empty(len(pixels), dtype=torch.int64)
    _cast(pixels, poses, box, schedule, *results, jobs=-(-len(pixels) // _JOB))
    return results
