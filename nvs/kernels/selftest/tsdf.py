"""This workload sends a small fixed volume through the TSDF fusion kernel, and returns the result on the CPU."""

import torch
from torch import Tensor

from nvs.kernels.formulas.tsdf import BLOCK_VOXELS
from nvs.kernels.ops.tsdf import integrate_tsdf


def run_tsdf_kernel(device: torch.device) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)
    depth = torch.nn.functional.pad(
        20 + 9 * torch.rand(14, 17, generator=generator, device="cpu"), (1,) * 4, value=-1e9
    )
    confidence = torch.randint(256, depth.shape, generator=generator, dtype=torch.uint8, device="cpu")
    corners = torch.tensor([[-8.0, -4, 16], [0, -4, 16], [4, 0, 24]], device=device)
    projection = torch.tensor([[21.3, 0, 9.1, 0], [0, 20.7, 8.3, 0], [0, 0, 1, 0]], device=device)
    totals = corners.new_zeros(3, 2, BLOCK_VOXELS)
    integrate_tsdf(
        totals, corners, torch.arange(3, device=device), projection, depth.to(device), confidence.to(device), 4
    )
    return {"fused volume": totals.cpu()}
