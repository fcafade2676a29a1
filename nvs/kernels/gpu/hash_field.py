"""This evaluates a hash field along rays on the GPU: in given intervals, or at every step in an occupied cell.

One kernel places the samples, the hash grid and the MLP have theirs, and a last one gives the alphas. Marching does not
stop where a ray turns opaque, since the host would have to wait for each round of it.
"""

import torch
import triton.language as tl
from torch import Tensor

from nvs.kernels.field_layout import NO_LIMIT, FieldSamples, HashField, Marching
from nvs.kernels.formulas.operations import Lanes
from nvs.kernels.formulas.rays import ray_in_cells, sample_in_cube, steps_in_cube
from nvs.kernels.formulas.volume_rendering import truncated_exp_alpha
from nvs.kernels.gpu.compositing import ray_weights
from nvs.kernels.gpu.hash_grid import hash_encode
from nvs.kernels.gpu.marching import march
from nvs.kernels.gpu.mlp import mlp
from nvs.kernels.gpu.rays import load_rays
from nvs.kernels.gpu.runtime.jit import Pointer, Unaligned, ceil_div, kernel
from nvs.kernels.gpu.runtime.memory import program_items

_ITEMS = 256  # samples or rays of one program
_PLANES = 7  # of the samples: x, y and z in the unit cube, the footprint and the length there, the middle and the width


def _store_places(planes: Pointer, total: int, ray: Lanes, middle: Lanes, width: Lanes, half_way: Lanes) -> None:
    sample = program_items(_ITEMS)
    point, footprint, length = sample_in_cube(ray, middle, width, half_way)
    values = point[0], point[1], point[2], footprint, length, middle, width
    for plane in tl.static_range(_PLANES):
        tl.store(planes + (sample + tl.cast(total, tl.int64) * plane), values[plane], sample < total)


@kernel(warps=8)
def _place_in_bins(
    rays: Unaligned, edges: Unaligned, planes: Unaligned, starts: Unaligned, count: int, bins: int, half_way: float
) -> None:
    sample = program_items(_ITEMS)
    ray, valid = sample // bins, sample < count * bins
    low, high = tl.load(edges + sample + ray, valid, 0.0), tl.load(edges + sample + ray + 1, valid, 0.0)
    _store_places(planes, count * bins, load_rays(rays, ray, count, valid), (low + high) * 0.5, high - low, half_way)
    tl.store(starts + sample, (sample * bins).to(tl.int32), sample <= count)


@kernel(warps=8)
def _enter_grid(
    rays: Unaligned,
    jitter: Unaligned,
    planes: Unaligned,
    steps: Unaligned,
    count: int,
    side: float,
    near: float,
    step: float,
) -> None:
    """`planes` [7, rays] get the origins and the strides in cells, and the first steps' distances."""
    number = program_items(_ITEMS)
    ray, valid = load_rays(rays, number, count, number < count), number < count
    first, total = steps_in_cube(ray, tl.load(jitter + number, valid, 0.0), near, step)
    origin, stride = ray_in_cells(ray, first, step, side)
    for axis in tl.static_range(3):
        tl.store(planes + (number + count * axis), origin[axis], valid)
        tl.store(planes + (number + count * (3 + axis)), stride[axis], valid)
    tl.store(planes + (number + count * 6), first, valid)
    tl.store(steps + number, total.to(tl.int32), valid)


@kernel(warps=8)
def _place_at_steps(
    rays: Unaligned,
    firsts: Unaligned,
    owners: Unaligned,
    numbers: Unaligned,
    planes: Unaligned,
    count: int,
    total: int,
    step: float,
) -> None:
    sample = program_items(_ITEMS)
    ray, valid = tl.load(owners + sample, sample < total, 0), sample < total
    distance, zero = (
        tl.load(firsts + ray) + tl.load(numbers + sample, valid, 0.0) * step,
        tl.zeros((_ITEMS,), tl.float32),
    )
    _store_places(planes, total, load_rays(rays, ray, count, valid), distance, zero + step, zero)


@kernel(warps=8)
def _alphas(
    outputs: Unaligned, lengths: Unaligned, alphas: Unaligned, slopes: Unaligned, total: int, columns: int, shift: float
) -> None:
    sample = program_items(_ITEMS)
    valid = sample < total
    log_density = tl.load(outputs + sample * columns, valid, 0.0) + shift
    alpha, slope = truncated_exp_alpha(log_density, tl.load(lengths + sample, valid, 0.0))
    tl.store(alphas + sample, alpha, valid)
    tl.store(slopes + sample, slope, valid)


def _evaluate(field: HashField, planes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the alphas and slopes [2, N], and the network's outputs."""
    total, encoded = planes.shape[1], hash_encode(field.table, field.levels, planes[:3], planes[3])
    outputs, both = mlp(encoded, field.weights, field.widths, field.outputs, field.mixed), planes.new_empty(2, total)
    _alphas(outputs, planes[4], *both, total, field.outputs, field.shift, programs=ceil_div(total, _ITEMS))
    return both, outputs


def evaluate_bins(field: HashField, rays: Tensor, edges: Tensor) -> FieldSamples:
    count, bins = len(edges), edges.shape[1] - 1
    planes, starts = rays.new_empty(_PLANES, count * bins), rays.new_empty(count + 1, dtype=torch.int32)
    _place_in_bins(rays, edges, planes, starts, count, bins, field.half_way, programs=count * bins // _ITEMS + 1)
    (alphas, slopes), outputs = _evaluate(field, planes)
    return FieldSamples(starts, planes[5], planes[6], alphas, slopes, outputs)


def march_field(field: HashField, rays: Tensor, jitter: Tensor, marching: Marching) -> tuple[FieldSamples, int]:
    (clearance, near, step, min_weight), count = marching, len(jitter)
    in_cells, steps = rays.new_empty(7, count), rays.new_empty(count, dtype=torch.int32)
    _enter_grid(rays, jitter, in_cells, steps, count, len(clearance), near, step, programs=ceil_div(count, _ITEMS))
    starts, owners, numbers = march(clearance, in_cells[:3], in_cells[3:6], steps, NO_LIMIT)
    total, planes = len(numbers), rays.new_empty(_PLANES, len(numbers))
    _place_at_steps(rays, in_cells[6], owners, numbers, planes, count, total, step, programs=ceil_div(total, _ITEMS))
    both, outputs = _evaluate(field, planes)
    alphas, slopes = both.mul_(ray_weights(both[0], starts)[0] > min_weight)
    return FieldSamples(starts, planes[5], planes[6], alphas, slopes, outputs), total
