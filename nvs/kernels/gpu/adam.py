"""Sparse Adam on the GPU. Where there is no gradient, the values and the moments are not fetched."""

import triton.language as tl
from torch import Tensor

from nvs.kernels.formulas.adam import sparse_step
from nvs.kernels.gpu.runtime.jit import Unaligned, kernel, pieces
from nvs.kernels.gpu.runtime.memory import own_items

_VALUES = 1024  # of one program


@kernel(warps=8)
def _sparse_adam(
    values: Unaligned, gradient: Unaligned, first: Unaligned, second: Unaligned, count: int, rate: float, decay: float
) -> None:
    at = own_items(_VALUES)
    slope = tl.load(gradient + at, at < count, 0.0)
    used = slope != 0.0  # NaN must be cleared too
    old = tl.load(values + at, used, 0.0), tl.load(first + at, used, 0.0), tl.load(second + at, used, 0.0)
    new = sparse_step(old[0], old[1], old[2], slope, rate, decay)
    tl.store(values + at, new[0], used)
    tl.store(first + at, new[1], used)
    tl.store(second + at, new[2], used)
    tl.store(gradient + at, 0.0, used)


def sparse_adam_step(
    values: Tensor, gradient: Tensor, first: Tensor, second: Tensor, rate: float, decay: float
) -> None:
    count = values.numel()
    _sparse_adam(values, gradient, first, second, count, rate, decay, programs=pieces(count, _VALUES))
