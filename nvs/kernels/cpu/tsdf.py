"""This is TSDF fusion on the CPU. One vector is two rows of a block."""

import numpy as np
from torch import Tensor

from nvs.kernels.cpu.runtime.jit import Jobs, Kernel, bind, inline
from nvs.kernels.cpu.runtime.memory import Memory, accumulate, broadcast, gather, load
from nvs.kernels.cpu.runtime.simd import LANES, Vec, any_lane, floor, full, truncated
from nvs.kernels.formulas import tsdf
from nvs.kernels.formulas.tsdf import BLOCK_SIDE, BLOCK_VOXELS

_JOB = 32  # blocks
_WITHIN = np.indices((BLOCK_SIDE,) * 3, np.float32).ravel()

_pixel_square, _truncated_sdf = bind(tsdf.pixel_square), bind(tsdf.truncated_sdf)
_uncontracted = bind(tsdf.uncontracted)


@inline
def _row(matrix: Memory, at: int, x: Vec, y: Vec, z: Vec) -> Vec:
    partial = broadcast(matrix, at + 3) + broadcast(matrix, at) * x
    return partial + broadcast(matrix, at + 1) * y + broadcast(matrix, at + 2) * z


@Kernel
def _integrate(
    jobs: Jobs,
    totals: Memory,
    corners: Memory,
    chosen: Memory,
    projection: Memory,
    depth: Memory,
    confidence: Memory,
    cosines: Memory,
    width: int,
    truncation: float,
    growth: float,
) -> None:
    columns, rows = full(width), full(len(depth) // width)
    for job in jobs:
        for block in chosen[job * _JOB : job * _JOB + _JOB]:
            for voxel in range(0, BLOCK_VOXELS, LANES):
                x = load(_WITHIN, voxel) + broadcast(corners, 3 * block)
                y = load(_WITHIN, BLOCK_VOXELS + voxel) + broadcast(corners, 3 * block + 1)
                z = load(_WITHIN, 2 * BLOCK_VOXELS + voxel) + broadcast(corners, 3 * block + 2)
                (x, y, z), length = _uncontracted((x, y, z), full(growth))
                projected = _row(projection, 0, x, y, z), _row(projection, 4, x, y, z), _row(projection, 8, x, y, z)
                (column, row), fractions = _pixel_square(projected, columns, rows)
                at = truncated(row) * width + truncated(column)
                square = (
                    gather(depth, at),
                    gather(depth, at + 1),
                    gather(depth, at + width),
                    gather(depth, at + width + 1),
                )
                nearest = at + truncated(floor(fractions[1] + 0.5) * columns + floor(fractions[0] + 0.5))
                along_ray = length * (255 * truncation) / gather(cosines, nearest)
                distance, weight = _truncated_sdf(square, fractions, projected[2], along_ray)
                if any_lane(weight > 0.0):
                    weight *= gather(confidence, nearest)
                    accumulate(totals, 2 * BLOCK_VOXELS * block + voxel, weight * distance)
                    accumulate(totals, 2 * BLOCK_VOXELS * block + BLOCK_VOXELS + voxel, weight)


def integrate_tsdf(
    totals: Tensor,
    corners: Tensor,
    chosen: Tensor,
    projection: Tensor,
    depth: Tensor,
    confidence: Tensor,
    cosines: Tensor,
    truncation: float,
    growth: float,
) -> None:
    maps = depth, confidence, cosines
    _integrate(
        totals, corners, chosen, projection, *maps, depth.shape[1], truncation, growth, jobs=-(-len(chosen) // _JOB)
    )
