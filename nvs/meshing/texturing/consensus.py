"""This module finds the color that the photos agree on for each patch of a surface, and weighs the photos there.

An observation is one photo's view of one patch. Observations are listed photo by photo.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from scipy.sparse import csr_array

from nvs.kernels.cpu.runtime.jit import Jobs, Kernel, inline
from nvs.kernels.cpu.runtime.memory import Memory, scratch
from nvs.kernels.cpu.runtime.vec3 import dot, minus, plus, put, row, scaled
from nvs.kernels.formulas.vectors import Vector
from nvs.meshing.texturing.sampling import SeenPatches

_BEST_VIEWS = 4
_NUM_RANKED = _BEST_VIEWS + 1
_MEDIAN_STEPS = 6
_MIN_DISTANCE = 0.02  # in RGB; colors that are nearer than this to the median count as in a mean
_JOB_SIZE = 1 << 11  # patches


class Observations:
    """This holds the fields of `SeenPatches` for all M observations of P patches."""

    def __init__(self, views: Sequence[SeenPatches], patch_count: int) -> None:
        self.ids, self.colors, self.resolution, self.sharpness = map(np.concatenate, zip(*views, strict=True))
        starts = np.cumsum([0, *(len(view.ids) for view in views)], dtype=np.int32)
        self.of_view = [slice(*pair) for pair in pairwise(starts)]
        numbers = np.arange(len(self.ids), dtype=np.int32)
        by_patch = csr_array((numbers, self.ids, starts), shape=(len(views), patch_count)).tocsc()
        self._by_patch = by_patch.indptr.astype(np.int64), by_patch.data
        self.seen = np.diff(by_patch.indptr) > 0  # bool [P]
        self._jobs = -(-patch_count // _JOB_SIZE)

    def median_colors(self) -> np.ndarray:
        """Return each patch's geometric median [P, 3], by Weiszfeld's iteration, or 0 where no photo sees it.

        A photo's vote grows only slowly with its resolution, so that the best one can be outvoted.
        """
        return self._average(np.sqrt(self.resolution), _MEDIAN_STEPS)

    def mean_colors(self, inlier: np.ndarray) -> np.ndarray:
        """Return each patch's mean [P, 3], in which photos count by their resolution and `inlier` weights [M]."""
        return self._average(self.resolution**2 * inlier, 0)

    def mean(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return, for each observation, the weighted mean [M] of the `values` [M] of its patch."""
        sums, totals = np.bincount(self.ids, weights * values), np.bincount(self.ids, weights)
        return (sums / totals.clip(1e-30)).astype(np.float32)[self.ids]

    def best_views(self, quality: np.ndarray, powers: np.ndarray) -> np.ndarray:
        """Return weights [M] that sum to 1 for each patch, and are 0 for all but its few views of best `quality`.

        They fall to 0 at the quality of the next best (Buehler et al. 2001), so that the choice changes without a
        step. The higher the `powers` [M], which are the same for all of a patch, the more the very best one gets.
        """
        weights = np.empty_like(quality)
        _weigh_views(*self._by_patch, quality, powers, weights, jobs=self._jobs)
        return weights

    def _average(self, votes: np.ndarray, steps: int) -> np.ndarray:
        result = np.empty((len(self.seen), 3), np.float32)
        _average_colors(*self._by_patch, self.colors, votes, steps, result, jobs=self._jobs)
        return result


@inline
def _reweighted_mean(rows: Memory, colors: Memory, votes: Memory, center: Vector, robust: bool) -> Vector:
    total, total_weight = (0.0, 0.0, 0.0), 1e-300
    for index in rows:
        offset, weight = minus(row(colors, index), center), np.float64(votes[index])
        if robust:
            weight /= max(np.sqrt(dot(offset, offset)), _MIN_DISTANCE)
        total, total_weight = plus(total, scaled(row(colors, index), weight)), total_weight + weight
    return scaled(total, 1 / total_weight)


@Kernel
def _average_colors(
    jobs: Jobs, firsts: Memory, observations: Memory, colors: Memory, votes: Memory, steps: int, result: Memory
) -> None:
    """`observations` lists those of each patch in turn, from its entry in `firsts` on."""
    for job in jobs:
        for patch in range(job * _JOB_SIZE, min(job * _JOB_SIZE + _JOB_SIZE, len(result))):
            rows, color = observations[firsts[patch] : firsts[patch + 1]], (0.0, 0.0, 0.0)
            for step in range(steps + 1):
                color = _reweighted_mean(rows, colors, votes, color, step > 0)
            put(result, patch, color)


@Kernel
def _weigh_views(
    jobs: Jobs, firsts: Memory, observations: Memory, quality: Memory, powers: Memory, weights: Memory
) -> None:
    best = scratch(_NUM_RANKED)
    for job in jobs:
        for patch in range(job * _JOB_SIZE, min(job * _JOB_SIZE + _JOB_SIZE, len(firsts) - 1)):
            rows = observations[firsts[patch] : firsts[patch + 1]]
            for rank in range(_NUM_RANKED):
                best[rank] = 0
            for index in rows:
                value = quality[index]
                for rank in range(_NUM_RANKED):
                    best[rank], value = max(best[rank], value), min(best[rank], value)
            floor, total = min(best[_BEST_VIEWS], 0.99 * best[0]), 1e-300
            for index in rows:
                share = (quality[index] - floor) / (best[0] - floor)
                # A little is left to each of the best, for the points of the patch that the very best does not see.
                weights[index] = share ** powers[index] + 0.01 * share if share > 0 else 0.0
                total += weights[index]
            for index in rows:
                weights[index] /= total
