"""This module finds the color that the photos agree on for each patch of a surface, and the photos that see it best."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from nvs.kernels.cpu.runtime.jit import Jobs, Kernel, inline
from nvs.kernels.cpu.runtime.memory import Memory, scratch
from nvs.kernels.cpu.runtime.vec3 import dot, minus, plus, put, row, scaled
from nvs.kernels.formulas.vectors import Vector
from nvs.meshing.texturing.sampling import SeenPatches

_BEST_VIEWS = 4
_NUM_RANKED = _BEST_VIEWS + 1
_MEDIAN_STEPS, _BIWEIGHT_STEPS = 5, 3
_CUTOFF, _MIN_CUTOFF = 4.0, 0.1  # A color is an outlier beyond this many mean deviations, plus that distance in RGB.
_MIN_INLIER_WEIGHT = 1e-3
_JOB_SIZE = 1 << 11  # patches


@dataclass(frozen=True, eq=False)
class Observations:
    """An observation is one photo's view of one patch. They are listed photo by photo."""

    consensus: np.ndarray  # float32 [P, 3]; 0 for a patch that no photo sees
    seen: np.ndarray  # bool [P]
    view_starts: np.ndarray  # [views + 1]
    patch_ids: np.ndarray  # int32 [M]
    colors: np.ndarray  # float32 [M, 3]
    inlier: np.ndarray  # float32 [M], from 0 to 1
    weights: np.ndarray  # float32 [M]; those of a patch sum to 1, and all but the best few are 0

    def of_view(self, index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        rows = slice(*self.view_starts[index : index + 2])
        return self.patch_ids[rows], self.colors[rows], self.inlier[rows], self.weights[rows]


def find_consensus(views: Sequence[SeenPatches], patch_count: int) -> Observations:
    """A view's vote in the consensus grows slowly with its resolution, so that the best one can be outvoted."""
    ids, colors, resolution, sharpness = map(np.concatenate, zip(*views, strict=True))
    votes, quality = np.sqrt(resolution), resolution * sharpness
    starts = np.cumsum([0, *(len(view.ids) for view in views)], dtype=np.int32)
    by_patch = csr_array((np.arange(len(ids), dtype=np.int32), ids, starts), shape=(len(views), patch_count)).tocsc()
    consensus, (inlier, weights) = np.zeros((patch_count, 3), np.float32), np.ones((2, len(ids)), np.float32)
    jobs, firsts = -(-patch_count // _JOB_SIZE), by_patch.indptr.astype(np.int64)
    _weigh_views(firsts, by_patch.data, colors, votes, quality, consensus, inlier, weights, jobs=jobs)
    return Observations(consensus, np.diff(firsts) > 0, starts, ids, colors, inlier, weights)


@inline
def _distance(colors: Memory, index: int, color: Vector) -> float:
    offset = minus(row(colors, index), color)
    return np.sqrt(dot(offset, offset))


@inline
def _mean(rows: Memory, colors: Memory, votes: Memory, weights: Memory) -> Vector:
    total, weight = (0.0, 0.0, 0.0), 1e-300
    for index in rows:
        total = plus(total, scaled(row(colors, index), np.float64(votes[index] * weights[index])))
        weight += votes[index] * weights[index]
    return scaled(total, 1 / weight)


@inline
def _robust_mean(rows: Memory, colors: Memory, votes: Memory, inlier: Memory) -> Vector:
    """Start from the geometric median, by Weiszfeld's iteration, and refine it with Tukey's biweight."""
    color = _mean(rows, colors, votes, inlier)
    for _ in range(_MEDIAN_STEPS):
        for index in rows:
            inlier[index] = 1 / (_distance(colors, index, color) + 0.01)
        color = _mean(rows, colors, votes, inlier)
    for _ in range(_BIWEIGHT_STEPS):
        deviation, weight = 0.0, 1e-300
        for index in rows:
            deviation += votes[index] * inlier[index] * _distance(colors, index, color)
            weight += votes[index] * inlier[index]
        cutoff = _CUTOFF * deviation / weight + _MIN_CUTOFF
        for index in rows:
            inlier[index] = max(1 - (_distance(colors, index, color) / cutoff) ** 2, 0.0) ** 2 + _MIN_INLIER_WEIGHT
        color = _mean(rows, colors, votes, inlier)
    return color


@Kernel
def _weigh_views(
    jobs: Jobs,
    firsts: Memory,
    observations: Memory,
    colors: Memory,
    votes: Memory,
    quality: Memory,
    consensus: Memory,
    inlier: Memory,
    weights: Memory,
) -> None:
    """`observations` lists those of each patch in turn, from its entry in `firsts` on."""
    best = scratch(_NUM_RANKED)
    for job in jobs:
        for patch in range(job * _JOB_SIZE, min(job * _JOB_SIZE + _JOB_SIZE, len(consensus))):
            rows = observations[firsts[patch] : firsts[patch + 1]]
            put(consensus, patch, _robust_mean(rows, colors, votes, inlier))
            for rank in range(_NUM_RANKED):
                best[rank] = 0
            for index in rows:
                weights[index] = value = np.float32(quality[index] * inlier[index])
                for rank in range(_NUM_RANKED):
                    best[rank], value = max(best[rank], value), min(best[rank], value)
            floor, total = min(best[_BEST_VIEWS], 0.99 * best[0]), 1e-300
            for index in rows:
                weights[index] = max(weights[index] - floor, 0)
                total += weights[index]
            for index in rows:
                weights[index] /= total
