"""This is splat projection and SH evaluation on the CPU. One vector is one row of a block of the table."""

import numpy as np
import torch
from torch import Tensor

from nvs.geometry import sh
from nvs.geometry.shutter import MOTION_SIZE
from nvs.kernels import splat_layout as layout
from nvs.kernels.cpu.runtime import buffers
from nvs.kernels.cpu.runtime.jit import Jobs, Kernel, bind, inline, unrolled
from nvs.kernels.cpu.runtime.memory import (
    Memory,
    accumulate,
    broadcast,
    broadcast3,
    load,
    load3,
    prefetch,
    scratch,
    store,
    store3,
    transpose,
)
from nvs.kernels.cpu.runtime.simd import Vec, absolute, any_lane, full, maximum, where
from nvs.kernels.formulas import adam, motion, projection, vectors
from nvs.kernels.splat_layout import (
    BLOCK,
    COLOR,
    ELLIPSE,
    MOMENT_ROWS,
    NORMAL,
    POSITION,
    RECORD,
    ROWS,
    SH,
    AdamOptions,
    AdamUpdate,
    Intrinsics,
    LearningRates,
)

_project = bind(projection.project)
_project_backward = bind(projection.project_backward)
_motion_place = bind(projection.motion_place)
_apply_motion, _apply_motion_backward = bind(motion.apply_motion), bind(motion.apply_motion_backward)
_area_gradient = bind(projection.area_gradient)
_pixel_box = bind(projection.pixel_box)
_view_direction = bind(projection.view_direction)
_is_finite = bind(projection.is_finite)
_sh_basis = bind(sh.sh_basis)
_sh_basis_gradients = bind(sh.sh_basis_gradients)
_adam_step, _sh_step_size = bind(adam.adam_step), bind(adam.sh_step_size)
_position_step = bind(adam.position_step)
_dot, _plus, _scaled = bind(vectors.dot), bind(vectors.plus), bind(vectors.scaled)

_JOB = 64  # blocks
_BLOCK_FLOATS = ROWS * BLOCK
_MOMENT_FLOATS = MOMENT_ROWS * BLOCK
_RECORDS_FLOATS = RECORD * BLOCK


@inline
def _load_camera(pose: Memory, lens: Memory) -> Vec:
    columns = _column(pose, 0), _column(pose, 1), _column(pose, 2), _column(pose, 3)
    fx, fy, cx, cy = broadcast(lens, 0), broadcast(lens, 1), broadcast(lens, 2), broadcast(lens, 3)
    return columns, (fx, fy, cx, cy, broadcast(lens, 4), broadcast(lens, 5), broadcast(lens, 6), broadcast(lens, 7))


@inline
def _column(matrix: Memory, column: int) -> Vec:
    return broadcast(matrix, column), broadcast(matrix, 4 + column), broadcast(matrix, 8 + column)


@inline
def _load_motion(motion: Memory) -> Vec:
    first = broadcast3(motion, 0) + broadcast3(motion, 3) + broadcast3(motion, 6)
    return first + broadcast3(motion, 9) + broadcast3(motion, 12)


@inline
def _load_splats(table: Memory, at: int) -> Vec:
    x, y, z = load3(table, at + (layout.QUATERNION + 1) * BLOCK)
    return (
        load3(table, at + POSITION * BLOCK),
        load3(table, at + layout.LOG_SCALE * BLOCK),
        (load(table, at + layout.QUATERNION * BLOCK), x, y, z),
        load(table, at + layout.OPACITY_LOGIT * BLOCK),
    )


@inline
def _add_term(term: int, color: Vec, given: Memory) -> Vec:
    table, at, basis, terms = given
    return _plus(color, _scaled(load3(table, at + (SH + 3 * term) * BLOCK), basis[term])) if term < terms else color


_add_terms = unrolled(layout.MAX_SH_TERMS, _add_term)


@inline
def _sh_color(table: Memory, at: int, basis: Vec, terms: int) -> Vec:
    return _add_terms(0, (full(0.5), full(0.5), full(0.5)), (table, at, basis, terms))


@inline
def _prefetch_rows(memory: Memory, at: int, first: int, end: int) -> None:
    """A block's arithmetic is too long for the processor to look past it and start on the next block's loads."""
    for row in range(first, end):
        prefetch(memory, at + row * BLOCK)


