"""This module removes noise from a mesh and keeps its edges, by bilateral normal filtering (Zheng et al. 2011).

Each face's normal is averaged with those of its neighbors that point a similar way, so nothing is averaged across a
crease. The vertices are then moved to fit the new normals (Sun et al. 2007). A plane does not move at all.

Lengths are in voxels.
"""

import numpy as np

from nvs.kernels.cpu.runtime.jit import Jobs, Kernel
from nvs.kernels.cpu.runtime.memory import Memory
from nvs.kernels.cpu.runtime.vec3 import cross, dot, minus, plus, put, row, scaled
from nvs.meshing.cleanup.topology import BOUNDARY

_NORMAL_STEPS, _VERTEX_STEPS = 5, 6
_NORMAL_SIGMA = 0.35  # the distance between two unit normals, which is about their angle in radians
_MAX_SHIFT = 0.5  # Larger features than this are not the noise of marching cubes.
_JOB_SIZE = 1 << 15  # faces


def smooth_keeping_edges(vertices: np.ndarray, faces: np.ndarray, twins: np.ndarray) -> np.ndarray:
    """Return the new vertices [V, 3]. `twins` are those of `find_twins`."""
    jobs = -(-len(faces) // _JOB_SIZE)
    normals, filtered = np.empty((2, len(faces), 4), np.float32)  # a unit normal, and the face's area
    _face_normals(vertices, faces, normals, jobs=jobs)
    for _ in range(_NORMAL_STEPS):
        _filter_normals(normals, twins, 1 / (2 * _NORMAL_SIGMA**2), filtered, jobs=jobs)
        normals, filtered = filtered, normals
    smoothed, shares = vertices.copy(), 1 / np.bincount(faces.ravel(), minlength=len(vertices)).clip(1)
    _fit_vertices(smoothed, faces, normals, shares, _VERTEX_STEPS, jobs=1)
    shifts = smoothed - vertices
    return vertices + shifts / (np.linalg.norm(shifts, axis=1, keepdims=True) / _MAX_SHIFT).clip(1)


@Kernel
def _face_normals(jobs: Jobs, vertices: Memory, faces: Memory, normals: Memory) -> None:
    for job in jobs:
        for face in range(job * _JOB_SIZE, min(job * _JOB_SIZE + _JOB_SIZE, len(faces))):
            a, b, c = row(vertices, faces[face, 0]), row(vertices, faces[face, 1]), row(vertices, faces[face, 2])
            normal = cross(minus(b, a), minus(c, a))
            length = np.sqrt(dot(normal, normal)) + 1e-12
            put(normals, face, scaled(normal, 1 / length))
            normals[face, 3] = length / 2


@Kernel
def _filter_normals(jobs: Jobs, normals: Memory, twins: Memory, falloff: float, filtered: Memory) -> None:
    """The range weight is (1 - x / 4)^4, which is close to exp(-x) and cheaper."""
    for job in jobs:
        for face in range(job * _JOB_SIZE, min(job * _JOB_SIZE + _JOB_SIZE, len(normals))):
            own = row(normals, face)
            total = scaled(own, np.float64(normals[face, 3]))
            for twin in twins[3 * face : 3 * face + 3]:
                if twin != BOUNDARY:
                    other = row(normals, twin // 3)
                    weight = max(1 - 0.5 * falloff * (1 - dot(own, other)), 0.0) ** 4
                    total = plus(total, scaled(other, weight * normals[twin // 3, 3]))
            put(filtered, face, scaled(total, 1 / np.sqrt(dot(total, total) + 1e-60)))
            filtered[face, 3] = normals[face, 3]


@Kernel
def _fit_vertices(jobs: Jobs, vertices: Memory, faces: Memory, normals: Memory, shares: Memory, steps: int) -> None:
    """Each face in turn pulls its corners towards the plane that has its filtered normal and its centroid."""
    for _ in jobs:
        for _ in range(steps):
            for face in range(len(faces)):
                normal, corners = row(normals, face), row(faces, face)
                a, b, c = row(vertices, corners[0]), row(vertices, corners[1]), row(vertices, corners[2])
                centroid = scaled(plus(plus(a, b), c), 1 / 3)
                for vertex in corners:
                    point = row(vertices, vertex)
                    pull = shares[vertex] * dot(normal, minus(centroid, point))
                    put(vertices, vertex, plus(point, scaled(normal, pull)))
