"""This module grows charts over a mesh face by face, and flattens each as it grows.

Most of the surface is projected orthographically from a smoothed copy of the mesh. Smoothing with mean value weights
(Floater 2003) presses bumps and creases flat and moves nothing within a plane, so a rough surface still gives large
charts. What that leaves over, such as ridges and thin parts, is unfolded about its edges (as by Sorkine et al. 2002).
This stretches more than a conformal parameterization would, and takes a second instead of minutes.

Points of a chart are complex numbers. Charts mark what they cover in a grid that wraps round, whose squares are the
unit of length here.
"""

import numpy as np
from scipy.sparse import coo_array

from nvs.formats.meshes.mesh import face_area_vectors, normalized, vertex_normals
from nvs.kernels.cpu.runtime.jit import Jobs, Kernel, inline
from nvs.kernels.cpu.runtime.memory import Memory
from nvs.kernels.cpu.runtime.vec3 import cross, dot, minus, row, scaled
from nvs.meshing.cleanup.topology import BOUNDARY, find_twins

_SMOOTHING_STEPS = 6
_MIN_COSINE = 0.35  # between the normals of the smoothed surface and of a chart
_MIN_AREA_RATIO = 0.15  # of a face's area in its chart to its true area
_MIN_SEED_RATIO = 0.5  # the same for a projected chart's first face
_MIN_PROJECTED_FACES = 24  # A smaller chart does better if it is unfolded with its neighbors.
_MAX_FOOTPRINT_RATIO = 1.6  # between a face and its chart's seed, either way, since a chart has one scale
_SLIVER_HEIGHT = 2.0  # in pixels; a thinner face may be squashed or flipped, since it shows only its neighbors' colors
_TOTAL_AREA = 2.5e6
_GRID_SIZE = 1024
_MAX_RADIUS = 300  # from a chart's seed; larger charts leave more of the atlas empty

Corners = tuple[complex, complex, complex]


