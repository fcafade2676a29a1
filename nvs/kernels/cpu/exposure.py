"""This is exposure on the CPU, with one pass over the image each way."""

import numpy as np
from torch import Tensor

from nvs.kernels.cpu.runtime import buffers
from nvs.kernels.cpu.runtime.jit import Jobs, Kernel, bind, inline
from nvs.kernels.cpu.runtime.memory import Memory, broadcast, load_row, store, store_row
from nvs.kernels.cpu.runtime.simd import LANES, Vec, full, lane_sums
from nvs.kernels.formulas import exposure
from nvs.kernels.splat_layout import Rgb

_JOB = 1 << 14  # pixels

_gain, _apply_gain, _apply_gain_backward = (
    bind(exposure.gain),
    bind(exposure.apply_gain),
    bind(exposure.apply_gain_backward),
)


@inline
def _channel(inputs: Memory, channel: int, at: int) -> tuple[Vec, Vec, Vec]:
    """Return the colour, the background's part of it, and the gain."""
    image, coeffs, radii, background = inputs
    count = len(radii)
    behind = (1.0 - load_row(image, 3 * count, at, count)) * broadcast(background, channel)
    factor = _gain(
        broadcast(coeffs, channel), broadcast(coeffs, 3), broadcast(coeffs, 4), load_row(radii, 0, at, count)
    )
    return load_row(image, channel * count, at, count), behind, factor


@Kernel
def _forward(jobs: Jobs, image: Memory, coeffs: Memory, radii: Memory, background: Memory, result: Memory) -> None:
    count = len(radii)
    for job in jobs:
        for at in range(job * _JOB, min(job * _JOB + _JOB, count), LANES):
            for channel in range(3):
                color, behind, factor = _channel((image, coeffs, radii, background), channel, at)
                store_row(result, channel * count, at, count, _apply_gain(color, behind, factor))


@inline
def _channel_backward(inputs: Memory, channel: int, at: int, d_result: Memory, d_image: Memory) -> tuple[Vec, Vec]:
    """Write the colour's gradient. Returns the channel's part of alpha's, and the log gain's."""
    count = len(inputs[2])
    color, behind, factor = _channel(inputs, channel, at)
    grads = _apply_gain_backward(color, behind, factor, load_row(d_result, channel * count, at, count))
    store_row(d_image, channel * count, at, count, grads[0])
    return grads[1] * (0.0 - broadcast(inputs[3], channel)), grads[2]


@Kernel
def _backward(
    jobs: Jobs,
    image: Memory,
    coeffs: Memory,
    radii: Memory,
    background: Memory,
    d_result: Memory,
    d_image: Memory,
    sums: Memory,
) -> None:
    count, inputs = len(radii), (image, coeffs, radii, background)
    for job in jobs:
        d_red = d_green = d_blue = d_k1 = d_k2 = full(0)
        for at in range(job * _JOB, min(job * _JOB + _JOB, count), LANES):
            red = _channel_backward(inputs, 0, at, d_result, d_image)
            green = _channel_backward(inputs, 1, at, d_result, d_image)
            blue = _channel_backward(inputs, 2, at, d_result, d_image)
            store_row(d_image, 3 * count, at, count, red[0] + green[0] + blue[0])
            radius = load_row(radii, 0, at, count)
            d_red, d_green, d_blue = d_red + red[1], d_green + green[1], d_blue + blue[1]
            by_first = (red[1] + green[1] + blue[1]) * radius
            d_k1, d_k2 = d_k1 + by_first, d_k2 + by_first * radius
        store(sums, job * LANES, lane_sums((d_red, d_green, d_blue, d_k1, d_k2)))


def expose(image: Tensor, coeffs: Tensor, radii: Tensor, background: Rgb) -> Tensor:
    result = buffers.empty(3, *radii.shape)
    _forward(image, coeffs, radii, np.array(background, np.float32), result, jobs=-(-radii.numel() // _JOB))
    return result


def expose_backward(
    image: Tensor, coeffs: Tensor, radii: Tensor, background: Rgb, d_result: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the image's gradient, and partial sums [parts, 5 or more] of the parameters' gradient."""
    jobs = -(-radii.numel() // _JOB)
    d_image, sums = buffers.empty(*image.shape), buffers.empty(jobs, LANES)
    _backward(image, coeffs, radii, np.array(background, np.float32), d_result, d_image, sums, jobs=jobs)
    return d_image, sums