@Kernel
def _forward(
    jobs: Jobs,
    table: Memory,
    camera_pose: Memory,
    camera_lens: Memory,
    motion: Memory,
    terms: int,
    records: Memory,
    boxes: Memory,
    depths: Memory,
) -> None:
    pose, lens = _load_camera(camera_pose, camera_lens)
    blocks = len(table) // _BLOCK_FLOATS
    fields = scratch(_RECORDS_FLOATS)
    store3(fields, (NORMAL + 3) * BLOCK, (full(0), full(0), full(0)))
    for job in jobs:
        for block in range(job * _JOB, min(job * _JOB + _JOB, blocks)):
            at = block * _BLOCK_FLOATS
            _prefetch_rows(table, at + 3 * _BLOCK_FLOATS, 0, SH)
            splats = _load_splats(table, at)
            ellipse, depth, inv_distance, normal = _project(splats, pose, lens)
            if len(motion):
                ellipse = _apply_motion(ellipse, _motion_place(splats[0], pose, lens), _load_motion(motion), lens)
            box, seen = _pixel_box(ellipse, depth, lens)
            if any_lane(seen):
                _prefetch_rows(table, at + _BLOCK_FLOATS, SH, SH + 3 * terms)
                red, green, blue = _sh_color(table, at, _sh_basis(_view_direction(splats[0], pose)[0]), terms)
                seen = seen & _is_finite(red + green + blue + inv_distance + normal[2])
                store3(fields, ELLIPSE * BLOCK, ellipse[:3])
                store3(fields, (ELLIPSE + 3) * BLOCK, ellipse[3:])
                store3(fields, COLOR * BLOCK, (maximum(red, 0), maximum(green, 0), maximum(blue, 0)))
                store(fields, layout.INV_DISTANCE * BLOCK, inv_distance)
                store3(fields, NORMAL * BLOCK, normal)
                transpose(fields, 0, records, block * _RECORDS_FLOATS)
                store(depths, block * BLOCK, depth)
            for side in range(4):
                store(boxes, (side * blocks + block) * BLOCK, where(seen, box[side], 0))


@inline
def _add_term_gradient(term: int, d_direction: Vec, given: Memory) -> Vec:
    table, at, d_basis, terms, d_color = given
    if not 0 < term < terms:
        return d_direction
    _prefetch_rows(table, at + _BLOCK_FLOATS + (SH + 3 * term) * BLOCK, 0, 3)
    return _plus(d_direction, _scaled(d_basis[term], _dot(d_color, load3(table, at + (SH + 3 * term) * BLOCK))))


_add_term_gradients = unrolled(layout.MAX_SH_TERMS, _add_term_gradient)


@inline
def _sh_color_backward(table: Memory, at: int, direction: Vec, terms: int, d_clamped: Vec) -> Vec:
    """Return the SH basis, and the gradients by the unclamped color and by the direction."""
    basis, d_basis = _sh_basis(direction), _sh_basis_gradients(direction)
    color = _sh_color(table, at, basis, terms)
    d_color = (
        where(color[0] > 0, d_clamped[0], 0),
        where(color[1] > 0, d_clamped[1], 0),
        where(color[2] > 0, d_clamped[2], 0),
    )
    return basis, d_color, _add_term_gradients(0, (full(0), full(0), full(0)), (table, at, d_basis, terms, d_color))


@inline
def _store_splats(block: Memory, splats: Vec) -> None:
    store3(block, POSITION * BLOCK, splats[0])
    store3(block, layout.LOG_SCALE * BLOCK, splats[1])
    store(block, layout.QUATERNION * BLOCK, splats[2][0])
    store3(block, (layout.QUATERNION + 1) * BLOCK, splats[2][1:])
    store(block, layout.OPACITY_LOGIT * BLOCK, splats[3])


@inline
def _magnitude(memory: Memory, rows: int) -> Vec:
    total = full(0)
    for row in range(rows):
        total += absolute(load(memory, row * BLOCK))
    return total


@inline
def _replace3(memory: Memory, at: int, values: Vec, used: Vec) -> None:
    x, y, z = load3(memory, at)
    store3(memory, at, (where(used, values[0], x), where(used, values[1], y), where(used, values[2], z)))


