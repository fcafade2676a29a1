"""This is the rasterizer on the GPU. Both passes go front to back; cpu.rasterize_backward derives the gradient.

A program is a single warp with one patch of a tile. It needs no barrier or shared memory, and it stops as soon as its
own pixels are opaque. It takes its tile's splats one at a time, as scalars, which needs about half the instructions of
blocks [splats, pixels]. Records are loaded one splat ahead, and the list two, to hide the latency.

Each patch adds its share of a splat's gradient atomically, so the last bits of the sum differ from run to run.
"""

import torch
import triton.language as tl
from torch import Tensor

from nvs.kernels.formulas.depth_normal import view_ray
from nvs.kernels.formulas.operations import LN_2, Lanes
from nvs.kernels.formulas.rasterize import alpha_blend, at_median
from nvs.kernels.formulas.vectors import Vector, dot, mix, plus, scaled
from nvs.kernels.gpu.binning import TILE
from nvs.kernels.gpu.runtime.jit import Pointer, ceil_div, kernel
from nvs.kernels.gpu.runtime.memory import load3, load_ellipse, program_items
from nvs.kernels.splat_layout import (
    ABS_GRAD,
    ABS_GRAD_FIELD,
    ALL_CHANNELS,
    ALPHA_CHANNEL,
    COLOR,
    DENSIFY_STATS,
    ELLIPSE,
    INV_DEPTH_CHANNEL,
    INV_DISTANCE,
    MEDIAN_CHANNEL,
    MIN_TRANSMITTANCE,
    NORMAL,
    NORMAL_CHANNEL,
    RECORD,
    VIEW_COUNT,
    WEIGHT_SUM,
    WEIGHT_SUM_FIELD,
    Projected,
    Rgb,
    Tiles,
)

_WARPS = 1
_PATCHES = 2  # A tile has this many, stacked. More keep a large GPU busy on small images; fewer do less work.
_PIXELS = TILE * TILE // _PATCHES
_SPLATS = 256  # A program has no fewer splats than threads, so only one thread reads what it then overwrites.


def _program_pixels(width: int, height: int) -> Lanes:
    """Return the centres (x, y) of this program's pixels, their offsets, and whether they are inside the image."""
    tile, columns = tl.program_id(0) // _PATCHES, tl.cdiv(width, TILE)
    x = tile % columns * TILE + tl.arange(0, _PIXELS) % TILE
    y = tile // columns * TILE + tl.program_id(0) % _PATCHES * (TILE // _PATCHES) + tl.arange(0, _PIXELS) // TILE
    return (x.to(tl.float32) + 0.5, y.to(tl.float32) + 0.5), y * width + x, (x < width) & (y < height)


def _program_splats(starts: Pointer, splats: Pointer) -> Lanes:
    """Return where the tile's list begins, its length, and its first two splats."""
    tile = tl.program_id(0) // _PATCHES
    first = tl.load(starts + tile)
    queue, waiting = splats + first, tl.load(starts + tile + 1) - first
    return queue, waiting, tl.load(queue, waiting > 0, 0), tl.load(queue + 1, waiting > 1, 0)


def _load_record(records: Pointer, splat: Lanes, mask: Lanes) -> Lanes:
    """Return (ellipse, colour, inverse distance, normal). The compiler drops the loads of those that are not used."""
    record = records + splat.to(tl.int64) * RECORD
    return (
        load_ellipse(record, mask),
        load3(record + COLOR, 1, mask),
        tl.load(record + INV_DISTANCE, mask, 0.0),
        load3(record + NORMAL, 1, mask),
    )


def _any_active(transmittance: Lanes) -> Lanes:
    """Positive floats compare as integers, of which a warp finds the greatest in one instruction."""
    return tl.max(transmittance.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True) > MIN_TRANSMITTANCE


def _splat_alpha(ellipse: Lanes, centers: Lanes, transmittance: Lanes) -> Lanes:
    """Return one splat's alpha at each pixel, and (dx, dy, u, v, u**2 + v**2)."""
    x, y, a, b, c, log_opacity = ellipse
    dx, dy = centers[0] - x, centers[1] - y
    u, v = a * dx + b * dy, c * dy
    alpha, _weight, _contributes, squared_radius = alpha_blend(u, v, log_opacity, transmittance)
    return alpha, (dx, dy, u, v, squared_radius)


