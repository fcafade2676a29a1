"""This kernel makes a field's training rays on the GPU, with a thread for each, and the function here reads them."""

import torch
import triton.language as tl
from torch import Tensor

from nvs.kernels.field_layout import BLUR, COORDS, PIXEL, PIXEL_ANGLE, RAY, VIEW
from nvs.kernels.formulas.operations import Lanes
from nvs.kernels.formulas.rays import along_pixel
from nvs.kernels.gpu.runtime.jit import Pointer, Unaligned, ceil_div, kernel
from nvs.kernels.gpu.runtime.memory import load3, program_items

_RAYS = 256  # of one program


def load_rays(rays: Pointer, ray: Lanes, count: int, mask: Lanes) -> Lanes:
    at = rays + ray
    return load3(at, count, mask), load3(at + 3 * count, count, mask), tl.load(at + 6 * count, mask, 0.0)


@kernel(warps=8)
def _cast_rays(
    pixels: Unaligned,
    poses: Unaligned,
    box: Unaligned,
    schedule: Unaligned,
    rays: Unaligned,
    views: Unaligned,
    count: int,
) -> None:
    ray = program_items(_RAYS)
    pixel, valid = pixels + ray * PIXEL, ray < count
    view = tl.load(pixel + VIEW, valid, 0.0).to(tl.int64)
    x, y = tl.load(pixel + COORDS, valid, 0.0), tl.load(pixel + (COORDS + 1), valid, 0.0)
    for axis in tl.static_range(3):
        row = poses + (view * 16 + 4 * axis)
        tl.store(rays + (ray + count * axis), (tl.load(row + 3) - tl.load(box + axis)) / tl.load(box + 3), valid)
        tl.store(rays + (ray + count * (3 + axis)), along_pixel(load3(row, 1, valid), x, y), valid)
    tl.store(rays + (ray + count * 6), tl.load(pixel + PIXEL_ANGLE, valid, 0.0) * tl.load(schedule + BLUR), valid)
    tl.store(views + ray, view, valid)


def cast_rays(pixels: Tensor, poses: Tensor, box: Tensor, schedule: Tensor) -> tuple[Tensor, Tensor]:
    count = len(pixels)
    results = pixels.new_empty(RAY, count), pixels.new_empty(count, dtype=torch.int64)
    _cast_rays(pixels, poses, box, schedule, *results, count, programs=ceil_div(count, _RAYS))
    return results
