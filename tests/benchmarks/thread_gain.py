"""Print how many times as fast late steps of a project's run and a matrix product are on two threads as on one.

The two take turns on the same few steps, because a shared machine's speed drifts within seconds. The product shows what
the machine can give.
"""

import os
import statistics
import sys
from functools import partial
from time import perf_counter

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import torch

from tests.benchmarks.step_profile import late_learner, late_step

_TURNS, _STEPS = 40, 4


def gain(work):
    seconds = []
    for threads in (1, 2):
        torch.set_num_threads(threads)
        began = perf_counter()
        work()
        seconds.append(perf_counter() - began)
    return seconds[0] / seconds[1]


def steps(trainer, turn):
    for number in range(_STEPS):
        late_step(trainer, _STEPS * turn + number)


if __name__ == "__main__":
    trainer, matrix = late_learner(sys.argv[1]), torch.ones(1500, 1500)
    turns = [(gain(partial(steps, trainer, turn)), gain(partial(torch.mm, matrix, matrix))) for turn in range(_TURNS)]
    print(*map(statistics.median, zip(*turns, strict=True)))
