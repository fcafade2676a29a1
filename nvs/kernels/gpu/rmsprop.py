"""This is sparse RMSProp for a hash table on the GPU. Entries without a gradient are not fetched."""

import triton.language as tl
from torch import Tensor

from nvs.kernels.field_layout import FEATURES
from nvs.kernels.formulas.rmsprop import step_factor, stepped
from nvs.kernels.gpu.runtime.jit import Unaligned, ceil_div, kernel
from nvs.kernels.gpu.runtime.memory import program_items

_ENTRIES = 256  # of one program


@kernel(warps=8)
def _sparse_rmsprop(
    table: Unaligned, grad: Unaligned, exp_avg_sq: Unaligned, count: int, lr: float, decay: float
) -> None:
    entry = program_items(_ENTRIES)
    at = entry[:, None] * FEATURES + tl.arange(0, FEATURES)[None, :]
    g = tl.load(grad + at, (entry < count)[:, None], 0.0)
    mean_square = tl.sum(g * g, 1) * (1 / FEATURES)
    factor, moment = step_factor(tl.load(exp_avg_sq + entry, mean_square > 0.0, 0.0), mean_square, lr)
    moves = (factor > 0.0)[:, None]
    tl.store(exp_avg_sq + entry, moment, mean_square > 0.0)
    tl.store(table + at, stepped(tl.load(table + at, moves, 0.0), g, factor[:, None], lr * decay), moves)
    tl.store(grad + at, 0.0, g != 0.0)  # NaN must be cleared too


def sparse_rmsprop_step(table: Tensor, grad: Tensor, exp_avg_sq: Tensor, lr: float, decay: float) -> None:
    _sparse_rmsprop(table, grad, exp_avg_sq, len(table), lr, decay, programs=ceil_div(len(table), _ENTRIES))
