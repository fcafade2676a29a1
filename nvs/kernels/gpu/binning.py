"""Binning on the GPU sorts the splats by depth, lists their pairs in that order, and sorts those stably by tile.

That moves a fraction of the bytes of one sort by (tile, depth). Each pair is listed by a thread of its own, so a few
splats that cover the whole image hold nothing up.
"""

import torch
import triton.language as tl

from nvs.kernels.formulas.operations import Lanes
from nvs.kernels.formulas.rasterize import x_extent
from nvs.kernels.gpu.runtime.jit import Pointer, ceil_div, kernel
from nvs.kernels.gpu.runtime.memory import load_ellipse, program_items
from nvs.kernels.splat_layout import RECORD, Projected, Tiles, check_pair_count

TILE = 16
_ITEMS = 256  # splats or pairs of one program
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
def _count_pairs(boxes: Pointer, order: Pointer, counts: Pointer, count: int) -> None:
    rank = program_items(_ITEMS)
    valid = rank < count
    _left, _top, columns, rows = _tile_range(boxes, count, tl.load(order + rank, valid, 0), valid)
    tl.store(counts + rank, columns * rows, valid)


@kernel(warps=4)
def _list_pairs(
    records: Pointer,
    boxes: Pointer,
    order: Pointer,
    ends: Pointer,
    tiles: Pointer,
    owners: Pointer,
    count: int,
    first_stride: int,
    pairs: int,
    tile_columns: int,
    no_tile: int,
) -> None:
    """The splat of each rank in depth has the pairs up to ends[rank]. One that its ellipse misses gets `no_tile`."""
    pair = program_items(_ITEMS)
    valid = pair < pairs
    # A binary search finds the number of splats whose pairs all come before this one.
    rank = tl.zeros((_ITEMS,), tl.int32)
    first_pair = tl.zeros((_ITEMS,), tl.int64)
    stride = first_stride
    while stride > 0:
        end = tl.load(ends + tl.minimum(rank + stride, count) - 1)
        rank = tl.where(valid & (end <= pair), rank + stride, rank)
        first_pair = tl.where(end <= pair, end, first_pair)
        stride = stride // 2

    splat = tl.load(order + rank, valid, 0)
    left, top, columns, _rows = _tile_range(boxes, count, splat, valid)
    columns = tl.maximum(columns, 1)
    place = (pair - first_pair).to(tl.int32)
    column, row = left + place % columns, top + place // columns
    x, y = (column * TILE).to(tl.float32), (row * TILE).to(tl.float32)
    ellipse = load_ellipse(records + splat * RECORD, valid)
    least, greatest, hit = x_extent(ellipse, y + (0.5 - _SLACK), y + (TILE - 0.5 + _SLACK))
    hit = hit & (greatest >= x + (0.5 - _SLACK)) & (least <= x + (TILE - 0.5 + _SLACK))
    tl.store(tiles + pair, tl.where(hit, row * tile_columns + column, no_tile), valid)
    tl.store(owners + pair, splat.to(tl.int32), valid)


def bin_splats(projected: Projected) -> Tiles:
    """Dropped pairs stay at the end of `splats`, past the last tile: to cut them off would cost another wait."""
    boxes, count = projected.boxes, projected.boxes.shape[1]
    columns = ceil_div(projected.lens.width, TILE)
    tile_count = columns * ceil_div(projected.lens.height, TILE)
    order = projected.depths.view(torch.int32).argsort(stable=True)  # positive floats sort as integers
    ends = torch.empty_like(order)
    _count_pairs(boxes, order, ends, count, programs=ceil_div(count, _ITEMS))
    ends = ends.cumsum(0)
    pairs = int(ends[-1]) if count else 0  # the one time in a step that the host waits for the GPU
    check_pair_count(pairs)

    tiles, owners = boxes.new_empty(pairs), boxes.new_empty(pairs)
    sizes = count, 1 << count.bit_length() >> 1, pairs, columns, tile_count
    _list_pairs(projected.records, boxes, order, ends, tiles, owners, *sizes, programs=ceil_div(pairs, _ITEMS))
    key_type = torch.int16 if tile_count < 2**15 - 1 else torch.int32  # a radix sort takes a pass for each byte
    tiles, places = tiles.to(key_type).sort(stable=True)
    numbers = torch.arange(tile_count + 1, dtype=key_type, device=boxes.device)
    starts = torch.searchsorted(tiles, numbers, out_int32=True)
    return Tiles(TILE, starts, owners.index_select(0, places))
