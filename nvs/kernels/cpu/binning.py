"""Binning on the CPU is a counting sort of pairs into tiles, and then a radix sort of each tile by depth, in cache."""

from dataclasses import dataclass

import numpy as np
import torch
from numba.cpython.unsafe.numbers import leading_zeros
from torch import Tensor

from nvs.kernels.cpu.runtime import buffers
from nvs.kernels.cpu.runtime.jit import Jobs, Kernel, inline
from nvs.kernels.cpu.runtime.memory import Memory, compress, load_ints, scratch_ints
from nvs.kernels.cpu.runtime.simd import LANE_NUMBERS, LANES, any_lane, nonzero
from nvs.kernels.splat_layout import BinLimits, Projected, Tiles, check_pair_count

TILE_SHIFT = 5
TILE = 1 << TILE_SHIFT
PADDING = 4 * LANES  # Valid numbers follow the last pair's splat, so that the rasterizer can read ahead.
_MIN_SHARE = 2048  # splats
_MAX_INSERTION_SORT = 40  # up to this many pairs, insertion is the faster sort
_MAX_DIGITS = 1 << 11
_RANGE_INTS = 4 * LANES


@dataclass(frozen=True)
class SlottedTiles(Tiles):
    """These tiles also give each pair a slot, where the backward pass sums its gradient.

    That needs neither atomic additions, whose order would vary, nor a buffer for each thread. A splat's first pair,
    which is usually its only one, has the slot of the splat's own number. The extra slots follow all of those.
    """

    slots: Tensor  # int32 [pairs]
    owners: Tensor  # int32 [extra slots + 1]: the splat that each belongs to, in rising order
    shares: np.ndarray  # int64 [jobs + 1, 2]: the first splat and the first extra slot of each job


@inline
def _tile_ranges(boxes: Memory, block: int, columns: int, ranges: Memory) -> int:
    """List the seen splats of a block, and count them. `ranges` gets four lists: splat, first tile, width, height."""
    count = len(boxes) // 4
    right = load_ints(boxes, 2 * count + block)
    if not any_lane(nonzero(right)):
        return 0
    left, top = load_ints(boxes, block) >> TILE_SHIFT, load_ints(boxes, count + block) >> TILE_SHIFT
    bottom, seen = load_ints(boxes, 3 * count + block), nonzero(right)
    compress(ranges, LANES, top * columns + left, seen)
    compress(ranges, 2 * LANES, (right + (TILE - 1) >> TILE_SHIFT) - left, seen)
    compress(ranges, 3 * LANES, (bottom + (TILE - 1) >> TILE_SHIFT) - top, seen)
    return compress(ranges, 0, load_ints(LANE_NUMBERS, 0) + block, seen)


@Kernel
def _count(jobs: Jobs, boxes: Memory, bounds: Memory, columns: int, corners: Memory, seen: Memory) -> None:
    """Mark the corners of each splat's range of tiles in `corners` [shares, rows + 1, columns + 1].

    Its summed-area table then counts the pairs in each tile, with no loop of unpredictable length.
    """
    ranges, cells = scratch_ints(_RANGE_INTS), len(corners) // len(seen)
    for share in jobs:
        total = 0
        for block in range(bounds[share], bounds[share + 1], LANES):
            listed = _tile_ranges(boxes, block, columns + 1, ranges)
            total += listed
            for item in range(listed):
                above, width = share * cells + ranges[LANES + item], ranges[2 * LANES + item]
                below = above + ranges[3 * LANES + item] * (columns + 1)
                corners[np.uint64(above)] += 1
                corners[np.uint64(above + width)] -= 1
                corners[np.uint64(below)] -= 1
                corners[np.uint64(below + width)] += 1
        seen[share] = total


@Kernel
def _scatter(
    jobs: Jobs,
    boxes: Memory,
    depth_bits: Memory,
    columns: int,
    cursors: Memory,
    shares: Memory,
    keys: Memory,
    owners: Memory,
) -> None:
    """Give each pair a slot, and put its key (the depth's bits, then the slot) in its tile's part of `keys`.

    `cursors` is [shares, tiles]. Positive floats sort as integers.
    """
    count, tiles = len(boxes) // 4, len(cursors) // (len(shares) // 2 - 1)
    ranges = scratch_ints(_RANGE_INTS)
    for share in jobs:
        extra = shares[2 * share + 1]
        for block in range(shares[2 * share], shares[2 * share + 2], LANES):
            for item in range(_tile_ranges(boxes, block, columns, ranges)):
                splat, tile, width = ranges[item], share * tiles + ranges[LANES + item], ranges[2 * LANES + item]
                depth, column = np.int64(depth_bits[np.uint32(splat)]) << 32, 0
                _append(keys, cursors, tile, depth | splat)
                for _ in range(width * ranges[3 * LANES + item] - 1):
                    wraps = column + 1 == width
                    tile, column = tile + columns * wraps, (column + 1) * (not wraps)
                    _append(keys, cursors, tile + column, depth | count + extra)
                    owners[np.uint64(extra)] = splat
                    extra += 1