@kernel(warps=_WARPS)
def _rasterize(
    records: Pointer,
    starts: Pointer,
    splats: Pointer,
    image: Pointer,
    width: int,
    height: int,
    fx: float,
    fy: float,
    cx: float,
    cy: float,
    red: float,
    green: float,
    blue: float,
    geometry: tl.constexpr,
) -> None:
    centers, offsets, inside = _program_pixels(width, height)
    transmittance = tl.where(inside, 1.0, 0.0)
    zero = tl.zeros_like(transmittance)
    color, normal = (zero, zero, zero), (zero, zero, zero)
    inv_depth, median = zero, zero
    ray = view_ray(centers[0], centers[1], (fx, fy, cx, cy))
    queue, waiting, first, following = _program_splats(starts, splats)
    record = _load_record(records, first, waiting > 0)
    while (waiting > 0) & _any_active(transmittance):
        ellipse, splat_color, inv_distance, splat_normal = record
        record = _load_record(records, following, waiting > 1)
        following = tl.load(queue + 2, waiting > 2, 0)
        queue, waiting = queue + 1, waiting - 1

        weight = _splat_alpha(ellipse, centers, transmittance)[0] * transmittance
        color = plus(color, scaled(splat_color, weight))
        if geometry:
            splat_inv_depth = dot(ray, splat_normal) * inv_distance
            inv_depth += splat_inv_depth * weight
            median = tl.where(transmittance > 0.5, splat_inv_depth, median)
            normal = plus(normal, scaled(splat_normal, weight))
        transmittance -= weight

    pixels, stride = image + offsets, tl.cast(width, tl.int64) * height
    color = plus(color, (transmittance * red, transmittance * green, transmittance * blue))
    for channel in tl.static_range(3):
        tl.store(pixels + stride * channel, color[channel], inside)
    tl.store(pixels + stride * ALPHA_CHANNEL, 1.0 - transmittance, inside)
    if geometry:
        tl.store(pixels + stride * INV_DEPTH_CHANNEL, inv_depth, inside)
        tl.store(pixels + stride * MEDIAN_CHANNEL, tl.where(transmittance > 0.5, 0.0, median), inside)
        for axis in tl.static_range(3):
            tl.store(pixels + stride * (NORMAL_CHANNEL + axis), normal[axis], inside)


