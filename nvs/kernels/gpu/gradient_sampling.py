"""This picks the samples of a field's backward pass on the GPU. Each mark has a thread, which searches for its sample.

The number of results is fixed, so the host does not wait. A sample's second and later marks get no gradient. The
running sums are in fixed point, because a GPU adds floats in another order each time, which would move the picks.
"""

import torch
import triton.language as tl
from torch import Tensor

from nvs.kernels.field_layout import SHADING_FEATURES, FieldSamples, PickedSamples, SampleGradients
from nvs.kernels.formulas.operations import Lanes
from nvs.kernels.formulas.rays import interval, sample_in_cube
from nvs.kernels.formulas.volume_rendering import importance
from nvs.kernels.gpu.rays import load_rays
from nvs.kernels.gpu.runtime.jit import Pointer, Unaligned, ceil_div, kernel
from nvs.kernels.gpu.runtime.memory import program_items

_ITEMS = 128  # samples or marks of one program
_UNIT, _MAX_IMPORTANCE = 2.0**-34, 16.0  # 2**24 samples cannot overflow int64


@kernel(warps=4)
def _weigh(
    d_alphas: Unaligned, slopes: Unaligned, norms: Unaligned, importances: Unaligned, total: int, columns: int
) -> None:
    sample = program_items(_ITEMS)
    valid = sample < total
    d_log_density = tl.load(d_alphas + sample, valid, 0.0) * tl.load(slopes + sample, valid, 0.0)
    own = importance(d_log_density, tl.load(norms + sample, valid & (columns > 1), 0.0))
    units = tl.ceil(tl.minimum(tl.where(own > 0.0, own, 0.0), _MAX_IMPORTANCE) * (1.0 / _UNIT))  # NaN is never picked.
    tl.store(importances + sample, units.to(tl.int64), valid)


def _count_below(values: Pointer, count: Lanes, limit: Lanes) -> Lanes:
    """Return how many of the first `count` rising `values` lie below each `limit`, by binary search."""
    below, span = tl.zeros((_ITEMS,), tl.int32), count
    while span > 0:
        further = below + (span + 1) // 2
        passed = (further <= count) & (tl.load(values + further - 1, further <= count, 0).to(limit.dtype) < limit)
        below, span = tl.where(passed, further, below), span // 2
    return below


@kernel(warps=4)
def _pick(
    importances: Unaligned,
    running_sums: Unaligned,
    offset: Unaligned,
    rays: Unaligned,
    starts: Unaligned,
    middles: Unaligned,
    widths: Unaligned,
    slopes: Unaligned,
    d_alphas: Unaligned,
    weights: Unaligned,
    d_features: Unaligned,
    owners: Unaligned,
    planes: Unaligned,
    d_outputs: Unaligned,
    ray_count: int,
    total: int,
    count: int,
    columns: int,
    half_way: float,
    scale: float,
) -> None:
    """`planes` [5, count] get the distances, the points and the footprints."""
    mark = program_items(_ITEMS)
    valid, spacing = mark < count, tl.load(running_sums + total - 1).to(tl.float32) / count
    sample = _count_below(running_sums, total - 1, ((mark + 1).to(tl.float32) - tl.load(offset)) * spacing).to(tl.int64)
    before = tl.load(running_sums + sample - 1, sample > 0, 0).to(tl.float32)
    is_first = (mark == 0) | ((mark.to(tl.float32) - tl.load(offset)) * spacing <= before)
    chance = tl.minimum(tl.load(importances + sample).to(tl.float32) / tl.maximum(spacing, 1.0), 1.0)
    counts = is_first & (chance > 0.0)
    ray = _count_below(starts + 1, ray_count - 1, sample + 1).to(tl.int64)

    middle, width = tl.load(middles + sample), tl.load(widths + sample)
    point, footprint, _length = sample_in_cube(load_rays(rays, ray, ray_count, valid), middle, width, half_way)
    values = interval(middle, width, half_way)[0], point[0], point[1], point[2], footprint
    for plane in tl.static_range(5):
        tl.store(planes + (mark + tl.cast(count, tl.int64) * plane), values[plane], valid)
    tl.store(owners + mark, ray, valid)

    column = tl.arange(0, SHADING_FEATURES)[None, :]
    grad = tl.load(d_features + (ray[:, None] * columns + column), valid[:, None] & (columns > 1), 0.0)
    d_log_density = tl.load(d_alphas + sample) * tl.load(slopes + sample)
    grad = tl.where(column > 0, grad * tl.load(weights + sample)[:, None], d_log_density[:, None])
    grad = tl.where(counts[:, None], grad * (scale / chance)[:, None], 0.0)
    tl.store(d_outputs + (mark[:, None] * columns + column), grad, valid[:, None] & (column < columns))


def pick_samples(
    rays: Tensor,
    samples: FieldSamples,
    grads: SampleGradients,
    half_way: float,
    count: int,
    offset: Tensor,
    scale: float,
) -> PickedSamples:
    (total, columns), importances = samples.outputs.shape, torch.empty_like(samples.alphas, dtype=torch.int64)
    _weigh(
        grads.d_alphas,
        samples.slopes,
        grads.feature_norms,
        importances,
        total,
        columns,
        programs=ceil_div(total, _ITEMS),
    )
    count = count if total else 0
    owners, planes, d_outputs = (
        rays.new_empty(count, dtype=torch.int64),
        rays.new_empty(5, count),
        rays.new_empty(count, columns),
    )
    given = offset, rays, samples.starts, samples.middles, samples.widths, samples.slopes, *grads[:3]
    settings = rays.shape[1], total, count, columns, half_way, scale
    _pick(
        importances,
        importances.cumsum(0),
        *given,
        owners,
        planes,
        d_outputs,
        *settings,
        programs=ceil_div(count, _ITEMS),
    )
    return PickedSamples(owners, planes[0], planes[1:4], planes[4], d_outputs)
