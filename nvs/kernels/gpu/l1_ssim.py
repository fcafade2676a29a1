"""This computes the L1 + SSIM loss and its gradient on the GPU, in one pass that writes nothing but the results.

SSIM blurs the images' moments, and its gradient blurs SSIM's derivatives. A warp walks down a strip of one channel,
with a lane for each column. It blurs across by shuffles, and down by keeping the unfinished sums of the next rows in
registers. So SSIM lags the row that is being read by the window's radius, and the gradient lags it by twice that.
"""

import torch
import triton.language as tl
from torch import Tensor

from nvs.kernels.formulas.operations import Lanes
from nvs.kernels.formulas.ssim import WINDOW, WINDOW_WEIGHTS, loss_grad, ssim
from nvs.kernels.gpu.runtime.jit import Floats, Unaligned, ceil_div, kernel
from nvs.kernels.gpu.runtime.warp import LANES, shift_lanes
from nvs.kernels.splat_layout import Rgb

_RADIUS = WINDOW // 2
_COLUMNS = LANES - 2 * _RADIUS  # of a strip. Their gradient needs SSIM in LANES columns, which needs 2 _RADIUS more.
_ROWS = 40  # of a strip. It also reads 2 _RADIUS rows above and below, so more do less work, on fewer warps.
_WARPS = 4  # Blocks are [_WARPS, LANES].


def _pixels(images: Lanes, x: Lanes, y: Lanes, wanted: Lanes) -> Lanes:
    """Return the rendering, the photo over the background, and the mask. Both images are zero outside the mask."""
    colors, opacities, mask, has_alpha, has_mask, behind, width, height = images
    color, photo = colors
    at = y * width + x
    kept = wanted & (x >= 0) & (x < width) & (y < height)
    kept = kept & (tl.load(mask + at, kept & (has_mask != 0), 1) != 0)
    target = tl.load(photo + at, kept, 0).to(tl.float32) * (1 / 255)
    # A fused multiply-add would make 1 - 255 x (1 / 255) differ from zero, and so put an error on every spare lane.
    clear = (255 - tl.load(opacities + at, kept & (has_alpha != 0), 255)).to(tl.float32) * (1 / 255)
    return tl.load(color + at, kept, 0.0), target + (behind - target) * clear, kept


def _moments_across(images: Lanes, x: Lanes, y: Lanes) -> Lanes:
    """Return the window's means of x, y, x**2 + y**2 and x y in a row, centred _RADIUS to the right of column `x`."""
    lane = tl.arange(0, LANES)[None, :]
    first, rest = _pixels(images, x, y, lane >= 0), _pixels(images, x + LANES, y, lane < 2 * _RADIUS)
    zero = tl.zeros((_WARPS, LANES), tl.float32)
    mean_ours, mean_theirs, squares, product = zero, zero, zero, zero
    for tap in tl.static_range(WINDOW):
        ours = shift_lanes(tl.where(lane < tap, rest[0], first[0]), tap)
        theirs = shift_lanes(tl.where(lane < tap, rest[1], first[1]), tap)
        weighted_ours, weighted_theirs = ours * WINDOW_WEIGHTS[tap], theirs * WINDOW_WEIGHTS[tap]
        mean_ours += weighted_ours
        mean_theirs += weighted_theirs
        squares = squares + weighted_ours * ours + weighted_theirs * theirs
        product += weighted_ours * theirs
    return mean_ours, mean_theirs, squares, product


def _blur_across(values: Lanes, inside: Lanes) -> Lanes:
    """The results are centred _RADIUS lanes to the right, so only the first _COLUMNS are whole."""
    blurred: Lanes = ()
    for index in tl.static_range(len(values)):
        row = tl.where(inside, values[index], 0.0)
        total = row * WINDOW_WEIGHTS[0]
        for tap in tl.static_range(1, WINDOW):
            total += shift_lanes(row, tap) * WINDOW_WEIGHTS[tap]
        blurred += (total,)
    return blurred


def _no_sums(maps: tl.constexpr) -> Lanes:
    sums: Lanes = ()
    for _index in tl.static_range(maps * (WINDOW - 1)):
        sums += (tl.zeros((_WARPS, LANES), tl.float32),)
    return sums


