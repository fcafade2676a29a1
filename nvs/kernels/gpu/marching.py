"""This is ray marching on the GPU. One pass counts each ray's samples, and a second writes them.

A program is one warp with one ray, and tests all its steps. A thread for each ray could leap over clear space, but a
batch has too few rays to fill a card, and each leap would wait for the load before it.
"""

import torch
import triton.language as tl
from torch import Tensor

from nvs.errors import NvsError
from nvs.kernels.field_layout import MAX_MARCHING_STEPS
from nvs.kernels.formulas.operations import Lanes
from nvs.kernels.formulas.vectors import Vector
from nvs.kernels.gpu.runtime.jit import Pointer, Unaligned, kernel

_STEPS = 64  # at a time


def _load_vectors(vectors: Pointer, ray: Lanes, count: int) -> Vector:
    return tl.load(vectors + ray), tl.load(vectors + ray + count), tl.load(vectors + ray + count + count)


def _occupied(clearance: Pointer, side: int, origin: Vector, stride: Vector, step: Lanes, mask: Lanes) -> Lanes:
    cell = tl.zeros_like(step)
    for axis in tl.static_range(2, -1, -1):
        # Both passes must round alike, so whether to fuse this is not left to the compiler.
        place = tl.fma(stride[axis], step.to(tl.float32), origin[axis])
        mask = mask & (place >= 0.0) & (place < side)
        cell = cell * side + tl.where(mask, place, 0.0).to(tl.int32)
    return tl.load(clearance + cell, mask, 1) == 0


@kernel(warps=1)
def _count_samples(
    clearance: Unaligned,
    origins: Unaligned,
    strides: Unaligned,
    side: int,
    count: int,
    steps: Unaligned,
    limit: int,
    counts: Unaligned,
    spans: Unaligned,
) -> None:
    """`spans` [rays, 2] get the first step with a sample and the one after the last, or zeros."""
    ray = tl.program_id(0).to(tl.int64)
    origin, stride = _load_vectors(origins, ray, count), _load_vectors(strides, ray, count)
    end = tl.minimum(tl.load(steps + ray), MAX_MARCHING_STEPS)
    found = tl.zeros((_STEPS,), tl.int32)
    first, after = found + MAX_MARCHING_STEPS, found
    done = 0
    while done < end:
        step = done + tl.arange(0, _STEPS)
        hit = _occupied(clearance, side, origin, stride, step, step < end)
        hit = hit & (tl.sum(found) + tl.cumsum(hit.to(tl.int32)) <= limit)
        found += hit.to(tl.int32)
        first, after = tl.minimum(first, tl.where(hit, step, MAX_MARCHING_STEPS)), tl.where(hit, step + 1, after)
        done += _STEPS
    span_end = tl.max(after)
    tl.store(counts + ray, tl.sum(found))
    tl.store(spans + 2 * ray, tl.minimum(tl.min(first), span_end))
    tl.store(spans + 2 * ray + 1, span_end)


@kernel(warps=1)
def _list_samples(
    clearance: Unaligned,
    origins: Unaligned,
    strides: Unaligned,
    side: int,
    count: int,
    spans: Unaligned,
    starts: Unaligned,
    rays: Unaligned,
    numbers: Unaligned,
) -> None:
    ray = tl.program_id(0).to(tl.int64)
    origin, stride = _load_vectors(origins, ray, count), _load_vectors(strides, ray, count)
    done, end = tl.load(spans + 2 * ray), tl.load(spans + 2 * ray + 1)
    written = tl.load(starts + ray)
    while done < end:
        step = done + tl.arange(0, _STEPS)
        hit = _occupied(clearance, side, origin, stride, step, step < end)
        sample = written + tl.cumsum(hit.to(tl.int32)) - 1
        tl.store(rays + sample, ray, hit)
        tl.store(numbers + sample, step.to(tl.float32), hit)
        written += tl.sum(hit.to(tl.int32))
        done += _STEPS


def march(
    clearance: Tensor, origins: Tensor, strides: Tensor, steps: Tensor, limit: int
) -> tuple[Tensor, Tensor, Tensor]:
    common, programs = (clearance, origins, strides, len(clearance), len(steps)), len(steps)
    counts, spans = steps.new_zeros(len(steps) + 1), steps.new_empty(len(steps), 2)
    _count_samples(*common, steps, limit, counts[1:], spans, programs=programs)
    starts = counts.cumsum(0)
    total = int(starts[-1])  # the host waits here, because the number of samples is the shape of all that follows
    if total >= 2**31:
        raise NvsError("These rays have too many samples to march at once. Use fewer rays in a batch.")
    starts, rays, numbers = starts.int(), steps.new_empty(total, dtype=torch.int64), origins.new_empty(total)
    _list_samples(*common, spans, starts, rays, numbers, programs=programs if total else 0)
    return starts, rays, numbers
