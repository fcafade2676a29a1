"""This is ray marching on the CPU. One pass counts the samples and a second writes them; both skip empty space."""

import numpy as np
import torch
from torch import Tensor

from nvs.kernels.cpu.runtime import buffers
from nvs.kernels.cpu.runtime.jit import Jobs, Kernel
from nvs.kernels.cpu.runtime.memory import Memory

_JOB = 256  # rays


@Kernel
def _march(
    jobs: Jobs,
    clearance: Memory,
    side: int,
    origins: Memory,
    strides: Memory,
    steps: Memory,
    spans: Memory,
    starts: Memory,
    rays: Memory,
    numbers: Memory,
) -> None:
    """Without `numbers`, counts go to `starts`, and `spans` [rays, 2] narrow to where the samples are."""
    count, writing = len(steps), len(numbers) > 0
    for job in jobs:
        for ray in range(job * _JOB, min(job * _JOB + _JOB, count)):
            x0, y0, z0 = origins[ray], origins[count + ray], origins[2 * count + ray]
            dx, dy, dz = strides[ray], strides[count + ray], strides[2 * count + ray]
            steps_per_cell = np.float32(0.999) / max(np.float32(1e-3), abs(dx), abs(dy), abs(dz))
            step, end = (spans[2 * ray], spans[2 * ray + 1]) if writing else (0, steps[ray])
            found = first = last = 0
            while step < end:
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


def march(clearance: Tensor, origins: Tensor, strides: Tensor, steps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    starts, jobs = steps.new_zeros(len(steps) + 1), -(-len(steps) // _JOB)
    common = clearance, len(clearance), origins, strides, steps, steps.new_empty(len(steps), 2), starts
    _march(*common, np.empty(0, np.int64), np.empty(0, np.float32), jobs=jobs)
    total = int(starts.cumsum_(0)[-1])
    rays, numbers = buffers.empty(total, dtype=torch.int64), buffers.empty(total)
    if total:
        _march(*common, rays, numbers, jobs=jobs)
    return starts, rays, numbers
