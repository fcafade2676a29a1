"""This is the rasterizer's backward pass on the CPU. It also sums the densification statistics, such as absgrad.

It goes front to back again, over only the patches that the forward pass touched. For each pixel it keeps `behind`:
the gradient times all that is still to be blended. A splat of alpha a and weight w then has

    d loss / d ln a = w (gradient . its values) - behind a / (1 - a).
"""

import numpy as np
import torch
from numba.cpython.unsafe.numbers import trailing_zeros
from torch import Tensor

from nvs.kernels import splat_layout as layout
from nvs.kernels.cpu import rasterize as forward
from nvs.kernels.cpu.binning import SlottedTiles
from nvs.kernels.cpu.rasterize import LANE_X, LANE_Y, LAYER, PATCH_X, PATCH_Y, PATCHES, Region, alpha_blend, at_median
from nvs.kernels.cpu.runtime import buffers
from nvs.kernels.cpu.runtime.jit import Jobs, Kernel, bind, inline
from nvs.kernels.cpu.runtime.memory import Memory, accumulate, broadcast, broadcast3, load, prefetch, scratch, store
from nvs.kernels.cpu.runtime.simd import LANES, Vec, absolute, full, lane_sums, where
from nvs.kernels.formulas import vectors
from nvs.kernels.formulas.operations import LN_2
from nvs.kernels.splat_layout import COLOR, ELLIPSE, NORMAL, RECORD, Projected, Tiles

# The state has the gradient of each channel in the layer of that number, and then these.
_TRANSMITTANCE_LAYER = layout.ALL_CHANNELS
_BEHIND_LAYER = layout.ALL_CHANNELS + 1
_RAY_LAYER = layout.ALL_CHANNELS + 2  # and the next: the x and y of `view_ray`
_STATE_FLOATS = (layout.ALL_CHANNELS + 4) * LAYER

_IS_GRADIENT = (np.arange(RECORD) < layout.ABS_GRAD_FIELD).astype(np.float32)

_AHEAD = 8  # pairs
_JOB = 4096  # splats

_dot, _plus, _scaled = bind(vectors.dot), bind(vectors.plus), bind(vectors.scaled)


@inline
def _begin(state: Memory, region: Region, image: Memory, d_image: Memory, count: int) -> None:
    forward.fill(state, _BEHIND_LAYER, 0.0)
    for channel in range(count):
        forward.read_channel(d_image, channel, region, state, channel)
        if channel != layout.MEDIAN_CHANNEL:
            forward.read_channel(image, channel, region, state, _TRANSMITTANCE_LAYER)
            # Alpha is 1 - transmittance, so it acts as a background of -1, where the other channels include theirs.
            shift = 1.0 if channel == layout.ALPHA_CHANNEL else 0.0
            for here in range(0, PATCHES * LANES, LANES):
                value = load(state, _TRANSMITTANCE_LAYER * LAYER + here) - shift
                accumulate(state, _BEHIND_LAYER * LAYER + here, value * load(state, channel * LAYER + here))
    forward.reset_transmittance(state, _TRANSMITTANCE_LAYER, region)


@inline
def _three_layers(state: Memory, layer: int, here: int) -> Vec:
    at = layer * LAYER + here
    return load(state, at), load(state, at + LAYER), load(state, at + 2 * LAYER)


@inline
def _pair_gradient(state: Memory, records: Memory, at: int, region: Region, todo: int, geometry: bool) -> Vec:
    """Return the gradient by one splat's record from the patches `todo`, with its statistics in the spare lanes."""
    a, b, c = broadcast3(records, at + ELLIPSE + 2)
    log_opacity = broadcast(records, at + ELLIPSE + 5)
    color = broadcast3(records, at + COLOR)
    corner_dx = load(LANE_X, 0) + (region[0] - broadcast(records, at + ELLIPSE))
    corner_dy = load(LANE_Y, 0) + (region[1] - broadcast(records, at + ELLIPSE + 1))
    corner_u, corner_v = a * corner_dx + b * corner_dy, c * corner_dy
    # Each `by_` sums d loss / d ln alpha over pixels, times the factors in its name.
    by_one = by_u = by_v = by_ux = by_uy = by_vy = d_inv_distance = abs_grad = weight_sum = full(0)
    d_color = d_normal = full(0), full(0), full(0)
    while todo:
        patch = trailing_zeros(todo)
        todo &= todo - 1
        x, y = broadcast(PATCH_X, patch), broadcast(PATCH_Y, patch)
        u, v = corner_u + a * x + b * y, corner_v + c * y
        here = patch * LANES
        transmittance = load(state, _TRANSMITTANCE_LAYER * LAYER + here)
        alpha, weight, _, squared_radius = alpha_blend(u, v, log_opacity, transmittance)
        store(state, _TRANSMITTANCE_LAYER * LAYER + here, transmittance - weight)

        d_pixel = _three_layers(state, 0, here)
        d_weight = _dot(d_pixel, color)
        d_color = _plus(d_color, _scaled(d_pixel, weight))
        if geometry:
            normal, inv_distance = broadcast3(records, at + NORMAL), broadcast(records, at + layout.INV_DISTANCE)
            ray = load(state, _RAY_LAYER * LAYER + here), load(state, (_RAY_LAYER + 1) * LAYER + here), full(1)
            facing = _dot(normal, ray)
            d_pixel_inv_depth = load(state, layout.INV_DEPTH_CHANNEL * LAYER + here)
            d_pixel_normal = _three_layers(state, layout.NORMAL_CHANNEL, here)
            d_weight += d_pixel_inv_depth * inv_distance * facing + _dot(d_pixel_normal, normal)
            d_median = at_median(load(state, layout.MEDIAN_CHANNEL * LAYER + here), transmittance, weight)
            d_inv_depth = d_pixel_inv_depth * weight + d_median
            d_inv_distance += d_inv_depth * facing
            d_normal = _plus(_plus(d_normal, _scaled(d_pixel_normal, weight)), _scaled(ray, d_inv_depth * inv_distance))
        own = d_weight * weight
        behind = load(state, _BEHIND_LAYER * LAYER + here) - own
        store(state, _BEHIND_LAYER * LAYER + here, behind)

        grad = own - behind * (alpha / (1.0 - alpha))
        grad_u, grad_v = grad * u, grad * v
        by_one += grad
        by_u += grad_u
        by_v += grad_v
        by_ux += grad_u * x
        by_uy += grad_u * y
        by_vy += grad_v * y
        abs_grad += absolute(grad) * squared_radius
        weight_sum += weight

    fall = full(2 * LN_2)  # ln alpha = ln 2 (log_opacity - u**2 - v**2)
    d_ellipse = (
        by_u * a * fall,
        (by_u * b + by_v * c) * fall,
        (by_ux + by_u * corner_dx) * -fall,
        (by_uy + by_u * corner_dy) * -fall,
        (by_vy + by_v * corner_dy) * -fall,
        by_one * LN_2,
    )
    return lane_sums(d_ellipse + d_color + (d_inv_distance,) + d_normal + (abs_grad, weight_sum))


