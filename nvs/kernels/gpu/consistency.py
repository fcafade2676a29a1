"""Depth-normal consistency on the GPU. One pass judges each pixel, and another collects what its neighbours ask."""

import triton.language as tl
from torch import Tensor

from nvs.kernels.formulas.depth_normal import inconsistency, nearness_backward, towards
from nvs.kernels.formulas.operations import Lanes
from nvs.kernels.gpu.runtime.jit import Pointer, Unaligned, kernel, pieces
from nvs.kernels.gpu.runtime.memory import own_items
from nvs.kernels.splat_layout import (
    ALPHA_CHANNEL,
    INV_DEPTH_CHANNEL,
    MEDIAN_CHANNEL,
    NORMAL_CHANNEL,
    Intrinsics,
    NormalConsistency,
)

_PIXELS = 256  # of one program


def _own_place(width: int, height: int) -> Lanes:
    at = own_items(_PIXELS)
    return at % width, at // width, width, height


def _address(planes: Pointer, plane: tl.constexpr, place: Lanes, right: tl.constexpr, down: tl.constexpr) -> Lanes:
    """And whether that pixel, and the place itself, are inside the picture."""
    x, y, width, height = place
    inside = (x + right >= 0) & (x + right < width) & (y + down >= 0) & (y + down < height) & (y < height)
    return planes + (y + down + height * plane) * width + x + right, inside


def _read(planes: Pointer, plane: tl.constexpr, place: Lanes, right: tl.constexpr, down: tl.constexpr) -> Lanes:
    address, inside = _address(planes, plane, place, right, down)
    return tl.load(address, inside, 0.0)


def _write(planes: Pointer, plane: tl.constexpr, place: Lanes, values: Lanes) -> None:
    address, inside = _address(planes, plane, place, 0, 0)
    tl.store(address, values, inside)


def _pixel(planes: Pointer, place: Lanes, right: tl.constexpr, down: tl.constexpr) -> Lanes:
    return (
        _read(planes, ALPHA_CHANNEL, place, right, down),
        _read(planes, INV_DEPTH_CHANNEL, place, right, down),
        _read(planes, MEDIAN_CHANNEL, place, right, down),
    )


@kernel(warps=8)
def _judge_pixels(
    planes: Unaligned,
    asked: Unaligned,
    d_planes: Unaligned,
    sums: Unaligned,
    width: int,
    height: int,
    fx: float,
    fy: float,
    cx: float,
    cy: float,
    weight: float,
    median_share: float,
) -> None:
    place, lens = _own_place(width, height), (fx, fy, cx, cy)
    normal = (
        _read(planes, NORMAL_CHANNEL, place, 0, 0),
        _read(planes, NORMAL_CHANNEL + 1, place, 0, 0),
        _read(planes, NORMAL_CHANNEL + 2, place, 0, 0),
    )
    left, right = _pixel(planes, place, -1, 0), _pixel(planes, place, 1, 0)
    around = left, right, _pixel(planes, place, 0, -1), _pixel(planes, place, 0, 1)
    eye = towards(place[0].to(tl.float32) + 0.5, place[1].to(tl.float32) + 0.5, lens)
    value, d_alpha, d_normal, d_nearness = inconsistency(
        _pixel(planes, place, 0, 0), around, normal, eye, lens, median_share
    )
    _write(d_planes, ALPHA_CHANNEL, place, d_alpha * weight)
    for axis in tl.static_range(3):
        _write(d_planes, NORMAL_CHANNEL + axis, place, d_normal[axis] * weight)
        _write(asked, axis, place, d_nearness[axis] * weight)
    tl.store(sums + tl.program_id(0), tl.sum(value) * weight)


@kernel(warps=8)
def _collect_pixels(
    planes: Unaligned, asked: Unaligned, d_planes: Unaligned, width: int, height: int, median_share: float
) -> None:
    place = _own_place(width, height)
    pixel = _pixel(planes, place, 0, 0)
    d_blended = _read(asked, 0, place, 0, 0) + _read(asked, 1, place, -1, 0) - _read(asked, 1, place, 1, 0)
    d_blended += _read(asked, 2, place, 0, -1) - _read(asked, 2, place, 0, 1)
    d_alpha, d_sum, d_median = nearness_backward(pixel, d_blended, median_share)
    _write(d_planes, ALPHA_CHANNEL, place, _read(d_planes, ALPHA_CHANNEL, place, 0, 0) + d_alpha)
    _write(d_planes, INV_DEPTH_CHANNEL, place, d_sum)
    _write(d_planes, MEDIAN_CHANNEL, place, d_median)


def consistency_loss(planes: Tensor, lens: Intrinsics, smoothing: NormalConsistency) -> tuple[Tensor, Tensor]:
    """The sum over pixels, and its gradient, whose colour planes are left unwritten."""
    size, programs = (lens.width, lens.height), pieces(lens.width * lens.height, _PIXELS)
    memory = planes, planes.new_empty(3, lens.height, lens.width), planes.new_empty(planes.shape)
    sums = planes.new_empty(programs)
    _judge_pixels(*memory, sums, *size, *lens[:4], smoothing.normals, smoothing.median_share, programs=programs)
    _collect_pixels(*memory, *size, smoothing.median_share, programs=programs)
    return sums.sum(), memory[2]
