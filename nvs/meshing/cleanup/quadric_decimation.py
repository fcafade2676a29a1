"""Decimation by quadric error (Garland and Heckbert 1997). Lengths are in voxels; topology.py defines sides and twins.

A collapse is refused if it would pinch the surface or fold a face over, so a manifold stays one, and a closed surface
stays closed. Instead of keeping a queue, each round collapses some of the cheapest edges that share no vertex.
"""

import numpy as np

from nvs import progress
from nvs.kernels.cpu.runtime.jit import Jobs, Kernel, inline
from nvs.kernels.cpu.runtime.memory import Memory, scratch_ints
from nvs.kernels.cpu.runtime.vec3 import cross, dot, minus, mix, plus, put, row, scaled
from nvs.kernels.formulas.vectors import Vector
from nvs.meshing.cleanup.topology import BOUNDARY, Triangles, find_twins, keep_vertices

_JOB = 1 << 15  # sides
_EVENNESS = 2e-4  # the pull of a vertex's own place, against its plane's: it keeps faces on flat parts in shape
_RIM_STIFFNESS = 4.0
_MOST_VALENCE = 32
_MOST_TURN = 0.3  # the cosine of the angle by which a collapse may turn a face
_THINNEST = 0.02  # twice a face's area, over the square of its longest side
_SPECK = 1e-3  # twice the area of a face that float32 might flatten
_SHARE = 0.3  # of the edges, which a round tries


