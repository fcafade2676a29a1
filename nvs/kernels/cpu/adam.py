"""This is sparse Adam on the CPU. Cache lines without any gradient are not fetched from the values or the moments."""

from torch import Tensor

from nvs.kernels.cpu.runtime.jit import Jobs, Kernel, bind
from nvs.kernels.cpu.runtime.memory import Memory, load_row, store_row
from nvs.kernels.cpu.runtime.simd import LANES, any_lane, full, where
from nvs.kernels.formulas import adam

_JOB = 1 << 16  # values

_sparse_step = bind(adam.sparse_step)


@Kernel
def _step(
    jobs: Jobs, values: Memory, grad: Memory, exp_avg: Memory, exp_avg_sq: Memory, lr: float, decay: float
) -> None:
    count = len(values)
    for job in jobs:
        for at in range(job * _JOB, min(job * _JOB + _JOB, count), LANES):
            g = load_row(grad, 0, at, count)
            if any_lane(where(g == 0.0, 0.0, 1.0) > 0.0):  # NaN must be cleared too
                old = (
                    load_row(values, 0, at, count),
                    load_row(exp_avg, 0, at, count),
                    load_row(exp_avg_sq, 0, at, count),
                )
                new = _sparse_step(old[0], old[1], old[2], g, full(lr), full(decay))
                store_row(values, 0, at, count, new[0])
                store_row(exp_avg, 0, at, count, new[1])
                store_row(exp_avg_sq, 0, at, count, new[2])
                store_row(grad, 0, at, count, full(0))


def sparse_adam_step(
    values: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, lr: float, decay: float
) -> None:
    _step(values, grad, exp_avg, exp_avg_sq, lr, decay, jobs=-(-values.numel() // _JOB))
