"""This is the hash encoding on the CPU.

Addresses and fractions are computed for 16 points at a time. Then each point's cell is two vectors, its bottom and
its top face, with the features of the corners (x, y) = (0, 0), (1, 0), (0, 1), (1, 1) side by side.
"""

import numpy as np
from torch import Tensor

from nvs.kernels.cpu.runtime import buffers
from nvs.kernels.cpu.runtime.jit import Jobs, Kernel, bind, inline
from nvs.kernels.cpu.runtime.memory import (
    Memory,
    accumulate,
    accumulate_halves,
    broadcast,
    load,
    load_halves,
    load_quads,
    load_row,
    prefetch,
    scratch,
    scratch_ints,
    store,
    store_quads,
)
from nvs.kernels.cpu.runtime.simd import LANES, Vec, absolute, any_lane, full, lane_sums, quad_sums, truncated
from nvs.kernels.field_layout import ADDRESSING, FEATURES, FIRST_ENTRY, LEVEL, RESOLUTION
from nvs.kernels.formulas import hash_grid

_CHUNK = 128  # points
_CHUNK_FLOATS = 4 * _CHUNK  # for four values of each point
_GRADS_FLOATS = 3 * LANES * _CHUNK
_AHEAD = 16  # points, whose gradients are fetched while earlier ones are added to
_JOB = 8 * _CHUNK
_CACHED_ENTRIES = 1 << 17  # Levels that start before this entry mostly stay in the caches.
_HIGH_X = np.repeat(np.array([0, 1, 0, 1], np.float32), FEATURES)
_HIGH_Y = np.repeat(np.array([0, 0, 1, 1], np.float32), FEATURES)

Points = tuple[Memory, int, Memory, int]  # three planes of coordinates, their stride, the footprints and the count

_cell_along, _vertex_entry, _damping = bind(hash_grid.cell_along), bind(hash_grid.vertex_entry), bind(hash_grid.damping)


