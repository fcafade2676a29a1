"""Ray marching keeps the even steps along a ray that lie in an occupancy grid (Instant NGP, Müller et al. 2022)."""

import torch
from torch import Tensor

from nvs.kernels.backends import backend_for
from nvs.kernels.field_layout import NO_LIMIT

_BLOCK = 4  # cells


def clearance_grid(occupied: Tensor) -> Tensor:
    """Turn bool [G, G, G], indexed [z, y, x], into the uint8 grid that `march` takes. G is a multiple of 4.

    0 is occupied. Any other value c promises that the cells up to c - 1 away along each axis are empty too.
    """
    blocks = len(occupied) // _BLOCK
    cells = occupied.view(blocks, _BLOCK, blocks, _BLOCK, blocks, _BLOCK)
    far = _BLOCK * _empty_layers(cells.any(1).any(2).any(3), 8) + 1
    by_blocks = (far.view(blocks, 1, blocks, 1, blocks, 1) * ~cells).view(occupied.shape)
    # Near a surface, where rays spend most steps, blocks are too coarse.
    return torch.maximum(by_blocks, _empty_layers(occupied, _BLOCK) + ~occupied)


def _empty_layers(occupied: Tensor, limit: int) -> Tensor:
    """Count, as uint8, how many dilations up to `limit` leave each cell empty."""
    layers = torch.zeros_like(occupied, dtype=torch.uint8)
    for _ in range(limit):
        occupied = _dilate(occupied)
        layers += ~occupied
    return layers


def _dilate(cells: Tensor) -> Tensor:
    for axis, side in enumerate(cells.shape):
        before, cells = cells, cells.clone()
        cells.narrow(axis, 1, side - 1).bitwise_or_(before.narrow(axis, 0, side - 1))
        cells.narrow(axis, 0, side - 1).bitwise_or_(before.narrow(axis, 1, side - 1))
    return cells


def march(
    clearance: Tensor, origins: Tensor, strides: Tensor, steps: Tensor, limit: int = NO_LIMIT
) -> tuple[Tensor, Tensor, Tensor]:
    """Find which of the points origins + k strides, for k from 0 to steps - 1, lie in occupied cells.

    `origins` and `strides` are float32 [3, rays], in cells, and `steps` is int32 [rays]. Points beyond the grid are in
    no cell. A ray ends after `limit` samples. Returns the packed samples' starts, rays (int64) and k (float32).
    """
    if clearance.dtype != torch.uint8 or clearance.shape != (len(clearance),) * 3:
        raise ValueError("the clearance must be a cube of uint8")
    if not origins.shape == strides.shape == (3, len(steps)):
        raise ValueError("origins and strides must be [3, rays]")
    origins, strides = origins.detach().float().contiguous(), strides.detach().float().contiguous()
    return backend_for(origins).march(clearance.contiguous(), origins, strides, steps.int().contiguous(), limit)
