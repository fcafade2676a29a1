"""The rasteriser's backward pass on the CPU.

It goes front to back again, over only the patches that the forward pass coloured. For each pixel it keeps `behind`:
the gradient times all that is still to be blended. A splat of alpha a and weight w then has

    d loss / d ln a = w (gradient . its values) - behind a / (1 - a).
"""

import numpy as np
import torch
from numba.cpython.unsafe.numbers import trailing_zeros
from torch import Tensor

from nvs.kernels.cpu.binning import SlottedTiles
from nvs.kernels.cpu.runtime import buffers
from nvs.kernels.cpu.runtime.jit import Jobs, Kernel, bind, inline
from nvs.kernels.cpu.runtime.memory import (
    Memory,
    accumulate,
    broadcast,
    broadcast_three,
    load,
    prefetch,
    scratch,
    store,
)
from nvs.kernels.cpu.runtime.simd import LANES, Vec, absolute, exp2, full, lane_sums, where
from nvs.kernels.cpu.tile import (
    LANE_X,
    LANE_Y,
    LAYER,
    PATCH_X,
    PATCH_Y,
    PATCHES,
    aim,
    fill,
    light_up,
    place,
    read_plane,
)
from nvs.kernels.formulas import vectors
from nvs.kernels.splat_layout import (
    ABS_GRAD,
    ALL_CHANNELS,
    ALPHA_CHANNEL,
    COLOR,
    DENSIFY_STATS,
    ELLIPSE,
    INV_DEPTH_CHANNEL,
    INV_DISTANCE,
    LOG_MIN_ALPHA,
    MEDIAN_CHANNEL,
    MIN_TRANSMITTANCE,
    NORMAL,
    NORMAL_CHANNEL,
    RECORD,
    RGBA_CHANNELS,
    VIEW_COUNT,
    WEIGHT_SUM,
    Projected,
)

# The state has the gradient of each plane in the layer of that number, and then these.
_LIGHT_LAYER = ALL_CHANNELS
_BEHIND_LAYER = ALL_CHANNELS + 1
_EYE_LAYER = ALL_CHANNELS + 2  # and the next: the x and y of `towards`
_STATE_FLOATS = (ALL_CHANNELS + 4) * LAYER

# A pair's usage travels in the unused lanes of its gradient.
_STRAIN_LANE = NORMAL + 3
_COVERAGE_LANE = NORMAL + 4
_IS_GRADIENT = (np.arange(RECORD) < _STRAIN_LANE).astype(np.float32)

_LN_2 = 0.6931471805599453
_AHEAD = 8  # pairs
_JOB = 4096  # splats

_dot, _plus, _scaled = bind(vectors.dot), bind(vectors.plus), bind(vectors.scaled)


@inline
def _begin(state: Memory, region: tuple[int, int, int, int], planes: Memory, d_planes: Memory, count: int) -> None:
    fill(state, _BEHIND_LAYER, 0.0)
    for plane in range(count):
        read_plane(d_planes, plane, region, state, plane)
        if plane != MEDIAN_CHANNEL:
            read_plane(planes, plane, region, state, _LIGHT_LAYER)
            # Alpha is 1 - transmittance, so it acts as a background of -1, where the other planes include theirs.
            shift = 1.0 if plane == ALPHA_CHANNEL else 0.0
            for here in range(0, PATCHES * LANES, LANES):
                value = load(state, _LIGHT_LAYER * LAYER + here) - shift
                accumulate(state, _BEHIND_LAYER * LAYER + here, value * load(state, plane * LAYER + here))
    light_up(state, _LIGHT_LAYER, region)


@inline
def _three_layers(state: Memory, layer: int, here: int) -> Vec:
    at = layer * LAYER + here
    return load(state, at), load(state, at + LAYER), load(state, at + 2 * LAYER)


