"""This is the rasterizer on the GPU. Both passes go front to back; cpu.rasterize_backward derives the gradient.

A program is a single warp with one patch of a tile. It needs no barrier or shared memory, and it stops as soon as its
own pixels are opaque. It reads its tile's list in batches, with a lane for each entry, and loads only the records that
reach its patch. Those are then broadcast one at a time, by shuffles. Records are loaded one batch ahead, and the list
two, so that no splat waits for memory.

In the backward pass each lane first sums its own pixels, and the warp then sums all fields of the gradient together.
Each patch adds its share of a splat's gradient atomically, so the last bits of the sum differ from run to run.
"""

import torch
import triton.language as tl
from torch import Tensor

from nvs.kernels.formulas.depth_normal import view_ray
from nvs.kernels.formulas.operations import LN_2, Lanes
from nvs.kernels.formulas.rasterize import alpha_blend, at_median
from nvs.kernels.formulas.vectors import Vector, dot, mix, plus, scaled
from nvs.kernels.gpu.binning import PATCH, PATCHES, TILE
from nvs.kernels.gpu.runtime.jit import Floats, Pointer, Unaligned, ceil_div, kernel
from nvs.kernels.gpu.runtime.memory import load3, load_floats, load_record, program_items
from nvs.kernels.gpu.runtime.warp import LANES, broadcast_lane, pop_lowest_bit, sum_each
from nvs.kernels.splat_layout import (
    ABS_GRAD,
    ABS_GRAD_FIELD,
    ALL_CHANNELS,
    ALPHA_CHANNEL,
    COLOR,
    DENSIFY_STATS,
    ELLIPSE,
    INV_DEPTH_CHANNEL,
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
_LANE_PIXELS = PATCH * PATCH // LANES  # They lie in one column. Blocks of pixels are [_LANE_PIXELS, LANES].
_SPLATS = 256  # A program has no fewer splats than threads, so only one thread reads what it then overwrites.


def _program_pixels(width: int, height: int) -> Lanes:
    """Return the centres (x [LANES], y) of this program's pixels, their offsets, and whether they are in the image."""
    tile, patch, lane = tl.program_id(0) // PATCHES, tl.program_id(0) % PATCHES, tl.arange(0, LANES)
    x = tile % tl.cdiv(width, TILE) * TILE + patch % 2 * PATCH + lane % PATCH
    top = tile // tl.cdiv(width, TILE) * TILE + patch // 2 * PATCH
    y = top + tl.arange(0, _LANE_PIXELS)[:, None] * (LANES // PATCH) + lane[None, :] // PATCH
    centers = x.to(tl.float32) + 0.5, y.to(tl.float32) + 0.5
    return centers, y * width + x[None, :], (x[None, :] < width) & (y < height)


def _view_rays(centers: Lanes, intrinsics: Floats) -> Vector:
    return view_ray(centers[0][None, :], centers[1], load_floats(intrinsics, 4))


def _program_list(starts: Pointer, entries: Pointer) -> Lanes:
    """Return where the list of this program's tile begins, and its length."""
    bounds = starts + tl.program_id(0) // PATCHES
    return entries + tl.load(bounds), tl.load(bounds + 1) - tl.load(bounds)


def _load_entries(queue: Pointer, length: Lanes, first: Lanes) -> Lanes:
    place = first + tl.arange(0, LANES)
    return tl.load(queue + place, place < length, 0)


def _load_batch(records: Pointer, entries: Lanes) -> Lanes:
    """Return the splats and records of those `entries` that reach this patch, and a mask with a bit for each lane."""
    splats, reaches = entries >> PATCHES, (entries >> tl.program_id(0) % PATCHES) & 1
    return splats, load_record(_record_of(records, splats), reaches != 0), tl.sum(reaches << tl.arange(0, LANES), 0)


def _broadcast_record(record: Lanes, lane: Lanes) -> Lanes:
    """Return that lane's record in all lanes. The compiler drops the shuffles of the fields that are not used."""
    ellipse, color, inv_distance, normal = record
    (inv_distance,) = broadcast_lane((inv_distance,), lane)
    return broadcast_lane(ellipse, lane), broadcast_lane(color, lane), inv_distance, broadcast_lane(normal, lane)


def _record_of(records: Pointer, splat: Lanes) -> Pointer:
    return records + splat.to(tl.int64) * RECORD


def _greatest(values: Lanes) -> Lanes:
    """Positive floats compare as integers, of which a warp finds the greatest in one instruction."""
    return tl.max(tl.max(values.to(tl.int32, bitcast=True), 0), 0).to(tl.float32, bitcast=True)


def _splat_alpha(ellipse: Lanes, centers: Lanes, transmittance: Lanes) -> Lanes:
    """Return one splat's alpha at each pixel, and (dx [LANES], dy, u, u**2 + v**2)."""
    x, y, a, b, c, log_opacity = ellipse
    dx, dy = centers[0] - x, centers[1] - y
    u = a * dx + b * dy
    alpha, _weight, _contributes, squared_radius = alpha_blend(u, c * dy, log_opacity, transmittance)
    return alpha, (dx, dy, u, squared_radius)


@kernel(warps=_WARPS)
def _rasterize(
    records: Pointer,
    starts: Pointer,
    entries: Unaligned,
    image: Pointer,
    width: int,
    height: int,
    intrinsics: Floats,
    background: Floats,
    geometry: tl.constexpr,
) -> None:
    centers, offsets, inside = _program_pixels(width, height)
    transmittance = tl.where(inside, 1.0, 0.0)
    zero = tl.zeros_like(transmittance)
    color, normal = (zero, zero, zero), (zero, zero, zero)
    inv_depth, median = zero, zero
    ray = _view_rays(centers, intrinsics)
    queue, length = _program_list(starts, entries)
    batch, following = _load_batch(records, _load_entries(queue, length, 0)), _load_entries(queue, length, LANES)
    done = 0
    while (done < length) & (_greatest(transmittance) > MIN_TRANSMITTANCE):
        _splats, batch_records, pending = batch
        done += LANES
        batch, following = _load_batch(records, following), _load_entries(queue, length, done + LANES)
        while pending != 0:
            lane, pending = pop_lowest_bit(pending)
            ellipse, splat_color, inv_distance, splat_normal = _broadcast_record(batch_records, lane)
            weight = _splat_alpha(ellipse, centers, transmittance)[0] * transmittance
            color = plus(color, scaled(splat_color, weight))
            if geometry:
                splat_inv_depth = dot(ray, splat_normal) * inv_distance
                inv_depth += splat_inv_depth * weight
                median = tl.where(transmittance > 0.5, splat_inv_depth, median)
                normal = plus(normal, scaled(splat_normal, weight))
            transmittance -= weight

    pixels, stride = image + offsets, tl.cast(width, tl.int64) * height
    color = plus(color, scaled(load_floats(background, 3), transmittance))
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
    settings = lens.width, lens.height, lens, background, channels == ALL_CHANNELS
    programs = (len(tiles.starts) - 1) * PATCHES
    _rasterize(projected.records, tiles.starts, tiles.splats, image, *settings, programs=programs)
    return image, ()


def _lane_sums(d_pixels: Vector, weight: Lanes) -> Vector:
    return tl.sum(d_pixels[0] * weight, 0), tl.sum(d_pixels[1] * weight, 0), tl.sum(d_pixels[2] * weight, 0)


def _ellipse_gradient(ellipse: Lanes, offsets: Lanes, grad: Lanes) -> Lanes:
    """Return each lane's share, without `_field_factors`. `grad` is by ln alpha = ln 2 (log_opacity - u**2 - v**2)."""
    _x, _y, a, b, c, _log_opacity = ellipse
    dx, dy, u, _squared_radius = offsets
    grad_u, grad_dy = grad * u, grad * dy
    by_u, by_v = tl.sum(grad_u, 0), tl.sum(grad_dy, 0) * c
    return (
        by_u * a,
        by_u * b + by_v * c,
        by_u * dx,
        tl.sum(grad_u * dy, 0),
        tl.sum(grad_dy * dy, 0) * c,
        tl.sum(grad, 0),
    )


def _field_factors(field: Lanes) -> Lanes:
    """Return the constant factors of the gradient's fields, which are cheapest to apply after the sums."""
    factor = tl.where(field < ELLIPSE + 2, 2 * LN_2, -2 * LN_2)
    return tl.where(field < ELLIPSE + 5, factor, tl.where(field < COLOR, LN_2, 1.0))


@kernel(warps=_WARPS)
def _rasterize_backward(
    records: Pointer,
    starts: Pointer,
    entries: Unaligned,
    image: Pointer,
    d_image: Pointer,
    d_records: Pointer,
    width: int,
    height: int,
    intrinsics: Floats,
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
        ray = _view_rays(centers, intrinsics)
        d_pixel_inv_depth = tl.load(d_pixels + stride * INV_DEPTH_CHANNEL, inside, 0.0)
        d_pixel_normal = load3(d_pixels + stride * NORMAL_CHANNEL, stride, inside)
        d_pixel_median = tl.load(d_pixels + stride * MEDIAN_CHANNEL, inside, 0.0)
        behind += d_pixel_inv_depth * tl.load(pixels + stride * INV_DEPTH_CHANNEL, inside, 0.0)
        behind += dot(d_pixel_normal, load3(pixels + stride * NORMAL_CHANNEL, stride, inside))

    # Lane i adds the i-th sum to the record. The two statistics follow the fields that have a gradient.
    lane, with_gradient = tl.arange(0, LANES), NORMAL + 3 if geometry else COLOR + 3
    field = tl.where(lane < with_gradient, lane, lane - with_gradient + ABS_GRAD_FIELD)
    factors = _field_factors(field)

    transmittance = tl.where(inside, 1.0, 0.0)
    queue, length = _program_list(starts, entries)
    batch, following = _load_batch(records, _load_entries(queue, length, 0)), _load_entries(queue, length, LANES)
    done = 0
    while (done < length) & (_greatest(transmittance) > MIN_TRANSMITTANCE):
        splats, batch_records, pending = batch
        done += LANES
        batch, following = _load_batch(records, following), _load_entries(queue, length, done + LANES)
        while pending != 0:
            source, pending = pop_lowest_bit(pending)
            ellipse, color, inv_distance, normal = _broadcast_record(batch_records, source)
            d_record = _record_of(d_records, broadcast_lane((splats,), source)[0])
            alpha, offsets = _splat_alpha(ellipse, centers, transmittance)
            if _greatest(alpha) > 0.0:
                weight = alpha * transmittance
                d_weight = dot(d_pixel_color, color)
                shares: Lanes = _lane_sums(d_pixel_color, weight)
                if geometry:
                    facing = dot(ray, normal)
                    d_weight += d_pixel_inv_depth * inv_distance * facing + dot(d_pixel_normal, normal)
                    d_inv_depth = d_pixel_inv_depth * weight + at_median(d_pixel_median, transmittance, weight)
                    d_normal = mix(d_pixel_normal, weight, ray, d_inv_depth * inv_distance)
                    shares += (tl.sum(d_inv_depth * facing, 0),)
                    shares += _lane_sums(d_normal, 1.0)
                transmittance -= weight
                behind -= d_weight * weight
                root = tl.rsqrt(1.0 - alpha)  # squared, this is a reciprocal in fewer instructions than a division
                grad = d_weight * weight - behind * alpha * (root * root)
                statistics = tl.sum(tl.abs(grad) * offsets[3], 0), tl.sum(weight, 0)
                total = sum_each(_ellipse_gradient(ellipse, offsets, grad) + shares + statistics) * factors
                tl.atomic_add(d_record + field, total, lane < with_gradient + 2, sem="relaxed")


@kernel(warps=4)
def _clear_gradients(d_records: Pointer, right_sides: Pointer, count: int) -> None:
    splat = program_items(_SPLATS)[:, None]
    in_view = tl.load(right_sides + splat, splat < count, 0) > 0
    tl.store(d_records + splat * RECORD + tl.arange(0, RECORD)[None, :], 0.0, in_view)


@kernel(warps=4)
def _move_densify_stats(d_records: Pointer, right_sides: Pointer, stats: Pointer, count: int, wanted: int) -> None:
    splat = program_items(_SPLATS)
    d_record = d_records + splat * RECORD
    in_view = tl.load(right_sides + splat, splat < count, 0) > 0
    weight_sum = tl.load(d_record + WEIGHT_SUM_FIELD, in_view, 0.0)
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
    d_records, right_sides = torch.empty_like(records), projected.boxes[2]
    _clear_gradients(d_records, right_sides, count, programs=ceil_div(count, _SPLATS))
    settings = lens.width, lens.height, lens, len(image) == ALL_CHANNELS
    programs = (len(tiles.starts) - 1) * PATCHES
    _rasterize_backward(records, tiles.starts, tiles.splats, image, d_image, d_records, *settings, programs=programs)
    totals = d_records if stats is None else stats
    _move_densify_stats(d_records, right_sides, totals, count, stats is not None, programs=ceil_div(count, _SPLATS))
    return d_records
