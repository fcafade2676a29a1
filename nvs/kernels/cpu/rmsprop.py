"""This is sparse RMSProp for a hash table on the CPU. Sixteen entries are four vectors, and their moments are one."""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from nvs.kernels.cpu.runtime.jit import Jobs, Kernel, bind
from nvs.kernels.cpu.runtime.memory import Memory, load_row, store_row
from nvs.kernels.cpu.runtime.simd import LANES, full, shuffle, vector
from nvs.kernels.field_layout import FEATURES
from nvs.kernels.formulas import rmsprop

_JOB = 1 << 14  # entries

_step_factor, _stepped = bind(rmsprop.step_factor), bind(rmsprop.stepped)


@intrinsic
def _entry_sums(typing: Any, vectors: Any) -> Any:
    """Return the sum of each run of four lanes in four vectors."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def add_pairs(first: Any, second: Any) -> Any:
            return builder.fadd(
                *(shuffle(builder, first, second, list(range(start, 2 * LANES, 2))) for start in (0, 1))
            )

        a, b, c, d = cgutils.unpack_tuple(builder, arguments[0])
        return add_pairs(add_pairs(a, b), add_pairs(c, d))

    return vector(vectors), lower


@intrinsic
def _for_features(typing: Any, values: Any) -> Any:
    """Return four vectors in which each lane of `values` stands four times."""
    kind = types.UniTuple(vector, FEATURES)

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        picks = ([(part * LANES + lane) // FEATURES for lane in range(LANES)] for part in range(FEATURES))
        return context.make_tuple(
            builder, kind, [shuffle(builder, arguments[0], arguments[0], lanes) for lanes in picks]
        )

    return kind(vector), lower


@Kernel
def _rmsprop(jobs: Jobs, table: Memory, grad: Memory, exp_avg_sq: Memory, lr: float, decay: float) -> None:
    """Most cache lines have some gradient, so it would not pay to test for those that have none."""
    entries, count = len(exp_avg_sq), len(table)
    for job in jobs:
        for entry in range(job * _JOB, min(job * _JOB + _JOB, entries), LANES):
            first = entry * FEATURES
            a, b = load_row(grad, 0, first, count), load_row(grad, 0, first + LANES, count)
            c, d = load_row(grad, 0, first + 2 * LANES, count), load_row(grad, 0, first + 3 * LANES, count)
            mean_square = _entry_sums((a * a, b * b, c * c, d * d)) * (1 / FEATURES)
            factor, moment = _step_factor(load_row(exp_avg_sq, 0, entry, entries), mean_square, full(lr))
            store_row(exp_avg_sq, 0, entry, entries, moment)
            gradients, factors = (a, b, c, d), _for_features(factor)
            for part in range(FEATURES):
                at = first + part * LANES
                values = _stepped(load_row(table, 0, at, count), gradients[part], factors[part], full(lr * decay))
                store_row(table, 0, at, count, values)
                store_row(grad, 0, at, count, full(0))


def sparse_rmsprop_step(table: Tensor, grad: Tensor, exp_avg_sq: Tensor, lr: float, decay: float) -> None:
    _rmsprop(table, grad, exp_avg_sq, lr, decay, jobs=-(-len(table) // _JOB))
