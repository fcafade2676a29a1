"""The rasteriser's backward pass on the GPU: front to back again, by the same rule as nvs.kernels.cpu.

Each patch adds its share of a splat's gradient atomically, so the last bits of the sum differ from run to run.
"""

import torch
import triton.language as tl
from torch import Tensor

from nvs.kernels.formulas.depth_normal import towards
from nvs.kernels.formulas.operations import Lanes
from nvs.kernels.formulas.vectors import Vector, dot, mix
from nvs.kernels.gpu.patch import PATCHES, WARPS, any_lit, load_record, own_pixels, own_splats, splat_alpha
from nvs.kernels.gpu.runtime.jit import Pointer, kernel, pieces
from nvs.kernels.gpu.runtime.memory import own_items
from nvs.kernels.splat_layout import (
    ABS_GRAD,
    ALL_CHANNELS,
    ALPHA_CHANNEL,
    COLOR,
    DENSIFY_STATS,
    ELLIPSE,
    INV_DEPTH_CHANNEL,
    INV_DISTANCE,
    MEDIAN_CHANNEL,
    NORMAL,
    NORMAL_CHANNEL,
    RECORD,
    VIEW_COUNT,
    WEIGHT_SUM,
    Projected,
    Tiles,
)

# Usage travels in the unused fields of a gradient.
_STRAIN_FIELD = NORMAL + 3
_COVERAGE_FIELD = _STRAIN_FIELD + 1

_LN_2 = 0.6931471805599453
_SPLATS = 256  # of one program; no fewer than its threads, so that only one of them reads what it then overwrites


def _three_planes(pixels: Pointer, plane: Lanes, inside: Lanes) -> Vector:
    return tl.load(pixels, inside, 0.0), tl.load(pixels + plane, inside, 0.0), tl.load(pixels + 2 * plane, inside, 0.0)


def _weighted_sums(d_pixels: Vector, weight: Lanes) -> Vector:
    return tl.sum(d_pixels[0] * weight), tl.sum(d_pixels[1] * weight), tl.sum(d_pixels[2] * weight)


def _ellipse_gradient(ellipse: Lanes, offsets: Lanes, slope: Lanes) -> Lanes:
    """From `slope`, the gradient by ln alpha = ln 2 (log_opacity - u**2 - v**2)."""
    _x, _y, a, b, c, _log_opacity = ellipse
    dx, dy, u, v, _squares = offsets
    slope_u, slope_v = slope * u, slope * v
    by_u, by_v = tl.sum(slope_u) * (2 * _LN_2), tl.sum(slope_v) * (2 * _LN_2)
    return (
        by_u * a,
        by_u * b + by_v * c,
        tl.sum(slope_u * dx) * (-2 * _LN_2),
        tl.sum(slope_u * dy) * (-2 * _LN_2),
        tl.sum(slope_v * dy) * (-2 * _LN_2),
        tl.sum(slope) * _LN_2,
    )


def _with_fields(record: Lanes, first: tl.constexpr, values: Lanes) -> Lanes:
    """`record` [RECORD], with scalars put in from the field `first` on."""
    for index in tl.static_range(len(values)):
        record = tl.where(tl.arange(0, RECORD) == first + index, values[index], record)
    return record


