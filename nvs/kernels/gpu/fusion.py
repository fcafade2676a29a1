"""Fusion on the GPU: a program for each block, so nothing needs to be added atomically."""

import triton.language as tl
from torch import Tensor

from nvs.kernels.formulas.operations import Lanes
from nvs.kernels.formulas.tsdf import BLOCK_SIDE, BLOCK_VOXELS, pixel_square, verdict
from nvs.kernels.formulas.vectors import Vector, dot
from nvs.kernels.gpu.runtime.jit import Pointer, Unaligned, kernel


def _row(row: Pointer, point: Vector) -> Lanes:
    return dot(point, (tl.load(row), tl.load(row + 1), tl.load(row + 2))) + tl.load(row + 3)


@kernel(warps=4)
def _fuse(
    totals: Unaligned,
    corners: Unaligned,
    chosen: Unaligned,
    projection: Unaligned,
    depth: Unaligned,
    trust: Unaligned,
    width: int,
    height: int,
    truncation: float,
) -> None:
    block, voxel = tl.load(chosen + tl.program_id(0)), tl.arange(0, BLOCK_VOXELS)
    point = (
        (voxel // (BLOCK_SIDE * BLOCK_SIDE)).to(tl.float32) + tl.load(corners + 3 * block),
        (voxel // BLOCK_SIDE % BLOCK_SIDE).to(tl.float32) + tl.load(corners + 3 * block + 1),
        (voxel % BLOCK_SIDE).to(tl.float32) + tl.load(corners + 3 * block + 2),
    )
    projected = _row(projection, point), _row(projection + 4, point), _row(projection + 8, point)
    first, fractions = pixel_square(projected, tl.cast(width, tl.float32), tl.cast(height, tl.float32))
    at = first[1].to(tl.int32) * width + first[0].to(tl.int32)
    square = tl.load(depth + at), tl.load(depth + at + 1), tl.load(depth + at + width), tl.load(depth + at + width + 1)
    distance, weight = verdict(square, fractions, projected[2], truncation)
    counts = weight > 0.0
    nearest = at + tl.where(fractions[1] < 0.5, 0, width) + tl.where(fractions[0] < 0.5, 0, 1)
    weight *= tl.load(trust + nearest, counts, 0).to(tl.float32)
    sums = totals + block * (2 * BLOCK_VOXELS) + voxel
    tl.store(sums, tl.load(sums, counts, 0.0) + weight * distance, counts)
    tl.store(sums + BLOCK_VOXELS, tl.load(sums + BLOCK_VOXELS, counts, 0.0) + weight, counts)


def fuse_depth(
    totals: Tensor, corners: Tensor, chosen: Tensor, projection: Tensor, depth: Tensor, trust: Tensor, truncation: float
) -> None:
    height, width = depth.shape
    _fuse(totals, corners, chosen, projection, depth, trust, width, height, truncation, programs=len(chosen))
