"""This picks the samples of a field's backward pass on the CPU. Only those that were picked are returned."""

import numpy as np
import torch
from torch import Tensor

from nvs.kernels.cpu.rays import LANE_NUMBERS, gather_rays
from nvs.kernels.cpu.runtime import buffers
from nvs.kernels.cpu.runtime.jit import Jobs, Kernel, bind
from nvs.kernels.cpu.runtime.memory import Memory, load, load_ints, load_row, scratch, scratch_ints, store, store_row
from nvs.kernels.cpu.runtime.simd import LANES, full, where
from nvs.kernels.field_layout import FieldSamples, PickedSamples, SampleGradients
from nvs.kernels.formulas import rays as ray_formulas
from nvs.kernels.formulas import volume_rendering

_JOB = 1 << 14  # samples
_PICKS_JOB = 2048

_importance = bind(volume_rendering.importance)
_sample_in_cube, _interval = bind(ray_formulas.sample_in_cube), bind(ray_formulas.interval)


@Kernel
def _weigh(jobs: Jobs, d_alphas: Memory, slopes: Memory, norms: Memory, importances: Memory) -> None:
    count = len(importances)
    for job in jobs:
        for at in range(job * _JOB, min(job * _JOB + _JOB, count), LANES):
            d_log_density = load_row(d_alphas, 0, at, count) * load_row(slopes, 0, at, count)
            store_row(importances, 0, at, count, _importance(d_log_density, load_row(norms, 0, at, len(norms))))


@Kernel
def _pick(
    jobs: Jobs, importances: Memory, starts: Memory, density: float, offset: float, picks: Memory, found: Memory
) -> None:
    """`picks` [K + 1, 2] get the samples and their rays. This is a single job, and takes no branch."""
    for _ in jobs:
        reach, count, last = offset, 0, len(picks) // 2 - 1
        for ray in range(len(starts) - 1):
            for sample in range(starts[ray], starts[ray + 1]):
                before, reach = int(reach), reach + importances[np.uint64(sample)] * density
                picks[np.uint64(2 * count)], picks[np.uint64(2 * count + 1)] = sample, ray
                count = min(count + (int(reach) > before), last)
        found[0] = count


@Kernel
def _collect(
    jobs: Jobs,
    picks: Memory,
    importances: Memory,
    density: float,
    rays: Memory,
    middles: Memory,
    widths: Memory,
    slopes: Memory,
    d_alphas: Memory,
    weights: Memory,
    d_features: Memory,
    half_way: float,
    scale: float,
    owners: Memory,
    planes: Memory,
    d_outputs: Memory,
) -> None:
    """`planes` [5, K] get the distances, the points and the footprints. `d_outputs` is [K, 16] or [K, 1]."""
    count, lane_rays, lane_middles, lane_widths = len(owners), scratch_ints(LANES), scratch(LANES), scratch(LANES)
    for job in jobs:
        for first in range(job * _PICKS_JOB, min(job * _PICKS_JOB + _PICKS_JOB, count), LANES):
            for lane in range(LANES):
                at = min(first + lane, count - 1)
                sample, ray = np.uint64(picks[2 * at]), picks[2 * at + 1]
                owners[at], lane_rays[lane], lane_middles[lane], lane_widths[lane] = (
                    ray,
                    ray,
                    middles[sample],
                    widths[sample],
                )
                factor = np.float32(scale / min(importances[sample] * density, 1.0))
                d_log_density = d_alphas[sample] * slopes[sample]
                if len(d_outputs) == count:
                    d_outputs[at] = d_log_density * factor
                else:
                    grad = load(d_features, ray * LANES) * weights[sample]
                    store(d_outputs, at * LANES, where(load(LANE_NUMBERS, 0) > 0.0, grad, d_log_density) * factor)
            middle, width = load(lane_middles, 0), load(lane_widths, 0)
            point, footprint, _ = _sample_in_cube(
                gather_rays(rays, load_ints(lane_rays, 0)), middle, width, full(half_way)
            )
            for plane, values in enumerate(
                (_interval(middle, width, full(half_way))[0], point[0], point[1], point[2], footprint)
            ):
                store_row(planes, plane * count, first, count, values)


def pick_samples(
    rays: Tensor,
    samples: FieldSamples,
    grads: SampleGradients,
    half_way: float,
    count: int,
    offset: Tensor,
    scale: float,
) -> PickedSamples:
    importances, found = buffers.empty(len(samples.alphas)), np.zeros(1, np.int64)
    _weigh(grads.d_alphas, samples.slopes, grads.feature_norms, importances, jobs=-(-len(importances) // _JOB))
    total = float(importances.numpy().sum(dtype=np.float64))  # Torch's sum would depend on the number of threads.
    picks, density = buffers.empty(min(count, len(importances)) + 1, 2, dtype=torch.int32), count / (total or np.inf)
    if density > 0:  # not if a gradient is NaN or infinite
        _pick(importances, samples.starts, density, float(offset), picks, found, jobs=1)
    count = int(found[0])
    owners, planes = buffers.empty(count, dtype=torch.int64), buffers.empty(5, count)
    d_outputs = buffers.empty(count, samples.outputs.shape[1])
    given = rays, samples.middles, samples.widths, samples.slopes, *grads[:3], half_way, scale
    _collect(picks, importances, density, *given, owners, planes, d_outputs, jobs=-(-count // _PICKS_JOB))
    return PickedSamples(owners, planes[0], planes[1:4], planes[4], d_outputs)
