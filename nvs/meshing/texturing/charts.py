"""Cutting a mesh into charts: patches that can be flattened by looking straight at them.

That stretches a little more than solving for each patch's best shape would, and takes a second instead of minutes.
"""

import numpy as np

from nvs.formats.meshes.mesh import face_area_vectors, vertex_normals
from nvs.kernels.cpu.runtime.jit import Jobs, Kernel, inline
from nvs.kernels.cpu.runtime.memory import Memory
from nvs.kernels.cpu.runtime.vec3 import cross, dot, minus, row, scaled
from nvs.kernels.formulas.vectors import Vector
from nvs.meshing.cleanup.topology import BOUNDARY, find_twins

_STEEPEST = 0.2  # the cosine between a face and its chart
_STEEPEST_AROUND = 0.45  # the same for the smoothed surface, so that only bumps are that steep
_REACH = 256  # texels from a chart's first face: larger ones leave more of the atlas empty
_CLAIMS = 1024  # the side of the square in which charts mark their texels; it wraps round
_TURNS = np.linspace(0, np.pi / 2, 8, endpoint=False)


def cut_into_charts(vertices: np.ndarray, faces: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For vertices [V, 3] in texels: the faces [F, 3] of flat vertices, and their places [T, 2] and charts [T].

    Flat vertices are sorted by chart, and each chart is turned to fit a small rectangle, no taller than it is wide.
    """
    areas = face_area_vectors(vertices, faces)
    sizes = np.linalg.norm(areas, axis=1)
    normals = areas / sizes[:, None].clip(1e-30)
    around = vertex_normals(vertices, faces)[faces].sum(1)
    around /= np.linalg.norm(around, axis=1, keepdims=True).clip(1e-30)
    flatness = (normals * around).sum(1)
    aims = np.where(flatness[:, None] > 0.8, around, normals)
    seeds = np.argsort(-(flatness.clip(0) ** 8) * sizes, kind="stable")
    charts, queue = np.full((2, len(faces)), -1, np.int32)
    flat, claims = np.empty((len(faces), 3, 2)), np.full((_CLAIMS, _CLAIMS), -1, np.int32)
    _grow(vertices, faces, find_twins(faces), normals, aims, seeds, claims, queue, charts, flat, jobs=1)

    keys = charts[:, None].astype(np.int64) * len(vertices) + faces
    keys, first, corners = np.unique(keys.ravel(), return_index=True, return_inverse=True)
    owners = keys // len(vertices)
    return corners.reshape(-1, 3).astype(np.int32), _turned(flat.reshape(-1, 2)[first], owners), owners


def chart_bounds(places: np.ndarray, charts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and highest corner [C, 2] of each chart."""
    firsts = np.flatnonzero(np.diff(charts, prepend=-1))
    return np.minimum.reduceat(places, firsts), np.maximum.reduceat(places, firsts)


def _turned(places: np.ndarray, charts: np.ndarray) -> np.ndarray:
    def turn(angles: np.ndarray) -> np.ndarray:
        return (places.view(complex) * np.exp(1j * angles)[..., None]).view(float)

    spans = np.array([np.subtract(*chart_bounds(turn(angle), charts)[::-1]) for angle in _TURNS])
    best = spans.prod(2).argmin(0)
    width, height = spans[best, np.arange(len(best))].T
    return turn((_TURNS[best] + (height > width) * np.pi / 2)[charts])


@inline
def _claim(claims: Memory, corners: Memory, chart: int, writing: bool) -> bool:
    """Whether none of the texels within a face is the chart's already. With `writing`, they become so."""
    ax, ay, bx, by, cx, cy = corners[0, 0], corners[0, 1], corners[1, 0], corners[1, 1], corners[2, 0], corners[2, 1]
    for y in range(int(np.ceil(min(ay, by, cy))), int(np.ceil(max(ay, by, cy)))):
        for x in range(int(np.ceil(min(ax, bx, cx))), int(np.ceil(max(ax, bx, cx)))):
            ab, bc = (ax - x) * (by - y) - (ay - y) * (bx - x), (bx - x) * (cy - y) - (by - y) * (cx - x)
            if min(ab, bc, (cx - x) * (ay - y) - (cy - y) * (ax - x)) > 1e-6:
                if writing:
                    claims[y % _CLAIMS, x % _CLAIMS] = chart
                elif claims[y % _CLAIMS, x % _CLAIMS] == chart:
                    return False
    return True


@inline
def _flatten(vertices: Memory, corners: Memory, origin: Vector, right: Vector, up: Vector, flat: Memory) -> None:
    for corner in range(3):
        offset = minus(row(vertices, corners[corner]), origin)
        flat[corner, 0], flat[corner, 1] = dot(offset, right), dot(offset, up)


@Kernel
def _grow(
    jobs: Jobs,
    vertices: Memory,
    faces: Memory,
    twins: Memory,
    normals: Memory,
    aims: Memory,
    seeds: Memory,
    claims: Memory,
    queue: Memory,
    charts: Memory,
    flat: Memory,
) -> None:
    """Each face without a chart starts one, which spreads over all that looks its way and does not lie over it."""
    chart = -1
    for _ in jobs:
        for seed in seeds:
            if charts[seed] >= 0:
                continue
            chart += 1
            aim, origin = row(aims, seed), row(vertices, faces[seed, 0])
            right = cross(aim, (1.0, 0.0, 0.0) if abs(aim[0]) < 0.7 else (0.0, 1.0, 0.0))
            right = scaled(right, 1 / np.sqrt(dot(right, right) + 1e-30))
            up = cross(aim, right)
            _flatten(vertices, faces[seed], origin, right, up, flat[seed])
            _claim(claims, flat[seed], chart, True)
            charts[seed], queue[0], done, count = chart, seed, 0, 1
            while done < count:
                for twin in twins[3 * queue[done] : 3 * queue[done] + 3]:
                    face = twin // 3
                    if twin == BOUNDARY or charts[face] >= 0 or dot(row(normals, face), aim) < _STEEPEST:
                        continue
                    _flatten(vertices, faces[face], origin, right, up, flat[face])
                    near = max(abs(flat[face, 0, 0]), abs(flat[face, 0, 1])) < _REACH
                    if (
                        near
                        and dot(row(aims, face), aim) > _STEEPEST_AROUND
                        and _claim(claims, flat[face], chart, False)
                    ):
                        _claim(claims, flat[face], chart, True)
                        charts[face], queue[count] = chart, face
                        count += 1
                done += 1
