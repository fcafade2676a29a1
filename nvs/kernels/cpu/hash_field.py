"""This evaluates a hash field along rays on the CPU: in given intervals, or by marching until the rays are opaque.

A batch of samples goes from its rays through the hash grid and the MLP to its alphas within the nearest caches.
"""

import numpy as np
import torch
from torch import Tensor

from nvs.kernels.cpu.hash_grid import encode_points
from nvs.kernels.cpu.marching import leap
from nvs.kernels.cpu.mlp import ALL_SLABS, CHUNK, SLAB, forward, laid_out
from nvs.kernels.cpu.rays import LANE_NUMBERS, gather_rays, numbers_from
from nvs.kernels.cpu.runtime import buffers
from nvs.kernels.cpu.runtime.jit import Jobs, Kernel, bind, inline
from nvs.kernels.cpu.runtime.matmul import HAS_PAIRS
from nvs.kernels.cpu.runtime.memory import (
    Memory,
    compress,
    gather,
    load,
    load_ints,
    load_row,
    scratch,
    scratch_ints,
    store,
    store_row,
)
from nvs.kernels.cpu.runtime.simd import LANES, Vec, full, truncated, where
from nvs.kernels.field_layout import MAX_WIDTH, RAY, FieldSamples, HashField, Marching, even_starts, weight_matrices
from nvs.kernels.formulas import rays as ray_formulas
from nvs.kernels.formulas import volume_rendering
from nvs.kernels.formulas.operations import Lanes

_BATCH = 256  # samples
# A batch is planes of this many floats, which leaves room for a last vector. x, y and z are the first three.
_PLANE = _BATCH + LANES
_LENGTH, _MIDDLE, _WIDTH, _ALPHA, _SLOPE = range(3 * _PLANE, 8 * _PLANE, _PLANE)
_BATCH_FLOATS, _FEATURE_FLOATS, _OUTPUT_FLOATS = 8 * _PLANE, _BATCH * MAX_WIDTH, _BATCH * LANES

_BINS_JOB = 16 * _BATCH  # samples
_MARCH_JOB = 1024  # rays
_JOB_PLANE = _MARCH_JOB + LANES
_MIN_TAKEN, _MAX_TAKEN = 2, 8  # samples of a ray in one round of marching; it takes more as the others end
_SPARE_LEAPS = 3  # in a round; a ray that needs more goes on in the next, so that the other lanes need not wait
_ROUND_INTS = _MIN_TAKEN * _MARCH_JOB + LANES
_RECORD = 4  # floats that a marched sample has beside its outputs: its ray, its distance, its alpha and its slope
_FIRST_CAPACITY = 1 << 20  # records of all jobs

_sample_in_cube, _alpha = bind(ray_formulas.sample_in_cube), bind(volume_rendering.truncated_exp_alpha)
_steps_in_cube, _ray_in_cells = bind(ray_formulas.steps_in_cube), bind(ray_formulas.ray_in_cells)


@inline
def _place(batch: Memory, footprints: Memory, at: int, ray: Lanes, middle: Vec, width: Vec, half_way: Vec) -> None:
    point, footprint, length = _sample_in_cube(ray, middle, width, half_way)
    for axis in range(3):
        store(batch, axis * _PLANE + at, point[axis])
    store(footprints, at, footprint)
    store(batch, _LENGTH + at, length)
    store(batch, _MIDDLE + at, middle)
    store(batch, _WIDTH + at, width)


@inline
def _evaluate(field: Lanes, batch: Memory, footprints: Memory, count: int, outputs: Memory) -> None:
    """Write the alphas and slopes of the batch's first `count` samples, and their `outputs` [count, 16]."""
    table, levels, weights, widths, paired, shift = field
    features, slabs, layers = scratch(_FEATURE_FLOATS), scratch(ALL_SLABS), len(widths) - 1
    encode_points(table, levels, (batch, _PLANE, footprints, count), 0, count, features)
    for first in range(0, count, CHUNK):
        size = min(CHUNK, count - first) * widths[0]
        for at in range(0, CHUNK * widths[0], LANES):
            store(slabs, at, load(features, first * widths[0] + at) if at < size else full(0))
        forward(slabs, weights, widths, layers, paired)
        for at in range(0, CHUNK * LANES, LANES):
            store(outputs, first * LANES + at, load(slabs, layers * SLAB + at))
    for at in range(0, count, LANES):
        log_density = gather(outputs, numbers_from(at, count) * LANES) + shift
        alpha, slope = _alpha(log_density, load(batch, _LENGTH + at))
        store(batch, _ALPHA + at, alpha)
        store(batch, _SLOPE + at, slope)


