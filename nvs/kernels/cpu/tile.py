"""One tile while it is being rasterised on the CPU.

A tile is 8 x 8 patches of 4 x 4 pixels. One vector is one patch, and a set of patches is the bits of an int64. The
state of a tile is scratch memory [layers, PATCHES, LANES], small enough for the first-level cache.
"""

import numpy as np

from nvs.kernels.cpu.binning import TILE
from nvs.kernels.cpu.runtime.jit import bind, inline
from nvs.kernels.cpu.runtime.memory import (
    Memory,
    broadcast,
    load,
    load_quads,
    load_row,
    scratch,
    scratch_ints,
    store,
    store_quads,
    store_row,
    transpose,
)
from nvs.kernels.cpu.runtime.simd import LANES, any_lane, exp2, floor, where
from nvs.kernels.formulas import depth_normal as plane_formulas
from nvs.kernels.formulas import rasterize as ellipse_formulas
from nvs.kernels.formulas import vectors
from nvs.kernels.splat_layout import ELLIPSE, RECORD

PATCH = 4
SIDE = TILE // PATCH
PATCHES = SIDE * SIDE
# One vector of padding: with layers exactly 4 KiB apart, CPUs mistake a load from one for a store to another.
LAYER = (PATCHES + 1) * LANES

# The centres of a patch's pixels, from its corner.
LANE_X = (np.arange(LANES) % PATCH + 0.5).astype(np.float32)
LANE_Y = (np.arange(LANES) // PATCH + 0.5).astype(np.float32)
# The corner of each patch, from the tile's.
PATCH_X = (np.arange(PATCHES) % SIDE * PATCH).astype(np.float32)
PATCH_Y = (np.arange(PATCHES) // SIDE * PATCH).astype(np.float32)

_RECORDS_FLOATS = RECORD * LANES
_HALF_ROWS = SIDE // 2 * LANES
_SLACK = 0.01  # pixels, so that rounding never hides a patch that is touched

_span = bind(ellipse_formulas.span)
_towards = bind(plane_formulas.towards)
_clamp = bind(vectors.clamp)


@inline
def place(tile: int, width: int, height: int) -> tuple[int, int, int, int]:
    """(left, top, picture width, picture height)."""
    columns = (width + TILE - 1) // TILE
    return tile % columns * TILE, tile // columns * TILE, width, height


@inline
def fill(state: Memory, layer: int, value: float) -> None:
    for patch in range(PATCHES):
        store(state, layer * LAYER + patch * LANES, value)


@inline
def light_up(state: Memory, layer: int, region: tuple[int, int, int, int]) -> int:
    """Set a layer of transmittance to 1, and to 0 beyond the picture. Returns the patches that have any light."""
    left, top, width, height = region
    lit = 0
    for patch in range(PATCHES):
        inside = (load(LANE_X, 0) + PATCH_X[patch] < width - left) & (load(LANE_Y, 0) + PATCH_Y[patch] < height - top)
        store(state, layer * LAYER + patch * LANES, where(inside, 1.0, 0.0))
        lit |= int(any_lane(inside)) << patch
    return lit


@inline
def aim(state: Memory, layer: int, region: tuple[int, int, int, int], lens: Memory) -> None:
    """Set two layers to the x and y of `towards`."""
    pinhole = broadcast(lens, 0), broadcast(lens, 1), broadcast(lens, 2), broadcast(lens, 3)
    for patch in range(PATCHES):
        x, y = load(LANE_X, 0) + PATCH_X[patch] + region[0], load(LANE_Y, 0) + PATCH_Y[patch] + region[1]
        across, up, _ = _towards(x, y, pinhole)
        store(state, layer * LAYER + patch * LANES, across)
        store(state, (layer + 1) * LAYER + patch * LANES, up)


@inline
def _run(layer: int, y: int, x: int) -> int:
    """Where the run of 16 pixels at (x, y) of the tile starts."""
    return layer * LAYER + (y // PATCH * SIDE + x // PATCH) * LANES + y % PATCH * PATCH


@inline
def read_plane(planes: Memory, plane: int, region: tuple[int, int, int, int], state: Memory, layer: int) -> None:
    """Copy the tile's part of a plane into a layer. Pixels beyond the picture get zero."""
    left, top, width, height = region
    for y in range(TILE):
        for x in range(0, TILE, LANES):
            pixels = load_row(planes, (plane * height + top + y) * width, left + x, width if top + y < height else 0)
            store_quads(state, _run(layer, y, x), LANES, pixels)


@inline
def write_plane(state: Memory, layer: int, region: tuple[int, int, int, int], planes: Memory, plane: int) -> None:
    left, top, width, height = region
    for y in range(min(TILE, height - top)):
        for x in range(0, TILE, LANES):
            pixels = load_quads(state, _run(layer, y, x), LANES)
            store_row(planes, (plane * height + top + y) * width, left + x, width, pixels)


@inline
def find_patches(records: Memory, splats: Memory, first: int, end: int, left: int, top: int, patches: Memory) -> None:
    """For up to 16 pairs, one in each lane, set `patches` to those that the splat's ellipse overlaps."""
    fields = scratch(_RECORDS_FLOATS)
    for lane in range(LANES):
        store(fields, lane * RECORD, load(records, splats[min(first + lane, end - 1)] * RECORD))
    transpose(fields, 0, fields, 0)
    ellipse = (
        load(fields, ELLIPSE * LANES) - left,
        load(fields, (ELLIPSE + 1) * LANES) - top,
        load(fields, (ELLIPSE + 2) * LANES),
        load(fields, (ELLIPSE + 3) * LANES),
        load(fields, (ELLIPSE + 4) * LANES),
        load(fields, (ELLIPSE + 5) * LANES),
    )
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
    """The overlapped patches of one row, as a whole number in a float: 2**end - 2**first."""
    least, greatest, hit = _span(ellipse, row * PATCH + 0.5 - _SLACK, row * PATCH + PATCH - 0.5 + _SLACK)
    first = _clamp(-floor((PATCH - 0.5 + _SLACK - least) * (1 / PATCH)), 0.0, SIDE)
    end = _clamp(floor((greatest - 0.5 + _SLACK) * (1 / PATCH)) + 1.0, first, SIDE)
    return where(hit, exp2(end) - exp2(first), 0.0)