@kernel(warps=WARPS)
def _rasterise_backward(
    records: Pointer,
    starts: Pointer,
    splats: Pointer,
    planes: Pointer,
    d_planes: Pointer,
    d_records: Pointer,
    width: int,
    height: int,
    fx: float,
    fy: float,
    cx: float,
    cy: float,
    geometry: tl.constexpr,
) -> None:
    centres, places, inside = own_pixels(width, height)
    pixels, d_pixels, plane = planes + places, d_planes + places, tl.cast(width, tl.int64) * height
    d_pixel_colour = _three_planes(d_pixels, plane, inside)
    # Alpha is 1 - transmittance, so it acts as a background of -1, where the other planes include theirs.
    d_alpha = tl.load(d_pixels + plane * ALPHA_CHANNEL, inside, 0.0)
    behind = d_alpha * (tl.load(pixels + plane * ALPHA_CHANNEL, inside, 0.0) - 1.0)
    behind += dot(d_pixel_colour, _three_planes(pixels, plane, inside))
    if geometry:
        eye = towards(centres[0], centres[1], (fx, fy, cx, cy))
        d_pixel_nearness = tl.load(d_pixels + plane * INV_DEPTH_CHANNEL, inside, 0.0)
        d_pixel_normal = _three_planes(d_pixels + plane * NORMAL_CHANNEL, plane, inside)
        d_pixel_median = tl.load(d_pixels + plane * MEDIAN_CHANNEL, inside, 0.0)
        behind += d_pixel_nearness * tl.load(pixels + plane * INV_DEPTH_CHANNEL, inside, 0.0)
        behind += dot(d_pixel_normal, _three_planes(pixels + plane * NORMAL_CHANNEL, plane, inside))

    light = tl.where(inside, 1.0, 0.0)
    queue, waiting, splat, following = own_splats(starts, splats)
    record = load_record(records, splat, waiting > 0)
    while (waiting > 0) & any_lit(light):
        ellipse, color, closeness, normal = record
        d_record = d_records + splat.to(tl.int64) * RECORD + tl.arange(0, RECORD)
        record = load_record(records, following, waiting > 1)
        splat, following = following, tl.load(queue + 2, waiting > 2, 0)
        queue, waiting = queue + 1, waiting - 1

        alpha, offsets = splat_alpha(ellipse, centres, light)
        weight = alpha * light
        light_after = light - weight
        worth = dot(d_pixel_colour, color)
        share = _with_fields(tl.zeros((RECORD,), tl.float32), COLOR, _weighted_sums(d_pixel_colour, weight))
        if geometry:
            facing = dot(eye, normal)
            worth += d_pixel_nearness * closeness * facing + dot(d_pixel_normal, normal)
            d_median = tl.where((light > 0.5) & (light_after <= 0.5), d_pixel_median, 0.0)
            d_nearness = d_pixel_nearness * weight + d_median
            share = _with_fields(share, INV_DISTANCE, (tl.sum(d_nearness * facing),))
            d_normal = mix(d_pixel_normal, weight, eye, d_nearness * closeness)
            share = _with_fields(share, NORMAL, _weighted_sums(d_normal, 1.0))
        light = light_after
        behind -= worth * weight
        root = tl.rsqrt(1.0 - alpha)  # squared, this is a reciprocal in fewer instructions than a division
        slope = worth * weight - behind * alpha * (root * root)
        share = _with_fields(share, ELLIPSE, _ellipse_gradient(ellipse, offsets, slope))
        share = _with_fields(share, _STRAIN_FIELD, (tl.sum(tl.abs(slope) * offsets[4]), tl.sum(weight)))
        tl.atomic_add(d_record, share, share != 0.0, sem="relaxed")


@kernel(warps=4)
def _move_usage(d_records: Pointer, densify_stats: Pointer, count: int, wanted: int) -> None:
    splat = own_items(_SPLATS)
    d_record = d_records + splat * RECORD
    coverage = tl.load(d_record + _COVERAGE_FIELD, splat < count, 0.0)
    sighted = coverage > 0.0
    strain = tl.load(d_record + _STRAIN_FIELD, sighted, 0.0)
    tl.store(d_record + _STRAIN_FIELD, 0.0, sighted)
    tl.store(d_record + _COVERAGE_FIELD, 0.0, sighted)
    if wanted:
        totals = densify_stats + splat * DENSIFY_STATS
        tl.store(totals + ABS_GRAD, tl.load(totals + ABS_GRAD, sighted, 0.0) + strain, sighted)
        tl.store(totals + WEIGHT_SUM, tl.load(totals + WEIGHT_SUM, sighted, 0.0) + coverage, sighted)
        tl.store(totals + VIEW_COUNT, tl.load(totals + VIEW_COUNT, sighted, 0.0) + 1.0, sighted)


def rasterise_backward(
    projected: Projected,
    tiles: Tiles,
    trace: tuple[Tensor, ...],
    planes: Tensor,
    d_planes: Tensor,
    densify_stats: Tensor | None,
) -> Tensor:
    records, count = projected.records, len(projected.records)
    d_records = torch.zeros_like(records)
    settings = projected.width, projected.height, *projected.lens[:4], len(planes) == ALL_CHANNELS
    programs = (len(tiles.starts) - 1) * PATCHES
    _rasterise_backward(records, tiles.starts, tiles.splats, planes, d_planes, d_records, *settings, programs=programs)
    totals = d_records if densify_stats is None else densify_stats
    _move_usage(d_records, totals, count, densify_stats is not None, programs=pieces(count, _SPLATS))
    return d_records
