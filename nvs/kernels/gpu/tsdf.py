"""This is TSDF fusion on the GPU. Each block has a program of its own, so nothing needs to be added atomically."""

import triton.language as tl
from torch import Tensor

from nvs.kernels.formulas.operations import Lanes
from nvs.kernels.formulas.tsdf import BLOCK_SIDE, BLOCK_VOXELS, pixel_square, truncated_sdf, uncontracted
from nvs.kernels.formulas.vectors import Vector, dot
from nvs.kernels.gpu.runtime.jit import Pointer, Unaligned, kernel


def _row(row: Pointer, point: Vector) -> Lanes:
    return dot(point, (tl.load(row), tl.load(row + 1), tl.load(row + 2))) + tl.load(row + 3)


@kernel(warps=4)
def _integrate(
    totals: Unaligned,
    corners: Unaligned,
    chosen: Unaligned,
    projection: Unaligned,
    depth: Unaligned,
    confidence: Unaligned,
    cosines: Unaligned,
    width: int,
    height: int,
    truncation: float,
    growth: float,
) -> None:
    block, voxel = tl.load(chosen + tl.program_id(0)), tl.arange(0, BLOCK_VOXELS)
    point = (
        (voxel // (BLOCK_SIDE * BLOCK_SIDE)).to(tl.float32) + tl.load(corners + 3 * block),
        (voxel // BLOCK_SIDE % BLOCK_SIDE).to(tl.float32) + tl.load(corners + 3 * block + 1),
        (voxel % BLOCK_SIDE).to(tl.float32) + tl.load(corners + 3 * block + 2),
    )
    point, length = uncontracted(point, growth)
    projected = _row(projection, point), _row(projection + 4, point), _row(projection + 8, point)
    first, fractions = pixel_square(projected, tl.cast(width, tl.float32), tl.cast(height, tl.float32))
    at = first[1].to(tl.int32) * width + first[0].to(tl.int32)
    square = tl.load(depth + at), tl.load(depth + at + 1), tl.load(depth + at + width), tl.load(depth + at + width + 1)
    nearest = at + tl.where(fractions[1] < 0.5, 0, width) + tl.where(fractions[0] < 0.5, 0, 1)
    along_ray = length * (255 * truncation) / tl.load(cosines + nearest).to(tl.float32)
    distance, weight = truncated_sdf(square, fractions, projected[2], along_ray)
    valid = weight > 0.0
    weight *= tl.load(confidence + nearest, valid, 0).to(tl.float32)
    sums = totals + block * (2 * BLOCK_VOXELS) + voxel
    tl.store(sums, tl.load(sums, valid, 0.0) + weight * distance, valid)
    tl.store(sums + BLOCK_VOXELS, tl.load(sums + BLOCK_VOXELS, valid, 0.0) + weight, valid)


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
    height, width = depth.shape
    maps = depth, confidence, cosines
    _integrate(totals, corners, chosen, projection, *maps, width, height, truncation, growth, programs=len(chosen))