def grow_charts(vertices: np.ndarray, faces: np.ndarray, footprints: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each face's chart [F], counted from 0, and its corners there as complex [F, 3].

    `footprints` [F] are a pixel's. Faces wind anticlockwise, and the charts' scales are arbitrary.
    """
    vertices, twins = vertices - vertices.mean(0), find_twins(faces)
    areas = np.linalg.norm(face_area_vectors(vertices, faces), axis=1).clip(1e-300)
    longest = np.linalg.norm(vertices[faces] - vertices[np.roll(faces, 1, axis=1)], axis=2).max(1)
    pixel_areas, is_sliver = areas / footprints**2, 2 * areas < _SLIVER_HEIGHT * footprints * longest
    scales = (_TOTAL_AREA / pixel_areas.sum()) ** 0.5 / footprints
    smoothed = _smoothed(vertices, faces, twins)
    axes = normalized(vertex_normals(smoothed, faces)[faces].sum(1))
    ratios = (face_area_vectors(smoothed, faces) * axes).sum(1) / areas
    order = np.argsort(-(ratios.clip(0.5, 1) ** 8) * pixel_areas, kind="stable")

    charts, corners = np.full(len(faces), -1, np.int32), np.empty((len(faces), 3), complex)
    for points, seeds, unfolding in (
        (smoothed, order[ratios[order] > _MIN_SEED_RATIO], False),
        (vertices, order, True),
    ):
        marks = np.full((_GRID_SIZE, _GRID_SIZE), -1, np.int32), np.full(len(vertices), -1, np.int32)
        scratch = *marks, np.empty(len(vertices), complex), np.empty_like(charts)
        _grow(points, faces, twins, areas, scales, axes, is_sliver, seeds, unfolding, *scratch, charts, corners, jobs=1)
        if not unfolding:
            charts[np.bincount(charts + 1)[charts + 1] < _MIN_PROJECTED_FACES] = -1
    return np.unique(charts, return_inverse=True)[1], corners


def _smoothed(vertices: np.ndarray, faces: np.ndarray, twins: np.ndarray) -> np.ndarray:
    """Return the vertices after some steps towards the mean of their neighbors. Those on a border stay."""
    corners = vertices[faces]
    ahead, behind = np.roll(corners, -1, axis=1) - corners, np.roll(corners, 1, axis=1) - corners
    lengths = np.linalg.norm(ahead, axis=2).clip(1e-30), np.linalg.norm(behind, axis=2).clip(1e-30)
    tangents = np.tan(np.arccos(((ahead * behind).sum(2) / (lengths[0] * lengths[1])).clip(-0.9999, 0.9999)) / 2)
    others = np.stack([np.roll(faces, -1, axis=1), np.roll(faces, 1, axis=1)]).ravel()
    entries = (tangents / np.stack(lengths)).ravel(), (np.tile(faces.ravel(), 2), others)
    weights = coo_array(entries, shape=(len(vertices),) * 2).tocsr()
    totals, rates = weights.sum(1).clip(1e-300)[:, None], np.full((len(vertices), 1), 0.7)
    rates[faces.ravel()[twins == BOUNDARY]] = 0
    for _ in range(_SMOOTHING_STEPS):
        vertices = vertices + rates * (weights @ vertices / totals - vertices)
    return vertices


@inline
def _signed_area(a: complex, b: complex, c: complex) -> float:
    return ((b - a).conjugate() * (c - a)).imag / 2


@inline
def _occupy(occupancy: Memory, corners: Corners, chart: int, writing: bool) -> bool:
    """Return whether the chart holds none of a face's squares yet. With `writing`, mark them as the chart's."""
    a, b, c = corners
    for y in range(int(np.ceil(min(a.imag, b.imag, c.imag))), int(np.ceil(max(a.imag, b.imag, c.imag)))):
        for x in range(int(np.ceil(min(a.real, b.real, c.real))), int(np.ceil(max(a.real, b.real, c.real)))):
            point = complex(x, y)
            if min(_signed_area(point, a, b), _signed_area(point, b, c), _signed_area(point, c, a)) > 1e-6:
                if writing:
                    occupancy[y % _GRID_SIZE, x % _GRID_SIZE] = chart
                elif occupancy[y % _GRID_SIZE, x % _GRID_SIZE] == chart:
                    return False
    return True


@inline
def _unfold(vertices: Memory, a: int, b: int, c: int, start: complex, end: complex, scale: float) -> complex:
    """Return where vertex `c` lies in the chart, if the edge from `a` to `b` runs from `start` to `end`."""
    edge, side = minus(row(vertices, b), row(vertices, a)), minus(row(vertices, c), row(vertices, a))
    normal, squared = cross(edge, side), dot(edge, edge) + 1e-300
    height = scale * np.sqrt(dot(normal, normal) / squared)
    return start + (end - start) * complex(dot(edge, side) / squared, height / (abs(end - start) + 1e-30))


@Kernel
def _grow(
    jobs: Jobs,
    vertices: Memory,
    faces: Memory,
    twins: Memory,
    areas: Memory,
    scales: Memory,
    axes: Memory,
    is_sliver: Memory,
    seeds: Memory,
    unfolding: bool,
    occupancy: Memory,
    placed_in: Memory,
    positions: Memory,
    queue: Memory,
    charts: Memory,
    corners: Memory,
) -> None:
    """Each seed without a chart starts one of its own number, which floods over the faces that fit into it.

    `placed_in` [V] holds the last chart that each vertex was given one of the `positions` [V] in.
    """
    for _ in jobs:
        for seed in seeds:
            if charts[seed] >= 0:
                continue
            axis, scale, (a, b, c) = row(axes, seed), scales[seed], row(faces, seed)
            origin, right = row(vertices, a), cross(axis, (1.0, 0.0, 0.0) if abs(axis[0]) < 0.7 else (0.0, 1.0, 0.0))
            right = scaled(right, scale / np.sqrt(dot(right, right) + 1e-30))
            up = cross(axis, right)
            edge, side = minus(row(vertices, b), origin), minus(row(vertices, c), origin)
            if unfolding:
                end = complex(scale * np.sqrt(dot(edge, edge)), 0)
                apex = _unfold(vertices, a, b, c, 0j, end, scale)
            else:
                end, apex = complex(dot(edge, right), dot(edge, up)), complex(dot(side, right), dot(side, up))
            positions[a], positions[b], positions[c] = 0j, end, apex
            placed_in[a] = placed_in[b] = placed_in[c] = charts[seed] = queue[0] = seed
            _occupy(occupancy, (0j, end, apex), seed, True)
            done, count = 0, 1
            while done < count:
                for corner in range(3):
                    corners[queue[done], corner] = positions[faces[queue[done], corner]]
                    twin = twins[3 * queue[done] + corner]
                    face = twin // 3
                    if twin == BOUNDARY or charts[face] >= 0:
                        continue
                    a, b, c = faces[face, twin % 3], faces[face, (twin + 1) % 3], faces[face, (twin + 2) % 3]
                    if placed_in[c] == seed:
                        apex = positions[c]
                    elif not 1 / _MAX_FOOTPRINT_RATIO < scales[face] / scale < _MAX_FOOTPRINT_RATIO:
                        continue
                    elif unfolding:
                        apex = _unfold(vertices, a, b, c, positions[a], positions[b], scale)
                    elif dot(row(axes, face), axis) > _MIN_COSINE:
                        side = minus(row(vertices, c), origin)
                        apex = complex(dot(side, right), dot(side, up))
                    else:
                        continue
                    triangle = positions[a], positions[b], apex
                    ratio = _signed_area(positions[a], positions[b], apex) / (areas[face] * scale**2)
                    if ratio > _MIN_AREA_RATIO:
                        near = placed_in[c] == seed or max(abs(apex.real), abs(apex.imag)) < _MAX_RADIUS
                        fits = near and ratio < 1 / _MIN_AREA_RATIO and _occupy(occupancy, triangle, seed, False)
                    else:
                        fits = placed_in[c] == seed and is_sliver[face] and ratio > -1
                    if fits:
                        _occupy(occupancy, triangle, seed, True)
                        positions[c], placed_in[c], charts[face], queue[count] = apex, seed, seed, face
                        count += 1
                done += 1