@inline
def _append(keys: Memory, cursors: Memory, tile: int, key: int) -> None:
    place = cursors[np.uint64(tile)]
    cursors[np.uint64(tile)] = place + 1
    keys[np.uint64(place)] = key


@inline
def _insertion_sort(keys: Memory, start: int, end: int) -> None:
    for unsorted in range(start + 1, end):
        key, place = keys[unsorted], unsorted
        while place > start and keys[place - 1] >> 32 > key >> 32:
            keys[place] = keys[place - 1]
            place -= 1
        keys[place] = key


@inline
def _radix_sort(keys: Memory, spare: Memory, start: int, end: int) -> bool:
    """Sort stably by depth, over only the bits in which depths differ. Returns whether the result is in `spare`."""
    nearest = farthest = keys[start] >> 32
    for pair in range(start, end):
        nearest, farthest = min(nearest, keys[np.uint64(pair)] >> 32), max(farthest, keys[np.uint64(pair)] >> 32)
    bits = 64 - leading_zeros(farthest - nearest)
    passes = 3 if end - start > 256 else 4
    width = (bits + passes - 1) // passes
    digits, floor = 1 << width, nearest << 32
    places = scratch_ints(_MAX_DIGITS)
    shifts = range(32, 32 + bits, max(width, 1))
    for shift in shifts:
        for digit in range(digits):
            places[digit] = 0
        for pair in range(start, end):
            places[(keys[np.uint64(pair)] - floor) >> shift & digits - 1] += 1
        place = start
        for digit in range(digits):
            places[digit], place = place, place + places[digit]
        for pair in range(start, end):
            key = keys[np.uint64(pair)]
            digit = (key - floor) >> shift & digits - 1
            spare[np.uint32(places[digit])] = key
            places[digit] += 1
        keys, spare = spare, keys
    return len(shifts) % 2 == 1


@Kernel
def _sort(
    jobs: Jobs, starts: Memory, keys: Memory, spare: Memory, count: int, owners: Memory, slots: Memory, splats: Memory
) -> None:
    for tile in jobs:
        start, end = np.int64(starts[tile]), np.int64(starts[tile + 1])
        ordered = keys
        if end - start <= _MAX_INSERTION_SORT:
            _insertion_sort(keys, start, end)
        elif _radix_sort(keys, spare, start, end):
            ordered = spare
        for pair in range(start, end):
            slot = ordered[np.uint64(pair)] & 0xFFFFFFFF
            owner = owners[np.uint64(max(slot - count, 0))]
            slots[np.uint64(pair)] = slot
            splats[np.uint64(pair)] = slot + (owner - slot) * (slot >= count)  # A branch would be unpredictable.


def bin_splats(projected: Projected, limits: BinLimits | None) -> SlottedTiles:
    boxes, count = projected.boxes, projected.boxes.shape[1]
    columns, rows = -(-projected.lens.width // TILE), -(-projected.lens.height // TILE)
    jobs = max(1, min(4 * torch.get_num_threads(), count // _MIN_SHARE))
    bounds = np.arange(jobs + 1) * (count // LANES) // jobs * LANES
    corners, seen = np.zeros((jobs, rows + 1, columns + 1), np.int32), np.empty(jobs, np.int64)
    _count(boxes, bounds, columns, corners.reshape(-1), seen, jobs=jobs)

    counts = corners.cumsum(1, np.int64).cumsum(2)[:, :rows, :columns].reshape(jobs, -1)
    starts = np.append(0, counts.sum(0).cumsum())
    cursors = starts[:-1] + counts.cumsum(0) - counts
    shares = np.stack([bounds, np.append(0, (counts.sum(1) - seen).cumsum())], 1)
    pairs, extras = int(starts[-1]), int(shares[-1, 1])
    check_pair_count(count + pairs + LANES * len(starts))

    keys, spare = (buffers.empty(pairs, dtype=torch.int64) for _ in range(2))
    owners, slots, splats = (buffers.empty(size, dtype=torch.int32) for size in (extras + 1, pairs, pairs + PADDING))
    splats.numpy()[pairs:] = 0
    depth_bits = projected.depths.view(torch.int32)
    _scatter(boxes, depth_bits, columns, cursors.ravel(), shares.ravel(), keys, owners, jobs=jobs)
    tile_starts = torch.from_numpy(starts.astype(np.int32))
    _sort(tile_starts, keys, spare, count, owners, slots, splats, jobs=rows * columns)
    return SlottedTiles(TILE, tile_starts, splats, slots, owners, shares)
