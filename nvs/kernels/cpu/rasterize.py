"""This is the rasterizer's forward pass on the CPU. It blends one patch of `patch_lists` at a time.

The state of a tile is scratch memory [layers, PATCHES, LANES], and a set of its patches is the bits of an int64.
"""

import numpy as np
import torch
from torch import Tensor

from nvs.kernels import splat_layout as layout
from nvs.kernels.cpu.binning import TILE
from nvs.kernels.cpu.patch_lists import (
    CHUNK,
    LIST_LENGTH,
    PATCH,
    PATCHES,
    SIDE,
    drop_patch,
    find_patches,
    list_patch,
    list_row,
)
from nvs.kernels.cpu.runtime import buffers
from nvs.kernels.cpu.runtime.jit import Jobs, Kernel, bind, inline, unrolled
from nvs.kernels.cpu.runtime.memory import (
    Memory,
    accumulate,
    broadcast,
    broadcast3,
    load,
    load_quads,
    load_row,
    scratch,
    scratch_ints,
    store,
    store_quads,
    store_row,
)
from nvs.kernels.cpu.runtime.simd import LANES, Vec, any_lane, full, joined, parts, where
from nvs.kernels.formulas import depth_normal, vectors
from nvs.kernels.formulas import rasterize as formulas
from nvs.kernels.splat_layout import COLOR, ELLIPSE, NORMAL, RECORD, Projected, Rgb, Tiles

# A layer has one vector of padding, because layers exactly 4 KiB apart would suffer from 4K aliasing.
LAYER = (PATCHES + 1) * LANES