@inline
def _step(table: Memory, block: int, rows: int, optimizer: Memory, d_block: Memory, distance: Vec, used: Vec) -> None:
    """Take Adam's step on the first `rows` of a block."""
    exp_avg, exp_avg_sq, moment_floats, lrs, options = optimizer
    place, moment = block * _BLOCK_FLOATS + POSITION * BLOCK, block * moment_floats + POSITION * BLOCK
    _prefetch_rows(exp_avg, moment + 2 * moment_floats, 0, 3)
    _prefetch_rows(exp_avg_sq, moment + 2 * moment_floats, 0, 3)
    _prefetch_rows(table, place + 2 * _BLOCK_FLOATS, 0, 3)
    splats, lr = _load_splats(table, block * _BLOCK_FLOATS), broadcast(lrs, POSITION) * distance
    moved = _position_step(splats, load3(exp_avg, moment), load3(exp_avg_sq, moment), load3(d_block, 0), lr, options)
    _replace3(table, place, moved[0], used)
    _replace3(exp_avg, moment, moved[1], used)
    _replace3(exp_avg_sq, moment, moved[2], used)
    for row in range(layout.LOG_SCALE, rows):
        place, moment = block * _BLOCK_FLOATS + row * BLOCK, block * moment_floats + row * BLOCK
        prefetch(table, place + 2 * _BLOCK_FLOATS)
        prefetch(exp_avg, moment + 2 * moment_floats)
        prefetch(exp_avg_sq, moment + 2 * moment_floats)
        value, first, second = load(table, place), load(exp_avg, moment), load(exp_avg_sq, moment)
        stepped = _adam_step(value, first, second, load(d_block, row * BLOCK), broadcast(lrs, row), options)
        store(table, place, where(used, stepped[0], value))
        store(exp_avg, moment, where(used, stepped[1], first))
        store(exp_avg_sq, moment, where(used, stepped[2], second))


@inline
def _add_to_higher_term(term: int, factors: Vec, given: Memory) -> Vec:
    """Add the product of a basis function and each channel's factor."""
    table, at, basis, terms, used = given
    if 0 < term < terms:
        for channel in range(3):
            place = at + (SH + 3 * term + channel) * BLOCK
            value = load(table, place)
            store(table, place, where(used, value + basis[term] * factors[channel], value))
    return factors


_add_to_higher_terms = unrolled(layout.MAX_SH_TERMS, _add_to_higher_term)


@Kernel
def _backward(
    jobs: Jobs,
    table: Memory,
    camera_pose: Memory,
    camera_lens: Memory,
    motion: Memory,
    terms: int,
    right_sides: Memory,
    d_records: Memory,
    d_poses: Memory,
    d_motions: Memory,
    d_table: Memory,
    exp_avg: Memory,
    exp_avg_sq: Memory,
    lrs: Memory,
    area_weight: float,
    options: Memory,
) -> None:
    """With `lrs` this updates the table and the moments; with none it fills `d_table`, which starts as zeros."""
    pose, lens = _load_camera(camera_pose, camera_lens)
    blocks = len(table) // _BLOCK_FLOATS
    d_fields = scratch(_RECORDS_FLOATS)
    d_block = scratch(_BLOCK_FLOATS)
    optimizer = exp_avg, exp_avg_sq, len(exp_avg) // blocks, lrs, broadcast3(options, 0)
    for job in jobs:
        for block in range(job * _JOB, min(job * _JOB + _JOB, blocks)):
            seen = load(right_sides, block * BLOCK) > 0
            if not any_lane(seen):
                continue
            _prefetch_rows(d_records, (block + 1) * _RECORDS_FLOATS, 0, BLOCK)
            transpose(d_records, block * _RECORDS_FLOATS, d_fields, 0)
            used = seen & (_magnitude(d_fields, NORMAL + 3) > 0)
            if not any_lane(used):
                continue

            at = block * _BLOCK_FLOATS
            splats = _load_splats(table, at)
            direction, inv_norm = _view_direction(splats[0], pose)
            distance = 1.0 / inv_norm
            d_clamped = load3(d_fields, COLOR * BLOCK)
            basis, d_color, d_direction = _sh_color_backward(table, at, direction, terms, d_clamped)
            store3(d_block, SH * BLOCK, _scaled(d_color, basis[0]))
            d_ellipse = load3(d_fields, ELLIPSE * BLOCK) + load3(d_fields, (ELLIPSE + 3) * BLOCK)
            if len(motion):
                ellipse, place = _project(splats, pose, lens)[0], _motion_place(splats[0], pose, lens)
                d_ellipse, d_motion = _apply_motion_backward(ellipse, place, _load_motion(motion), lens, d_ellipse)
                for number in range(MOTION_SIZE):
                    sound = used & _is_finite(d_motion[number])
                    accumulate(d_motions, (job * MOTION_SIZE + number) * BLOCK, where(sound, d_motion[number], 0))
            d_projected = d_ellipse, load(d_fields, layout.INV_DISTANCE * BLOCK), load3(d_fields, NORMAL * BLOCK)
            d_splats, d_pose = _project_backward(splats, pose, lens, d_projected, d_direction)
            by_position, by_scale = _area_gradient(splats, pose, lens)
            d_position = _plus(d_splats[0], _scaled(by_position, full(area_weight)))
            d_log_scale = _plus(d_splats[1], _scaled(by_scale, full(area_weight)))
            _store_splats(d_block, (d_position, d_log_scale, d_splats[2], d_splats[3]))
            used = used & _is_finite(_magnitude(d_block, MOMENT_ROWS))

            if len(d_poses):
                for column in range(4):
                    for row in range(3):
                        accumulate(d_poses, (job * 12 + row * 4 + column) * BLOCK, where(used, d_pose[column][row], 0))
            if optimizer[2] == _MOMENT_FLOATS:
                _step(table, block, MOMENT_ROWS, optimizer, d_block, distance, used)
                seconds, lr = load3(exp_avg_sq, block * _MOMENT_FLOATS + SH * BLOCK), broadcast(lrs, MOMENT_ROWS)
                red = _sh_step_size(d_color[0], seconds[0], -lr)
                green = _sh_step_size(d_color[1], seconds[1], -lr)
                blue = _sh_step_size(d_color[2], seconds[2], -lr)
                _add_to_higher_terms(0, (red, green, blue), (table, at, basis, terms, used))
                continue
            for term in range(1, terms):
                store3(d_block, (SH + 3 * term) * BLOCK, _scaled(d_color, basis[term]))
            if len(lrs):
                _step(table, block, SH + 3 * terms, optimizer, d_block, distance, used)
            else:
                for row in range(0, (SH + 3 * terms) * BLOCK, BLOCK):
                    store(d_table, at + row, where(used, load(d_block, row), 0))


