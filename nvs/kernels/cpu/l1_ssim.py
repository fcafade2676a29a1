"""This computes the L1 + SSIM loss and its gradient on the CPU, in one pass over the image.

A job is one channel of a narrow strip. Its rows stream through two rings of WINDOW rows, which stay in the first-level
cache: one holds the moments, blurred across, and the other SSIM's derivatives, blurred across. The gradient therefore
comes out two window radii behind the row that goes in.
"""

import numpy as np
import torch
from torch import Tensor

from nvs.kernels.cpu.runtime import buffers
from nvs.kernels.cpu.runtime.jit import Jobs, Kernel, bind, inline
from nvs.kernels.cpu.runtime.memory import Memory, broadcast, load, load_row, scratch, store, store_row
from nvs.kernels.cpu.runtime.simd import LANES, Vec, absolute, any_lane, full, lane_sums, where
from nvs.kernels.formulas.ssim import WINDOW, WINDOW_WEIGHTS, loss_grad, ssim
from nvs.kernels.splat_layout import Rgb

_RADIUS = WINDOW // 2
_STRIP = 96  # columns of gradient
_MIDDLE = _STRIP + LANES  # columns of SSIM that those need, rounded up to vectors
_WIDE = _MIDDLE + LANES  # columns of the images that those need
_BAND = 256  # rows of a job, at most

_LINE_FLOATS = 4 * _WIDE
_MOMENTS_FLOATS = WINDOW * 4 * _MIDDLE
_GRADS_FLOATS = WINDOW * 3 * _STRIP
_TAPS = np.array(WINDOW_WEIGHTS * 2, np.float32)  # twice, so that a ring can start anywhere
_LANE = np.arange(LANES, dtype=np.float32)

_ssim = bind(ssim)
_loss_grad = bind(loss_grad)


@inline
def _pixels(images: Memory, channel: int, y: int, x: int) -> tuple[Vec, Vec, Vec]:
    """Return the rendering, the photo over the background, and the mask. All are zero outside the image or the mask."""
    color, photo, mask, background, width, height = images
    valid = width if 0 <= y < height else 0
    rendered = load_row(color, (channel * height + y) * width, x, valid)
    target = load_row(photo, (channel * height + y) * width, x, valid) * (1 / 255)
    if len(photo) > 3 * width * height:
        alpha = load_row(photo, (3 * height + y) * width, x, valid) * (1 / 255)
        behind = where(_within(x, 0, valid), broadcast(background, channel), 0.0)
        target = behind + (target - behind) * alpha
    if not len(mask):
        return rendered, target, full(1)
    kept = load_row(mask, y * width, x, valid)
    return rendered * kept, target * kept, kept


@inline
def _within(x: int, low: int, high: int) -> Vec:
    return (load(_LANE, 0) >= low - x) & (load(_LANE, 0) < high - x)


@inline
def _blur_across(line: Memory, maps: int, columns: int, ring: Memory, row: int) -> None:
    for index in range(maps):
        for x in range(0, columns, LANES):
            total = full(0)
            for tap in range(WINDOW):
                total += load(line, index * _WIDE + x + tap) * _TAPS[tap]
            store(ring, (row % WINDOW * maps + index) * columns + x, total)


@inline
def _blur_down(ring: Memory, maps: int, columns: int, newest_row: int, index: int, x: int) -> Vec:
    first_tap = WINDOW - 1 - newest_row % WINDOW
    total = full(0)
    for slot in range(WINDOW):
        total += load(ring, (slot * maps + index) * columns + x) * broadcast(_TAPS, first_tap + slot)
    return total


@inline
def _equal_rows(images: Memory, channel: int, left: int, first: int, step: int, max_rows: int) -> int:
    """Count the rows from `first` on that have no difference within reach. Around an object, most rows have none."""
    for row in range(max_rows + 4 * _RADIUS):
        for x in range(left - 2 * _RADIUS, left - 2 * _RADIUS + _WIDE, LANES):
            rendered, target, _ = _pixels(images, channel, first + step * (row - 2 * _RADIUS), x)
            if any_lane(where(absolute(rendered - target) <= 0.0, 0.0, 1.0) > 0.0):  # also if it is not a number
                return max(0, row - 4 * _RADIUS)
    return max_rows