def _blur_down(sums: Lanes, rows: Lanes) -> Lanes:
    """Add a row of each map to its WINDOW - 1 unfinished `sums`. Return the new ones, and the finished rows."""
    unfinished: Lanes = ()
    finished: Lanes = ()
    for index in tl.static_range(len(rows)):
        finished += (sums[index * (WINDOW - 1)] + rows[index] * WINDOW_WEIGHTS[0],)
        for tap in tl.static_range(1, WINDOW - 1):
            unfinished += (sums[index * (WINDOW - 1) + tap] + rows[index] * WINDOW_WEIGHTS[tap],)
        unfinished += (rows[index] * WINDOW_WEIGHTS[WINDOW - 1],)
    return unfinished, finished


@kernel(warps=_WARPS)
def _l1_ssim(
    image: Unaligned,
    photo: Unaligned,
    mask: Unaligned,
    d_image: Unaligned,
    sums: Unaligned,
    background: Floats,
    width: int,
    height: int,
    has_alpha: int,
    has_mask: int,
    ssim_weight: float,
    scale: float,
) -> None:
    """This also fills `sums` [2, programs] with each program's share of the loss and of the mean squared error."""
    across = tl.cdiv(3 * tl.cdiv(width, _COLUMNS), _WARPS)
    strip, lane = tl.program_id(0) % across * _WARPS + tl.arange(0, _WARPS)[:, None], tl.arange(0, LANES)[None, :]
    channel, x, top = strip % 3, strip // 3 * _COLUMNS + lane, tl.program_id(0) // across * _ROWS
    bottom, plane = tl.minimum(top + _ROWS, height), tl.cast(width, tl.int64) * height
    colors, behind = (image + plane * channel, photo + plane * channel), tl.load(background + channel)
    images = colors, photo + plane * 3, mask, has_alpha, has_mask, behind, width, height

    moment_sums, derivative_sums = _no_sums(4), _no_sums(3)
    loss, squared_error = tl.zeros((_WARPS, LANES), tl.float32), tl.zeros((_WARPS, LANES), tl.float32)
    y = tl.maximum(top - 2 * _RADIUS, 0)
    while y < bottom + 2 * _RADIUS:
        moment_sums, moments = _blur_down(moment_sums, _moments_across(images, x - 2 * _RADIUS, y))
        value, derivatives = ssim(moments[0], moments[1], moments[2], moments[3])  # at (x - _RADIUS, y - _RADIUS)
        inside = (x >= _RADIUS) & (x < width + _RADIUS) & (y >= _RADIUS) & (y < height + _RADIUS)
        counted = inside & (lane >= _RADIUS) & (lane < _RADIUS + _COLUMNS) & (y >= top + _RADIUS)
        loss += tl.where(counted & (y < bottom + _RADIUS), (1.0 - value) * ssim_weight, 0.0)
        derivative_sums, blurred = _blur_down(derivative_sums, _blur_across(derivatives, inside))

        row = y - 2 * _RADIUS
        own = (lane < _COLUMNS) & (x < width) & (row >= top)
        ours, theirs, kept = _pixels(images, x, row, own)
        grad = tl.where(kept, loss_grad(ours, theirs, blurred, ssim_weight) * scale, 0.0)
        tl.store(d_image + plane * channel + (row * width + x), grad, own)
        loss += tl.abs(ours - theirs) * (1.0 - ssim_weight)
        squared_error += (ours - theirs) * (ours - theirs)
        y += 1
    tl.store(sums + tl.program_id(0), tl.sum(tl.sum(loss, 1), 0) * scale)
    tl.store(sums + tl.num_programs(0) + tl.program_id(0), tl.sum(tl.sum(squared_error, 1), 0) * scale)


def photometric_loss(
    image: Tensor, photo: Tensor, mask: Tensor | None, background: Rgb, ssim_weight: float
) -> tuple[Tensor, Tensor]:
    _, height, width = image.shape
    programs = ceil_div(3 * ceil_div(width, _COLUMNS), _WARPS) * ceil_div(height, _ROWS)
    sums, d_image = image.new_empty(2, programs), torch.empty_like(image)
    d_image[3:].zero_()
    memory = image, photo, photo if mask is None else mask.view(torch.uint8), d_image, sums
    settings = width, height, len(photo) == 4, mask is not None, ssim_weight, 1 / (3 * width * height)
    _l1_ssim(*memory, background, *settings, programs=programs)
    return sums.sum(1), d_image
