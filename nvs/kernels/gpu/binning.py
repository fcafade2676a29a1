"""Binning on the GPU sorts the splats in view by depth, lists their pairs in that order, and sorts those by tile.

That moves a fraction of the bytes of one sort by (tile, depth). Each pair is listed by a thread of its own, so a few
splats that cover the whole image hold nothing up.

Most splats are far smaller than a tile. So a pair also has a bit for each quarter of its tile, called a patch, that the
splat reaches. The rasterizer then does as little work as with tiles of that size, which would make more pairs to sort.
"""

import torch
import triton.language as tl
from torch import Tensor

from nvs.errors import NvsError
from nvs.kernels.formulas.operations import Lanes
from nvs.kernels.formulas.rasterize import x_extent
from nvs.kernels.gpu.runtime.jit import Pointer, Unaligned, ceil_div, kernel
from nvs.kernels.gpu.runtime.memory import load_record, program_items
from nvs.kernels.splat_layout import RECORD, BinLimits, Projected, Tiles, check_pair_count

TILE, PATCH = 16, 8  # pixels
PATCHES = 4  # of a tile, in rows. An entry of a tile's list is a splat's number, followed by so many bits.
_MAX_SPLATS = 2 ** (31 - PATCHES)
_ITEMS = 256  # splats or pairs of one program
_LAST_KEY = 2**31 - 1  # sorts after every depth
_SLACK = 0.05  # pixels, so that rounding never hides a tile that is touched


def _tile_range(boxes: Pointer, count: int, splat: Lanes, mask: Lanes) -> Lanes:
    """Return a splat's box in tiles, as (left, top, columns, rows)."""
    side = tl.cast(count, tl.int64)
    left = tl.load(boxes + splat, mask, 0) // TILE
    top = tl.load(boxes + side + splat, mask, 0) // TILE
    right = tl.cdiv(tl.load(boxes + 2 * side + splat, mask, 0), TILE)
    bottom = tl.cdiv(tl.load(boxes + 3 * side + splat, mask, 0), TILE)
    return left, top, right - left, bottom - top


@kernel(warps=4)
def _count_in_view(boxes: Pointer, counts: Pointer, count: int) -> None:
    """Fill `counts` [2, programs] with the number of each program's splats that are in view, and of their pairs."""
    splat = program_items(_ITEMS)
    in_view = tl.load(boxes + 2 * tl.cast(count, tl.int64) + splat, splat < count, 0) > 0
    _left, _top, columns, rows = _tile_range(boxes, count, splat, in_view)
    tl.store(counts + tl.program_id(0), tl.sum(in_view.to(tl.int64)))
    tl.store(counts + tl.num_programs(0) + tl.program_id(0), tl.sum((columns * rows).to(tl.int64)))


@kernel(warps=4)
def _list_in_view(
    boxes: Pointer, depths: Pointer, totals: Pointer, keys: Pointer, splats: Pointer, count: int, room: int
) -> None:
    """This is a stream compaction, in the table's order. `totals` are the running sums of `_count_in_view`."""
    splat = program_items(_ITEMS)
    in_view = tl.load(boxes + 2 * tl.cast(count, tl.int64) + splat, splat < count, 0) > 0
    before = tl.load(totals + tl.program_id(0) - 1, tl.program_id(0) > 0, 0)
    place = before + tl.cumsum(in_view.to(tl.int32), 0) - 1
    kept = in_view & (place < room)
    tl.store(keys + place, tl.load(depths + splat, kept, 0.0).to(tl.int32, bitcast=True), kept)  # sorts as the float
    tl.store(splats + place, splat.to(tl.int32), kept)


@kernel(warps=4)
def _count_pairs(
    boxes: Pointer,
    splats: Pointer,
    order: Pointer,
    needed: Unaligned,
    ranked: Pointer,
    counts: Pointer,
    count: int,
    splat_room: int,
    pair_room: int,
) -> None:
    """Write the splat of each rank in depth, and its number of pairs. If the view has no room, all those are zero."""
    rank, in_view = program_items(_ITEMS), tl.load(needed)
    valid = (rank < in_view) & (in_view <= splat_room) & (tl.load(needed + 1) <= pair_room)
    splat = tl.load(splats + tl.load(order + rank, valid, 0), valid, 0)
    _left, _top, columns, rows = _tile_range(boxes, count, splat, valid)
    tl.store(ranked + rank, splat, valid)
    tl.store(counts + rank, columns * rows, rank < splat_room)


def _reached_patches(ellipse: Lanes, x: Lanes, y: Lanes) -> Lanes:
    """Return a bit for each patch that a splat reaches, in the tile whose corner is at (x, y)."""
    bits, first, last = 0, 0.5 - _SLACK, PATCH - 0.5 + _SLACK
    for row in tl.static_range(2):
        least, greatest, hit = x_extent(ellipse, y + (row * PATCH + first), y + (row * PATCH + last))
        for column in tl.static_range(2):
            reached = hit & (greatest >= x + (column * PATCH + first)) & (least <= x + (column * PATCH + last))
            bits |= reached.to(tl.int32) << (2 * row + column)
    return bits


