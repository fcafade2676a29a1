"""This is exposure on the GPU. A block holds the four channels of some pixels."""

from typing import Any

import triton.language as tl
from torch import Tensor

from nvs.kernels.formulas.exposure import gain, respond, respond_backward
from nvs.kernels.gpu.runtime.jit import Floats, Unaligned, ceil_div, kernel
from nvs.kernels.gpu.runtime.memory import program_items
from nvs.kernels.splat_layout import EXPOSURE_COEFFS, Rgb

_PIXELS = 512  # of one program


def _inputs(
    image: Unaligned,
    coeffs: Unaligned,
    radii: Unaligned,
    count: int,
    gain_map: Unaligned,
    mapped: int,
    background: Floats,
) -> Any:
    """Return blocks that broadcast to [4, pixels]. The last row is alpha's, and is meaningful only in `places`.

    `mapped` is the number of pixels in the `gain_map`, which is all or none.
    """
    at, channel = program_items(_PIXELS)[None, :], tl.arange(0, 4)[:, None]
    places, is_color = channel * count + at, (at < count) & (channel < 3)
    level = tl.load(background + channel, channel < 3, 0.0)
    alpha, radius = tl.load(image + 3 * count + at, at < count, 0.0), tl.load(radii + at, at < count, 0.0)
    log_gain = tl.load(coeffs + channel, channel < 3, 0.0) + tl.load(gain_map + at, at < mapped, 0.0)
    factor = gain(log_gain, tl.load(coeffs + 3), tl.load(coeffs + 4), radius)
    return places, is_color, level, radius, tl.load(image + places, is_color, 0.0), alpha, factor


@kernel(warps=4)
def _exposure(
    image: Unaligned,
    coeffs: Unaligned,
    radii: Unaligned,
    count: int,
    gain_map: Unaligned,
    mapped: int,
    background: Floats,
    result: Unaligned,
) -> None:
    places, is_color, level, _, color, alpha, factor = _inputs(
        image, coeffs, radii, count, gain_map, mapped, background
    )
    curve = tl.load(coeffs + 5), tl.load(coeffs + 6), tl.load(coeffs + 7)
    tl.store(result + places, respond(color, (1.0 - alpha) * level, alpha, factor, curve), is_color)


@kernel(warps=4)
def _exposure_backward(
    image: Unaligned,
    coeffs: Unaligned,
    radii: Unaligned,
    count: int,
    gain_map: Unaligned,
    mapped: int,
    background: Floats,
    d_result: Unaligned,
    d_image: Unaligned,
    sums: Unaligned,
) -> None:
    places, is_color, level, radius, color, alpha, factor = _inputs(
        image, coeffs, radii, count, gain_map, mapped, background
    )
    curve, grad = (
        (tl.load(coeffs + 5), tl.load(coeffs + 6), tl.load(coeffs + 7)),
        tl.load(d_result + places, is_color, 0.0),
    )
    d_color, d_behind, d_log, d_shoulder, d_curvature = respond_backward(
        color, (1.0 - alpha) * level, factor, curve, grad
    )
    tl.store(d_image + places, d_color, is_color)
    at, channel, own = program_items(_PIXELS), tl.arange(0, 4), sums + EXPOSURE_COEFFS * tl.program_id(0)
    tl.store(d_image + 3 * count + at, tl.sum(grad * curve[2] - d_behind * level, 0), at < count)
    tl.store(d_image + 4 * count + at, tl.sum(d_log, 0), at < mapped)
    tl.store(own + channel, tl.sum(d_log, 1), channel < 3)
    tl.store(own + 3, tl.sum(tl.sum(d_log * radius, 1), 0))
    tl.store(own + 4, tl.sum(tl.sum(d_log * radius * radius, 1), 0))
    tl.store(own + 5, tl.sum(tl.sum(d_shoulder, 1), 0))
    tl.store(own + 6, tl.sum(tl.sum(d_curvature, 1), 0))
    tl.store(own + 7, tl.sum(tl.sum(grad * alpha, 1), 0))


def _maps(radii: Tensor, gain_map: Tensor | None) -> tuple[Tensor, int, Tensor, int]:
    """Without a map, the radii stand in for a pointer that is not read."""
    return (radii, radii.numel(), radii, 0) if gain_map is None else (radii, radii.numel(), gain_map, radii.numel())


def expose(image: Tensor, coeffs: Tensor, radii: Tensor, gain_map: Tensor | None, background: Rgb) -> Tensor:
    result = image.new_empty(3, *radii.shape)
    _exposure(image, coeffs, *_maps(radii, gain_map), background, result, programs=ceil_div(radii.numel(), _PIXELS))
    return result


def expose_backward(
    image: Tensor, coeffs: Tensor, radii: Tensor, gain_map: Tensor | None, background: Rgb, d_result: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the image's gradient, with any map's as a fifth channel, and partial sums of the coefficients'."""
    programs = ceil_div(radii.numel(), _PIXELS)
    d_image, sums = (
        image.new_empty(4 + (gain_map is not None), *radii.shape),
        image.new_empty(programs, EXPOSURE_COEFFS),
    )
    _exposure_backward(image, coeffs, *_maps(radii, gain_map), background, d_result, d_image, sums, programs=programs)
    return d_image, sums
