"""This is splat projection and SH evaluation on the GPU, with one thread for each splat.

Memory bounds both passes, so unseen splats, and SH terms above the degree, are masked out of the loads. A program
with no splat in view skips the rest of its work, and most are wholly in view or out, as neighbours lie together.
"""

import torch
import triton.language as tl
from torch import Tensor

from nvs.geometry.sh import sh_basis, sh_basis_gradients
from nvs.geometry.shutter import MOTION_SIZE
from nvs.kernels.formulas.adam import adam_step, position_step, sh_step_size
from nvs.kernels.formulas.motion import apply_motion, apply_motion_backward
from nvs.kernels.formulas.operations import Lanes
from nvs.kernels.formulas.projection import area_gradient, is_finite, motion_place, pixel_box, view_direction
from nvs.kernels.formulas.projection import project as project_lanes
from nvs.kernels.formulas.projection import project_backward as project_lanes_backward
from nvs.kernels.formulas.vectors import Vector, dot, plus, scaled
from nvs.kernels.gpu.runtime.jit import Floats, Pointer, Unaligned, ceil_div, kernel
from nvs.kernels.gpu.runtime.memory import load3, load_floats, load_record, program_items, stack_columns, table_offset
from nvs.kernels.splat_layout import (
    BLOCK,
    LOG_SCALE,
    MAX_SH_TERMS,
    MOMENT_ROWS,
    OPACITY_LOGIT,
    POSITION,
    QUATERNION,
    RECORD,
    ROWS,
    SH,
    AdamOptions,
    AdamUpdate,
    Intrinsics,
    LearningRates,
)

_WARPS = 2
_SPLATS = 64  # of one program
_INTRINSICS, _LRS = len(Intrinsics._fields), len(LearningRates._fields)
_NO_LRS = LearningRates(*[0.0] * _LRS)


def _any(mask: Lanes) -> Lanes:
    return tl.max(mask.to(tl.int32)) != 0


def _load_pose(matrix: Pointer) -> Lanes:
    return _column(matrix), _column(matrix + 1), _column(matrix + 2), _column(matrix + 3)


def _column(top: Pointer) -> Vector:
    return tl.load(top), tl.load(top + 4), tl.load(top + 8)


def _load_splats(rows: Pointer, mask: Lanes) -> Lanes:
    x, y, z = load3(rows + (QUATERNION + 1) * BLOCK, BLOCK, mask)
    return (
        load3(rows + POSITION * BLOCK, BLOCK, mask),
        load3(rows + LOG_SCALE * BLOCK, BLOCK, mask),
        (tl.load(rows + QUATERNION * BLOCK, mask, 0.0), x, y, z),
        tl.load(rows + OPACITY_LOGIT * BLOCK, mask, 0.0),
    )


def _load_term(rows: Pointer, term: tl.constexpr, terms: int, mask: Lanes) -> Vector:
    return load3(rows + (SH + 3 * term) * BLOCK, BLOCK, mask & (terms > term))


def _sh_color(rows: Pointer, basis: Lanes, terms: int, mask: Lanes) -> Vector:
    color = scaled(_load_term(rows, 0, terms, mask), basis[0])
    for term in tl.static_range(1, MAX_SH_TERMS):
        color = plus(color, scaled(_load_term(rows, term, terms, mask), basis[term]))
    return color[0] + 0.5, color[1] + 0.5, color[2] + 0.5


@kernel(warps=_WARPS)
def _project(
    table: Pointer,
    camera_pose: Pointer,
    camera_motion: Unaligned,
    records: Pointer,
    boxes: Pointer,
    depths: Pointer,
    count: int,
    terms: int,
    intrinsics: Floats,
    moves: int,
) -> None:
    splat = program_items(_SPLATS)
    valid = splat < count
    rows = table + table_offset(splat, ROWS)
    pose, lens = _load_pose(camera_pose), load_floats(intrinsics, _INTRINSICS)
    splats = _load_splats(rows, valid)
    ellipse, depth, inv_distance, normal = project_lanes(splats, pose, lens)
    if moves:
        motion = load_floats(camera_motion, MOTION_SIZE)
        ellipse = apply_motion(ellipse, motion_place(splats[0], pose, lens), motion, lens)
    box, seen = pixel_box(ellipse, depth, lens)
    seen = seen & valid
    if _any(seen):
        red, green, blue = _sh_color(rows, sh_basis(view_direction(splats[0], pose)[0]), terms, seen)
        seen = seen & is_finite(red + green + blue + inv_distance + normal[2])
        color = tl.maximum(red, 0.0), tl.maximum(green, 0.0), tl.maximum(blue, 0.0)
        zero = tl.zeros_like(depth)
        fields = stack_columns(ellipse + color + (inv_distance,) + normal + (zero, zero, zero))
        tl.store(records + splat[:, None] * RECORD + tl.arange(0, RECORD)[None, :], fields, seen[:, None])
        tl.store(depths + splat, depth, seen)
    for side in tl.static_range(4):
        tl.store(boxes + tl.cast(count, tl.int64) * side + splat, tl.where(seen, box[side], 0.0).to(tl.int32), valid)


