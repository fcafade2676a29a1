"""This is the hash encoding on the GPU.

Blocks are [points, features]. Where levels are independent, a program has one of them, and all the programs of a level
come before those of the next, so that the part of the table in use stays in the cache.
"""

import torch
import triton.language as tl
from torch import Tensor

from nvs.kernels.field_layout import ADDRESSING, FEATURES, FIRST_ENTRY, LEVEL, RESOLUTION
from nvs.kernels.formulas.hash_grid import cell_along, damping, vertex_entry
from nvs.kernels.formulas.operations import Lanes
from nvs.kernels.gpu.runtime.jit import Pointer, Unaligned, ceil_div, kernel
from nvs.kernels.gpu.runtime.memory import program_items

_POINTS = 256  # of one program
_WARPS = 8


def _program_points(count: int) -> Lanes:
    chunks = tl.cdiv(count, _POINTS)
    return tl.program_id(0) // chunks, (tl.program_id(0) % chunks).to(tl.int64) * _POINTS + tl.arange(0, _POINTS)


def _load_points(points: Pointer, footprints: Pointer, point: Lanes, count: int) -> Lanes:
    """Return (x, y, z, footprint)."""
    at, valid = points + point, point < count
    x, y, z = tl.load(at, valid, 0.0), tl.load(at + count, valid, 0.0), tl.load(at + count + count, valid, 0.0)
    return x, y, z, tl.load(footprints + point, valid, 0.0)


def _locate(level: Pointer, places: Lanes) -> Lanes:
    """Return the offsets of each cell's rows (y, z) = (0, 0), (1, 0), (0, 1), (1, 1), the fractions and the damping."""
    resolution, at = tl.load(level + RESOLUTION).to(tl.float32), level + ADDRESSING
    addressing = tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3)
    x, within_x = cell_along(places[0], resolution)
    y, within_y = cell_along(places[1], resolution)
    z, within_z = cell_along(places[2], resolution)
    rows: Lanes = ()
    for row in tl.static_range(4):
        entry = vertex_entry(x.to(tl.int32), y.to(tl.int32) + row % 2, z.to(tl.int32) + row // 2, addressing)
        rows += (((entry + tl.load(level + FIRST_ENTRY)) * FEATURES)[:, None],)
    return rows, (within_x[:, None], within_y[:, None], within_z[:, None]), damping(places[3], resolution)[:, None]


def _along_x(table: Pointer, rows: Lanes, fraction: Lanes) -> Lanes:
    """Return the features in each of the four rows, and their slopes. Any point has a cell, so no load is masked."""
    values: Lanes = ()
    slopes: Lanes = ()
    for row in tl.static_range(4):
        at = table + (rows[row] + tl.arange(0, FEATURES)[None, :])
        low, high = tl.load(at), tl.load(at + FEATURES)
        values += (_between(low, high, fraction),)
        slopes += (high - low,)
    return values, slopes


def _between(low: Lanes, high: Lanes, fraction: Lanes) -> Lanes:
    return low + (high - low) * fraction


def _between_rows(rows: Lanes, y: Lanes, z: Lanes) -> Lanes:
    return _between(_between(rows[0], rows[1], y), _between(rows[2], rows[3], y), z)


def _features_at(features: Pointer, point: Lanes, level: Lanes, level_count: int) -> Pointer:
    return features + ((point * level_count + level) * FEATURES)[:, None]


@kernel(warps=_WARPS)
def _encode(
    table: Pointer,
    levels: Unaligned,
    points: Unaligned,
    footprints: Unaligned,
    features: Pointer,
    count: int,
    level_count: int,
) -> None:
    level, point = _program_points(count)
    rows, within, weight = _locate(levels + level * LEVEL, _load_points(points, footprints, point, count))
    mixture = _between_rows(_along_x(table, rows, within[0])[0], within[1], within[2]) * weight
    at = _features_at(features, point, level, level_count) + tl.arange(0, FEATURES)[None, :]
    tl.store(at, mixture, (point < count)[:, None])


@kernel(warps=_WARPS)
def _scatter(
    d_table: Unaligned,
    levels: Unaligned,
    points: Unaligned,
    footprints: Unaligned,
    d_features: Unaligned,
    count: int,
    level_count: int,
) -> None:
    """Eight neighbouring threads add to the two entries of a row, which the memory system takes as one request."""
    level, point = _program_points(count)
    column = tl.arange(0, 2 * FEATURES)[None, :]
    at = _features_at(d_features, point, level, level_count) + column % FEATURES
    grad = tl.load(at, (point < count)[:, None], 0.0)
    rows, within, weight = _locate(levels + level * LEVEL, _load_points(points, footprints, point, count))
    grad *= weight * tl.where(column < FEATURES, 1.0 - within[0], within[0])
    for row in tl.static_range(4):
        share = grad * (within[1] if row % 2 else 1.0 - within[1]) * (within[2] if row // 2 else 1.0 - within[2])
        tl.atomic_add(d_table + (rows[row] + column), share, tl.abs(grad) > 0.0, sem="relaxed")


@kernel(warps=_WARPS)
def _point_gradient(
    table: Pointer,
    levels: Unaligned,
    points: Unaligned,
    footprints: Unaligned,
    d_features: Pointer,
    d_points: Unaligned,
    count: int,
    level_count: int,
) -> None:
    point = program_items(_POINTS)
    places = _load_points(points, footprints, point, count)
    zero = tl.zeros((_POINTS, FEATURES), tl.float32)
    by_x, by_y, by_z = zero, zero, zero
    level = 0
    while level < level_count:
        rows, within, weight = _locate(levels + level * LEVEL, places)
        at = _features_at(d_features, point, level, level_count) + tl.arange(0, FEATURES)[None, :]
        resolution = tl.load(levels + level * LEVEL + RESOLUTION).to(tl.float32)
        grad = tl.load(at, (point < count)[:, None], 0.0) * (weight * resolution)
        values, slopes = _along_x(table, rows, within[0])
        by_x += grad * _between_rows(slopes, within[1], within[2])
        by_y += grad * _between(values[1] - values[0], values[3] - values[2], within[2])
        by_z += grad * _between(values[2] - values[0], values[3] - values[1], within[1])
        level += 1
    totals = tl.sum(by_x, 1), tl.sum(by_y, 1), tl.sum(by_z, 1)
    for axis in tl.static_range(3):
        total = tl.where((places[axis] >= 0.0) & (places[axis] <= 1.0), totals[axis], 0.0)
        tl.store(d_points + tl.cast(count, tl.int64) * axis + point, total, point < count)


def hash_encode(table: Tensor, levels: Tensor, points: Tensor, footprints: Tensor) -> Tensor:
    count = len(footprints)
    features, programs = table.new_empty(count, len(levels) * FEATURES), ceil_div(count, _POINTS) * len(levels)
    _encode(table, levels, points, footprints, features, count, len(levels), programs=programs)
    return features


def add_table_gradient(d_table: Tensor, levels: Tensor, points: Tensor, footprints: Tensor, d_features: Tensor) -> None:
    count = len(footprints)
    programs = ceil_div(count, _POINTS) * len(levels)
    _scatter(d_table, levels, points, footprints, d_features, count, len(levels), programs=programs)


def point_gradient(table: Tensor, levels: Tensor, points: Tensor, footprints: Tensor, d_features: Tensor) -> Tensor:
    count, d_points = len(footprints), torch.empty_like(points)
    programs = ceil_div(count, _POINTS)
    _point_gradient(table, levels, points, footprints, d_features, d_points, count, len(levels), programs=programs)
    return d_points