@inline
def _strip(images: Memory, channel: int, left: int, top: int, bottom: int, weights: Vec, d_color: Memory) -> Vec:
    """Write one job's gradient. Returns its sums of absolute error, SSIM and squared error, in the first lanes."""
    width, height = images[4:]
    ssim_weight, scale = weights
    right = min(left + _STRIP, width)
    line, moments, grads = scratch(_LINE_FLOATS), scratch(_MOMENTS_FLOATS), scratch(_GRADS_FLOATS)
    above = _equal_rows(images, channel, left, top, 1, bottom - top)
    below = _equal_rows(images, channel, left, bottom - 1, -1, bottom - top - above)
    for skipped in range(above + below):
        y = top + skipped if skipped < above else bottom - 1 - (skipped - above)
        for x in range(left, right, LANES):
            store_row(d_color, (channel * height + y) * width, x, width, full(0))
    top, bottom = top + above, bottom - below
    absolute_sum, ssim_sum, squared_sum = full(0), full((above + below) * (right - left) / LANES), full(0)
    for row in range(bottom - top + 4 * _RADIUS if top < bottom else 0):
        y = top - 2 * _RADIUS + row
        for x in range(0, _WIDE, LANES):
            rendered, target, _ = _pixels(images, channel, y, left - 2 * _RADIUS + x)
            store(line, x, rendered)
            store(line, _WIDE + x, target)
            store(line, 2 * _WIDE + x, rendered * rendered + target * target)
            store(line, 3 * _WIDE + x, rendered * target)
        _blur_across(line, 4, _MIDDLE, moments, row)
        if row < 2 * _RADIUS:
            continue

        y -= _RADIUS
        for x in range(0, _MIDDLE, LANES):
            value, derivatives = _ssim(
                _blur_down(moments, 4, _MIDDLE, row, 0, x),
                _blur_down(moments, 4, _MIDDLE, row, 1, x),
                _blur_down(moments, 4, _MIDDLE, row, 2, x),
                _blur_down(moments, 4, _MIDDLE, row, 3, x),
            )
            ssim_sum += where(_within(left - _RADIUS + x, left, right if top <= y < bottom else 0), value, 0.0)
            inside = _within(left - _RADIUS + x, 0, width if 0 <= y < height else 0)
            for index in range(3):
                store(line, index * _WIDE + x, where(inside, derivatives[index], 0.0))
        _blur_across(line, 3, _STRIP, grads, row)
        if row < 4 * _RADIUS:
            continue

        y -= _RADIUS
        for x in range(0, right - left, LANES):
            rendered, target, kept = _pixels(images, channel, y, left + x)
            blurred = (
                _blur_down(grads, 3, _STRIP, row, 0, x),
                _blur_down(grads, 3, _STRIP, row, 1, x),
                _blur_down(grads, 3, _STRIP, row, 2, x),
            )
            grad = _loss_grad(rendered, target, blurred, ssim_weight) * kept * scale
            store_row(d_color, (channel * height + y) * width, left + x, width, grad)
            absolute_sum += absolute(rendered - target)
            squared_sum += (rendered - target) * (rendered - target)
    return lane_sums((absolute_sum, ssim_sum, squared_sum))


@Kernel
def _loss(
    jobs: Jobs,
    color: Memory,
    photo: Memory,
    mask: Memory,
    background: Memory,
    width: int,
    height: int,
    bands: int,
    ssim_weight: float,
    d_color: Memory,
    sums: Memory,
) -> None:
    images = color, photo, mask, background, width, height
    weights = full(ssim_weight), full(1 / (3 * width * height))
    strips = (width + _STRIP - 1) // _STRIP
    for job in jobs:
        channel, band, left = job // (bands * strips), job // strips % bands, job % strips * _STRIP
        top, bottom = height * band // bands, height * (band + 1) // bands
        store(sums, job * LANES, _strip(images, channel, left, top, bottom, weights, d_color))


def photometric_loss(
    image: Tensor, photo: Tensor, mask: Tensor | None, background: Rgb, ssim_weight: float
) -> tuple[Tensor, Tensor]:
    _, height, width = image.shape
    bands = -(-height // _BAND)
    jobs = 3 * bands * -(-width // _STRIP)
    d_image, sums = buffers.empty(*image.shape), np.empty((jobs, LANES), np.float32)
    d_image.numpy()[3:] = 0
    kept = np.empty(0, np.uint8) if mask is None else mask.view(torch.uint8)
    behind = np.array(background, np.float32)
    _loss(image, photo, kept, behind, width, height, bands, ssim_weight, d_image, sums.reshape(-1), jobs=jobs)
    absolute_error, mean_ssim, squared_error = sums[:, :3].sum(0, np.float64) / (3 * width * height)
    loss = (1 - ssim_weight) * absolute_error + ssim_weight * (1 - mean_ssim)
    return torch.tensor([loss, squared_error], dtype=torch.float32, device="cpu"), d_image
