"""This is the rasterizer's backward pass on the CPU. It also sums the densification statistics, such as absgrad.

It goes front to back again, over only the patches that the forward pass blended, but one splat at a time, so that
its sums stay in registers. For each pixel it keeps `behind`: the gradient times all that is still to be blended. A
splat of alpha a and weight w then has

    d loss / d ln a = w (gradient . its values) - behind a / (1 - a).
"""

import numpy as np
import torch
from numba.cpython.unsafe.numbers import trailing_zeros
from torch import Tensor

from nvs.kernels import splat_layout as layout
from nvs.kernels.cpu import rasterize as forward
from nvs.kernels.cpu.binning import SlottedTiles
from nvs.kernels.cpu.patch_lists import PATCHES, patch_bits
from nvs.kernels.cpu.rasterize import (
    LANE_X,
    LANE_Y,
    LAYER,
    PATCH_X,
    PATCH_Y,
    Region,
    alpha_blend,
    at_median,
    dot,
    plus,
    scaled,
)
from nvs.kernels.cpu.runtime import buffers
from nvs.kernels.cpu.runtime.jit import Jobs, Kernel, inline
from nvs.kernels.cpu.runtime.memory import Memory, accumulate, broadcast, broadcast3, load, prefetch, scratch, store
from nvs.kernels.cpu.runtime.simd import LANES, Vec, absolute, any_lane, full, lane_sums, where
from nvs.kernels.formulas.operations import LN_2
from nvs.kernels.splat_layout import BLOCK, COLOR, ELLIPSE, NORMAL, RECORD, Projected, Tiles

# The state has the gradient of each channel in the layer of that number, and then these.
_TRANSMITTANCE_LAYER = layout.ALL_CHANNELS
_BEHIND_LAYER = layout.ALL_CHANNELS + 1
_RAY_LAYER = layout.ALL_CHANNELS + 2  # and the next: the x and y of `view_ray`
_STATE_FLOATS = (layout.ALL_CHANNELS + 4) * LAYER

_IS_GRADIENT = (np.arange(RECORD) < layout.ABS_GRAD_FIELD).astype(np.float32)

_AHEAD = 16  # pairs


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
def _fill_view_rays(state: Memory, region: Region, lens: Memory) -> None:
    for patch in range(PATCHES):
        across, up, _ = forward.patch_pixels(region, patch, lens)[2]
        store(state, _RAY_LAYER * LAYER + patch * LANES, across)
        store(state, (_RAY_LAYER + 1) * LAYER + patch * LANES, up)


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
        d_weight = dot(d_pixel, color)
        d_color = plus(d_color, scaled(d_pixel, weight))
        if geometry:
            normal, inv_distance = broadcast3(records, at + NORMAL), broadcast(records, at + layout.INV_DISTANCE)
            ray = load(state, _RAY_LAYER * LAYER + here), load(state, (_RAY_LAYER + 1) * LAYER + here), full(1)
            facing = dot(normal, ray)
            d_pixel_inv_depth = load(state, layout.INV_DEPTH_CHANNEL * LAYER + here)
            d_pixel_normal = _three_layers(state, layout.NORMAL_CHANNEL, here)
            d_weight += d_pixel_inv_depth * inv_distance * facing + dot(d_pixel_normal, normal)
            d_median = at_median(load(state, layout.MEDIAN_CHANNEL * LAYER + here), transmittance, weight)
            d_inv_depth = d_pixel_inv_depth * weight + d_median
            d_inv_distance += d_inv_depth * facing
            d_normal = plus(plus(d_normal, scaled(d_pixel_normal, weight)), scaled(ray, d_inv_depth * inv_distance))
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
    masks: Memory,
    width: int,
    height: int,
    lens: Memory,
    image: Memory,
    d_image: Memory,
    d_slots: Memory,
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
            _fill_view_rays(state, region, lens)
        for pair in range(first, starts[tile + 1]):
            coming = np.uint64(min(pair + _AHEAD, end - 1))  # type: ignore[arg-type]
            prefetch(records, splats[coming] * RECORD)
            prefetch(d_slots, slots[coming] * RECORD)
            todo, at = patch_bits(masks, tile, pair) if pair < end else 0, splats[np.uint64(pair)] * RECORD
            if not todo:
                gradient = full(0)
            elif channels == layout.RGBA_CHANNELS:  # two calls, so that each is compiled without the test
                gradient = _pair_gradient(state, records, at, region, todo, False)
            else:
                gradient = _pair_gradient(state, records, at, region, todo, True)
            store(d_slots, slots[np.uint64(pair)] * RECORD, gradient)


@Kernel
def _gather(jobs: Jobs, shares: Memory, owners: Memory, right_sides: Memory, d_slots: Memory, stats: Memory) -> None:
    """Add each splat's extra slots to its own, and move the statistics out of that."""
    count = len(right_sides)
    for share in jobs:
        for extra in range(shares[2 * share + 1], shares[2 * share + 3]):
            accumulate(d_slots, owners[np.uint64(extra)] * RECORD, load(d_slots, (count + extra) * RECORD))
        for block in range(shares[2 * share], shares[2 * share + 2], BLOCK):
            if not any_lane(load(right_sides, block) > 0):
                continue
            for splat in range(block, block + BLOCK):
                seen, at = right_sides[np.uint64(splat)] > 0, splat * RECORD
                if len(stats) and seen:
                    weight_sum, row = d_slots[np.uint64(at + layout.WEIGHT_SUM_FIELD)], splat * layout.DENSIFY_STATS
                    stats[np.uint64(row + layout.ABS_GRAD)] += d_slots[np.uint64(at + layout.ABS_GRAD_FIELD)]
                    stats[np.uint64(row + layout.WEIGHT_SUM)] += weight_sum
                    stats[np.uint64(row + layout.VIEW_COUNT)] += np.float32(weight_sum > 0)
                store(d_slots, at, where(load(_IS_GRADIENT, 0) > 0, load(d_slots, at), 0.0))


def rasterize_backward(
    projected: Projected, tiles: Tiles, trace: tuple[Tensor, ...], image: Tensor, d_image: Tensor, stats: Tensor | None
) -> Tensor:
    assert isinstance(tiles, SlottedTiles)
    masks, ends = trace
    count = len(projected.records)
    d_slots = buffers.empty(count + len(tiles.owners), RECORD)
    pairing = (tiles.starts, ends, tiles.splats, tiles.slots, masks)
    frame = projected.lens.width, projected.lens.height, np.array(projected.lens, np.float32)
    _backward(projected.records, *pairing, *frame, image, d_image, d_slots, jobs=len(ends))
    stats = torch.empty(0, device="cpu") if stats is None else stats
    _gather(tiles.shares.ravel(), tiles.owners, projected.boxes[2], d_slots, stats, jobs=len(tiles.shares) - 1)
    return d_slots[:count]