@Kernel
def _evaluate_bins(
    jobs: Jobs,
    table: Memory,
    levels: Memory,
    weights: Memory,
    widths: Memory,
    paired: bool,
    shift: float,
    half_way: float,
    rays: Memory,
    edges: Memory,
    bins: int,
    planes: Memory,
    outputs: Memory,
) -> None:
    """`planes` [4, N] get the middles, widths, alphas and slopes. `outputs` is [N, 16] or [N, 1]."""
    batch, footprints, results = scratch(_BATCH_FLOATS), scratch(_PLANE), scratch(_OUTPUT_FLOATS)
    total, ray_count = len(planes) // 4, len(rays) // RAY
    for job in jobs:
        for first in range(job * _BINS_JOB, min(job * _BINS_JOB + _BINS_JOB, total), _BATCH):
            count, number, place, at = min(_BATCH, total - first), first // bins, first % bins, 0
            while at < count:  # The lanes beyond a ray's last bin are overwritten by the next ray's.
                origin = full(rays[number]), full(rays[ray_count + number]), full(rays[2 * ray_count + number])
                own = number + 3 * ray_count
                direction = full(rays[own]), full(rays[own + ray_count]), full(rays[own + 2 * ray_count])
                ray, edge = (origin, direction, full(rays[own + 3 * ray_count])), number * (bins + 1) + place
                low, high = load_row(edges, 0, edge, len(edges)), load_row(edges, 0, edge + 1, len(edges))
                _place(batch, footprints, at, ray, (low + high) * 0.5, high - low, full(half_way))
                at, place = at + min(LANES, bins - place), place + LANES
                if place >= bins:
                    number, place = number + 1, 0
            _evaluate((table, levels, weights, widths, paired, shift), batch, footprints, count, results)
            for plane in range(4):
                for at in range(0, count, LANES):
                    store_row(planes, plane * total, first + at, total, load(batch, _MIDDLE + plane * _PLANE + at))
            for at in range(count):
                if len(outputs) == total:
                    outputs[np.uint64(first + at)] = results[at * LANES]
                else:
                    store(outputs, (first + at) * LANES, load(results, at * LANES))


