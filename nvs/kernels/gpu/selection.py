"""This gathers splats on the GPU."""

import triton.language as tl
from torch import Tensor

from nvs.kernels.gpu.runtime.jit import Pointer, ceil_div, kernel
from nvs.kernels.gpu.runtime.memory import program_items, table_offset
from nvs.kernels.splat_layout import BLOCK, ROWS

_SPLATS = 32  # of one program
_PADDED_ROWS = 1 << (ROWS - 1).bit_length()


@kernel(warps=4)
def _select(table: Pointer, picks: Pointer, chosen: Pointer, count: int, rows: int) -> None:
    place = program_items(_SPLATS)[None, :]
    row = tl.arange(0, _PADDED_ROWS)[:, None]
    pick = tl.load(picks + place, place < count, 0)
    valid = (place < count) & (row < rows)
    values = tl.load(table + table_offset(pick, rows) + row * BLOCK, valid)
    tl.store(chosen + table_offset(place, rows) + row * BLOCK, values, valid)


def select_splats(table: Tensor, picks: Tensor) -> Tensor:
    chosen = table.new_empty(len(picks) // BLOCK, *table.shape[1:])
    _select(table, picks, chosen, len(picks), table.shape[1], programs=ceil_div(len(picks), _SPLATS))
    return chosen
