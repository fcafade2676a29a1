"""Quadric decimation collapses edges in the order of their quadric error (Garland and Heckbert 1997).

A collapse is refused if it would break the link condition or flip a face, so a manifold stays one, and a closed surface
stays closed. There is no priority queue: each round collapses some of the cheapest edges that share no vertex.

Lengths are in voxels. An `edge` is a half-edge, as topology.py defines them, and `starts` holds the first vertex of
each.
"""

import numpy as np

from nvs import progress
from nvs.kernels.cpu.runtime.jit import Jobs, Kernel, inline
from nvs.kernels.cpu.runtime.memory import Memory, scratch_ints
from nvs.kernels.cpu.runtime.vec3 import cross, dot, minus, mix, plus, put, row, scaled
from nvs.kernels.formulas.vectors import Vector
from nvs.meshing.cleanup.topology import BOUNDARY, Triangles, find_twins, keep_vertices

_JOB_SIZE = 1 << 15  # half-edges
_POSITION_WEIGHT = 2e-4  # of a vertex's own position in its quadric; it keeps faces on flat parts well shaped
_BOUNDARY_WEIGHT = 4.0
_MAX_VALENCE = 32
_MIN_NORMAL_COSINE = 0.3  # between a face's normals before and after a collapse
_MIN_QUALITY = 0.02  # twice a face's area, over the square of its longest edge
_DEGENERATE_AREA = 1e-3  # twice the area of a face that float32 might flatten
_ROUND_SHARE = 0.3  # of the edges, which a round tries to collapse
_MIN_PROGRESS = 0.003  # of the faces; once the target is met, a round that removes fewer is the last
# An edge's error is the mean squared distance from the planes of its quadric. The mean is taken over this area at most,
# in squared tolerances, or else a small feature would vanish into a large flat part.
_MAX_MEAN_AREA = 12_000.0  # Each face counts twice its area at each of its corners.
_AREA, _TOLERANCE = 10, 11  # the columns that follow a quadric's xx, xy, xz, yy, yz, zz, x, y, z and 1