# These are the centres of a patch's pixels, from its corner, and the corners of the patches, from the tile's.
LANE_X = (np.arange(LANES) % PATCH + 0.5).astype(np.float32)
LANE_Y = (np.arange(LANES) // PATCH + 0.5).astype(np.float32)
PATCH_X = (np.arange(PATCHES) % SIDE * PATCH).astype(np.float32)
PATCH_Y = (np.arange(PATCHES) // SIDE * PATCH).astype(np.float32)

_TRANSMITTANCE_LAYER = layout.ALL_CHANNELS  # It follows a layer for each channel.
_STATE_FLOATS = (layout.ALL_CHANNELS + 1) * LAYER

alpha_blend, at_median = bind(formulas.alpha_blend), bind(formulas.at_median)
_view_ray, dot, plus, scaled = bind(depth_normal.view_ray), bind(vectors.dot), bind(vectors.plus), bind(vectors.scaled)

Places = tuple[int, int, int, int]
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
def patch_pixels(region: Region, patch: int, lens: Memory) -> Vec:
    """Return the x and y of a patch's pixels in the image, and their `view_ray`."""
    x, y = load(LANE_X, 0) + PATCH_X[patch] + region[0], load(LANE_Y, 0) + PATCH_Y[patch] + region[1]
    return x, y, _view_ray(x, y, (broadcast(lens, 0), broadcast(lens, 1), broadcast(lens, 2), broadcast(lens, 3)))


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
def _field(records: Memory, places: Places, field: int) -> Vec:
    """Return one field of four records, each in a vector of its own, joined."""
    a, b, c, d = places
    return joined(
        broadcast(records, a + field),
        broadcast(records, b + field),
        broadcast(records, c + field),
        broadcast(records, d + field),
    )


@inline
def _four_alphas(records: Memory, places: Places, x: Vec, y: Vec) -> Vec:
    dx, dy = x - _field(records, places, ELLIPSE), y - _field(records, places, ELLIPSE + 1)
    u = _field(records, places, ELLIPSE + 2) * dx + _field(records, places, ELLIPSE + 3) * dy
    return alpha_blend(u, _field(records, places, ELLIPSE + 4) * dy, _field(records, places, ELLIPSE + 5), full(1))[0]


@inline
def _first_few(alphas: Vec, count: int) -> Vec:
    """Make all but the first `count` of four alphas zero."""
    return alphas[0], alphas[1] * int(count > 1), alphas[2] * int(count > 2), alphas[3] * int(count > 3)


@inline
def _attenuate(alpha: Vec, transmittance: Vec) -> Vec:
    """Return a splat's weight, and the transmittance behind it.

    That goes on falling in a finished pixel, which keeps the comparison out of the chain from one splat to the next.
    """
    weight = alpha * transmittance
    return where(transmittance > layout.MIN_TRANSMITTANCE, weight, 0.0), transmittance - weight


@inline
def _blend_one(item: int, carried: Vec, given: Memory) -> Vec:
    """Add one of four splats to a patch's sums."""
    transmittance, (color, alpha, inv_depth, normal, median) = carried
    records, places, alphas, ray, geometry = given
    at = places[item]
    weight, behind = _attenuate(alphas[item], transmittance)
    if geometry:
        own_normal = broadcast3(records, at + NORMAL)
        own_inv_depth = dot(own_normal, ray) * broadcast(records, at + layout.INV_DISTANCE)
        inv_depth += weight * own_inv_depth
        normal = plus(normal, scaled(own_normal, weight))
        median += at_median(own_inv_depth, transmittance, weight)
    color = plus(color, scaled(broadcast3(records, at + COLOR), weight))
    return behind, (color, alpha + weight, inv_depth, normal, median)


_blend_four = unrolled(4, _blend_one)


@inline
def _four_places(splat_of: Memory, pairs: Memory, item: int) -> Places:
    """Return where the records of four items of a list are."""
    a, b = splat_of[np.uint32(pairs[item])], splat_of[np.uint32(pairs[item + 1])]
    c, d = splat_of[np.uint32(pairs[item + 2])], splat_of[np.uint32(pairs[item + 3])]
    return a * RECORD, b * RECORD, c * RECORD, d * RECORD


@inline
def _blend(state: Memory, here: int, pixels: Vec, splats: Memory, count: int, opaque: Vec, geometry: bool) -> int:
    """Blend the `count` listed splats into a patch. Return how many that took, which is fewer if it became opaque."""
    zero, (records, splat_of, pairs), (x, y, ray) = full(0), splats, pixels
    sums = (zero, zero, zero), zero, zero, (zero, zero, zero), zero
    carried = load(state, _TRANSMITTANCE_LAYER * LAYER + here), sums
    places = _four_places(splat_of, pairs, 0)
    alphas = parts(_four_alphas(records, places, x, y))
    for item in range(4, count, 4):  # The next four alphas are computed while the last four are blended.
        next_places = _four_places(splat_of, pairs, item)
        next_alphas = parts(_four_alphas(records, next_places, x, y))
        carried = _blend_four(0, carried, (records, places, alphas, ray, geometry))
        places, alphas = next_places, next_alphas
        # A finished pixel's transmittance must not fall to denormal numbers, which some CPUs handle very slowly.
        transmittance, sums = carried
        carried = where(transmittance > layout.MIN_TRANSMITTANCE, transmittance, 0.0), sums
        if not any_lane(transmittance > opaque):
            count = item
            break
    else:
        carried = _blend_four(0, carried, (records, places, _first_few(alphas, (count - 1) % 4 + 1), ray, geometry))
    transmittance, (color, alpha, inv_depth, normal, median) = carried
    store(state, _TRANSMITTANCE_LAYER * LAYER + here, transmittance)
    channels = color[0], color[1], color[2], alpha, inv_depth, normal[0], normal[1], normal[2], median
    for channel in range(layout.ALL_CHANNELS if geometry else layout.RGBA_CHANNELS):
        accumulate(state, channel * LAYER + here, channels[channel])
    return count


@inline
def _add_background(state: Memory, background: Memory) -> None:
    for here in range(0, PATCHES * LANES, LANES):
        uncovered = 1.0 - load(state, layout.ALPHA_CHANNEL * LAYER + here)
        for channel in range(3):
            accumulate(state, channel * LAYER + here, uncovered * broadcast(background, channel))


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
    tolerance: float,
    image: Memory,
    masks: Memory,
    ends: Memory,
) -> None:
    channels = len(image) // (width * height)
    state, entries, pairs = scratch(_STATE_FLOATS), scratch_ints(LIST_LENGTH), scratch_ints(LIST_LENGTH)
    listed, opaque = (records, splats, pairs), full(max(layout.MIN_TRANSMITTANCE, tolerance / 2))
    for tile in jobs:
        region = tile_region(tile, width, height)
        for layer in range(channels):
            fill(state, layer, 0.0)
        active = reset_transmittance(state, _TRANSMITTANCE_LAYER, region)
        first, end = np.int64(starts[tile]), np.int64(starts[tile + 1])
        while active and first < end:
            last = min(first + CHUNK, end)
            find_patches(records, splats, tile, first, last, region, tolerance, masks)
            for row in range(SIDE):
                in_row = list_row(masks, tile, first, last, row, entries)
                for patch in range(row * SIDE, row * SIDE + SIDE if in_row else 0):
                    count = list_patch(entries, in_row, patch - row * SIDE, first, pairs)
                    blended, here = 0, patch * LANES
                    if count and active >> patch & 1:
                        pixels = patch_pixels(region, patch, lens)
                        if channels == layout.RGBA_CHANNELS:  # two calls, so that each is compiled without the test
                            blended = _blend(state, here, pixels, listed, count, opaque, False)
                        else:
                            blended = _blend(state, here, pixels, listed, count, opaque, True)
                        goes_on = any_lane(load(state, _TRANSMITTANCE_LAYER * LAYER + here) > opaque)
                        active ^= int(not goes_on) << patch
                    for item in range(blended, count):  # The backward pass must skip these too.
                        drop_patch(masks, tile, pairs[item], patch)
            first = last
        ends[tile] = first
        _add_background(state, background)
        for channel in range(channels):
            _write_channel(state, channel, region, image, channel)


def rasterize(projected: Projected, tiles: Tiles, background: Rgb, channels: int) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Return the image, and for the backward pass the masks of what was blended, and where each tile ended."""
    width, height, tile_count = projected.lens.width, projected.lens.height, len(tiles.starts) - 1
    image = buffers.empty(channels, height, width)
    masks = buffers.empty(2, len(tiles.splats) + LANES * tile_count, dtype=torch.int32)
    ends = buffers.empty(tile_count, dtype=torch.int32)
    frame = width, height, np.array(projected.lens, np.float32), np.array(background, np.float32)
    tolerance = float(projected.tolerance)
    _forward(projected.records, tiles.starts, tiles.splats, *frame, tolerance, image, masks, ends, jobs=tile_count)
    return image, (masks, ends)