@kernel(warps=4)
def _list_pairs(
    records: Pointer,
    boxes: Pointer,
    ranked: Pointer,
    ends: Pointer,
    tiles: Pointer,
    entries: Pointer,
    count: int,
    splat_room: int,
    pair_room: int,
    first_stride: int,
    tile_columns: int,
    no_tile: int,
) -> None:
    """The splat of each rank has the pairs up to ends[rank]. Spare pairs, and those that miss, get `no_tile`."""
    pair, pairs = program_items(_ITEMS), tl.load(ends + splat_room - 1)
    valid = pair < pairs
    # A binary search finds the number of splats whose pairs all come before this one.
    rank = tl.zeros((_ITEMS,), tl.int32)
    first_pair = tl.zeros((_ITEMS,), tl.int32)
    stride = tl.where(tl.program_id(0) < tl.cdiv(pairs.to(tl.int64), _ITEMS), first_stride, 0)
    while stride > 0:
        end = tl.load(ends + tl.minimum(rank + stride, splat_room) - 1)
        rank = tl.where(valid & (end <= pair), rank + stride, rank)
        first_pair = tl.where(end <= pair, end, first_pair)
        stride = stride // 2

    splat = tl.load(ranked + rank, valid, 0)
    left, top, columns, _rows = _tile_range(boxes, count, splat, valid)
    columns = tl.maximum(columns, 1)
    place = (pair - first_pair).to(tl.int32)
    column, row = left + place % columns, top + place // columns
    ellipse = load_record(records + splat.to(tl.int64) * RECORD, valid)[0]
    patches = _reached_patches(ellipse, (column * TILE).to(tl.float32), (row * TILE).to(tl.float32))
    tl.store(tiles + pair, tl.where(valid & (patches != 0), row * tile_columns + column, no_tile), pair < pair_room)
    tl.store(entries + pair, (splat << PATCHES) | patches, pair < pair_room)


def bin_splats(projected: Projected, limits: BinLimits | None) -> Tiles:
    """Dropped and spare pairs stay at the end of `splats`, past the last tile: to cut them off would cost a wait."""
    boxes, count = projected.boxes, projected.boxes.shape[1]
    if count > _MAX_SPLATS:
        raise NvsError(f"A GPU can draw at most {_MAX_SPLATS:,} splats. Use --device cpu.")
    programs = max(1, ceil_div(count, _ITEMS))
    totals = boxes.new_empty(2, programs, dtype=torch.int64)
    _count_in_view(boxes, totals, count, programs=programs)
    totals = totals.cumsum(1)
    if limits is None:
        needed = totals[:, -1].contiguous()
        splat_room, pair_room = needed.tolist()  # the host waits here
        limits = BinLimits(splat_room, pair_room, needed)
    else:
        limits.needed.copy_(totals[:, -1])
    check_pair_count(limits.pairs)

    columns = ceil_div(projected.lens.width, TILE)
    tile_count = columns * ceil_div(projected.lens.height, TILE)
    ranked, ends = _rank_by_depth(projected, totals, limits)
    tiles, entries = boxes.new_empty(limits.pairs), boxes.new_empty(limits.pairs)
    sizes = count, limits.splats, limits.pairs, 1 << limits.splats.bit_length() >> 1, columns, tile_count
    _list_pairs(projected.records, boxes, ranked, ends, tiles, entries, *sizes, programs=ceil_div(limits.pairs, _ITEMS))
    key_type = torch.int16 if tile_count < 2**15 - 1 else torch.int32  # a radix sort takes a pass for each byte
    tiles, places = tiles.to(key_type).sort(stable=True)
    numbers = torch.arange(tile_count + 1, dtype=key_type, device=boxes.device)
    starts = torch.searchsorted(tiles, numbers, out_int32=True)
    return Tiles(TILE, starts, entries.index_select(0, places), patch_bits=PATCHES)


def _rank_by_depth(projected: Projected, totals: Tensor, limits: BinLimits) -> tuple[Tensor, Tensor]:
    """Return the splats in view, nearest first, and the running sum of their pairs. Both are int32 [limits.splats]."""
    boxes, count, room = projected.boxes, projected.boxes.shape[1], limits.splats
    keys = boxes.new_full((room,), _LAST_KEY)
    splats, ranked, counts = (torch.empty_like(keys) for _ in range(3))
    _list_in_view(boxes, projected.depths, totals, keys, splats, count, room, programs=ceil_div(count, _ITEMS))
    order, sizes = keys.argsort(stable=True), (count, room, limits.pairs)
    _count_pairs(boxes, splats, order, limits.needed, ranked, counts, *sizes, programs=ceil_div(room, _ITEMS))
    return ranked, counts.cumsum(0, dtype=torch.int32)
