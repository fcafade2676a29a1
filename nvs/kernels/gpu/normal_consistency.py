"""This is the depth-normal consistency loss on the GPU. It has the same two passes as on the CPU."""

import triton.language as tl
from torch import Tensor

from nvs.kernels.formulas.depth_normal import inv_depth_backward, normal_error, view_ray
from nvs.kernels.formulas.operations import Lanes
from nvs.kernels.gpu.runtime.jit import Floats, Pointer, Unaligned, ceil_div, kernel
from nvs.kernels.gpu.runtime.memory import load_floats, program_items
from nvs.kernels.splat_layout import (
    ALPHA_CHANNEL,
    INV_DEPTH_CHANNEL,
    MEDIAN_CHANNEL,
    NORMAL_CHANNEL,
    Intrinsics,
    NormalConsistency,
)

_PIXELS = 256  # of one program


def _program_pixels(width: int, height: int) -> Lanes:
    at = program_items(_PIXELS)
    return at % width, at // width, width, height


def _address(image: Pointer, channel: tl.constexpr, place: Lanes, right: tl.constexpr, down: tl.constexpr) -> Lanes:
    """Return a neighbour's address, and whether both it and the pixel itself are inside the image."""
    x, y, width, height = place
    inside = (x + right >= 0) & (x + right < width) & (y + down >= 0) & (y + down < height) & (y < height)
    return image + (y + down + height * channel) * width + x + right, inside


def _read(image: Pointer, channel: tl.constexpr, place: Lanes, right: tl.constexpr, down: tl.constexpr) -> Lanes:
    address, inside = _address(image, channel, place, right, down)
    return tl.load(address, inside, 0.0)


def _write(image: Pointer, channel: tl.constexpr, place: Lanes, values: Lanes) -> None:
    address, inside = _address(image, channel, place, 0, 0)
    tl.store(address, values, inside)


def _pixel(image: Pointer, place: Lanes, right: tl.constexpr, down: tl.constexpr) -> Lanes:
    return (
        _read(image, ALPHA_CHANNEL, place, right, down),
        _read(image, INV_DEPTH_CHANNEL, place, right, down),
        _read(image, MEDIAN_CHANNEL, place, right, down),
    )


@kernel(warps=8)
def _pixel_losses(
    image: Unaligned,
    d_neighbors: Unaligned,
    d_image: Unaligned,
    sums: Unaligned,
    width: int,
    height: int,
    intrinsics: Floats,
    weight: float,
    median_share: float,
) -> None:
    place, lens = _program_pixels(width, height), load_floats(intrinsics, 4)
    normal = (
        _read(image, NORMAL_CHANNEL, place, 0, 0),
        _read(image, NORMAL_CHANNEL + 1, place, 0, 0),
        _read(image, NORMAL_CHANNEL + 2, place, 0, 0),
    )
    left, right = _pixel(image, place, -1, 0), _pixel(image, place, 1, 0)
    around = left, right, _pixel(image, place, 0, -1), _pixel(image, place, 0, 1)
    ray = view_ray(place[0].to(tl.float32) + 0.5, place[1].to(tl.float32) + 0.5, lens)
    value, d_alpha, d_normal, d_inv_depth = normal_error(
        _pixel(image, place, 0, 0), around, normal, ray, lens, median_share
    )
    _write(d_image, ALPHA_CHANNEL, place, d_alpha * weight)
    for axis in tl.static_range(3):
        _write(d_image, NORMAL_CHANNEL + axis, place, d_normal[axis] * weight)
        _write(d_neighbors, axis, place, d_inv_depth[axis] * weight)
    tl.store(sums + tl.program_id(0), tl.sum(value) * weight)


@kernel(warps=8)
def _gather_gradients(
    image: Unaligned, d_neighbors: Unaligned, d_image: Unaligned, width: int, height: int, median_share: float
) -> None:
    place = _program_pixels(width, height)
    pixel = _pixel(image, place, 0, 0)
    d_blended = (
        _read(d_neighbors, 0, place, 0, 0) + _read(d_neighbors, 1, place, -1, 0) - _read(d_neighbors, 1, place, 1, 0)
    )
    d_blended += _read(d_neighbors, 2, place, 0, -1) - _read(d_neighbors, 2, place, 0, 1)
    d_alpha, d_sum, d_median = inv_depth_backward(pixel, d_blended, median_share)
    _write(d_image, ALPHA_CHANNEL, place, _read(d_image, ALPHA_CHANNEL, place, 0, 0) + d_alpha)
    _write(d_image, INV_DEPTH_CHANNEL, place, d_sum)
    _write(d_image, MEDIAN_CHANNEL, place, d_median)


def normal_consistency_loss(image: Tensor, lens: Intrinsics, config: NormalConsistency) -> tuple[Tensor, Tensor]:
    """Return the sum over pixels, and its gradient, whose colour channels are left unwritten."""
    size, programs = (lens.width, lens.height), ceil_div(lens.width * lens.height, _PIXELS)
    memory = image, image.new_empty(3, lens.height, lens.width), image.new_empty(image.shape)
    sums = image.new_empty(programs)
    _pixel_losses(*memory, sums, *size, lens, config.weight, config.median_share, programs=programs)
    _gather_gradients(*memory, *size, config.median_share, programs=programs)
    return sums.sum(), memory[2]
