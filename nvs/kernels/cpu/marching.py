"""This is ray marching on the CPU. One pass counts the samples and a second writes them; both skip empty space.

Each leap waits for the load before it, so 16 rays march together.
"""

import numpy as np
import torch
from torch import Tensor

from nvs.kernels.cpu.runtime import buffers
from nvs.kernels.cpu.runtime.jit import Jobs, Kernel, inline
from nvs.kernels.cpu.runtime.memory import Memory, gather, load_row, scratch_ints, store, store_row
from nvs.kernels.cpu.runtime.simd import LANES, Vec, absolute, any_lane, floor, full, maximum, minimum, truncated, where
from nvs.kernels.field_layout import MAX_MARCHING_STEPS
from nvs.kernels.formulas.vectors import Vector

_JOB = 16 * LANES  # rays
_MARGIN = 1e-3  # in cells: a leap stops this short of a wall, which rounding then cannot cross


@inline
def _steps_to_wall(place: Vec, stride: Vec, clear: Vec) -> Vec:
    """Return how many steps along one axis stay within the place's own cell and the `clear` - 1 after it."""
    within = place - floor(place)
    return (where(stride > 0.0, -within, within - 1.0) + (clear - _MARGIN)) * (1.0 / maximum(absolute(stride), 1e-6))


@inline
def leap(clearance: Memory, side: int, origin: Vector, stride: Vector, step: Vec) -> tuple[Vec, Vec]:
    """Return 1 where the `step` lies in an occupied cell, and 0 elsewhere; and the next step that may lie in one."""
    x, y, z = origin[0] + stride[0] * step, origin[1] + stride[1] * step, origin[2] + stride[2] * step
    inside = (x >= 0.0) & (x < side) & (y >= 0.0) & (y < side) & (z >= 0.0) & (z < side)
    column, row = truncated(where(inside, x, 0.0)), truncated(where(inside, y, 0.0))
    clear = where(inside, gather(clearance, (truncated(where(inside, z, 0.0)) * side + row) * side + column), 1.0)
    skipped = minimum(_steps_to_wall(x, stride[0], clear), _steps_to_wall(y, stride[1], clear))
    skipped = minimum(skipped, _steps_to_wall(z, stride[2], clear))
    return where(clear > 0.0, 0.0, 1.0), step + floor(maximum(skipped, 0.0)) + 1.0


@inline
def _load_vectors(vectors: Memory, ray: int, count: int) -> Vector:
    return (
        load_row(vectors, 0, ray, count),
        load_row(vectors, count, ray, count),
        load_row(vectors, 2 * count, ray, count),
    )


@Kernel
def _march(
    jobs: Jobs,
    clearance: Memory,
    side: int,
    origins: Memory,
    strides: Memory,
    spans: Memory,
    limit: int,
    starts: Memory,
    rays: Memory,
    numbers: Memory,
) -> None:
    """`spans` [2, rays] are the first step and the end. Without `numbers`, they narrow, and counts go to `starts`."""
    count, writing = len(starts) - 1, len(numbers) > 0
    hit_steps, places = scratch_ints(LANES), scratch_ints(LANES)
    for job in jobs:
        for ray in range(job * _JOB, min(job * _JOB + _JOB, count), LANES):
            origin, stride = _load_vectors(origins, ray, count), _load_vectors(strides, ray, count)
            step, end = load_row(spans, 0, ray, count), load_row(spans, count, ray, count)
            found, first, last = full(0), end, full(0)
            while any_lane((step < end) & (found < limit)):
                hit, following = leap(clearance, side, origin, stride, step)
                taken = (hit > 0.0) & (step < end) & (found < limit)
                if writing and any_lane(taken):
                    store(hit_steps, 0, where(taken, step, -1.0))
                    store(places, 0, found)
                    for lane in range(LANES):
                        if hit_steps[lane] >= 0:
                            at = starts[ray + lane] + places[lane]
                            rays[at], numbers[at] = ray + lane, hit_steps[lane]
                first, last = where(taken, minimum(first, step), first), where(taken, following, last)
                found, step = where(taken, found + 1.0, found), following
            if not writing:
                store_row(spans, 0, ray, count, first)
                store_row(spans, count, ray, count, last)
                store_row(starts, 1, ray, count, found)


def march(
    clearance: Tensor, origins: Tensor, strides: Tensor, steps: Tensor, limit: int
) -> tuple[Tensor, Tensor, Tensor]:
    starts, jobs = steps.new_zeros(len(steps) + 1), -(-len(steps) // _JOB)
    spans = torch.stack([torch.zeros_like(steps), steps.clamp(max=MAX_MARCHING_STEPS)]).float()
    common = clearance, len(clearance), origins, strides, spans, limit, starts
    _march(*common, np.empty(0, np.int64), np.empty(0, np.float32), jobs=jobs)
    total = int(starts.cumsum_(0)[-1])
    rays, numbers = buffers.empty(total, dtype=torch.int64), buffers.empty(total)
    if total:
        _march(*common, rays, numbers, jobs=jobs)
    return starts, rays, numbers
