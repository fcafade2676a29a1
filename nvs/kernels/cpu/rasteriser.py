"""The rasteriser's forward pass on the CPU. It notes which patches each pair coloured, for the backward pass."""

import numpy as np
import torch
from numba.cpython.unsafe.numbers import trailing_zeros
from torch import Tensor

from nvs.kernels.cpu.runtime import buffers
from nvs.kernels.cpu.runtime.jit import Jobs, Kernel, inline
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
from nvs.kernels.cpu.runtime.simd import LANES, any_lane, exp2, where
from nvs.kernels.cpu.tile import (
    LANE_X,
    LANE_Y,
    LAYER,
    PATCH_X,
    PATCH_Y,
    PATCHES,
    aim,
    fill,
    find_patches,
    light_up,
    place,
    write_plane,
)
from nvs.kernels.splat_layout import (
    ALL_CHANNELS,
    ALPHA_CHANNEL,
    COLOR,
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
    Projected,
    Tiles,
)

# The state has one layer for each plane. Until the tile is finished, alpha's layer holds the transmittance.
# Two more have the x and y of `towards`.
_LIGHT = ALPHA_CHANNEL * LAYER
_EYE_LAYER = ALL_CHANNELS
_STATE_FLOATS = (ALL_CHANNELS + 2) * LAYER


@inline
def _blend(
    state: Memory, records: Memory, at: int, left: int, top: int, todo: int, lit: int, geometry: bool
) -> tuple[int, int]:
    """Blend one splat into the patches `todo`. Returns those that it coloured, and those still lit."""
    a, b, c = broadcast_three(records, at + ELLIPSE + 2)
    log_opacity = broadcast(records, at + ELLIPSE + 5)
    color = broadcast_three(records, at + COLOR)
    dx = load(LANE_X, 0) + (left - broadcast(records, at + ELLIPSE))
    dy = load(LANE_Y, 0) + (top - broadcast(records, at + ELLIPSE + 1))
    corner_u, corner_v = a * dx + b * dy, c * dy
    coloured = 0
    while todo:
        patch, bit = trailing_zeros(todo), todo & -todo
        todo ^= bit
        x, y = broadcast(PATCH_X, patch), broadcast(PATCH_Y, patch)
        u, v = corner_u + a * x + b * y, corner_v + c * y
        power = log_opacity - v * v - u * u
        here = patch * LANES
        light = load(state, _LIGHT + here)
        counts = (power >= LOG_MIN_ALPHA) & (light > MIN_TRANSMITTANCE)
        weight = where(counts, exp2(power) * light, 0.0)
        light_after = light - weight
        store(state, _LIGHT + here, light_after)
        for channel in range(3):
            accumulate(state, channel * LAYER + here, weight * color[channel])
        if geometry:
            normal, eye = broadcast_three(records, at + NORMAL), _EYE_LAYER * LAYER + here
            facing = normal[0] * load(state, eye) + normal[1] * load(state, eye + LAYER) + normal[2]
            nearness = facing * broadcast(records, at + INV_DISTANCE)
            accumulate(state, INV_DEPTH_CHANNEL * LAYER + here, weight * nearness)
            accumulate(state, MEDIAN_CHANNEL * LAYER + here, where((light > 0.5) & (light_after <= 0.5), nearness, 0.0))
            for axis in range(3):
                accumulate(state, (NORMAL_CHANNEL + axis) * LAYER + here, weight * normal[axis])
        coloured |= bit & -int(any_lane(counts))
        lit ^= bit & int(any_lane(light_after > MIN_TRANSMITTANCE)) - 1
    return coloured, lit


@inline
def _finish(state: Memory, background: Memory) -> None:
    for patch in range(PATCHES):
        light = load(state, _LIGHT + patch * LANES)
        for channel in range(3):
            accumulate(state, channel * LAYER + patch * LANES, light * broadcast(background, channel))
        store(state, _LIGHT + patch * LANES, 1.0 - light)


@Kernel
def _forward(
    jobs: Jobs,
    records: Memory,
    starts: Memory,
    splats: Memory,
    width: int,
    height: int,
    lens: Memory,
    background: Memory,
    planes: Memory,
    patches: Memory,
    ends: Memory,
) -> None:
    plane_count = len(planes) // (width * height)
    state = scratch(_STATE_FLOATS)
    for tile in jobs:
        region = place(tile, width, height)
        left, top = region[:2]
        for layer in range(plane_count):
            fill(state, layer, 0.0)
        lit = light_up(state, ALPHA_CHANNEL, region)
        if plane_count == ALL_CHANNELS:
            aim(state, _EYE_LAYER, region, lens)
        first, end = np.int64(starts[tile]), np.int64(starts[tile + 1])
        while lit and first < end:
            last = min(first + LANES, end)
            find_patches(records, splats, first, last, left, top, patches)
            for coming in range(last, min(last + LANES, end)):
                prefetch(records, splats[np.uint64(coming)] * RECORD)
            for pair in range(first, last):
                todo = patches[np.uint64(pair)] & lit
                if todo:
                    at = splats[np.uint64(pair)] * RECORD
                    if plane_count == RGBA_CHANNELS:  # two calls, so that each is compiled without the test
                        todo, lit = _blend(state, records, at, left, top, todo, lit, False)
                    else:
                        todo, lit = _blend(state, records, at, left, top, todo, lit, True)
                patches[np.uint64(pair)] = todo
            first = last
        ends[tile] = first
        _finish(state, background)
        for plane in range(plane_count):
            write_plane(state, plane, region, planes, plane)


def rasterise(
    projected: Projected, tiles: Tiles, background: tuple[float, float, float], plane_count: int
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The planes, and a trace for the backward pass: the patches that each pair coloured, and where each tile ended."""
    width, height, tile_count = projected.width, projected.height, len(tiles.starts) - 1
    planes = buffers.empty(plane_count, height, width)
    patches = buffers.empty(len(tiles.splats), dtype=torch.int64)
    ends = buffers.empty(tile_count, dtype=torch.int32)
    picture = width, height, np.array(projected.lens, np.float32), np.array(background, np.float32)
    _forward(projected.records, tiles.starts, tiles.splats, *picture, planes, patches, ends, jobs=tile_count)
    return planes, (patches, ends)