def decimate(
    vertices: np.ndarray,
    faces: np.ndarray,
    target: int | None,
    tolerances: np.ndarray | None = None,
    *,
    to_tolerance: bool = False,
) -> Triangles:
    """Reduce the mesh to `target` faces, if its topology allows. Degenerate faces are removed in any case.

    Errors are measured in each vertex's own unit, its entry in `tolerances` [V]. With `to_tolerance`, decimation goes
    on below the target for as long as they stay under 1.
    """
    vertices, faces = np.array(vertices, np.float64), np.array(faces, np.int32)
    twins, target, initial = find_twins(faces), target or len(faces), len(faces)
    quadrics = np.zeros((len(vertices), 12))
    quadrics[:, _TOLERANCE] = 1 if tolerances is None else tolerances
    _init_quadrics(vertices, faces.ravel(), twins, quadrics, jobs=1)
    share, allowed = _ROUND_SHARE, 1.0 if to_tolerance else -1.0
    with progress.task("Simplifying") as task:
        while True:
            costs, excess = np.empty(len(twins), np.float32), len(faces) - target
            _edge_costs(vertices, faces.ravel(), twins, quadrics, costs, jobs=-(-len(twins) // _JOB_SIZE))
            sample = costs[:: len(costs) // 50_000 * 3 + 1]
            sample = sample[np.isfinite(sample)]
            # Near the end, only as many of the cheapest edges are tried as are likely to be needed.
            tried = share * min(1, max(0.02, 6 * excess / len(faces))) if share == _ROUND_SHARE else share
            limits = float(np.quantile(sample, tried)), min(float(np.quantile(sample, share)), allowed)
            moved = np.zeros(len(vertices), np.uint8)
            _collapse_cheapest(vertices, faces.ravel(), twins, quadrics, costs, *limits, excess, moved, jobs=1)
            alive = faces[:, 0] >= 0
            faces, twins = faces.compress(alive, axis=0), twins.reshape(-1, 3).compress(alive, axis=0).ravel()
            new_first_edges = 3 * np.cumsum(alive, dtype=np.int32) - 3
            twins = np.where(twins == BOUNDARY, BOUNDARY, new_first_edges[twins // 3] + twins % 3)
            task.update(min(1, (initial - len(faces)) / max(initial - target, 1)))
            removed = len(alive) - len(faces)
            settled = not to_tolerance or (limits[1] == allowed and removed < _MIN_PROGRESS * len(faces))
            if (len(faces) <= target and settled) or (share == 1 and not removed):
                return keep_vertices(vertices, faces, np.ones(len(vertices), bool))
            if removed < 0.1 * tried * len(faces):  # Most of the cheapest edges were refused.
                share = min(1, 1.5 * share)


@inline
def _next(edge: int) -> int:
    return edge - 2 if edge % 3 == 2 else edge + 1


@inline
def _prev(edge: int) -> int:
    return edge + 2 if edge % 3 == 0 else edge - 1


@inline
def _add_plane(quadrics: Memory, vertex: int, normal: Vector, point: Vector, weight: float) -> None:
    x, y, z = normal
    offset = -dot(normal, point)
    terms = x * x, x * y, x * z, y * y, y * z, z * z, x * offset, y * offset, z * offset, offset * offset
    for index in range(10):
        quadrics[vertex, index] += weight * terms[index]


@Kernel
def _init_quadrics(jobs: Jobs, vertices: Memory, starts: Memory, twins: Memory, quadrics: Memory) -> None:
    for _ in jobs:
        for edge in range(len(starts)):
            here, there = starts[edge], starts[_next(edge)]
            point = row(vertices, here)
            along = minus(row(vertices, there), point)
            normal = cross(along, minus(row(vertices, starts[_prev(edge)]), point))
            area = np.sqrt(dot(normal, normal)) + 1e-12
            _add_plane(quadrics, here, normal, point, 1 / area)
            quadrics[here, _AREA] += area + 1e-3
            for axis in ((1.0, 0.0, 0.0), (0.0, 1.0, 0.0), (0.0, 0.0, 1.0)):
                _add_plane(quadrics, here, axis, point, _POSITION_WEIGHT * (area + 1e-3))
            if twins[edge] == BOUNDARY:
                for vertex in (here, there):
                    _add_plane(quadrics, vertex, cross(along, normal), point, _BOUNDARY_WEIGHT / area**2)


@inline
def _optimal_position(quadrics: Memory, a: int, b: int) -> tuple[Vector, float]:
    """Return the position that minimizes the summed quadrics of two vertices, and the error there."""
    xx, xy, xz = plus(row(quadrics, a), row(quadrics, b))
    yy, yz, zz = plus(row(quadrics[:, 3:], a), row(quadrics[:, 3:], b))
    linear = plus(row(quadrics[:, 6:], a), row(quadrics[:, 6:], b))
    first, second, third = (xx, xy, xz), (xy, yy, yz), (xz, yz, zz)
    minors = cross(second, third)
    adjugate = plus(mix(minors, linear[0], cross(third, first), linear[1]), scaled(cross(first, second), linear[2]))
    position = scaled(adjugate, -1 / dot(first, minors))
    return position, quadrics[a, 9] + quadrics[b, 9] + dot(linear, position)


@inline
def _normal_and_quality(a: Vector, b: Vector, c: Vector) -> tuple[Vector, float]:
    """Return a face's normal, as long as twice its area, and that length over the square of its longest edge."""
    ab, bc, ca = minus(b, a), minus(c, b), minus(a, c)
    normal = cross(ab, bc)
    return normal, np.sqrt(dot(normal, normal)) / max(dot(ab, ab), dot(bc, bc), dot(ca, ca), 1e-30)


@Kernel
def _edge_costs(jobs: Jobs, vertices: Memory, starts: Memory, twins: Memory, quadrics: Memory, costs: Memory) -> None:
    """One of two twins gets the cost and the other infinity. Short edges of degenerate faces get a negative cost."""
    for job in jobs:
        for edge in range(job * _JOB_SIZE, min(job * _JOB_SIZE + _JOB_SIZE, len(starts))):
            a, b, c = starts[edge], starts[_next(edge)], starts[_prev(edge)]
            along = minus(row(vertices, b), row(vertices, a))
            normal = cross(along, minus(row(vertices, c), row(vertices, a)))
            if dot(normal, normal) < _DEGENERATE_AREA**2:
                costs[edge] = -2 if dot(along, along) < 0.5 else 0
            elif edge > twins[edge]:
                unit = min(quadrics[a, _TOLERANCE], quadrics[b, _TOLERANCE]) ** 2
                area = min(quadrics[a, _AREA] + quadrics[b, _AREA], _MAX_MEAN_AREA * unit)
                costs[edge] = max(_optimal_position(quadrics, a, b)[1], 0) / (area * unit)
            else:
                costs[edge] = np.inf


@inline
def _list_fan(twins: Memory, first: int, fan: Memory) -> tuple[int, bool]:
    """List the half-edges that start where `first` does. Return their count, and whether the vertex is on a boundary.

    On a boundary, the list ends with the half-edge that follows a boundary edge in its face.
    """
    edge, on_boundary = first, False
    while True:
        if twins[edge] == BOUNDARY:
            on_boundary = True
            break
        edge = _next(twins[edge])
        if edge == first:
            break
    first, count = edge, 0
    while count < _MAX_VALENCE:
        fan[count] = edge
        count += 1
        edge = twins[_prev(edge)]
        if edge in (BOUNDARY, first):
            break
    return count, on_boundary


@inline
def _would_flip(vertices: Memory, starts: Memory, fan: Memory, count: int, other: int, position: Vector) -> bool:
    """Return whether moving a fan's vertex to `position` would flip a face, or make a sliver of it."""
    for index in range(count):
        edge = fan[index]
        b, c = starts[_next(edge)], starts[_prev(edge)]
        if other not in (b, c):
            old, old_quality = _normal_and_quality(row(vertices, starts[edge]), row(vertices, b), row(vertices, c))
            new, quality = _normal_and_quality(position, row(vertices, b), row(vertices, c))
            if not quality > min(_MIN_QUALITY, old_quality):
                return True
            if old_quality > _MIN_QUALITY and dot(old, new) < _MIN_NORMAL_COSINE * np.sqrt(
                dot(old, old) * dot(new, new)
            ):
                return True
    return False


@inline
def _neighbor(starts: Memory, fan: Memory, count: int, index: int) -> int:
    """Return a vertex around a fan. A fan on a boundary has one more of those than it has half-edges."""
    return starts[_next(fan[index])] if index < count else starts[_prev(fan[count - 1])]


@inline
def _remove_face(starts: Memory, twins: Memory, edge: int) -> None:
    """The faces beyond its other two edges become neighbors."""
    one, other = twins[_next(edge)], twins[_prev(edge)]
    if one != BOUNDARY:
        twins[one] = other
    if other != BOUNDARY:
        twins[other] = one
    starts[edge] = starts[_next(edge)] = starts[_prev(edge)] = -1


@inline
def _is_ear(twins: Memory, edge: int) -> bool:
    return twins[_next(edge)] == BOUNDARY and twins[_prev(edge)] == BOUNDARY


@inline
def _collapse(vertices: Memory, starts: Memory, twins: Memory, quadrics: Memory, edge: int) -> int:
    """Collapse an edge if that is allowed, and return the number of faces removed."""
    a, b, twin = starts[edge], starts[_next(edge)], np.int64(twins[edge])
    fan_a, fan_b = scratch_ints(_MAX_VALENCE), scratch_ints(_MAX_VALENCE)
    count_a, open_a = _list_fan(twins, edge, fan_a)
    count_b, open_b = _list_fan(twins, _next(edge), fan_b)
    faces = 1 if twin == BOUNDARY else 2
    if count_a + count_b > _MAX_VALENCE or _is_ear(twins, edge):
        return 0
    if twin != BOUNDARY and ((open_a and open_b) or _is_ear(twins, twin) or count_a + count_b + open_a + open_b <= 6):
        return 0
    shared = 0
    for i in range(count_a + open_a):
        for j in range(count_b + open_b):
            shared += _neighbor(starts, fan_a, count_a, i) == _neighbor(starts, fan_b, count_b, j)
    position = _optimal_position(quadrics, a, b)[0]
    if shared != faces or _would_flip(vertices, starts, fan_a, count_a, b, position):
        return 0
    if _would_flip(vertices, starts, fan_b, count_b, a, position):
        return 0
    for index in range(count_b):
        starts[fan_b[index]] = a
    _remove_face(starts, twins, edge)
    if twin != BOUNDARY:
        _remove_face(starts, twins, twin)
    put(vertices, a, position)
    for index in range(_TOLERANCE):
        quadrics[a, index] += quadrics[b, index]
    quadrics[a, _TOLERANCE] = min(quadrics[a, _TOLERANCE], quadrics[b, _TOLERANCE])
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
    allowed: float,
    excess: int,
    moved: Memory,
) -> None:
    """Collapse the edges whose cost is `allowed`, and those up to `limit` while there are `excess` faces."""
    for _ in jobs:
        for edge in range(len(starts)):
            a, b = starts[edge], starts[_next(edge)]
            due = costs[edge] < 0 or costs[edge] <= allowed or (costs[edge] <= limit and excess > 0)
            if due and a >= 0 and not (moved[a] or moved[b]):
                removed = _collapse(vertices, starts, twins, quadrics, edge)
                excess -= removed
                moved[a] = removed
