"""Depth-normal consistency on the CPU. One pass judges each pixel, and another collects what its neighbours ask."""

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
_CENTRES = np.arange(LANES, dtype=np.float32) + 0.5

_towards, _inconsistency = bind(formulas.towards), bind(formulas.inconsistency)
_nearness_backward = bind(formulas.nearness_backward)

Place = tuple[int, int, int, int]  # x, y, width, height


@inline
def _read(planes: Memory, plane: int, place: Place, right: int, down: int) -> Vec:
    """Zero outside the picture."""
    x, y, width, height = place
    return load_row(planes, (plane * height + y + down) * width, x + right, width if 0 <= y + down < height else 0)


@inline
def _write(planes: Memory, plane: int, place: Place, values: Vec) -> None:
    x, y, width, height = place
    store_row(planes, (plane * height + y) * width, x, width, values)


@inline
def _pixel(planes: Memory, place: Place, right: int, down: int) -> Vec:
    return (
        _read(planes, ALPHA_CHANNEL, place, right, down),
        _read(planes, INV_DEPTH_CHANNEL, place, right, down),
        _read(planes, MEDIAN_CHANNEL, place, right, down),
    )


@inline
def _judge(planes: Memory, place: Place, lens: Vec, smoothing: Vec, asked: Memory, d_planes: Memory) -> Vec:
    normal = (
        _read(planes, NORMAL_CHANNEL, place, 0, 0),
        _read(planes, NORMAL_CHANNEL + 1, place, 0, 0),
        _read(planes, NORMAL_CHANNEL + 2, place, 0, 0),
    )
    left, right = _pixel(planes, place, -1, 0), _pixel(planes, place, 1, 0)
    around = left, right, _pixel(planes, place, 0, -1), _pixel(planes, place, 0, 1)
    eye = _towards(load(_CENTRES, 0) + place[0], full(place[1] + 0.5), lens)
    value, d_alpha, d_normal, d_nearness = _inconsistency(
        _pixel(planes, place, 0, 0), around, normal, eye, lens, smoothing[1]
    )
    _write(d_planes, ALPHA_CHANNEL, place, d_alpha * smoothing[0])
    for axis in range(3):
        _write(d_planes, NORMAL_CHANNEL + axis, place, d_normal[axis] * smoothing[0])
        _write(asked, axis, place, d_nearness[axis] * smoothing[0])
    return value * smoothing[0]


@inline
def _collect(planes: Memory, place: Place, smoothing: Vec, asked: Memory, d_planes: Memory) -> None:
    pixel = _pixel(planes, place, 0, 0)
    d_blended = _read(asked, 0, place, 0, 0) + _read(asked, 1, place, -1, 0) - _read(asked, 1, place, 1, 0)
    d_blended += _read(asked, 2, place, 0, -1) - _read(asked, 2, place, 0, 1)
    d_alpha, d_sum, d_median = _nearness_backward(pixel, d_blended, smoothing[1])
    _write(d_planes, ALPHA_CHANNEL, place, _read(d_planes, ALPHA_CHANNEL, place, 0, 0) + d_alpha)
    _write(d_planes, INV_DEPTH_CHANNEL, place, d_sum)
    _write(d_planes, MEDIAN_CHANNEL, place, d_median)


@Kernel
def _pass(
    jobs: Jobs,
    planes: Memory,
    width: int,
    height: int,
    settings: Memory,
    asked: Memory,
    d_planes: Memory,
    second: bool,
    sums: Memory,
) -> None:
    lens = broadcast(settings, 0), broadcast(settings, 1), broadcast(settings, 2), broadcast(settings, 3)
    smoothing = broadcast(settings, 4), broadcast(settings, 5)
    for job in jobs:
        total = full(0)
        for y in range(job * _ROWS, min(job * _ROWS + _ROWS, height)):
            for x in range(0, width, LANES):
                if second:
                    _collect(planes, (x, y, width, height), smoothing, asked, d_planes)
                else:
                    total += _judge(planes, (x, y, width, height), lens, smoothing, asked, d_planes)
        if not second:
            store(sums, job * LANES, total)


def consistency_loss(planes: Tensor, lens: Intrinsics, smoothing: NormalConsistency) -> tuple[Tensor, Tensor]:
    """The sum over pixels, and its gradient, whose colour planes are left unwritten."""
    jobs = -(-lens.height // _ROWS)
    asked, d_planes = buffers.empty(3, lens.height, lens.width), buffers.empty(*planes.shape)
    settings, sums = np.array([*lens[:4], *smoothing], np.float32), np.empty(jobs * LANES, np.float32)
    for second in (False, True):
        _pass(planes, lens.width, lens.height, settings, asked, d_planes, second, sums, jobs=jobs)
    return torch.tensor(sums.sum(dtype=np.float64), dtype=torch.float32, device="cpu"), d_planes