@inline
def _pair_gradient(
    state: Memory, records: Memory, at: int, region: tuple[int, int, int, int], todo: int, geometry: bool
) -> Vec:
    """The gradient by one splat's record from the patches `todo`, with its usage."""
    a, b, c = broadcast_three(records, at + ELLIPSE + 2)
    log_opacity = broadcast(records, at + ELLIPSE + 5)
    color = broadcast_three(records, at + COLOR)
    corner_dx = load(LANE_X, 0) + (region[0] - broadcast(records, at + ELLIPSE))
    corner_dy = load(LANE_Y, 0) + (region[1] - broadcast(records, at + ELLIPSE + 1))
    corner_u, corner_v = a * corner_dx + b * corner_dy, c * corner_dy
    # Sums over pixels of d loss / d ln alpha, alone and times what their names say.
    by_one = by_u = by_v = by_ux = by_uy = by_vy = d_closeness = strain = coverage = full(0)
    d_colour = d_normal = full(0), full(0), full(0)
    while todo:
        patch = trailing_zeros(todo)
        todo &= todo - 1
        x, y = broadcast(PATCH_X, patch), broadcast(PATCH_Y, patch)
        u, v = corner_u + a * x + b * y, corner_v + c * y
        power = log_opacity - v * v - u * u
        here = patch * LANES
        light = load(state, _LIGHT_LAYER * LAYER + here)
        counts = (power >= LOG_MIN_ALPHA) & (light > MIN_TRANSMITTANCE)
        alpha = where(counts, exp2(power), 0.0)
        weight = where(counts, exp2(power) * light, 0.0)  # rounded as in the forward pass, so both stop alike
        light_after = light - weight
        store(state, _LIGHT_LAYER * LAYER + here, light_after)

        d_pixel = _three_layers(state, 0, here)
        worth = _dot(d_pixel, color)
        d_colour = _plus(d_colour, _scaled(d_pixel, weight))
        if geometry:
            normal, closeness = broadcast_three(records, at + NORMAL), broadcast(records, at + INV_DISTANCE)
            eye = load(state, _EYE_LAYER * LAYER + here), load(state, (_EYE_LAYER + 1) * LAYER + here), full(1)
            facing = _dot(normal, eye)
            d_pixel_nearness = load(state, INV_DEPTH_CHANNEL * LAYER + here)
            d_pixel_normal = _three_layers(state, NORMAL_CHANNEL, here)
            worth += d_pixel_nearness * closeness * facing + _dot(d_pixel_normal, normal)
            d_median = where((light > 0.5) & (light_after <= 0.5), load(state, MEDIAN_CHANNEL * LAYER + here), 0.0)
            d_nearness = d_pixel_nearness * weight + d_median
            d_closeness += d_nearness * facing
            d_normal = _plus(_plus(d_normal, _scaled(d_pixel_normal, weight)), _scaled(eye, d_nearness * closeness))
        own = worth * weight
        behind = load(state, _BEHIND_LAYER * LAYER + here) - own
        store(state, _BEHIND_LAYER * LAYER + here, behind)

        slope = own - behind * (alpha / (1.0 - alpha))
        slope_u, slope_v = slope * u, slope * v
        by_one += slope
        by_u += slope_u
        by_v += slope_v
        by_ux += slope_u * x
        by_uy += slope_u * y
        by_vy += slope_v * y
        strain += absolute(slope) * (log_opacity - power)
        coverage += weight

    fall = full(2 * _LN_2)  # ln alpha = ln 2 (log_opacity - u**2 - v**2)
    d_ellipse = (
        by_u * a * fall,
        (by_u * b + by_v * c) * fall,
        (by_ux + by_u * corner_dx) * -fall,
        (by_uy + by_u * corner_dy) * -fall,
        (by_vy + by_v * corner_dy) * -fall,
        by_one * _LN_2,
    )
    return lane_sums(d_ellipse + d_colour + (d_closeness,) + d_normal + (strain, coverage))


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
    planes: Memory,
    d_planes: Memory,
    d_slots: Memory,
    filled: Memory,
) -> None:
    plane_count = len(planes) // (width * height)
    state = scratch(_STATE_FLOATS)
    for tile in jobs:
        first, end = np.int64(starts[tile]), np.int64(ends[tile])
        if first == end:
            continue
        region = place(tile, width, height)
        _begin(state, region, planes, d_planes, plane_count)
        if plane_count == ALL_CHANNELS:
            aim(state, _EYE_LAYER, region, lens)
        for pair in range(first, end):
            coming = np.uint64(min(pair + _AHEAD, end - 1))  # type: ignore[arg-type]
            prefetch(records, splats[coming] * RECORD)
            prefetch(d_slots, slots[coming] * RECORD)
            todo = patches[np.uint64(pair)]
            if todo:
                at, slot = splats[np.uint64(pair)] * RECORD, np.uint32(slots[np.uint64(pair)])
                if plane_count == RGBA_CHANNELS:  # two calls, so that each is compiled without the test
                    store(d_slots, slot * RECORD, _pair_gradient(state, records, at, region, todo, False))
                else:
                    store(d_slots, slot * RECORD, _pair_gradient(state, records, at, region, todo, True))
                filled[slot] = 1


@Kernel
def _gather(
    jobs: Jobs, first_slots: Memory, d_slots: Memory, filled: Memory, d_records: Memory, densify_stats: Memory
) -> None:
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
            if len(densify_stats):
                store(lanes, 0, total)
                densify_stats[np.uint64(splat * DENSIFY_STATS + ABS_GRAD)] += lanes[_STRAIN_LANE]
                densify_stats[np.uint64(splat * DENSIFY_STATS + WEIGHT_SUM)] += lanes[_COVERAGE_LANE]
                densify_stats[np.uint64(splat * DENSIFY_STATS + VIEW_COUNT)] += lanes[_COVERAGE_LANE] > 0


def rasterise_backward(
    projected: Projected,
    tiles: SlottedTiles,
    trace: tuple[Tensor, ...],
    planes: Tensor,
    d_planes: Tensor,
    densify_stats: Tensor | None,
) -> Tensor:
    patches, ends = trace
    count, pairs = len(projected.records), len(tiles.splats)
    d_slots, filled = buffers.empty(pairs, RECORD), np.zeros(pairs, np.uint8)
    pairing = (tiles.starts, ends, tiles.splats, tiles.slots, patches)
    picture = projected.width, projected.height, np.array(projected.lens, np.float32)
    _backward(projected.records, *pairing, *picture, planes, d_planes, d_slots, filled, jobs=len(ends))
    d_records = buffers.empty(count, RECORD)
    densify_stats = torch.empty(0, device="cpu") if densify_stats is None else densify_stats
    _gather(tiles.first_slots, d_slots, filled, d_records, densify_stats, jobs=-(-count // _JOB))
    return d_records