def rasterize(projected: Projected, tiles: Tiles, background: Rgb, channels: int) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Return the image, and an empty trace, because the backward pass needs only the image."""
    lens = projected.lens
    image = projected.records.new_empty(channels, lens.height, lens.width)
    settings = lens.width, lens.height, *lens[:4], *background, channels == ALL_CHANNELS
    programs = (len(tiles.starts) - 1) * _PATCHES
    _rasterize(projected.records, tiles.starts, tiles.splats, image, *settings, programs=programs)
    return image, ()


def _weighted_sums(d_pixels: Vector, weight: Lanes) -> Vector:
    return tl.sum(d_pixels[0] * weight), tl.sum(d_pixels[1] * weight), tl.sum(d_pixels[2] * weight)


def _ellipse_gradient(ellipse: Lanes, offsets: Lanes, grad: Lanes) -> Lanes:
    """`grad` is the gradient by ln alpha = ln 2 (log_opacity - u**2 - v**2)."""
    _x, _y, a, b, c, _log_opacity = ellipse
    dx, dy, u, v, _squares = offsets
    grad_u, grad_v = grad * u, grad * v
    by_u, by_v = tl.sum(grad_u) * (2 * LN_2), tl.sum(grad_v) * (2 * LN_2)
    return (
        by_u * a,
        by_u * b + by_v * c,
        tl.sum(grad_u * dx) * (-2 * LN_2),
        tl.sum(grad_u * dy) * (-2 * LN_2),
        tl.sum(grad_v * dy) * (-2 * LN_2),
        tl.sum(grad) * LN_2,
    )


def _with_fields(record: Lanes, first: tl.constexpr, values: Lanes) -> Lanes:
    """Return `record` [RECORD], with scalars put in from the field `first` on."""
    for index in tl.static_range(len(values)):
        record = tl.where(tl.arange(0, RECORD) == first + index, values[index], record)
    return record


@kernel(warps=_WARPS)
def _rasterize_backward(
    records: Pointer,
    starts: Pointer,
    splats: Pointer,
    image: Pointer,
    d_image: Pointer,
    d_records: Pointer,
    width: int,
    height: int,
    fx: float,
    fy: float,
    cx: float,
    cy: float,
    geometry: tl.constexpr,
) -> None:
    centers, places, inside = _program_pixels(width, height)
    pixels, d_pixels, stride = image + places, d_image + places, tl.cast(width, tl.int64) * height
    d_pixel_color = load3(d_pixels, stride, inside)
    # Alpha is 1 - transmittance, so it acts as a background of -1, where the other channels include theirs.
    d_alpha = tl.load(d_pixels + stride * ALPHA_CHANNEL, inside, 0.0)
    behind = d_alpha * (tl.load(pixels + stride * ALPHA_CHANNEL, inside, 0.0) - 1.0)
    behind += dot(d_pixel_color, load3(pixels, stride, inside))
    if geometry:
        ray = view_ray(centers[0], centers[1], (fx, fy, cx, cy))
        d_pixel_inv_depth = tl.load(d_pixels + stride * INV_DEPTH_CHANNEL, inside, 0.0)
        d_pixel_normal = load3(d_pixels + stride * NORMAL_CHANNEL, stride, inside)
        d_pixel_median = tl.load(d_pixels + stride * MEDIAN_CHANNEL, inside, 0.0)
        behind += d_pixel_inv_depth * tl.load(pixels + stride * INV_DEPTH_CHANNEL, inside, 0.0)
        behind += dot(d_pixel_normal, load3(pixels + stride * NORMAL_CHANNEL, stride, inside))

    transmittance = tl.where(inside, 1.0, 0.0)
    queue, waiting, splat, following = _program_splats(starts, splats)
    record = _load_record(records, splat, waiting > 0)
    while (waiting > 0) & _any_active(transmittance):
        ellipse, color, inv_distance, normal = record
        d_record = d_records + splat.to(tl.int64) * RECORD + tl.arange(0, RECORD)
        record = _load_record(records, following, waiting > 1)
        splat, following = following, tl.load(queue + 2, waiting > 2, 0)
        queue, waiting = queue + 1, waiting - 1

        alpha, offsets = _splat_alpha(ellipse, centers, transmittance)
        weight = alpha * transmittance
        d_weight = dot(d_pixel_color, color)
        share = _with_fields(tl.zeros((RECORD,), tl.float32), COLOR, _weighted_sums(d_pixel_color, weight))
        if geometry:
            facing = dot(ray, normal)
            d_weight += d_pixel_inv_depth * inv_distance * facing + dot(d_pixel_normal, normal)
            d_median = at_median(d_pixel_median, transmittance, weight)
            d_inv_depth = d_pixel_inv_depth * weight + d_median
            share = _with_fields(share, INV_DISTANCE, (tl.sum(d_inv_depth * facing),))
            d_normal = mix(d_pixel_normal, weight, ray, d_inv_depth * inv_distance)
            share = _with_fields(share, NORMAL, _weighted_sums(d_normal, 1.0))
        transmittance -= weight
        behind -= d_weight * weight
        root = tl.rsqrt(1.0 - alpha)  # squared, this is a reciprocal in fewer instructions than a division
        grad = d_weight * weight - behind * alpha * (root * root)
        share = _with_fields(share, ELLIPSE, _ellipse_gradient(ellipse, offsets, grad))
        share = _with_fields(share, ABS_GRAD_FIELD, (tl.sum(tl.abs(grad) * offsets[4]), tl.sum(weight)))
        tl.atomic_add(d_record, share, share != 0.0, sem="relaxed")


@kernel(warps=4)
def _move_densify_stats(d_records: Pointer, stats: Pointer, count: int, wanted: int) -> None:
    splat = program_items(_SPLATS)
    d_record = d_records + splat * RECORD
    weight_sum = tl.load(d_record + WEIGHT_SUM_FIELD, splat < count, 0.0)
    visible = weight_sum > 0.0
    abs_grad = tl.load(d_record + ABS_GRAD_FIELD, visible, 0.0)
    tl.store(d_record + ABS_GRAD_FIELD, 0.0, visible)
    tl.store(d_record + WEIGHT_SUM_FIELD, 0.0, visible)
    if wanted:
        totals = stats + splat * DENSIFY_STATS
        tl.store(totals + ABS_GRAD, tl.load(totals + ABS_GRAD, visible, 0.0) + abs_grad, visible)
        tl.store(totals + WEIGHT_SUM, tl.load(totals + WEIGHT_SUM, visible, 0.0) + weight_sum, visible)
        tl.store(totals + VIEW_COUNT, tl.load(totals + VIEW_COUNT, visible, 0.0) + 1.0, visible)


def rasterize_backward(
    projected: Projected, tiles: Tiles, trace: tuple[Tensor, ...], image: Tensor, d_image: Tensor, stats: Tensor | None
) -> Tensor:
    records, count, lens = projected.records, len(projected.records), projected.lens
    d_records = torch.zeros_like(records)
    settings = lens.width, lens.height, *lens[:4], len(image) == ALL_CHANNELS
    programs = (len(tiles.starts) - 1) * _PATCHES
    _rasterize_backward(records, tiles.starts, tiles.splats, image, d_image, d_records, *settings, programs=programs)
    totals = d_records if stats is None else stats
    _move_densify_stats(d_records, totals, count, stats is not None, programs=ceil_div(count, _SPLATS))
    return d_records
