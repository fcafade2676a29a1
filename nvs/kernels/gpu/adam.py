"""This is sparse Adam on the GPU. Where there is no gradient, the values and the moments are not fetched."""

import triton.language as tl
from torch import Tensor

from nvs.kernels.formulas.adam import sparse_step
from nvs.kernels.gpu.runtime.jit import Unaligned, ceil_div, kernel
from nvs.kernels.gpu.runtime.memory import program_items

_VALUES = 1024  # of one program


@kernel(warps=8)
def _sparse_adam(
    values: Unaligned, grad: Unaligned, exp_avg: Unaligned, exp_avg_sq: Unaligned, count: int, lr: float, decay: float
) -> None:
    at = program_items(_VALUES)
    g = tl.load(grad + at, at < count, 0.0)
    used = g != 0.0  # NaN must be cleared too
    old = tl.load(values + at, used, 0.0), tl.load(exp_avg + at, used, 0.0), tl.load(exp_avg_sq + at, used, 0.0)
    new = sparse_step(old[0], old[1], old[2], g, lr, decay)
    tl.store(values + at, new[0], used)
    tl.store(exp_avg + at, new[1], used)
    tl.store(exp_avg_sq + at, new[2], used)
    tl.store(grad + at, 0.0, used)


def sparse_adam_step(
    values: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, lr: float, decay: float
) -> None:
    count = values.numel()
    _sparse_adam(values, grad, exp_avg, exp_avg_sq, count, lr, decay, programs=ceil_div(count, _VALUES))
