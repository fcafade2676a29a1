"""This is the second level of binning on the CPU: from a tile's pairs to a list for each of its patches.

A tile is 8 x 8 patches of 4 x 4 pixels, and one vector is one patch. Most splats touch only a few patches, so a loop
over a splat's patches would end in a mispredicted branch every few iterations. A patch's list is long, and its pixels
stay in registers while it is blended.

The patches that each pair overlaps are kept as `masks`, int32 [2, pairs + LANES x tiles], with a byte for each row of
patches. Each tile's part is followed by a vector of padding, so that whole vectors can be stored.
"""

import numpy as np

from nvs.kernels.cpu.binning import PADDING, TILE
from nvs.kernels.cpu.runtime.jit import bind, inline
from nvs.kernels.cpu.runtime.memory import (
    Memory,
    compress,
    load,
    load3,
    load_ints,
    prefetch,
    scratch,
    store,
    transpose,
)
from nvs.kernels.cpu.runtime.simd import (
    LANE_NUMBERS,
    LANES,
    Vec,
    full,
    joined,
    log2,
    maximum,
    minimum,
    nonzero,
    parts,
    truncated,
    where,
)
from nvs.kernels.formulas import rasterize as formulas
from nvs.kernels.splat_layout import ELLIPSE, LOG_MIN_ALPHA, RECORD

PATCH = 4
SIDE = TILE // PATCH
PATCHES = SIDE * SIDE
CHUNK = 4096  # pairs that are listed at a time
LIST_LENGTH = CHUNK + LANES

_RECORDS_FLOATS = RECORD * LANES
_ROW_BITS = (1 << SIDE) - 1
_MIN_REACH = 3.0  # Whatever the tolerance, a faint splat is drawn until its alpha has halved this often.
_SLACK = 0.01  # pixels, so that rounding never hides a patch that is touched

_x_extent = bind(formulas.x_extent)


@inline
def find_patches(
    records: Memory, splats: Memory, tile: int, first: int, end: int, corner: Vec, tolerance: float, masks: Memory
) -> None:
    """Set the masks of the pairs from `first` to `end`, 16 at a time. `corner` is the tile's left and top."""
    fields = scratch(_RECORDS_FLOATS)
    for group in range(first, end, LANES):
        for lane in range(LANES):
            store(fields, lane * RECORD, load(records, splats[np.uint64(group + lane)] * RECORD))
            prefetch(records, splats[np.uint64(group + lane + PADDING - LANES)] * RECORD)
        transpose(fields, 0, fields, 0)
        (x, y, a), (b, c, log_opacity) = load3(fields, ELLIPSE * LANES), load3(fields, (ELLIPSE + 3) * LANES)
        log_cutoff = maximum(minimum(log2(full(tolerance)), log_opacity - _MIN_REACH), LOG_MIN_ALPHA)
        # The ellipse at the cutoff is that of a fainter splat at the usual one.
        ellipse = x - corner[0], y - corner[1], a, b, c, log_opacity - (log_cutoff - LOG_MIN_ALPHA)
        one = truncated(where(load(LANE_NUMBERS, 0) < end - group, 1.0, 0.0))
        store(masks, _place(masks, tile, group, 0), _four_rows(ellipse, 0, one))
        store(masks, _place(masks, tile, group, 4), _four_rows(ellipse, 4, one))


@inline
def _place(masks: Memory, tile: int, pair: int, row: int) -> int:
    """Return the index of the pair's mask that has this row. Each holds four rows."""
    return np.uint64((row >> 2) * (len(masks) // 2) + tile * LANES + pair)  # type: ignore[return-value]


@inline
def _four_rows(ellipse: Vec, row: int, one: Vec) -> Vec:
    """Return the mask of the rows from `row` on. It is 0 in the lanes in which `one` is."""
    top = joined(full(row * PATCH), full((row + 1) * PATCH), full((row + 2) * PATCH), full((row + 3) * PATCH))
    least, greatest, hit = _x_extent(ellipse, top + (0.5 - _SLACK), top + (PATCH - 0.5 + _SLACK))
    first = minimum(maximum(least * (1 / PATCH) + (0.5 - _SLACK) / PATCH, 0.0), SIDE)
    end = minimum(maximum(greatest * (1 / PATCH) + (PATCH - 0.5 + _SLACK) / PATCH, first), SIDE)
    firsts, ends = parts(first), parts(where(hit, end, first))
    bits = one - one
    for index in range(4):
        bits = bits + ((one << truncated(ends[index])) - (one << truncated(firsts[index])) << index * SIDE)
    return bits


@inline
def patch_bits(masks: Memory, tile: int, pair: int) -> int:
    """Return a pair's patches as the bits of an int64."""
    return np.int64(masks[_place(masks, tile, pair, 4)]) << 32 | masks[_place(masks, tile, pair, 0)] & 0xFFFFFFFF


@inline
def drop_patch(masks: Memory, tile: int, pair: int, patch: int) -> None:
    masks[_place(masks, tile, pair, patch // SIDE)] ^= 1 << (patch & 31)


@inline
def list_row(masks: Memory, tile: int, first: int, end: int, row: int, entries: Memory) -> int:
    """List the pairs that overlap a row of patches, and count them. An entry is (pair - first, the row's byte)."""
    at, count = np.int64(_place(masks, tile, first, row)), 0
    for group in range(0, end - first, LANES):
        bits = load_ints(masks, at + group) >> (row & 3) * SIDE & _ROW_BITS
        count += compress(entries, count, (load_ints(LANE_NUMBERS, 0) + group << SIDE) + bits, nonzero(bits))
    store(entries, count, 0)
    return count


@inline
def list_patch(entries: Memory, in_row: int, column: int, first: int, pairs: Memory) -> int:
    """List the `pairs` of one patch, from the entries of its row, and count them. Valid numbers follow the list."""
    count = 0
    for group in range(0, in_row, LANES):
        entry = load_ints(entries, group)
        count += compress(pairs, count, (entry >> SIDE) + first, nonzero(entry & 1 << column))
    store(pairs, count, truncated(full(0)) + first)
    return count