def _size(values: Lanes) -> Lanes:
    total = tl.abs(values[0])
    for index in tl.static_range(1, len(values)):
        total += tl.abs(values[index])
    return total


def _apply(outputs: Lanes, rows: Lanes, gradients: Lanes, lrs: Lanes, used: Lanes) -> Lanes:
    """Step 16 `rows` of the table as one block [splats, 16], or store their gradient. Return the second moments.

    Row by row, the loads would wait for each other, and Triton would take minutes to compile so many.
    """
    target, exp_avg, exp_avg_sq, stepping, options = outputs
    at, result, second = rows * BLOCK, gradients, gradients
    if stepping:
        first, second = tl.load(exp_avg + at, used, 0.0), tl.load(exp_avg_sq + at, used, 0.0)
        result, first, second = adam_step(tl.load(target + at, used, 0.0), first, second, gradients, lrs, options)
        tl.store(exp_avg + at, first, used)
        tl.store(exp_avg_sq + at, second, used)
    tl.store(target + at, result, used)
    return second


@kernel(warps=_WARPS)
def _project_backward(
    table: Pointer,
    camera_pose: Pointer,
    camera_motion: Unaligned,
    right_sides: Pointer,
    d_records: Pointer,
    d_poses: Pointer,
    d_motions: Pointer,
    target: Unaligned,
    exp_avg: Unaligned,
    exp_avg_sq: Unaligned,
    count: int,
    terms: int,
    wants_pose: int,
    moment_rows: int,
    intrinsics: Floats,
    learning_rates: Floats,
    overdraw_weight: Floats,
    beta1: float,
    beta2: float,
    own_axes: float,
    moves: int,
) -> None:
    """`target` is the table itself if there are `moment_rows`, and otherwise its gradient, which starts as zeros."""
    splat = program_items(_SPLATS)
    seen = tl.load(right_sides + splat, splat < count, 0) > 0
    d_ellipse, d_clamped, d_inv_distance, d_normal = load_record(d_records + splat * RECORD, seen)
    used = _size(d_ellipse) + _size(d_clamped) + tl.abs(d_inv_distance) + _size(d_normal) > 0.0
    if not _any(used):
        return

    at = table_offset(splat, ROWS)
    pose, lens = _load_pose(camera_pose), load_floats(intrinsics, _INTRINSICS)
    splats = _load_splats(table + at, used)
    direction, inv_norm = view_direction(splats[0], pose)
    basis, d_basis = sh_basis(direction), sh_basis_gradients(direction)
    color = _sh_color(table + at, basis, terms, used)
    d_color = (
        tl.where(color[0] > 0.0, d_clamped[0], 0.0),
        tl.where(color[1] > 0.0, d_clamped[1], 0.0),
        tl.where(color[2] > 0.0, d_clamped[2], 0.0),
    )
    d_direction = d_basis[0]  # zero
    for term in tl.static_range(1, MAX_SH_TERMS):
        d_direction = plus(d_direction, scaled(d_basis[term], dot(d_color, _load_term(table + at, term, terms, used))))
    zero, column = tl.zeros_like(inv_norm), tl.arange(0, 16)[None, :]
    if moves:
        ellipse, place = project_lanes(splats, pose, lens)[0], motion_place(splats[0], pose, lens)
        motion = load_floats(camera_motion, MOTION_SIZE)
        d_ellipse, d_motion = apply_motion_backward(ellipse, place, motion, lens, d_ellipse)
        d_numbers = stack_columns(d_motion + (zero,))  # noqa: RUF005
        sums = tl.sum(tl.where(used[:, None] & is_finite(d_numbers), d_numbers, 0.0), 0, keep_dims=True)
        tl.store(d_motions + tl.program_id(0) * MOTION_SIZE + column, sums, column < MOTION_SIZE)
    d_splats, d_pose = project_lanes_backward(splats, pose, lens, (d_ellipse, d_inv_distance, d_normal), d_direction)
    d_position, d_log_scale, d_quaternion, d_opacity = d_splats
    by_position, by_scale = area_gradient(splats, pose, lens)
    area_weight = tl.load(overdraw_weight)
    d_position = plus(d_position, scaled(by_position, area_weight))
    d_log_scale = plus(d_log_scale, scaled(by_scale, area_weight))
    size = _size(d_position) + _size(d_log_scale) + _size(d_quaternion) + tl.abs(d_opacity) + _size(d_color)
    used = used & is_finite(size)

    if wants_pose:
        d_columns = stack_columns(d_pose[0] + d_pose[1] + d_pose[2] + d_pose[3] + (zero, zero, zero, zero))
        total = tl.sum(tl.where(used[:, None], d_columns, 0.0), 0, keep_dims=True)
        tl.store(d_poses + tl.program_id(0) * 12 + column % 3 * 4 + column // 3, total, column < 12)

    position_lr, scale_lr, quaternion_lr, opacity_lr, color_lr, sh_lr = load_floats(learning_rates, _LRS)
    moments, stepping = table_offset(splat, moment_rows), moment_rows != 0
    firsts, seconds, stepped = exp_avg + moments, exp_avg_sq + moments, used & stepping
    first, second = load3(firsts, BLOCK, stepped), load3(seconds, BLOCK, stepped)
    options = beta1, beta2, own_axes
    moved = position_step(splats, first, second, d_position, position_lr / inv_norm, options)

    tl.debug_barrier()  # from here a thread may write what another has read
    for axis in tl.static_range(3):
        tl.store(target + at + axis * BLOCK, tl.where(stepping, moved[0][axis], d_position[axis]), used)
        tl.store(firsts + axis * BLOCK, moved[1][axis], stepped)
        tl.store(seconds + axis * BLOCK, moved[2][axis], stepped)
    outputs = target + at[:, None], firsts[:, None], seconds[:, None], stepping, options
    lrs = tl.where(column < SH, opacity_lr, color_lr)
    lrs = tl.where(column < OPACITY_LOGIT, quaternion_lr, lrs)
    lrs = tl.where(column < QUATERNION, scale_lr, lrs)
    d_rows = d_position + d_log_scale + d_quaternion + (d_opacity,) + scaled(d_color, basis[0]) + (zero, zero)
    others = used[:, None] & (column >= LOG_SCALE) & (column < MOMENT_ROWS)
    squares = _apply(outputs, column, stack_columns(d_rows), lrs, others)
    by_term, higher = stack_columns(basis), used[:, None] & (column > 0) & (column < terms)
    for channel in tl.static_range(3):
        rows = SH + 3 * column + channel
        if moment_rows == MOMENT_ROWS:
            size = sh_step_size(d_color[channel], tl.sum(tl.where(column == SH + channel, squares, 0.0), 1), sh_lr)
            places = outputs[0] + rows * BLOCK
            tl.store(places, tl.load(places, higher, 0.0) - by_term * size[:, None], higher)
        else:
            _apply(outputs, rows, by_term * d_color[channel][:, None], sh_lr, higher)


def project(
    table: Tensor, pose: Tensor, lens: Intrinsics, motion: Tensor | None, terms: int
) -> tuple[Tensor, Tensor, Tensor]:
    count = len(table) * BLOCK
    records, depths = table.new_empty(count, RECORD), table.new_empty(count)
    boxes = table.new_empty(4, count, dtype=torch.int32)
    camera, moves = (pose, pose if motion is None else motion), motion is not None
    _project(table, *camera, records, boxes, depths, count, terms, lens, moves, programs=ceil_div(count, _SPLATS))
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
    count = len(table) * BLOCK
    programs = ceil_div(count, _SPLATS)
    d_poses = (table.new_zeros if wants_pose else table.new_empty)(programs, 3, 4)
    camera, moves = (pose, pose if motion is None else motion), motion is not None
    d_motions = table.new_zeros(programs, MOTION_SIZE) if moves else d_poses
    if update is None:
        d_table = torch.zeros_like(table)
        outputs, lrs, area_weight = (d_table, d_table, d_table), _NO_LRS, 0.0
    else:
        d_table = None
        outputs, lrs, area_weight = (table, update.exp_avg, update.exp_avg_sq), update.lrs, update.area_weight
    settings = count, terms, wants_pose, 0 if update is None else update.exp_avg.shape[1], lens, lrs, area_weight
    gradients, options = (d_records, d_poses, d_motions), AdamOptions() if update is None else update.options
    _project_backward(table, *camera, right_sides, *gradients, *outputs, *settings, *options, moves, programs=programs)
    return d_table, d_poses.sum(0) if wants_pose else None, d_motions.sum(0) if moves else None
