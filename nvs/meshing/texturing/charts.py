"""This module segments a mesh into the charts of a UV atlas, and flattens each by orthographic projection.

That stretches a little more than a conformal parameterization would, and takes a second instead of minutes.
"""

import numpy as np

from nvs.formats.meshes.mesh import face_area_vectors, vertex_normals
from nvs.kernels.cpu.runtime.jit import Jobs, Kernel, inline
from nvs.kernels.cpu.runtime.memory import Memory
from nvs.kernels.cpu.runtime.vec3 import cross, dot, minus, row, scaled
from nvs.kernels.formulas.vectors import Vector
from nvs.meshing.cleanup.topology import BOUNDARY, find_twins

_MIN_COSINE = 0.2  # between the normals of a face and of its chart
_MIN_SMOOTH_COSINE = 0.45  # the same for the smoothed surface, so that only bumps are projected that steeply
_MAX_RADIUS = 256  # texels from a chart's seed face; larger charts leave more of the atlas empty
_OCCUPANCY_SIZE = 1024  # the side of the grid in which charts mark their texels; it wraps round
_ANGLES = np.linspace(0, np.pi / 2, 8, endpoint=False)


def segment_charts(vertices: np.ndarray, faces: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For vertices [V, 3] in texels, return the faces' UV indices [F, 3], the UVs [T, 2], and each UV's chart [T].

    The UVs are sorted by chart, and each chart is rotated to fit a small rectangle that is no taller than it is wide.
    """
    areas = face_area_vectors(vertices, faces)
    sizes = np.linalg.norm(areas, axis=1)
    normals = areas / sizes[:, None].clip(1e-30)
    smoothed = vertex_normals(vertices, faces)[faces].sum(1)
    smoothed /= np.linalg.norm(smoothed, axis=1, keepdims=True).clip(1e-30)
    flatness = (normals * smoothed).sum(1)
    axes = np.where(flatness[:, None] > 0.8, smoothed, normals)
    seeds = np.argsort(-(flatness.clip(0) ** 8) * sizes, kind="stable")
    charts, queue = np.full((2, len(faces)), -1, np.int32)
    face_uvs, occupancy = np.empty((len(faces), 3, 2)), np.full((_OCCUPANCY_SIZE, _OCCUPANCY_SIZE), -1, np.int32)
    _grow_charts(vertices, faces, find_twins(faces), normals, axes, seeds, occupancy, queue, charts, face_uvs, jobs=1)

    keys = charts[:, None].astype(np.int64) * len(vertices) + faces
    keys, first, corners = np.unique(keys.ravel(), return_index=True, return_inverse=True)
    uv_charts = keys // len(vertices)
    return corners.reshape(-1, 3).astype(np.int32), _align_charts(face_uvs.reshape(-1, 2)[first], uv_charts), uv_charts


def chart_bounds(uvs: np.ndarray, charts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the lowest and the highest corner [C, 2] of each chart."""
    firsts = np.flatnonzero(np.diff(charts, prepend=-1))
    return np.minimum.reduceat(uvs, firsts), np.maximum.reduceat(uvs, firsts)


def _align_charts(uvs: np.ndarray, charts: np.ndarray) -> np.ndarray:
    def rotate(angles: np.ndarray) -> np.ndarray:
        return (uvs.view(complex) * np.exp(1j * angles)[..., None]).view(float)

    spans = np.array([np.subtract(*chart_bounds(rotate(angle), charts)[::-1]) for angle in _ANGLES])
    best = spans.prod(2).argmin(0)
    width, height = spans[best, np.arange(len(best))].T
    return rotate((_ANGLES[best] + (height > width) * np.pi / 2)[charts])


@inline
def _occupy(occupancy: Memory, corners: Memory, chart: int, writing: bool) -> bool:
    """Return whether the chart holds none of a face's texels yet. With `writing`, mark them as the chart's."""
    ax, ay, bx, by, cx, cy = corners[0, 0], corners[0, 1], corners[1, 0], corners[1, 1], corners[2, 0], corners[2, 1]
    for y in range(int(np.ceil(min(ay, by, cy))), int(np.ceil(max(ay, by, cy)))):
        for x in range(int(np.ceil(min(ax, bx, cx))), int(np.ceil(max(ax, bx, cx)))):
            ab, bc = (ax - x) * (by - y) - (ay - y) * (bx - x), (bx - x) * (cy - y) - (by - y) * (cx - x)
            if min(ab, bc, (cx - x) * (ay - y) - (cy - y) * (ax - x)) > 1e-6:
                if writing:
                    occupancy[y % _OCCUPANCY_SIZE, x % _OCCUPANCY_SIZE] = chart
                elif occupancy[y % _OCCUPANCY_SIZE, x % _OCCUPANCY_SIZE] == chart:
                    return False
    return True


@inline
def _project_face(
    vertices: Memory, corners: Memory, origin: Vector, right: Vector, up: Vector, face_uvs: Memory
) -> None:
    for corner in range(3):
        offset = minus(row(vertices, corners[corner]), origin)
        face_uvs[corner, 0], face_uvs[corner, 1] = dot(offset, right), dot(offset, up)


@Kernel
def _grow_charts(
    jobs: Jobs,
    vertices: Memory,
    faces: Memory,
    twins: Memory,
    normals: Memory,
    axes: Memory,
    seeds: Memory,
    occupancy: Memory,
    queue: Memory,
    charts: Memory,
    face_uvs: Memory,
) -> None:
    """Each face without a chart seeds one, which floods over faces that look its way and do not overlap it."""
    chart = -1
    for _ in jobs:
        for seed in seeds:
            if charts[seed] >= 0:
                continue
            chart += 1
            axis, origin = row(axes, seed), row(vertices, faces[seed, 0])
            right = cross(axis, (1.0, 0.0, 0.0) if abs(axis[0]) < 0.7 else (0.0, 1.0, 0.0))
            right = scaled(right, 1 / np.sqrt(dot(right, right) + 1e-30))
            up = cross(axis, right)
            _project_face(vertices, faces[seed], origin, right, up, face_uvs[seed])
            _occupy(occupancy, face_uvs[seed], chart, True)
            charts[seed], queue[0], done, count = chart, seed, 0, 1
            while done < count:
                for twin in twins[3 * queue[done] : 3 * queue[done] + 3]:
                    face = twin // 3
                    if twin == BOUNDARY or charts[face] >= 0 or dot(row(normals, face), axis) < _MIN_COSINE:
                        continue
                    _project_face(vertices, faces[face], origin, right, up, face_uvs[face])
                    near = max(abs(face_uvs[face, 0, 0]), abs(face_uvs[face, 0, 1])) < _MAX_RADIUS
                    aligned = dot(row(axes, face), axis) > _MIN_SMOOTH_COSINE
                    if near and aligned and _occupy(occupancy, face_uvs[face], chart, False):
                        _occupy(occupancy, face_uvs[face], chart, True)
                        charts[face], queue[count] = chart, face
                        count += 1
                done += 1