def decimate(vertices: np.ndarray, faces: np.ndarray, most: int | None) -> Triangles:
    """Down to `most` faces, if the topology allows. Slivers go in any case."""
    vertices, faces = np.array(vertices, np.float64), np.array(faces, np.int32)
    twins, most, first = find_twins(faces), most or len(faces), len(faces)
    quadrics = np.zeros((len(vertices), 10))  # xx, xy, xz, yy, yz, zz, x, y, z, 1
    _add_planes(vertices, faces.ravel(), twins, quadrics, jobs=1)
    share = _SHARE
    with progress.task("Simplifying") as task:
        while True:
            costs, excess = np.empty(len(twins), np.float32), len(faces) - most
            _price(vertices, faces.ravel(), twins, quadrics, costs, jobs=-(-len(twins) // _JOB))
            sample = costs[:: len(costs) // 50_000 * 3 + 1]
            # Near the end, only as many of the cheapest as are likely to be needed.
            tried = share * min(1, max(0.02, 6 * excess / len(faces))) if share == _SHARE else share
            limit = np.quantile(sample[np.isfinite(sample)], tried) if excess > 0 else -1
            flags = np.zeros(len(vertices), np.uint8)
            _collapse_cheapest(vertices, faces.ravel(), twins, quadrics, costs, float(limit), excess, flags, jobs=1)
            alive = faces[:, 0] >= 0
            faces, twins = faces[alive], twins.reshape(-1, 3)[alive].ravel()
            twins = np.where(
                twins == BOUNDARY, BOUNDARY, (3 * np.cumsum(alive, dtype=np.int32) - 3)[twins // 3] + twins % 3
            )
            task.update(min(1, (first - len(faces)) / max(first - most, 1)))
            if len(faces) <= most or (share == 1 and alive.all()):
                return keep_vertices(vertices, faces, np.ones(len(vertices), bool))
            if len(alive) - len(faces) < 0.1 * tried * len(faces):  # the cheapest are mostly those that were refused
                share = min(1, 1.5 * share)


@inline
def _after(side: int) -> int:
    return side - 2 if side % 3 == 2 else side + 1


@inline
def _before(side: int) -> int:
    return side + 2 if side % 3 == 0 else side - 1


@inline
def _add_plane(quadrics: Memory, vertex: int, normal: Vector, point: Vector, weight: float) -> None:
    x, y, z = normal
    offset = -dot(normal, point)
    terms = x * x, x * y, x * z, y * y, y * z, z * z, x * offset, y * offset, z * offset, offset * offset
    for index in range(10):
        quadrics[vertex, index] += weight * terms[index]


@Kernel
def _add_planes(jobs: Jobs, vertices: Memory, starts: Memory, twins: Memory, quadrics: Memory) -> None:
    for _ in jobs:
        for side in range(len(starts)):
            here, there = starts[side], starts[_after(side)]
            point = row(vertices, here)
            along = minus(row(vertices, there), point)
            normal = cross(along, minus(row(vertices, starts[_before(side)]), point))
            area = np.sqrt(dot(normal, normal)) + 1e-12
            _add_plane(quadrics, here, normal, point, 1 / area)
            for axis in ((1.0, 0.0, 0.0), (0.0, 1.0, 0.0), (0.0, 0.0, 1.0)):
                _add_plane(quadrics, here, axis, point, _EVENNESS * (area + 1e-3))
            if twins[side] == BOUNDARY:
                for vertex in (here, there):
                    _add_plane(quadrics, vertex, cross(along, normal), point, _RIM_STIFFNESS / area**2)


@inline
def _best_place(quadrics: Memory, a: int, b: int) -> tuple[Vector, float]:
    """For the vertex that replaces two; and its error."""
    xx, xy, xz = plus(row(quadrics, a), row(quadrics, b))
    yy, yz, zz = plus(row(quadrics[:, 3:], a), row(quadrics[:, 3:], b))
    linear = plus(row(quadrics[:, 6:], a), row(quadrics[:, 6:], b))
    first, second, third = (xx, xy, xz), (xy, yy, yz), (xz, yz, zz)
    minors = cross(second, third)
    adjugate = plus(mix(minors, linear[0], cross(third, first), linear[1]), scaled(cross(first, second), linear[2]))
    place = scaled(adjugate, -1 / dot(first, minors))
    return place, quadrics[a, 9] + quadrics[b, 9] + dot(linear, place)


@inline
def _shape(a: Vector, b: Vector, c: Vector) -> tuple[Vector, float]:
    """A face's normal, as long as twice its area; and that over the square of its longest side."""
    ab, bc, ca = minus(b, a), minus(c, b), minus(a, c)
    normal = cross(ab, bc)
    return normal, np.sqrt(dot(normal, normal)) / max(dot(ab, ab), dot(bc, bc), dot(ca, ca), 1e-30)


@Kernel
def _price(jobs: Jobs, vertices: Memory, starts: Memory, twins: Memory, quadrics: Memory, costs: Memory) -> None:
    """Of an edge's two sides, one gets its cost and the other infinity. The sides of specks get less than nothing."""
    for job in jobs:
        for side in range(job * _JOB, min(job * _JOB + _JOB, len(starts))):
            a, b, c = starts[side], starts[_after(side)], starts[_before(side)]
            along = minus(row(vertices, b), row(vertices, a))
            normal = cross(along, minus(row(vertices, c), row(vertices, a)))
            if dot(normal, normal) < _SPECK**2:
                costs[side] = -2 if dot(along, along) < 0.5 else 0
            else:
                costs[side] = max(_best_place(quadrics, a, b)[1], 0) if side > twins[side] else np.inf


@inline
def _fan(twins: Memory, first: int, sides: Memory) -> tuple[int, bool]:
    """List the sides that start where `first` does. Returns how many, and whether that vertex is on a rim.

    On a rim, the list ends with the side whose face has the rim's last edge before it.
    """
    side, on_rim = first, False
    while True:
        if twins[side] == BOUNDARY:
            on_rim = True
            break
        side = _after(twins[side])
        if side == first:
            break
    first, count = side, 0
    while count < _MOST_VALENCE:
        sides[count] = side
        count += 1
        side = twins[_before(side)]
        if side in (BOUNDARY, first):
            break
    return count, on_rim


@inline
def _folds(vertices: Memory, starts: Memory, sides: Memory, count: int, other: int, place: Vector) -> bool:
    """Whether moving a fan's vertex to `place` would turn a face over, or make a sliver of it."""
    for index in range(count):
        side = sides[index]
        b, c = starts[_after(side)], starts[_before(side)]
        if other not in (b, c):
            old, was = _shape(row(vertices, starts[side]), row(vertices, b), row(vertices, c))
            new, now = _shape(place, row(vertices, b), row(vertices, c))
            if not now > min(_THINNEST, was):
                return True
            if was > _THINNEST and dot(old, new) < _MOST_TURN * np.sqrt(dot(old, old) * dot(new, new)):
                return True
    return False


@inline
def _neighbour(starts: Memory, sides: Memory, count: int, index: int) -> int:
    """Of a fan. One on a rim has a neighbour more than it has sides."""
    return starts[_after(sides[index])] if index < count else starts[_before(sides[count - 1])]


@inline
def _remove_face(starts: Memory, twins: Memory, side: int) -> None:
    """The faces beyond its other two sides become neighbours."""
    one, other = twins[_after(side)], twins[_before(side)]
    if one != BOUNDARY:
        twins[one] = other
    if other != BOUNDARY:
        twins[other] = one
    starts[side] = starts[_after(side)] = starts[_before(side)] = -1


@inline
def _is_ear(twins: Memory, side: int) -> bool:
    return twins[_after(side)] == BOUNDARY and twins[_before(side)] == BOUNDARY


@inline
def _collapse(vertices: Memory, starts: Memory, twins: Memory, quadrics: Memory, side: int) -> int:
    """Returns how many faces went."""
    a, b, twin = starts[side], starts[_after(side)], np.int64(twins[side])
    around_a, around_b = scratch_ints(_MOST_VALENCE), scratch_ints(_MOST_VALENCE)
    count_a, rim_a = _fan(twins, side, around_a)
    count_b, rim_b = _fan(twins, _after(side), around_b)
    faces = 1 if twin == BOUNDARY else 2
    if count_a + count_b > _MOST_VALENCE or _is_ear(twins, side):
        return 0
    if twin != BOUNDARY and ((rim_a and rim_b) or _is_ear(twins, twin) or count_a + count_b + rim_a + rim_b <= 6):
        return 0
    shared = 0
    for i in range(count_a + rim_a):
        for j in range(count_b + rim_b):
            shared += _neighbour(starts, around_a, count_a, i) == _neighbour(starts, around_b, count_b, j)
    place = _best_place(quadrics, a, b)[0]
    if shared != faces or _folds(vertices, starts, around_a, count_a, b, place):
        return 0
    if _folds(vertices, starts, around_b, count_b, a, place):
        return 0
    for index in range(count_b):
        starts[around_b[index]] = a
    _remove_face(starts, twins, side)
    if twin != BOUNDARY:
        _remove_face(starts, twins, twin)
    put(vertices, a, place)
    for index in range(10):
        quadrics[a, index] += quadrics[b, index]
    return faces


@Kernel
def _collapse_cheapest(
    jobs: Jobs,
    vertices: Memory,
    starts: Memory,
    twins: Memory,
    quadrics: Memory,
    costs: Memory,
    limit: float,
    excess: int,
    moved: Memory,
) -> None:
    for _ in jobs:
        for side in range(len(starts)):
            a, b = starts[side], starts[_after(side)]
            due = costs[side] < 0 or (costs[side] <= limit and excess > 0)
            if due and a >= 0 and not (moved[a] or moved[b]):
                gone = _collapse(vertices, starts, twins, quadrics, side)
                excess -= gone
                moved[a] = gone
