"""This is the rasterizer's forward pass on the CPU. It records which patches each pair touched.

A tile is 8 x 8 patches of 4 x 4 pixels. One vector is one patch, and a set of patches is the bits of an int64. The
state of a tile is scratch memory [layers, PATCHES, LANES], small enough for the first-level cache.
"""

import numpy as np
import torch
from numba.cpython.unsafe.numbers import trailing_zeros
from torch import Tensor

from nvs.kernels import splat_layout as layout
from nvs.kernels.cpu.binning import TILE
from nvs.kernels.cpu.runtime import buffers
from nvs.kernels.cpu.runtime.jit import Jobs, Kernel, bind, inline
from nvs.kernels.cpu.runtime.memory import (
    Memory,
    accumulate,
    broadcast,
    broadcast3,
    load,
    load3,
    load_quads,
    load_row,
    prefetch,
    scratch,
    scratch_ints,
    store,
    store_quads,
    store_row,
    transpose,
)
from nvs.kernels.cpu.runtime.simd import LANES, any_lane, exp2, floor, where
from nvs.kernels.formulas import depth_normal, vectors
from nvs.kernels.formulas import rasterize as formulas
from nvs.kernels.splat_layout import COLOR, ELLIPSE, NORMAL, RECORD, Projected, Rgb, Tiles

PATCH = 4
SIDE = TILE // PATCH
PATCHES = SIDE * SIDE
# A layer has one vector of padding, because layers exactly 4 KiB apart would suffer from 4K aliasing.
LAYER = (PATCHES + 1) * LANES

