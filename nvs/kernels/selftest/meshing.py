"""This workload sends small fixed inputs through the stereo and fusion kernels, and returns the results on the CPU."""

import torch
from torch import Tensor

from nvs.kernels.formulas.tsdf import BLOCK_VOXELS
from nvs.kernels.ops.patch_ncc import pack_mipmaps, patch_ncc
from nvs.kernels.ops.tsdf import integrate_tsdf


def run_meshing_kernels(device: torch.device) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)
    return {"patch scores": _scores(device, generator).cpu(), "fused volume": _fused(device, generator).cpu()}


def _scores(device: torch.device, generator: torch.Generator) -> Tensor:
    image = pack_mipmaps(255 * torch.rand(30, 40, generator=generator, device="cpu"), 32, 48)
    sources = torch.tensor(
        [[1, 0, 0, 0, 1, 0, 0, 0, 1, *shift, 0, 40, 30, 0.1] for shift in ((0.7, 0), (0, -0.9))], device="cpu"
    )
    pixels = 5 + 20 * torch.rand(2, 37, generator=generator, device="cpu")
    planes = 0.5 + torch.rand(2, 3, 37, generator=generator, device="cpu")
    planes[:, 1:] *= 0.1
    indices = torch.zeros(3, device=device)
    return patch_ncc(image[None].to(device), indices, sources.to(device), pixels.to(device), planes.to(device), 2)


def _fused(device: torch.device, generator: torch.Generator) -> Tensor:
    depth = torch.nn.functional.pad(
        20 + 9 * torch.rand(14, 17, generator=generator, device="cpu"), (1,) * 4, value=-1e9
    )
    confidence = torch.randint(256, depth.shape, generator=generator, dtype=torch.uint8, device="cpu")
    corners = torch.tensor([[-8.0, -4, 16], [0, -4, 16], [4, 0, 24]], device=device)
    projection = torch.tensor([[21.3, 0, 9.1, 0], [0, 20.7, 8.3, 0], [0, 0, 1, 0]], device=device)
    totals = corners.new_zeros(3, 2, BLOCK_VOXELS)
    depth, confidence, cosines = (each.to(device) for each in (depth, confidence, confidence.flip(0).clamp(min=64)))
    integrate_tsdf(totals, corners, torch.arange(3, device=device), projection, depth, confidence, cosines, 4, 1e-4)
    return totals