@inline
def _march_round(
    clearance: Memory, side: int, step: float, rays: Memory, first_ray: int, state: Lanes, active: int, found: Lanes
) -> int:
    """Take the next few samples of the `active` rays. List their rays and steps in `found`, and return their count.

    `state` has the active rays' numbers within the job; and by number, their first distances, next steps and ends.
    """
    (numbers, firsts, steps, ends), (owners, found_steps) = state, found
    wanted, count = min(max(_MIN_TAKEN, _BATCH // active), _MAX_TAKEN), 0
    lane_steps = scratch(LANES)
    for first in range(0, active, LANES):
        own = load_ints(numbers, first)
        ray = gather_rays(rays, own + first_ray)
        origin, stride = _ray_in_cells(ray, gather(firsts, own), full(step), full(side))
        at, end = gather(steps, own), where(load(LANE_NUMBERS, 0) < active - first, gather(ends, own), 0.0)
        taken = full(0)
        for _ in range(wanted + _SPARE_LEAPS):
            going = (at < end) & (taken < wanted)
            hit, following = leap(clearance, side, origin, stride, at)
            hit = where(going, hit, 0.0)
            compress(owners, count, own, hit > 0.0)
            count += compress(found_steps, count, truncated(at), hit > 0.0)
            at, taken = where(going, following, at), taken + hit
        store(lane_steps, 0, at)
        for lane in range(min(LANES, active - first)):
            steps[numbers[first + lane]] = lane_steps[lane]
    store(owners, count, 0.0)
    store(found_steps, count, 0.0)
    return count


@Kernel
def _march_field(
    jobs: Jobs,
    table: Memory,
    levels: Memory,
    weights: Memory,
    widths: Memory,
    paired: bool,
    shift: float,
    rays: Memory,
    jitter: Memory,
    clearance: Memory,
    side: int,
    near: float,
    step: float,
    min_weight: float,
    capacity: int,
    records: Memory,
    outputs: Memory,
    counts: Memory,
    totals: Memory,
) -> None:
    """Each job lists up to `capacity` samples, round after round. `totals` [jobs, 2] are those kept and evaluated."""
    batch, footprints, results = scratch(_BATCH_FLOATS), scratch(_PLANE), scratch(_OUTPUT_FLOATS)
    numbers, owners, found_steps = scratch_ints(_JOB_PLANE), scratch_ints(_ROUND_INTS), scratch_ints(_ROUND_INTS)
    firsts, steps, ends = scratch(_JOB_PLANE), scratch(_JOB_PLANE), scratch(_JOB_PLANE)
    transmittances, least = scratch(_JOB_PLANE), np.float32(min_weight)
    for job in jobs:
        first_ray, kept, evaluated = job * _MARCH_JOB, 0, 0
        active = min(_MARCH_JOB, len(jitter) - first_ray)
        for at in range(0, active, LANES):
            own = numbers_from(first_ray + at, len(jitter))
            first, end = _steps_in_cube(gather_rays(rays, own), gather(jitter, own), full(near), full(step))
            store(numbers, at, numbers_from(at, active))
            store(firsts, at, first)
            store(steps, at, 0.0)
            store(ends, at, end)
            store(transmittances, at, 1.0)
        counts[first_ray : first_ray + active] = 0
        while active:
            state = numbers, firsts, steps, ends
            found = _march_round(clearance, side, step, rays, first_ray, state, active, (owners, found_steps))
            for start in range(0, found, _BATCH):
                count = min(_BATCH, found - start)
                for at in range(0, count, LANES):
                    own = load_ints(owners, start + at)
                    distance = gather(firsts, own) + load(found_steps, start + at) * step
                    _place(batch, footprints, at, gather_rays(rays, own + first_ray), distance, full(step), full(0))
                _evaluate((table, levels, weights, widths, paired, shift), batch, footprints, count, results)
                for at in range(count):
                    # Every sample is written, and the next one overwrites it unless it counts.
                    owner, place = owners[start + at], np.uint64(job * (capacity + 1) + min(kept, capacity))
                    weight, record = transmittances[owner] * batch[_ALPHA + at], records[place * np.uint64(_RECORD) :]
                    record[0], record[1] = owner, batch[_MIDDLE + at]
                    record[2], record[3] = batch[_ALPHA + at], batch[_SLOPE + at]
                    store(outputs, place * np.uint64(LANES), load(results, at * LANES))
                    transmittances[owner] -= weight
                    counts[np.uint64(first_ray + owner)] += weight > least
                    kept += weight > least
            evaluated, before, active = evaluated + found, active, 0
            for at in range(before):
                owner = numbers[active] = numbers[at]
                active += (transmittances[owner] > least) & (steps[owner] < ends[owner])
        totals[2 * job], totals[2 * job + 1] = kept, evaluated


@Kernel
def _pack(
    jobs: Jobs, capacity: int, records: Memory, unsorted: Memory, starts: Memory, planes: Memory, outputs: Memory
) -> None:
    """Sort each job's samples by their rays. `planes` [3, N] get the distances, alphas and slopes."""
    places, total = scratch_ints(_MARCH_JOB), len(planes) // 3
    for job in jobs:
        first_ray, end = job * _MARCH_JOB, min(job * _MARCH_JOB + _MARCH_JOB, len(starts) - 1)
        for ray in range(first_ray, end):
            places[ray - first_ray] = starts[ray]
        for source in range(job * (capacity + 1), job * (capacity + 1) + starts[end] - starts[first_ray]):
            record = records[source * _RECORD :]
            place = places[int(record[0])]
            places[int(record[0])] = place + 1
            for plane in range(3):
                planes[np.uint64(plane * total + place)] = record[1 + plane]
            store(outputs, place * LANES, load(unsorted, source * LANES))


def _network(field: HashField) -> tuple[Tensor, Tensor, Tensor, np.ndarray, bool, float]:
    paired = field.mixed and HAS_PAIRS
    weights = laid_out(weight_matrices(field.weights, field.widths), paired)
    return field.table, field.levels, weights, np.array(field.widths, np.int64), paired, float(field.shift)


def evaluate_bins(field: HashField, rays: Tensor, edges: Tensor) -> FieldSamples:
    count, bins = len(edges), edges.shape[1] - 1
    planes, outputs = buffers.empty(4, count * bins), buffers.empty(count * bins, field.outputs)
    jobs = -(-count * bins // _BINS_JOB)
    _evaluate_bins(*_network(field), float(field.half_way), rays, edges, bins, planes, outputs, jobs=jobs)
    middles, widths, alphas, slopes = planes
    return FieldSamples(even_starts(count, bins, rays.device), middles, widths, alphas, slopes, outputs)


def march_field(field: HashField, rays: Tensor, jitter: Tensor, marching: Marching) -> tuple[FieldSamples, int]:
    starts, jobs = jitter.new_zeros(len(jitter) + 1, dtype=torch.int32), -(-len(jitter) // _MARCH_JOB)
    given = *_network(field), rays, jitter, marching.clearance, len(marching.clearance), *map(float, marching[1:])
    totals, capacity = np.zeros((jobs, 2), np.int64), max(_FIRST_CAPACITY // max(jobs, 1), 8 * _MARCH_JOB) - 1
    while True:  # If a job runs out of room, its count says how much a second try needs.
        records, unsorted = buffers.empty(jobs, capacity + 1, _RECORD), buffers.empty(jobs, capacity + 1, LANES)
        _march_field(*given, capacity, records, unsorted, starts[1:], totals.ravel(), jobs=jobs)
        if (needed := int(totals[:, 0].max(initial=0))) <= capacity:
            break
        capacity = needed
    kept, evaluated = totals.sum(0).tolist()
    planes, outputs = buffers.empty(3, kept), buffers.empty(kept, LANES)
    _pack(capacity, records, unsorted, starts.cumsum_(0), planes, outputs, jobs=jobs)
    distances, alphas, slopes = planes
    return FieldSamples(starts, distances, torch.full_like(alphas, marching.step), alphas, slopes, outputs), evaluated
