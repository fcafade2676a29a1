"""This is ray marching on the CPU. One pass counts the samples and a second writes them; both skip empty space."""

import numpy as np
import torch
from torch import Tensor

from nvs.kernels.cpu.runtime import buffers
from nvs.kernels.cpu.runtime.jit import Jobs, Kernel, inline
from nvs.kernels.cpu.runtime.memory import Memory, gather, load_row, scratch_ints, store
from nvs.kernels.cpu.runtime.simd import LANES, absolute, any_lane, floor, full, maximum, minimum, truncated, where
from nvs.kernels.field_layout import MAX_MARCHING_STEPS

_JOB = 16 * LANES  # rays


@inline
def _approach(
    clearance: Memory, side: int, origins: Memory, strides: Memory, steps: Memory, ray: int, firsts: Memory
) -> None:
    """Write the first step in an occupied cell, or one past the end, for the 16 rays from `ray` on.

    Each leap waits for the load before it, so the long way through empty space is taken by many rays at once.
    """
    count = len(steps)
    x0, dx = load_row(origins, 0, ray, count), load_row(strides, 0, ray, count)
    y0, dy = load_row(origins, count, ray, count), load_row(strides, count, ray, count)
    z0, dz = load_row(origins, 2 * count, ray, count), load_row(strides, 2 * count, ray, count)
    steps_per_cell = 0.999 / maximum(maximum(maximum(absolute(dx), absolute(dy)), absolute(dz)), 1e-3)
    step, leap, end = full(0), full(1), minimum(load_row(steps, 0, ray, count), MAX_MARCHING_STEPS)
    while any_lane(leap > 0.0):
        x, y, z = x0 + dx * step, y0 + dy * step, z0 + dz * step
        inside = (x >= 0.0) & (x < side) & (y >= 0.0) & (y < side) & (z >= 0.0) & (z < side)
        x, y, z = where(inside, x, 0.0), where(inside, y, 0.0), where(inside, z, 0.0)
        clear = where(inside, gather(clearance, (truncated(z) * side + truncated(y)) * side + truncated(x)), 1.0)
        leap = where((step < end) & (clear > 0.0), floor((clear - 1.0) * steps_per_cell) + 1.0, 0.0)
        step += leap
    store(firsts, 0, step)


@Kernel
def _march(
    jobs: Jobs,
    clearance: Memory,
    side: int,
    origins: Memory,
    strides: Memory,
    steps: Memory,
    limit: int,
    spans: Memory,
    starts: Memory,
    rays: Memory,
    numbers: Memory,
) -> None:
    """Without `numbers`, counts go to `starts`, and `spans` [rays, 2] narrow to where the samples are."""
    count, writing, firsts = len(steps), len(numbers) > 0, scratch_ints(LANES)
    for job in jobs:
        for ray in range(job * _JOB, min(job * _JOB + _JOB, count)):
            if not writing and ray % LANES == 0:
                _approach(clearance, side, origins, strides, steps, ray, firsts)
            x0, y0, z0 = origins[ray], origins[count + ray], origins[2 * count + ray]
            dx, dy, dz = strides[ray], strides[count + ray], strides[2 * count + ray]
            steps_per_cell = np.float32(0.999) / max(np.float32(1e-3), abs(dx), abs(dy), abs(dz))
            step, end = (spans[2 * ray], spans[2 * ray + 1]) if writing else (firsts[ray % LANES], steps[ray])
            found = first = last = 0
            while step < end and found < limit:
                x, y, z = x0 + dx * np.float32(step), y0 + dy * np.float32(step), z0 + dz * np.float32(step)
                if 0 <= x < side and 0 <= y < side and 0 <= z < side:
                    clear = clearance[np.uint64((int(z) * side + int(y)) * side + int(x))]
                    if clear > 1:
                        step += int(np.float32(clear - 1) * steps_per_cell)
                    elif clear == 0:
                        if writing:
                            rays[starts[ray] + found], numbers[starts[ray] + found] = ray, step
                        first, last, found = first if found else step, step + 1, found + 1
                step += 1
            if not writing:
                spans[2 * ray], spans[2 * ray + 1], starts[ray + 1] = first, last, found


def march(
    clearance: Tensor, origins: Tensor, strides: Tensor, steps: Tensor, limit: int
) -> tuple[Tensor, Tensor, Tensor]:
    starts, jobs = steps.new_zeros(len(steps) + 1), -(-len(steps) // _JOB)
    common = clearance, len(clearance), origins, strides, steps, limit, steps.new_empty(len(steps), 2), starts
    _march(*common, np.empty(0, np.int64), np.empty(0, np.float32), jobs=jobs)
    total = int(starts.cumsum_(0)[-1])
    rays, numbers = buffers.empty(total, dtype=torch.int64), buffers.empty(total)
    if total:
        _march(*common, rays, numbers, jobs=jobs)
    return starts, rays, numbers