@Kernel
def _backward(
    jobs: Jobs,
    records: Memory,
    starts: Memory,
    ends: Memory,
    splats: Memory,
    slots: Memory,
    patches: Memory,
    width: int,
    height: int,
    lens: Memory,
    image: Memory,
    d_image: Memory,
    d_slots: Memory,
    filled: Memory,
) -> None:
    channels = len(image) // (width * height)
    state = scratch(_STATE_FLOATS)
    for tile in jobs:
        first, end = np.int64(starts[tile]), np.int64(ends[tile])
        if first == end:
            continue
        region = forward.tile_region(tile, width, height)
        _begin(state, region, image, d_image, channels)
        if channels == layout.ALL_CHANNELS:
            forward.fill_view_rays(state, _RAY_LAYER, region, lens)
        for pair in range(first, end):
            coming = np.uint64(min(pair + _AHEAD, end - 1))  # type: ignore[arg-type]
            prefetch(records, splats[coming] * RECORD)
            prefetch(d_slots, slots[coming] * RECORD)
            todo = patches[np.uint64(pair)]
            if todo:
                at, slot = splats[np.uint64(pair)] * RECORD, np.uint32(slots[np.uint64(pair)])
                if channels == layout.RGBA_CHANNELS:  # two calls, so that each is compiled without the test
                    store(d_slots, slot * RECORD, _pair_gradient(state, records, at, region, todo, False))
                else:
                    store(d_slots, slot * RECORD, _pair_gradient(state, records, at, region, todo, True))
                filled[slot] = 1


@Kernel
def _gather(jobs: Jobs, first_slots: Memory, d_slots: Memory, filled: Memory, d_records: Memory, stats: Memory) -> None:
    count = len(first_slots) - 1
    lanes = scratch(RECORD)
    for job in jobs:
        for splat in range(job * _JOB, min(job * _JOB + _JOB, count)):
            start, end = first_slots[splat], first_slots[splat + 1]
            if start == end:
                continue
            total = full(0)
            for slot in range(start, end):
                total += where(full(filled[np.uint64(slot)]) > 0, load(d_slots, slot * RECORD), 0.0)
            store(d_records, splat * RECORD, total * load(_IS_GRADIENT, 0))
            if len(stats):
                store(lanes, 0, total)
                stats[np.uint64(splat * layout.DENSIFY_STATS + layout.ABS_GRAD)] += lanes[layout.ABS_GRAD_FIELD]
                stats[np.uint64(splat * layout.DENSIFY_STATS + layout.WEIGHT_SUM)] += lanes[layout.WEIGHT_SUM_FIELD]
                stats[np.uint64(splat * layout.DENSIFY_STATS + layout.VIEW_COUNT)] += lanes[layout.WEIGHT_SUM_FIELD] > 0


def rasterize_backward(
    projected: Projected, tiles: Tiles, trace: tuple[Tensor, ...], image: Tensor, d_image: Tensor, stats: Tensor | None
) -> Tensor:
    assert isinstance(tiles, SlottedTiles)
    patches, ends = trace
    count, pairs = len(projected.records), len(tiles.splats)
    d_slots, filled = buffers.empty(pairs, RECORD), np.zeros(pairs, np.uint8)
    pairing = (tiles.starts, ends, tiles.splats, tiles.slots, patches)
    frame = projected.lens.width, projected.lens.height, np.array(projected.lens, np.float32)
    _backward(projected.records, *pairing, *frame, image, d_image, d_slots, filled, jobs=len(ends))
    d_records = buffers.empty(count, RECORD)
    stats = torch.empty(0, device="cpu") if stats is None else stats
    _gather(tiles.first_slots, d_slots, filled, d_records, stats, jobs=-(-count // _JOB))
    return d_records