@inline
def _locate(levels: Memory, level: int, points: Points, first: int, places: Memory, mix: Memory) -> int:
    """For a chunk, write the addresses of each cell's four rows, its fractions x and y, and its two faces' weights.

    Returns the number of points in the chunk.
    """
    (planes, stride, footprints, count), at = points, level * LEVEL + ADDRESSING
    resolution, first_entry = full(levels[level * LEVEL + RESOLUTION]), levels[level * LEVEL + FIRST_ENTRY]
    addressing, size = (levels[at], levels[at + 1], levels[at + 2], levels[at + 3]), min(_CHUNK, count - first)
    for point in range(0, size, LANES):
        x, within_x = _cell_along(load_row(planes, 0, first + point, count), resolution)
        y, within_y = _cell_along(load_row(planes, stride, first + point, count), resolution)
        z, within_z = _cell_along(load_row(planes, 2 * stride, first + point, count), resolution)
        for row in range(4):
            entry = _vertex_entry(truncated(x), truncated(y) + row % 2, truncated(z) + row // 2, addressing)
            store(places, row * _CHUNK + point, (entry + first_entry) * FEATURES)
        damping = _damping(load_row(footprints, 0, first + point, count), resolution)
        store(mix, point, within_x)
        store(mix, _CHUNK + point, within_y)
        store(mix, 2 * _CHUNK + point, damping - damping * within_z)
        store(mix, 3 * _CHUNK + point, damping * within_z)
    return size


@inline
def _prefetch_cell(table: Memory, places: Memory, point: int) -> None:
    for at in range(point, point + _CHUNK_FLOATS, _CHUNK):
        prefetch(table, places[at])
        prefetch(table, places[at] + (2 * FEATURES - 1))  # A row may span two cache lines.


@inline
def _is_cached(levels: Memory, level: int) -> bool:
    return levels[level * LEVEL + FIRST_ENTRY] < _CACHED_ENTRIES


@inline
def _sign(high: Memory) -> Vec:
    return load(high, 0) * 2.0 - 1.0


@inline
def _weights(mix: Memory, point: int) -> tuple[Vec, Vec, Vec, Vec]:
    """Return the weights of the corners along x and along y, and of the bottom and the top face."""
    along_x = _sign(_HIGH_X) * broadcast(mix, point) + (1.0 - load(_HIGH_X, 0))
    along_y = _sign(_HIGH_Y) * broadcast(mix, _CHUNK + point) + (1.0 - load(_HIGH_Y, 0))
    return along_x, along_y, broadcast(mix, 2 * _CHUNK + point), broadcast(mix, 3 * _CHUNK + point)


@inline
def _faces(table: Memory, places: Memory, point: int) -> tuple[Vec, Vec]:
    bottom = load_halves(table, places[point], places[_CHUNK + point])
    return bottom, load_halves(table, places[2 * _CHUNK + point], places[3 * _CHUNK + point])


@inline
def _weighted_corners(table: Memory, places: Memory, mix: Memory, point: int) -> Vec:
    along_x, along_y, of_bottom, of_top = _weights(mix, point)
    bottom, top = _faces(table, places, point)
    return (bottom * of_bottom + top * of_top) * (along_x * along_y)


@inline
def encode_points(table: Memory, levels: Memory, points: Points, start: int, end: int, features: Memory) -> None:
    """Write the rows of `features` from `start` to `end`, and up to three more after the last point's."""
    places, mix = scratch_ints(_CHUNK_FLOATS), scratch(_CHUNK_FLOATS)
    next_places, next_mix = scratch_ints(_CHUNK_FLOATS), scratch(_CHUNK_FLOATS)
    level_count = len(levels) // LEVEL
    for first in range(start, end, _CHUNK):
        size = _locate(levels, 0, points, first, places, mix)
        for level in range(level_count):
            if level + 1 < level_count:
                _locate(levels, level + 1, points, first, next_places, next_mix)
            fetching = level + 1 < level_count and not _is_cached(levels, level + 1)
            for point in range(0, size, 4):
                for ahead in range(point, point + 4 * fetching):
                    _prefetch_cell(table, next_places, ahead)
                corners = (
                    _weighted_corners(table, places, mix, point),
                    _weighted_corners(table, places, mix, point + 1),
                    _weighted_corners(table, places, mix, point + 2),
                    _weighted_corners(table, places, mix, point + 3),
                )
                at = ((first + point) * level_count + level) * FEATURES
                store_quads(features, at, level_count * FEATURES, quad_sums(corners))
            places, mix, next_places, next_mix = next_places, next_mix, places, mix


@Kernel
def _encode(jobs: Jobs, table: Memory, levels: Memory, points: Memory, footprints: Memory, features: Memory) -> None:
    count = len(footprints)
    for job in jobs:
        end = min(job * _JOB + _JOB, count)
        encode_points(table, levels, (points, count, footprints, count), job * _JOB, end, features)


@Kernel
def _scatter(
    jobs: Jobs, d_table: Memory, levels: Memory, points: Memory, footprints: Memory, d_features: Memory
) -> None:
    """A job is a whole level, so no two threads add to one entry and the order of the sums is fixed."""
    places, mix = scratch_ints(_CHUNK_FLOATS), scratch(_CHUNK_FLOATS)
    count, width = len(footprints), len(levels) // LEVEL * FEATURES
    for job in jobs:
        level = len(levels) // LEVEL - 1 - job  # the fine ones take longest
        for first in range(0, count, _CHUNK):
            size = _locate(levels, level, (points, count, footprints, count), first, places, mix)
            for point in range(min(_AHEAD, size)):
                _prefetch_cell(d_table, places, point)
            for point in range(size):
                _prefetch_cell(d_table, places, min(point + _AHEAD, size - 1))
                grad = load_quads(d_features, (first + point) * width + level * FEATURES, 0)
                if any_lane(absolute(grad) > 0.0):
                    along_x, along_y, of_bottom, of_top = _weights(mix, point)
                    grad *= along_x * along_y
                    accumulate_halves(d_table, places[point], places[_CHUNK + point], grad * of_bottom)
                    accumulate_halves(d_table, places[2 * _CHUNK + point], places[3 * _CHUNK + point], grad * of_top)


@Kernel
def _point_gradient(
    jobs: Jobs, table: Memory, levels: Memory, points: Memory, footprints: Memory, d_features: Memory, d_points: Memory
) -> None:
    places, mix, grads, sums = (
        scratch_ints(_CHUNK_FLOATS),
        scratch(_CHUNK_FLOATS),
        scratch(_GRADS_FLOATS),
        scratch(LANES),
    )
    count, width = len(footprints), len(levels) // LEVEL * FEATURES
    for job in jobs:
        first = job * _CHUNK
        for at in range(0, _GRADS_FLOATS, LANES):
            store(grads, at, 0.0)
        for level in range(len(levels) // LEVEL):
            size = _locate(levels, level, (points, count, footprints, count), first, places, mix)
            resolution = full(levels[level * LEVEL + RESOLUTION])
            for point in range(size):
                along_x, along_y, of_bottom, of_top = _weights(mix, point)
                bottom, top = _faces(table, places, point)
                grad = load_quads(d_features, (first + point) * width + level * FEATURES, 0) * resolution
                face, at = (bottom * of_bottom + top * of_top) * grad, 3 * LANES * point
                accumulate(grads, at, face * along_y * _sign(_HIGH_X))
                accumulate(grads, at + LANES, face * along_x * _sign(_HIGH_Y))
                accumulate(grads, at + 2 * LANES, (top - bottom) * (of_bottom + of_top) * grad * along_x * along_y)
        for point in range(min(_CHUNK, count - first)):
            at = 3 * LANES * point
            store(sums, 0, lane_sums((load(grads, at), load(grads, at + LANES), load(grads, at + 2 * LANES))))
            for axis in range(3):
                at = axis * count + first + point
                d_points[at] = sums[axis] if 0 <= points[at] <= 1 else 0


def hash_encode(table: Tensor, levels: Tensor, points: Tensor, footprints: Tensor) -> Tensor:
    count = len(footprints)
    features = buffers.empty(count + 3, len(levels) * FEATURES)  # rows are written four at a time
    _encode(table, levels, points, footprints, features, jobs=-(-count // _JOB))
    return features[:count]


def add_table_gradient(d_table: Tensor, levels: Tensor, points: Tensor, footprints: Tensor, d_features: Tensor) -> None:
    _scatter(d_table, levels, points, footprints, d_features, jobs=len(levels))


def point_gradient(table: Tensor, levels: Tensor, points: Tensor, footprints: Tensor, d_features: Tensor) -> Tensor:
    d_points = buffers.empty(*points.shape)
    _point_gradient(table, levels, points, footprints, d_features, d_points, jobs=-(-len(footprints) // _CHUNK))
    return d_points