def project(
    table: Tensor, pose: Tensor, lens: Intrinsics, motion: Tensor | None, terms: int
) -> tuple[Tensor, Tensor, Tensor]:
    count = len(table) * BLOCK
    records, depths = buffers.empty(count, RECORD), buffers.empty(count)
    boxes = buffers.empty(4, count, dtype=torch.int32)
    camera = pose, np.array(lens, np.float32), table.new_empty(0) if motion is None else motion
    _forward(table, *camera, terms, records, boxes, depths, jobs=-(-len(table) // _JOB))
    return records, boxes, depths


def project_backward(
    table: Tensor,
    pose: Tensor,
    lens: Intrinsics,
    motion: Tensor | None,
    terms: int,
    right_sides: Tensor,
    d_records: Tensor,
    update: AdamUpdate | None,
    wants_pose: bool,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    jobs = -(-len(table) // _JOB)
    nothing = table.new_empty(0)
    d_poses = table.new_zeros(jobs, 3, 4, BLOCK) if wants_pose else nothing
    d_motions = nothing if motion is None else table.new_zeros(jobs, MOTION_SIZE, BLOCK)
    if update is None:
        d_table = torch.zeros_like(table)
        outputs = (d_table, nothing, nothing, nothing.numpy(), 0.0)
    else:
        d_table = None
        outputs = (nothing, update.exp_avg, update.exp_avg_sq, _lrs_by_row(update.lrs), float(update.area_weight))
    camera = pose, np.array(lens, np.float32), nothing if motion is None else motion
    options = np.array(AdamOptions() if update is None else update.options, np.float32)
    _backward(table, *camera, terms, right_sides, d_records, d_poses, d_motions, *outputs, options, jobs=jobs)
    return d_table, _total(d_poses) if wants_pose else None, None if motion is None else _total(d_motions)


def _total(by_job_and_lane: Tensor) -> Tensor:
    """numpy sums on one thread, and so always in the same order."""
    return torch.from_numpy(by_job_and_lane.numpy().sum(axis=(0, -1)))


def _lrs_by_row(lrs: LearningRates) -> np.ndarray:
    bounds = (POSITION, layout.LOG_SCALE, layout.QUATERNION, layout.OPACITY_LOGIT, SH, MOMENT_ROWS, ROWS)
    return np.repeat(np.array(lrs, np.float32), np.diff(bounds))
