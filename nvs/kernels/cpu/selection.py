"""This gathers splats on the CPU, several times as fast as torch's indexing across blocks."""

import numpy as np
from torch import Tensor

from nvs.kernels.cpu.runtime import buffers
from nvs.kernels.cpu.runtime.jit import Jobs, Kernel
from nvs.kernels.cpu.runtime.memory import Memory
from nvs.kernels.splat_layout import BLOCK

_JOB = 1024  # splats


@Kernel
def _select(jobs: Jobs, table: Memory, rows: int, picks: Memory, chosen: Memory) -> None:
    for job in jobs:
        for place in range(job * _JOB, min(job * _JOB + _JOB, len(picks))):
            source = picks[place] // BLOCK * rows * BLOCK + picks[place] % BLOCK
            target = place // BLOCK * rows * BLOCK + place % BLOCK
            for row in range(0, rows * BLOCK, BLOCK):
                chosen[np.uint64(target + row)] = table[np.uint64(source + row)]


def select_splats(table: Tensor, picks: Tensor) -> Tensor:
    chosen = buffers.lasting(len(picks) // BLOCK, *table.shape[1:])
    _select(table, table.shape[1], picks, chosen, jobs=-(-len(picks) // _JOB))
    return chosen
