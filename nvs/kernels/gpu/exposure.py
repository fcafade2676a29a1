"""This is exposure on the GPU. A block holds the four channels of some pixels."""

from typing import Any

import triton.language as tl
from torch import Tensor

from nvs.kernels.formulas.exposure import apply_gain, apply_gain_backward, gain
from nvs.kernels.gpu.runtime.jit import Floats, Unaligned, ceil_div, kernel
from nvs.kernels.gpu.runtime.memory import program_items
from nvs.kernels.splat_layout import Rgb

_PIXELS = 512  # of one program


def _inputs(image: Unaligned, coeffs: Unaligned, radii: Unaligned, count: int, background: Floats) -> Any:
    """Return blocks that broadcast to [4, pixels]. The last row is alpha's, and is meaningful only in `places`."""
    at, channel = program_items(_PIXELS)[None, :], tl.arange(0, 4)[:, None]
    places, is_color = channel * count + at, (at < count) & (channel < 3)
    level = tl.load(background + channel, channel < 3, 0.0)
    behind = (1.0 - tl.load(image + 3 * count + at, at < count, 0.0)) * level
    radius = tl.load(radii + at, at < count, 0.0)
    factor = gain(tl.load(coeffs + channel, channel < 3, 0.0), tl.load(coeffs + 3), tl.load(coeffs + 4), radius)
    return places, is_color, level, radius, tl.load(image + places, is_color, 0.0), behind, factor


@kernel(warps=4)
def _exposure(
    image: Unaligned,
    coeffs: Unaligned,
    radii: Unaligned,
    count: int,
    background: Floats,
    result: Unaligned,
) -> None:
    places, is_color, _level, _radius, color, behind, factor = _inputs(image, coeffs, radii, count, background)
    tl.store(result + places, apply_gain(color, behind, factor), is_color)


@kernel(warps=4)
def _exposure_backward(
    image: Unaligned,
    coeffs: Unaligned,
    radii: Unaligned,
    count: int,
    background: Floats,
    d_result: Unaligned,
    d_image: Unaligned,
    sums: Unaligned,
) -> None:
    places, is_color, level, radius, color, behind, factor = _inputs(image, coeffs, radii, count, background)
    d_color, d_behind, d_log = apply_gain_backward(color, behind, factor, tl.load(d_result + places, is_color, 0.0))
    tl.store(d_image + places, d_color, is_color)
    at, channel, own = program_items(_PIXELS), tl.arange(0, 4), sums + 5 * tl.program_id(0)
    tl.store(d_image + 3 * count + at, -tl.sum(d_behind * level, 0), at < count)
    tl.store(own + channel, tl.sum(d_log, 1), channel < 3)
    tl.store(own + 3, tl.sum(tl.sum(d_log * radius, 1), 0))
    tl.store(own + 4, tl.sum(tl.sum(d_log * radius * radius, 1), 0))


def expose(image: Tensor, coeffs: Tensor, radii: Tensor, background: Rgb) -> Tensor:
    result, count = image.new_empty(3, *radii.shape), radii.numel()
    _exposure(image, coeffs, radii, count, background, result, programs=ceil_div(count, _PIXELS))
    return result


def expose_backward(
    image: Tensor, coeffs: Tensor, radii: Tensor, background: Rgb, d_result: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the image's gradient, and partial sums [parts, 5 or more] of the parameters' gradient."""
    programs = ceil_div(radii.numel(), _PIXELS)
    d_image, sums = image.new_empty(image.shape), image.new_empty(programs, 5)
    _exposure_backward(image, coeffs, radii, radii.numel(), background, d_result, d_image, sums, programs=programs)
    return d_image, sums
