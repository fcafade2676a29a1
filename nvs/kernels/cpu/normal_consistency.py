"""This is the depth-normal consistency loss on the CPU.

One pass computes the loss at each pixel; a second gathers the finite-difference gradients from its four neighbours.
"""

import numpy as np
import torch
from torch import Tensor

from nvs.kernels.cpu.runtime import buffers
from nvs.kernels.cpu.runtime.jit import Jobs, Kernel, bind, inline
from nvs.kernels.cpu.runtime.memory import Memory, broadcast, load, load_row, store, store_row
from nvs.kernels.cpu.runtime.simd import LANES, Vec, full
from nvs.kernels.formulas import depth_normal as formulas
from nvs.kernels.splat_layout import (
    ALPHA_CHANNEL,
    INV_DEPTH_CHANNEL,
    MEDIAN_CHANNEL,
    NORMAL_CHANNEL,
    Intrinsics,
    NormalConsistency,
)

_ROWS = 16  # of a job
_CENTERS = np.arange(LANES, dtype=np.float32) + 0.5

_view_ray, _normal_error = bind(formulas.view_ray), bind(formulas.normal_error)
_inv_depth_backward = bind(formulas.inv_depth_backward)

Place = tuple[int, int, int, int]  # x, y, width, height


@inline
def _read(image: Memory, channel: int, place: Place, right: int, down: int) -> Vec:
    """Pixels outside the image are zero."""
    x, y, width, height = place
    return load_row(image, (channel * height + y + down) * width, x + right, width if 0 <= y + down < height else 0)


@inline
def _write(image: Memory, channel: int, place: Place, values: Vec) -> None:
    x, y, width, height = place
    store_row(image, (channel * height + y) * width, x, width, values)


@inline
def _pixel(image: Memory, place: Place, right: int, down: int) -> Vec:
    return (
        _read(image, ALPHA_CHANNEL, place, right, down),
        _read(image, INV_DEPTH_CHANNEL, place, right, down),
        _read(image, MEDIAN_CHANNEL, place, right, down),
    )


@inline
def _pixel_loss(image: Memory, place: Place, lens: Vec, config: Vec, d_neighbors: Memory, d_image: Memory) -> Vec:
    normal = (
        _read(image, NORMAL_CHANNEL, place, 0, 0),
        _read(image, NORMAL_CHANNEL + 1, place, 0, 0),
        _read(image, NORMAL_CHANNEL + 2, place, 0, 0),
    )
    left, right = _pixel(image, place, -1, 0), _pixel(image, place, 1, 0)
    around = left, right, _pixel(image, place, 0, -1), _pixel(image, place, 0, 1)
    ray = _view_ray(load(_CENTERS, 0) + place[0], full(place[1] + 0.5), lens)
    value, d_alpha, d_normal, d_inv_depth = _normal_error(
        _pixel(image, place, 0, 0), around, normal, ray, lens, config[1]
    )
    _write(d_image, ALPHA_CHANNEL, place, d_alpha * config[0])
    for axis in range(3):
        _write(d_image, NORMAL_CHANNEL + axis, place, d_normal[axis] * config[0])
        _write(d_neighbors, axis, place, d_inv_depth[axis] * config[0])
    return value * config[0]


@inline
def _gather_gradient(image: Memory, place: Place, config: Vec, d_neighbors: Memory, d_image: Memory) -> None:
    pixel = _pixel(image, place, 0, 0)
    d_blended = (
        _read(d_neighbors, 0, place, 0, 0) + _read(d_neighbors, 1, place, -1, 0) - _read(d_neighbors, 1, place, 1, 0)
    )
    d_blended += _read(d_neighbors, 2, place, 0, -1) - _read(d_neighbors, 2, place, 0, 1)
    d_alpha, d_sum, d_median = _inv_depth_backward(pixel, d_blended, config[1])
    _write(d_image, ALPHA_CHANNEL, place, _read(d_image, ALPHA_CHANNEL, place, 0, 0) + d_alpha)
    _write(d_image, INV_DEPTH_CHANNEL, place, d_sum)
    _write(d_image, MEDIAN_CHANNEL, place, d_median)


@Kernel
def _pass(
    jobs: Jobs,
    image: Memory,
    width: int,
    height: int,
    settings: Memory,
    d_neighbors: Memory,
    d_image: Memory,
    second: bool,
    sums: Memory,
) -> None:
    lens = broadcast(settings, 0), broadcast(settings, 1), broadcast(settings, 2), broadcast(settings, 3)
    config = broadcast(settings, 4), broadcast(settings, 5)
    for job in jobs:
        total = full(0)
        for y in range(job * _ROWS, min(job * _ROWS + _ROWS, height)):
            for x in range(0, width, LANES):
                if second:
                    _gather_gradient(image, (x, y, width, height), config, d_neighbors, d_image)
                else:
                    total += _pixel_loss(image, (x, y, width, height), lens, config, d_neighbors, d_image)
        if not second:
            store(sums, job * LANES, total)


def normal_consistency_loss(image: Tensor, lens: Intrinsics, config: NormalConsistency) -> tuple[Tensor, Tensor]:
    """Return the sum over pixels, and its gradient, whose colour channels are left unwritten."""
    jobs = -(-lens.height // _ROWS)
    d_neighbors, d_image = buffers.empty(3, lens.height, lens.width), buffers.empty(*image.shape)
    settings, sums = np.array([*lens[:4], *config], np.float32), np.empty(jobs * LANES, np.float32)
    for second in (False, True):
        _pass(image, lens.width, lens.height, settings, d_neighbors, d_image, second, sums, jobs=jobs)
    return torch.tensor(sums.sum(dtype=np.float64), dtype=torch.float32, device="cpu"), d_image