# These are the centres of a patch's pixels, from its corner, and the corners of the patches, from the tile's.
LANE_X = (np.arange(LANES) % PATCH + 0.5).astype(np.float32)
LANE_Y = (np.arange(LANES) // PATCH + 0.5).astype(np.float32)
PATCH_X = (np.arange(PATCHES) % SIDE * PATCH).astype(np.float32)
PATCH_Y = (np.arange(PATCHES) // SIDE * PATCH).astype(np.float32)

# The state has a layer for each channel, and two more for the x and y of `view_ray`. Until the tile is finished,
# alpha's layer holds the transmittance.
_TRANSMITTANCE = layout.ALPHA_CHANNEL * LAYER
_RAY_LAYER = layout.ALL_CHANNELS
_STATE_FLOATS = (layout.ALL_CHANNELS + 2) * LAYER
_RECORDS_FLOATS = RECORD * LANES
_HALF_ROWS = SIDE // 2 * LANES
_SLACK = 0.01  # pixels, so that rounding never hides a patch that is touched

alpha_blend, at_median = bind(formulas.alpha_blend), bind(formulas.at_median)
_x_extent, _view_ray, _clamp = bind(formulas.x_extent), bind(depth_normal.view_ray), bind(vectors.clamp)

Region = tuple[int, int, int, int]  # This is a tile's left and top, and the image's width and height.


@inline
def tile_region(tile: int, width: int, height: int) -> Region:
    columns = (width + TILE - 1) // TILE
    return tile % columns * TILE, tile // columns * TILE, width, height


@inline
def fill(state: Memory, layer: int, value: float) -> None:
    for patch in range(PATCHES):
        store(state, layer * LAYER + patch * LANES, value)


@inline
def reset_transmittance(state: Memory, layer: int, region: Region) -> int:
    """Set a layer of transmittance to 1, and to 0 beyond the image. Return the active patches, which are not all 0."""
    left, top, width, height = region
    active = 0
    for patch in range(PATCHES):
        inside = (load(LANE_X, 0) + PATCH_X[patch] < width - left) & (load(LANE_Y, 0) + PATCH_Y[patch] < height - top)
        store(state, layer * LAYER + patch * LANES, where(inside, 1.0, 0.0))
        active |= int(any_lane(inside)) << patch
    return active


@inline
def fill_view_rays(state: Memory, layer: int, region: Region, lens: Memory) -> None:
    """Set two layers to the x and y of `view_ray`."""
    pinhole = broadcast(lens, 0), broadcast(lens, 1), broadcast(lens, 2), broadcast(lens, 3)
    for patch in range(PATCHES):
        x, y = load(LANE_X, 0) + PATCH_X[patch] + region[0], load(LANE_Y, 0) + PATCH_Y[patch] + region[1]
        across, up, _ = _view_ray(x, y, pinhole)
        store(state, layer * LAYER + patch * LANES, across)
        store(state, (layer + 1) * LAYER + patch * LANES, up)


@inline
def _run(layer: int, y: int, x: int) -> int:
    """Return where the run of 16 pixels at (x, y) of the tile starts."""
    return layer * LAYER + (y // PATCH * SIDE + x // PATCH) * LANES + y % PATCH * PATCH


@inline
def read_channel(image: Memory, channel: int, region: Region, state: Memory, layer: int) -> None:
    """Copy the tile's part of a channel into a layer. Pixels beyond the image get zero."""
    left, top, width, height = region
    for y in range(TILE):
        for x in range(0, TILE, LANES):
            pixels = load_row(image, (channel * height + top + y) * width, left + x, width if top + y < height else 0)
            store_quads(state, _run(layer, y, x), LANES, pixels)


@inline
def _write_channel(state: Memory, layer: int, region: Region, image: Memory, channel: int) -> None:
    left, top, width, height = region
    for y in range(min(TILE, height - top)):
        for x in range(0, TILE, LANES):
            pixels = load_quads(state, _run(layer, y, x), LANES)
            store_row(image, (channel * height + top + y) * width, left + x, width, pixels)


@inline
def _find_patches(records: Memory, splats: Memory, first: int, end: int, left: int, top: int, patches: Memory) -> None:
    """For up to 16 pairs, one in each lane, set `patches` to those that the splat's ellipse overlaps."""
    fields = scratch(_RECORDS_FLOATS)
    for lane in range(LANES):
        store(fields, lane * RECORD, load(records, splats[min(first + lane, end - 1)] * RECORD))
    transpose(fields, 0, fields, 0)
    (x, y, a), (b, c, log_opacity) = load3(fields, ELLIPSE * LANES), load3(fields, (ELLIPSE + 3) * LANES)
    ellipse = x - left, y - top, a, b, c, log_opacity
    row_bits = scratch_ints(_HALF_ROWS)  # 16 bits each: two rows of patches
    for half in range(SIDE // 2):
        store(row_bits, half * LANES, _row_bits(ellipse, 2 * half) + _row_bits(ellipse, 2 * half + 1) * (1 << SIDE))
    for lane in range(min(LANES, end - first)):
        bits = np.int64(0)
        for half in range(SIDE // 2):
            bits |= np.int64(row_bits[half * LANES + lane]) << 2 * SIDE * half
        patches[first + lane] = bits


@inline
def _row_bits(ellipse: Memory, row: int) -> Memory:
    """Return the overlapped patches of one row, as a whole number in a float: 2**end - 2**first."""
    least, greatest, hit = _x_extent(ellipse, row * PATCH + 0.5 - _SLACK, row * PATCH + PATCH - 0.5 + _SLACK)
    first = _clamp(-floor((PATCH - 0.5 + _SLACK - least) * (1 / PATCH)), 0.0, SIDE)
    end = _clamp(floor((greatest - 0.5 + _SLACK) * (1 / PATCH)) + 1.0, first, SIDE)
    return where(hit, exp2(end) - exp2(first), 0.0)


@inline
def _blend(
    state: Memory, records: Memory, at: int, left: int, top: int, todo: int, active: int, geometry: bool
) -> tuple[int, int]:
    """Blend one splat into the patches `todo`. Return those that it touched, and those that are still active."""
    a, b, c = broadcast3(records, at + ELLIPSE + 2)
    log_opacity = broadcast(records, at + ELLIPSE + 5)
    color = broadcast3(records, at + COLOR)
    dx = load(LANE_X, 0) + (left - broadcast(records, at + ELLIPSE))
    dy = load(LANE_Y, 0) + (top - broadcast(records, at + ELLIPSE + 1))
    corner_u, corner_v = a * dx + b * dy, c * dy
    touched = 0
    while todo:
        patch, bit = trailing_zeros(todo), todo & -todo
        todo ^= bit
        x, y = broadcast(PATCH_X, patch), broadcast(PATCH_Y, patch)
        u, v = corner_u + a * x + b * y, corner_v + c * y
        here = patch * LANES
        transmittance = load(state, _TRANSMITTANCE + here)
        _, weight, contributes, _ = alpha_blend(u, v, log_opacity, transmittance)
        next_transmittance = transmittance - weight
        store(state, _TRANSMITTANCE + here, next_transmittance)
        for channel in range(3):
            accumulate(state, channel * LAYER + here, weight * color[channel])
        if geometry:
            normal, ray = broadcast3(records, at + NORMAL), _RAY_LAYER * LAYER + here
            facing = normal[0] * load(state, ray) + normal[1] * load(state, ray + LAYER) + normal[2]
            inv_depth = facing * broadcast(records, at + layout.INV_DISTANCE)
            accumulate(state, layout.INV_DEPTH_CHANNEL * LAYER + here, weight * inv_depth)
            accumulate(state, layout.MEDIAN_CHANNEL * LAYER + here, at_median(inv_depth, transmittance, weight))
            for axis in range(3):
                accumulate(state, (layout.NORMAL_CHANNEL + axis) * LAYER + here, weight * normal[axis])
        touched |= bit & -int(any_lane(contributes))
        active ^= bit & int(any_lane(next_transmittance > layout.MIN_TRANSMITTANCE)) - 1
    return touched, active


@inline
def _finish(state: Memory, background: Memory) -> None:
    for patch in range(PATCHES):
        transmittance = load(state, _TRANSMITTANCE + patch * LANES)
        for channel in range(3):
            accumulate(state, channel * LAYER + patch * LANES, transmittance * broadcast(background, channel))
        store(state, _TRANSMITTANCE + patch * LANES, 1.0 - transmittance)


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
    image: Memory,
    patches: Memory,
    ends: Memory,
) -> None:
    channels = len(image) // (width * height)
    state = scratch(_STATE_FLOATS)
    for tile in jobs:
        region = tile_region(tile, width, height)
        left, top = region[:2]
        for layer in range(channels):
            fill(state, layer, 0.0)
        active = reset_transmittance(state, layout.ALPHA_CHANNEL, region)
        if channels == layout.ALL_CHANNELS:
            fill_view_rays(state, _RAY_LAYER, region, lens)
        first, end = np.int64(starts[tile]), np.int64(starts[tile + 1])
        while active and first < end:
            last = min(first + LANES, end)
            _find_patches(records, splats, first, last, left, top, patches)
            for coming in range(last, min(last + LANES, end)):
                prefetch(records, splats[np.uint64(coming)] * RECORD)
            for pair in range(first, last):
                todo = patches[np.uint64(pair)] & active
                if todo:
                    at = splats[np.uint64(pair)] * RECORD
                    if channels == layout.RGBA_CHANNELS:  # two calls, so that each is compiled without the test
                        todo, active = _blend(state, records, at, left, top, todo, active, False)
                    else:
                        todo, active = _blend(state, records, at, left, top, todo, active, True)
                patches[np.uint64(pair)] = todo
            first = last
        ends[tile] = first
        _finish(state, background)
        for channel in range(channels):
            _write_channel(state, channel, region, image, channel)


def rasterize(projected: Projected, tiles: Tiles, background: Rgb, channels: int) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Return the image, and for the backward pass the patches that each pair touched and where each tile ended."""
    width, height, tile_count = projected.lens.width, projected.lens.height, len(tiles.starts) - 1
    image = buffers.empty(channels, height, width)
    patches = buffers.empty(len(tiles.splats), dtype=torch.int64)
    ends = buffers.empty(tile_count, dtype=torch.int32)
    frame = width, height, np.array(projected.lens, np.float32), np.array(background, np.float32)
    _forward(projected.records, tiles.starts, tiles.splats, *frame, image, patches, ends, jobs=tile_count)
    return image, (patches, ends)
