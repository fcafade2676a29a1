"""This is exposure on the CPU, with one pass over the image each way."""

import numpy as np
from torch import Tensor

from nvs.kernels.cpu.runtime import buffers
from nvs.kernels.cpu.runtime.jit import Jobs, Kernel, bind, inline
from nvs.kernels.cpu.runtime.memory import Memory, broadcast, broadcast3, load_row, store, store_row
from nvs.kernels.cpu.runtime.simd import LANES, Vec, full, lane_sums
from nvs.kernels.formulas import exposure
from nvs.kernels.splat_layout import Rgb

_JOB = 1 << 14  # pixels

_gain, _respond, _respond_backward = bind(exposure.gain), bind(exposure.respond), bind(exposure.respond_backward)


@inline
def _pixels(image: Memory, radii: Memory, gain_map: Memory, at: int) -> tuple[Vec, Vec, Vec]:
    """Return what the channels share: alpha, the squared radius, and the map's log gain. An empty map gives 0."""
    count = len(radii)
    mapped = load_row(gain_map, 0, at, count) if len(gain_map) else full(0)
    return load_row(image, 3 * count, at, count), load_row(radii, 0, at, count), mapped


@inline
def _channel(coeffs: Memory, background: Memory, pixels: tuple[Vec, Vec, Vec], channel: int) -> tuple[Vec, Vec]:
    """Return the background's part of the colour, and the gain."""
    alpha, radius, mapped = pixels
    factor = _gain(broadcast(coeffs, channel) + mapped, broadcast(coeffs, 3), broadcast(coeffs, 4), radius)
    return (1.0 - alpha) * broadcast(background, channel), factor


@Kernel
def _forward(
    jobs: Jobs, image: Memory, coeffs: Memory, radii: Memory, gain_map: Memory, background: Memory, result: Memory
) -> None:
    count, curve = len(radii), broadcast3(coeffs, 5)
    for job in jobs:
        for at in range(job * _JOB, min(job * _JOB + _JOB, count), LANES):
            pixels = _pixels(image, radii, gain_map, at)
            for channel in range(3):
                color = load_row(image, channel * count, at, count)
                behind, factor = _channel(coeffs, background, pixels, channel)
                store_row(result, channel * count, at, count, _respond(color, behind, pixels[0], factor, curve))


@Kernel
def _backward(
    jobs: Jobs,
    image: Memory,
    coeffs: Memory,
    radii: Memory,
    gain_map: Memory,
    background: Memory,
    d_result: Memory,
    d_image: Memory,
    sums: Memory,
) -> None:
    count, curve = len(radii), broadcast3(coeffs, 5)
    for job in jobs:
        d_red = d_green = d_blue = d_k1 = d_k2 = d_shoulder = d_curvature = d_black = full(0)
        for at in range(job * _JOB, min(job * _JOB + _JOB, count), LANES):
            pixels = _pixels(image, radii, gain_map, at)
            d_alpha = d_map = full(0)
            for channel in range(3):
                color, grad = (
                    load_row(image, channel * count, at, count),
                    load_row(d_result, channel * count, at, count),
                )
                behind, factor = _channel(coeffs, background, pixels, channel)
                grads = _respond_backward(color, behind, factor, curve, grad)
                store_row(d_image, channel * count, at, count, grads[0])
                d_alpha, d_map = d_alpha + grad * curve[2] - grads[1] * broadcast(background, channel), d_map + grads[2]
                d_red, d_green, d_blue = d_green, d_blue, d_red + grads[2]  # Three turns bring each back to its place.
                d_shoulder, d_curvature = d_shoulder + grads[3], d_curvature + grads[4]
                d_black = d_black + grad * pixels[0]
            store_row(d_image, 3 * count, at, count, d_alpha)
            if len(gain_map):
                store_row(d_image, 4 * count, at, count, d_map)
            d_k1, d_k2 = d_k1 + d_map * pixels[1], d_k2 + d_map * pixels[1] * pixels[1]
        store(sums, job * LANES, lane_sums((d_red, d_green, d_blue, d_k1, d_k2, d_shoulder, d_curvature, d_black)))


def _inputs(image: Tensor, coeffs: Tensor, radii: Tensor, gain_map: Tensor | None, background: Rgb) -> list[Memory]:
    return [image, coeffs, radii, radii[:0] if gain_map is None else gain_map, np.array(background, np.float32)]


def expose(image: Tensor, coeffs: Tensor, radii: Tensor, gain_map: Tensor | None, background: Rgb) -> Tensor:
    result = buffers.empty(3, *radii.shape)
    _forward(*_inputs(image, coeffs, radii, gain_map, background), result, jobs=-(-radii.numel() // _JOB))
    return result


def expose_backward(
    image: Tensor, coeffs: Tensor, radii: Tensor, gain_map: Tensor | None, background: Rgb, d_result: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the image's gradient, with any map's as a fifth channel, and partial sums of the coefficients'."""
    jobs = -(-radii.numel() // _JOB)
    d_image, sums = buffers.empty(4 + (gain_map is not None), *radii.shape), buffers.empty(jobs, LANES)
    _backward(*_inputs(image, coeffs, radii, gain_map, background), d_result, d_image, sums, jobs=jobs)
    return d_image, sums
