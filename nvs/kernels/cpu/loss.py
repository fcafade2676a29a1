"""The photometric loss and its gradient on the CPU, in one pass over the picture.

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
from nvs.kernels.formulas import ssim as similarity
from nvs.kernels.formulas.ssim import WINDOW

_RADIUS = WINDOW // 2
_STRIP = 96  # columns of gradient
_MIDDLE = _STRIP + LANES  # columns of SSIM that those need, rounded up to vectors
_WIDE = _MIDDLE + LANES  # columns of the pictures that those need
_BAND = 256  # rows of a job, at most

_LINE_FLOATS = 4 * _WIDE
_MOMENTS_FLOATS = WINDOW * 4 * _MIDDLE
_SLOPES_FLOATS = WINDOW * 3 * _STRIP
_TAPS = np.array(similarity.WINDOW_WEIGHTS * 2, np.float32)  # twice, so that a ring can start anywhere
_LANE = np.arange(LANES, dtype=np.float32)

_ssim = bind(similarity.ssim)
_loss_slope = bind(similarity.loss_slope)


@inline
def _pixels(pictures: Memory, channel: int, y: int, x: int) -> tuple[Vec, Vec, Vec]:
    """The rendering, the photo over the background, and the mask. All are zero outside the picture or the mask."""
    color, photo, mask, background, width, height = pictures
    present = width if 0 <= y < height else 0
    rendered = load_row(color, (channel * height + y) * width, x, present)
    wanted = load_row(photo, (channel * height + y) * width, x, present) * (1 / 255)
    if len(photo) > 3 * width * height:
        alpha = load_row(photo, (3 * height + y) * width, x, present) * (1 / 255)
        behind = where(_within(x, 0, present), broadcast(background, channel), 0.0)
        wanted = behind + (wanted - behind) * alpha
    if not len(mask):
        return rendered, wanted, full(1)
    kept = load_row(mask, y * width, x, present)
    return rendered * kept, wanted * kept, kept


@inline
def _within(x: int, low: int, high: int) -> Vec:
    return (load(_LANE, 0) >= low - x) & (load(_LANE, 0) < high - x)


@inline
def _blur_across(line: Memory, maps: int, columns: int, ring: Memory, row: int) -> None:
    for plane in range(maps):
        for x in range(0, columns, LANES):
            total = full(0)
            for tap in range(WINDOW):
                total += load(line, plane * _WIDE + x + tap) * _TAPS[tap]
            store(ring, (row % WINDOW * maps + plane) * columns + x, total)


@inline
def _blur_down(ring: Memory, maps: int, columns: int, newest_row: int, plane: int, x: int) -> Vec:
    first_tap = WINDOW - 1 - newest_row % WINDOW
    total = full(0)
    for slot in range(WINDOW):
        total += load(ring, (slot * maps + plane) * columns + x) * broadcast(_TAPS, first_tap + slot)
    return total


@inline
def _agreeing_rows(pictures: Memory, channel: int, left: int, first: int, step: int, most: int) -> int:
    """How many rows, from `first` on, have no difference within reach: around an object, most of the picture."""
    for row in range(most + 4 * _RADIUS):
        for x in range(left - 2 * _RADIUS, left - 2 * _RADIUS + _WIDE, LANES):
            rendered, wanted, _ = _pixels(pictures, channel, first + step * (row - 2 * _RADIUS), x)
            if any_lane(where(absolute(rendered - wanted) <= 0.0, 0.0, 1.0) > 0.0):  # also if it is not a number
                return max(0, row - 4 * _RADIUS)
    return most


@inline
def _strip(pictures: Memory, channel: int, left: int, top: int, bottom: int, weights: Vec, d_colour: Memory) -> Vec:
    """Write one job's gradient. Returns its sums of absolute error, SSIM and squared error, in the first lanes."""
    width, height = pictures[4:]
    ssim_weight, scale = weights
    right = min(left + _STRIP, width)
    line, moments, slopes = scratch(_LINE_FLOATS), scratch(_MOMENTS_FLOATS), scratch(_SLOPES_FLOATS)
    above = _agreeing_rows(pictures, channel, left, top, 1, bottom - top)
    below = _agreeing_rows(pictures, channel, left, bottom - 1, -1, bottom - top - above)
    for skipped in range(above + below):
        y = top + skipped if skipped < above else bottom - 1 - (skipped - above)
        for x in range(left, right, LANES):
            store_row(d_colour, (channel * height + y) * width, x, width, full(0))
    top, bottom = top + above, bottom - below
    absolute_sum, ssim_sum, squared_sum = full(0), full((above + below) * (right - left) / LANES), full(0)
    for row in range(bottom - top + 4 * _RADIUS if top < bottom else 0):
        y = top - 2 * _RADIUS + row
        for x in range(0, _WIDE, LANES):
            rendered, wanted, _ = _pixels(pictures, channel, y, left - 2 * _RADIUS + x)
            store(line, x, rendered)
            store(line, _WIDE + x, wanted)
            store(line, 2 * _WIDE + x, rendered * rendered + wanted * wanted)
            store(line, 3 * _WIDE + x, rendered * wanted)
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
            for plane in range(3):
                store(line, plane * _WIDE + x, where(inside, derivatives[plane], 0.0))
        _blur_across(line, 3, _STRIP, slopes, row)
        if row < 4 * _RADIUS:
            continue

        y -= _RADIUS
        for x in range(0, right - left, LANES):
            rendered, wanted, kept = _pixels(pictures, channel, y, left + x)
            blurred = (
                _blur_down(slopes, 3, _STRIP, row, 0, x),
                _blur_down(slopes, 3, _STRIP, row, 1, x),
                _blur_down(slopes, 3, _STRIP, row, 2, x),
            )
            slope = _loss_slope(rendered, wanted, blurred, ssim_weight) * kept * scale
            store_row(d_colour, (channel * height + y) * width, left + x, width, slope)
            absolute_sum += absolute(rendered - wanted)
            squared_sum += (rendered - wanted) * (rendered - wanted)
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
    d_colour: Memory,
    sums: Memory,
) -> None:
    pictures = color, photo, mask, background, width, height
    weights = full(ssim_weight), full(1 / (3 * width * height))
    strips = (width + _STRIP - 1) // _STRIP
    for job in jobs:
        channel, band, left = job // (bands * strips), job // strips % bands, job % strips * _STRIP
        top, bottom = height * band // bands, height * (band + 1) // bands
        store(sums, job * LANES, _strip(pictures, channel, left, top, bottom, weights, d_colour))


def photometric_loss(
    planes: Tensor, photo: Tensor, mask: Tensor | None, background: tuple[float, float, float], ssim_weight: float
) -> tuple[Tensor, Tensor]:
    _, height, width = planes.shape
    bands = -(-height // _BAND)
    jobs = 3 * bands * -(-width // _STRIP)
    d_planes, sums = buffers.empty(*planes.shape), np.empty((jobs, LANES), np.float32)
    d_planes.numpy()[3:] = 0
    kept = np.empty(0, np.uint8) if mask is None else mask.view(torch.uint8)
    behind = np.array(background, np.float32)
    _loss(planes, photo, kept, behind, width, height, bands, ssim_weight, d_planes, sums.reshape(-1), jobs=jobs)
    absolute_error, ssim, squared_error = sums[:, :3].sum(0, np.float64) / (3 * width * height)
    loss = (1 - ssim_weight) * absolute_error + ssim_weight * (1 - ssim)
    return torch.tensor([loss, squared_error], dtype=torch.float32, device="cpu"), d_planes
