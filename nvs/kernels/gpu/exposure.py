"""Exposure on the GPU. A block holds the four planes of some pixels."""

from typing import Any

import triton.language as tl
from torch import Tensor

from nvs.kernels.formulas.exposure import expose_slopes, exposed, gain
from nvs.kernels.gpu.runtime.jit import Unaligned, kernel, pieces
from nvs.kernels.gpu.runtime.memory import own_items

_PIXELS = 512  # of one program


def _inputs(
    planes: Unaligned, look: Unaligned, radii: Unaligned, count: int, red: float, green: float, blue: float
) -> Any:
    """Blocks [4, pixels] or fit to broadcast to that. The last row is alpha's, and means nothing but in `places`."""
    at, channel = own_items(_PIXELS)[None, :], tl.arange(0, 4)[:, None]
    places, is_colour = channel * count + at, (at < count) & (channel < 3)
    level = tl.where(channel == 0, red, tl.where(channel == 1, green, blue))
    behind = (1.0 - tl.load(planes + 3 * count + at, at < count, 0.0)) * level
    radius = tl.load(radii + at, at < count, 0.0)
    factor = gain(tl.load(look + channel, channel < 3, 0.0), tl.load(look + 3), tl.load(look + 4), radius)
    return places, is_colour, level, radius, tl.load(planes + places, is_colour, 0.0), behind, factor


@kernel(warps=4)
def _exposure(
    planes: Unaligned,
    look: Unaligned,
    radii: Unaligned,
    count: int,
    red: float,
    green: float,
    blue: float,
    result: Unaligned,
) -> None:
    places, is_colour, _level, _radius, color, behind, factor = _inputs(planes, look, radii, count, red, green, blue)
    tl.store(result + places, exposed(color, behind, factor), is_colour)


@kernel(warps=4)
def _exposure_backward(
    planes: Unaligned,
    look: Unaligned,
    radii: Unaligned,
    count: int,
    red: float,
    green: float,
    blue: float,
    d_result: Unaligned,
    d_planes: Unaligned,
    sums: Unaligned,
) -> None:
    places, is_colour, level, radius, color, behind, factor = _inputs(planes, look, radii, count, red, green, blue)
    d_colour, d_behind, d_log = expose_slopes(color, behind, factor, tl.load(d_result + places, is_colour, 0.0))
    tl.store(d_planes + places, d_colour, is_colour)
    at, channel, own = own_items(_PIXELS), tl.arange(0, 4), sums + 5 * tl.program_id(0)
    tl.store(d_planes + 3 * count + at, -tl.sum(d_behind * level, 0), at < count)
    tl.store(own + channel, tl.sum(d_log, 1), channel < 3)
    tl.store(own + 3, tl.sum(tl.sum(d_log * radius, 1), 0))
    tl.store(own + 4, tl.sum(tl.sum(d_log * radius * radius, 1), 0))


def expose(planes: Tensor, look: Tensor, radii: Tensor, background: tuple[float, ...]) -> Tensor:
    result, count = planes.new_empty(3, *radii.shape), radii.numel()
    _exposure(planes, look, radii, count, *background, result, programs=pieces(count, _PIXELS))
    return result


def expose_backward(
    planes: Tensor, look: Tensor, radii: Tensor, background: tuple[float, ...], d_result: Tensor
) -> tuple[Tensor, Tensor]:
    """The planes' gradient, and the look's in parts: [parts, 5]."""
    programs = pieces(radii.numel(), _PIXELS)
    d_planes, sums = planes.new_empty(planes.shape), planes.new_empty(programs, 5)
    _exposure_backward(planes, look, radii, radii.numel(), *background, d_result, d_planes, sums, programs=programs)
    return d_planes, sums
