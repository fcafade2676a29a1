"""Binning on the CPU is a counting sort of pairs into tiles, and then a radix sort of each tile by depth, in cache."""

from dataclasses import dataclass

import numpy as np
import torch
from numba.cpython.unsafe.numbers import leading_zeros
from torch import Tensor

from nvs.kernels.cpu.runtime import buffers
from nvs.kernels.cpu.runtime.jit import Jobs, Kernel, inline
from nvs.kernels.cpu.runtime.memory import Memory, scratch_ints
from nvs.kernels.splat_layout import Projected, Tiles, check_pair_count

TILE_SHIFT = 5
TILE = 1 << TILE_SHIFT
_MIN_SHARE = 2048  # splats
_MAX_INSERTION_SORT = 40  # up to this many pairs, insertion is the faster sort
_MAX_DIGITS = 1 << 11


@dataclass(frozen=True)
class SlottedTiles(Tiles):
    """These tiles also number their pairs splat by splat.

    The backward pass writes each pair's gradient to that slot, then sums each splat's slots: it needs neither atomic
    additions, whose order would vary, nor a buffer for each thread.
    """

    slots: Tensor  # int32 [pairs]
    first_slots: Tensor  # int32 [splats + 1]: splat i has the slots from first_slots[i] to first_slots[i + 1]


@inline
def _tile_range(boxes: Memory, count: int, splat: int) -> tuple[int, int, int, int]:
    """Return a splat's box in tiles."""
    return (
        boxes[splat] >> TILE_SHIFT,
        boxes[count + splat] >> TILE_SHIFT,
        (boxes[2 * count + splat] + TILE - 1) >> TILE_SHIFT,
        (boxes[3 * count + splat] + TILE - 1) >> TILE_SHIFT,
    )


@Kernel
def _count(jobs: Jobs, boxes: Memory, shares: int, columns: int, rows: int, corners: Memory) -> None:
    """Mark the corners of each splat's range of tiles in `corners` [shares, rows + 1, columns + 1].

    Its summed-area table then counts the pairs in each tile, with no loop of unpredictable length.
    """
    count = len(boxes) // 4
    for share in jobs:
        for splat in range(count * share // shares, count * (share + 1) // shares):
            left, top, right, bottom = _tile_range(boxes, count, splat)
            if right:
                above = (share * (rows + 1) + top) * (columns + 1)
                below = above + (bottom - top) * (columns + 1)
                corners[above + left] += 1
                corners[above + right] -= 1
                corners[below + left] -= 1
                corners[below + right] += 1


@Kernel
def _scatter(
    jobs: Jobs,
    boxes: Memory,
    depth_bits: Memory,
    columns: int,
    cursors: Memory,
    share_slots: Memory,
    keys: Memory,
    owners: Memory,
    first_slots: Memory,
) -> None:
    """Give each pair a slot, and put its key (the depth's bits, then the slot) in its tile's part of `keys`.

    `cursors` is [shares, tiles]. Positive floats sort as integers.
    """
    count, shares = len(boxes) // 4, len(share_slots)
    tiles = len(cursors) // shares
    for share in jobs:
        slot = share_slots[share]
        for splat in range(count * share // shares, count * (share + 1) // shares):
            first_slots[splat] = slot
            left, top, right, bottom = _tile_range(boxes, count, splat)
            column, row = left, share * tiles + top * columns
            for _ in range((right - left) * (bottom - top)):
                keys[cursors[row + column]] = np.int64(depth_bits[splat]) << 32 | slot
                cursors[row + column] += 1
                owners[slot] = splat
                slot += 1
                column += 1
                row += columns if column == right else 0
                column = left if column == right else column


@inline
def _insertion_sort(keys: Memory, start: int, end: int) -> None:
    for unsorted in range(start + 1, end):
        key, place = keys[unsorted], unsorted
        while place > start and keys[place - 1] > key:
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
    jobs: Jobs, starts: Memory, keys: Memory, spare: Memory, owners: Memory, slots: Memory, splats: Memory
) -> None:
    for tile in jobs:
        start, end = np.int64(starts[tile]), np.int64(starts[tile + 1])
        ordered = keys
        if end - start <= _MAX_INSERTION_SORT:
            _insertion_sort(keys, start, end)
        elif _radix_sort(keys, spare, start, end):
            ordered = spare
        for pair in range(start, end):
            slot = np.uint32(ordered[np.uint64(pair)])
            slots[np.uint64(pair)] = slot
            splats[np.uint64(pair)] = owners[slot]


def bin_splats(projected: Projected) -> SlottedTiles:
    boxes, count = projected.boxes, projected.boxes.shape[1]
    columns, rows = -(-projected.lens.width // TILE), -(-projected.lens.height // TILE)
    shares = max(1, min(4 * torch.get_num_threads(), count // _MIN_SHARE))
    corners = np.zeros((shares, rows + 1, columns + 1), np.int32)
    _count(boxes, shares, columns, rows, corners.reshape(-1), jobs=shares)

    counts = corners.cumsum(1, np.int64).cumsum(2)[:, :rows, :columns].reshape(shares, -1)
    starts = np.append(0, counts.sum(0).cumsum())
    cursors = starts[:-1] + counts.cumsum(0) - counts
    share_slots = np.append(0, counts.sum(1).cumsum()[:-1])
    pairs = int(starts[-1])
    check_pair_count(pairs)

    keys, spare = (buffers.empty(pairs, dtype=torch.int64) for _ in range(2))
    owners, slots, splats = (buffers.empty(pairs, dtype=torch.int32) for _ in range(3))
    first_slots = buffers.empty(count + 1, dtype=torch.int32)
    first_slots.numpy()[-1] = pairs
    depth_bits = projected.depths.view(torch.int32)
    _scatter(boxes, depth_bits, columns, cursors.reshape(-1), share_slots, keys, owners, first_slots, jobs=shares)
    tile_starts = torch.from_numpy(starts.astype(np.int32))
    _sort(tile_starts, keys, spare, owners, slots, splats, jobs=rows * columns)
    return SlottedTiles(TILE, tile_starts, splats, slots, first_slots)
