"""TSDF fusion (Curless and Levoy 1996) adds a depth map to a truncated signed distance volume kept in sparse blocks."""

import torch
from torch import Tensor

from nvs.kernels.backends import backend_for
from nvs.kernels.formulas.tsdf import BLOCK_VOXELS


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
    """Add to the `chosen` blocks' totals. `chosen` is int64 [N], without repeats.

    totals      float32 [blocks, 2, BLOCK_VOXELS]: the sums of weight x distance, and of weight.
    corners     float32 [blocks, 3]: where each block's first voxel is. The others follow at steps of 1.
    projection  float32 [3, 4], from there to (x depth, y depth, depth).
    depth       float32 [H, W]. Its outermost pixels must be so far below zero that they hide everything.
    confidence  uint8 [H, W], a factor on the weights.
    cosines     uint8 [H, W] from 1 to 255, a factor that turns distance along the ray into distance from the surface.
    growth      A voxel at v stands for the point v (1 + growth |v|^2), and its truncation grows with its length.
    """
    if totals.shape != (len(corners), 2, BLOCK_VOXELS) or totals.dtype != torch.float32 or not totals.is_contiguous():
        raise ValueError(f"the totals must be contiguous float32 [blocks, 2, {BLOCK_VOXELS}]")
    if (
        any(each.shape != depth.shape or each.dtype != torch.uint8 for each in (confidence, cosines))
        or min(depth.shape) < 2
    ):
        raise ValueError("the confidence and the cosines must be uint8, of the depth's size")
    corners, projection, depth = (part.float().contiguous() for part in (corners, projection, depth))
    inputs = corners, chosen.long().contiguous(), projection, depth, confidence.contiguous(), cosines.contiguous()
    backend_for(totals).integrate_tsdf(totals, *inputs, float(truncation), float(growth))
