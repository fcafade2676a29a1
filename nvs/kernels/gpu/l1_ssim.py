"""This computes the L1 + SSIM loss and its gradient on the GPU.

SSIM blurs the images' moments, and its gradient blurs SSIM's derivatives. Each blur is a pass across and a pass
down, and all else is done on the way. A program has one block of one channel; maps are [maps, 3, H, W].
"""

import torch
import triton.language as tl
from torch import Tensor

from nvs.kernels.formulas.operations import Lanes
from nvs.kernels.formulas.ssim import WINDOW, WINDOW_WEIGHTS, loss_grad, ssim
from nvs.kernels.gpu.runtime.jit import Pointer, ceil_div, kernel
from nvs.kernels.splat_layout import Rgb

_RADIUS = WINDOW // 2
_ROWS, _COLUMNS = 16, 32
_WARPS = 8


def _program_block(width: int, height: int) -> Lanes:
    """Return (channel, x [1, _COLUMNS], y [_ROWS, 1], width, height). Its three channels share a cached alpha."""
    block, columns = tl.program_id(0) // 3, tl.cdiv(width, _COLUMNS)
    x = block % columns * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
    y = block // columns * _ROWS + tl.arange(0, _ROWS)[:, None]
    return tl.program_id(0) % 3, x, y, width, height


def _inside(block: Lanes, right: tl.constexpr, down: tl.constexpr) -> Lanes:
    _channel, x, y, width, height = block
    return (x >= -right) & (x < width - right) & (y >= -down) & (y < height - down)


def _address(image: Pointer, index: Lanes, block: Lanes) -> Pointer:
    _channel, x, y, width, height = block
    return image + tl.cast(width, tl.int64) * height * index + (y * width + x)


def _store_maps(maps: Pointer, block: Lanes, values: Lanes) -> None:
    inside = _inside(block, 0, 0)
    for index in tl.static_range(len(values)):
        tl.store(_address(maps, block[0] + 3 * index, block), values[index], inside)


def _blur_maps(maps: Pointer, count: tl.constexpr, block: Lanes, right: tl.constexpr, down: tl.constexpr) -> Lanes:
    """Return the first `count` maps, blurred in the direction (right, down)."""
    blurred: Lanes = ()
    for index in tl.static_range(count):
        center = _address(maps, block[0] + 3 * index, block)
        total = tl.zeros((_ROWS, _COLUMNS), tl.float32)
        for tap in tl.static_range(-_RADIUS, _RADIUS + 1):
            inside = _inside(block, right * tap, down * tap)
            total += tl.load(center + (block[3] * down + right) * tap, inside, 0.0) * WINDOW_WEIGHTS[_RADIUS + tap]
        blurred += (total,)
    return blurred


def _pixels(images: Lanes, block: Lanes, right: tl.constexpr) -> Lanes:
    """Return the rendering, the photo over the background, and the mask. Both images are zero outside the mask."""
    color, photo, mask, has_alpha, has_mask, red, green, blue = images
    channel = block[0]
    kept = _inside(block, right, 0)
    kept = kept & (tl.load(_address(mask, 0, block) + right, kept & (has_mask != 0), 1) != 0)
    target = tl.load(_address(photo, channel, block) + right, kept, 0).to(tl.float32) * (1 / 255)
    alpha = tl.load(_address(photo, 3, block) + right, kept & (has_alpha != 0), 255).to(tl.float32) * (1 / 255)
    behind = tl.where(channel == 0, red, tl.where(channel == 1, green, blue))
    return tl.load(_address(color, channel, block) + right, kept, 0.0), target * alpha + behind * (1.0 - alpha), kept


@kernel(warps=_WARPS)
def _moments_across(
    moments: Pointer,
    width: int,
    height: int,
    color: Pointer,
    photo: Pointer,
    mask: Pointer,
    has_alpha: int,
    has_mask: int,
    red: float,
    green: float,
    blue: float,
) -> None:
    block = _program_block(width, height)
    zero = tl.zeros((_ROWS, _COLUMNS), tl.float32)
    mean_x, mean_y, squares, product = zero, zero, zero, zero
    for tap in tl.static_range(WINDOW):
        x, y, _kept = _pixels((color, photo, mask, has_alpha, has_mask, red, green, blue), block, tap - _RADIUS)
        mean_x += x * WINDOW_WEIGHTS[tap]
        mean_y += y * WINDOW_WEIGHTS[tap]
        squares += (x * x + y * y) * WINDOW_WEIGHTS[tap]
        product += x * y * WINDOW_WEIGHTS[tap]
    _store_maps(moments, block, (mean_x, mean_y, squares, product))


@kernel(warps=_WARPS)
def _ssim_down(moments: Pointer, grads: Pointer, sums: Pointer, width: int, height: int, weight: float) -> None:
    block = _program_block(width, height)
    mean_x, mean_y, squares, product = _blur_maps(moments, 4, block, 0, 1)
    value, derivatives = ssim(mean_x, mean_y, squares, product)
    _store_maps(grads, block, derivatives)
    tl.store(sums + tl.program_id(0), tl.sum(tl.where(_inside(block, 0, 0), 1.0 - value, 0.0)) * weight)


@kernel(warps=_WARPS)
def _grads_across(grads: Pointer, blurred: Pointer, width: int, height: int) -> None:
    block = _program_block(width, height)
    _store_maps(blurred, block, _blur_maps(grads, 3, block, 1, 0))


@kernel(warps=_WARPS)
def _gradient_down(
    blurred: Pointer,
    ssim_sums: Pointer,
    sums: Pointer,
    d_color: Pointer,
    width: int,
    height: int,
    ssim_weight: float,
    scale: float,
    color: Pointer,
    photo: Pointer,
    mask: Pointer,
    has_alpha: int,
    has_mask: int,
    red: float,
    green: float,
    blue: float,
) -> None:
    """This also fills `sums` [2, programs] with each program's share of the loss and of the mean squared error."""
    block = _program_block(width, height)
    x, y, kept = _pixels((color, photo, mask, has_alpha, has_mask, red, green, blue), block, 0)
    grad = loss_grad(x, y, _blur_maps(blurred, 3, block, 0, 1), ssim_weight)
    _store_maps(d_color, block, (tl.where(kept, grad * scale, 0.0),))
    program = tl.program_id(0)
    tl.store(sums + program, (tl.sum(tl.abs(x - y)) * (1.0 - ssim_weight) + tl.load(ssim_sums + program)) * scale)
    tl.store(sums + tl.num_programs(0) + program, tl.sum((x - y) * (x - y)) * scale)


def photometric_loss(
    image: Tensor, photo: Tensor, mask: Tensor | None, background: Rgb, ssim_weight: float
) -> tuple[Tensor, Tensor]:
    _, height, width = image.shape
    programs = 3 * ceil_div(width, _COLUMNS) * ceil_div(height, _ROWS)
    kept = photo if mask is None else mask.view(torch.uint8)
    images = image, photo, kept, len(photo) == 4, mask is not None, *background
    across, grads = image.new_empty(4, 3, height, width), image.new_empty(3, 3, height, width)
    ssim_sums, sums, d_image = image.new_empty(programs), image.new_empty(2, programs), torch.empty_like(image)
    d_image[3:].zero_()
    _moments_across(across, width, height, *images, programs=programs)
    _ssim_down(across, grads, ssim_sums, width, height, ssim_weight, programs=programs)
    _grads_across(grads, across, width, height, programs=programs)
    settings = width, height, ssim_weight, 1 / (3 * width * height)
    _gradient_down(across, ssim_sums, sums, d_image, *settings, *images, programs=programs)
    return sums.sum(1), d_image
