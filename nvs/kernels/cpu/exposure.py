"""Exposure on the CPU: one pass over the picture each way."""

import numpy as np
from torch import Tensor

from nvs.kernels.cpu.runtime import buffers
from nvs.kernels.cpu.runtime.jit import Jobs, Kernel, bind, inline
from nvs.kernels.cpu.runtime.memory import Memory, broadcast, load_row, store, store_row
from nvs.kernels.cpu.runtime.simd import LANES, Vec, full, lane_sums
from nvs.kernels.formulas import exposure

_JOB = 1 << 14  # pixels

_gain, _expose, _expose_slopes = bind(exposure.gain), bind(exposure.exposed), bind(exposure.expose_slopes)


@inline
def _channel(inputs: Memory, channel: int, at: int) -> tuple[Vec, Vec, Vec]:
    """The colour, the background's part of it, and the factor."""
    planes, look, radii, background = inputs
    count = len(radii)
    behind = (1.0 - load_row(planes, 3 * count, at, count)) * broadcast(background, channel)
    factor = _gain(broadcast(look, channel), broadcast(look, 3), broadcast(look, 4), load_row(radii, 0, at, count))
    return load_row(planes, channel * count, at, count), behind, factor


@Kernel
def _forward(jobs: Jobs, planes: Memory, look: Memory, radii: Memory, background: Memory, result: Memory) -> None:
    count = len(radii)
    for job in jobs:
        for at in range(job * _JOB, min(job * _JOB + _JOB, count), LANES):
            for channel in range(3):
                color, behind, factor = _channel((planes, look, radii, background), channel, at)
                store_row(result, channel * count, at, count, _expose(color, behind, factor))


@inline
def _channel_backward(inputs: Memory, channel: int, at: int, d_result: Memory, d_planes: Memory) -> tuple[Vec, Vec]:
    """Write the colour's gradient. Returns the channel's part of alpha's, and the log gain's."""
    count = len(inputs[2])
    color, behind, factor = _channel(inputs, channel, at)
    slopes = _expose_slopes(color, behind, factor, load_row(d_result, channel * count, at, count))
    store_row(d_planes, channel * count, at, count, slopes[0])
    return slopes[1] * (0.0 - broadcast(inputs[3], channel)), slopes[2]


@Kernel
def _backward(
    jobs: Jobs,
    planes: Memory,
    look: Memory,
    radii: Memory,
    background: Memory,
    d_result: Memory,
    d_planes: Memory,
    sums: Memory,
) -> None:
    count, inputs = len(radii), (planes, look, radii, background)
    for job in jobs:
        d_red = d_green = d_blue = d_first = d_second = full(0)
        for at in range(job * _JOB, min(job * _JOB + _JOB, count), LANES):
            red = _channel_backward(inputs, 0, at, d_result, d_planes)
            green = _channel_backward(inputs, 1, at, d_result, d_planes)
            blue = _channel_backward(inputs, 2, at, d_result, d_planes)
            store_row(d_planes, 3 * count, at, count, red[0] + green[0] + blue[0])
            radius = load_row(radii, 0, at, count)
            d_red, d_green, d_blue = d_red + red[1], d_green + green[1], d_blue + blue[1]
            by_first = (red[1] + green[1] + blue[1]) * radius
            d_first, d_second = d_first + by_first, d_second + by_first * radius
        store(sums, job * LANES, lane_sums((d_red, d_green, d_blue, d_first, d_second)))


def expose(planes: Tensor, look: Tensor, radii: Tensor, background: tuple[float, ...]) -> Tensor:
    result = buffers.empty(3, *radii.shape)
    _forward(planes, look, radii, np.array(background, np.float32), result, jobs=-(-radii.numel() // _JOB))
    return result


def expose_backward(
    planes: Tensor, look: Tensor, radii: Tensor, background: tuple[float, ...], d_result: Tensor
) -> tuple[Tensor, Tensor]:
    """The planes' gradient, and the look's in parts: [parts, 5 or more]."""
    jobs = -(-radii.numel() // _JOB)
    d_planes, sums = buffers.empty(*planes.shape), buffers.empty(jobs, LANES)
    _backward(planes, look, radii, np.array(background, np.float32), d_result, d_planes, sums, jobs=jobs)
    return d_planes, sums
