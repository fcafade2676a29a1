"""This module finds how finely the photos resolve each part of a mesh.

A pixel's footprint is its side, measured at the surface. Faces and texels are spent in proportion to it.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from nvs.formats.meshes.mesh import face_area_vectors
from nvs.geometry.camera import Camera
from nvs.kernels.cpu.runtime.jit import Jobs, Kernel
from nvs.kernels.cpu.runtime.memory import Memory
from nvs.kernels.cpu.runtime.vec3 import dot, row
from nvs.meshing.cleanup.adjacency import neighbor_means
from nvs.models.mesh_rasterizer import rasterize

_MAX_CLUSTERS = 40_000
_Z_BUFFER_SIZE = 160  # in pixels
_DEPTH_TOLERANCE = 0.03  # relative
# A point's best photos are as many as this share of those that see the most photographed part of the mesh. So the
# subject of a room outranks a wall that one camera came close to.
_BEST_SHARE = 0.1
_MIN_BEST_VIEWS = 2
_UNSEEN_FACTOR = 3.0  # What no photo shows gets this many times the footprint that it would have if they all did.
_SMOOTHING_STEPS = 4
_JOB_SIZE = 1 << 13  # points


def pixel_footprints(vertices: np.ndarray, faces: np.ndarray, cameras: Sequence[Camera]) -> np.ndarray:
    """Return, for each vertex, the footprint [V] of the photos that see it best, in the mesh's units."""
    points, faces, clusters = _cluster_vertices(vertices, faces)
    densities = np.zeros((len(cameras), len(points)), np.float32)  # pixels per unit of length; 0 where hidden
    nearest = np.zeros(len(points), np.float32)
    for camera, density in zip(cameras, densities, strict=True):
        small = camera.fitted(_Z_BUFFER_SIZE)
        # A point counts as visible if it is so anywhere in the pixels around it, which spares slanted surfaces.
        inv_depth = cv2.erode(rasterize(points, faces, small, barycentric=False).inv_depth, np.ones((3, 3), np.uint8))
        jobs = -(-len(points) // _JOB_SIZE)
        _measure_density(points, small.projection(), camera.position, camera.fx, inv_depth, density, nearest, jobs=jobs)
    counts = (densities > 0).sum(0)
    best = min(max(_MIN_BEST_VIEWS, round(_BEST_SHARE * np.percentile(counts, 99))), len(cameras))
    density = np.sqrt(np.square(np.partition(densities, -best, axis=0)[-best:]).mean(0))
    density, means = np.maximum(density, nearest / _UNSEEN_FACTOR), neighbor_means(faces, len(points))
    for _ in range(_SMOOTHING_STEPS):
        density = means @ density
    return 1 / density[clusters]


def grid_keys(points: np.ndarray, cell_size: float) -> np.ndarray:
    """Number the cells of a grid, and return the one that each of the points [N, 3] is in, as int64 [N]."""
    return ((points - points.min(0)) / cell_size).astype(np.int64) @ (1 << np.array([40, 20, 0]))


def _cluster_vertices(vertices: np.ndarray, faces: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Coarsen a mesh by merging the vertices in each cell of a grid. Return it, and each vertex's cluster [V]."""
    stride = len(faces) // _MAX_CLUSTERS + 1
    area = stride * np.linalg.norm(face_area_vectors(vertices, faces[::stride]), axis=1).sum()
    keys = grid_keys(vertices, (area / _MAX_CLUSTERS) ** 0.5)
    _, first, clusters = np.unique(keys, return_index=True, return_inverse=True)
    a, b, c = (faces := clusters.astype(np.int32)[faces]).T
    return vertices[first], faces[(a != b) & (b != c) & (c != a)], clusters


@Kernel
def _measure_density(
    jobs: Jobs,
    points: Memory,
    projection: Memory,
    position: Memory,
    focal_length: float,
    inv_depth: Memory,
    density: Memory,
    nearest: Memory,
) -> None:
    """Write the `density` of the visible points, and raise `nearest` to that which any point would have."""
    height, width = inv_depth.shape
    for job in jobs:
        for index in range(job * _JOB_SIZE, min(job * _JOB_SIZE + _JOB_SIZE, len(points))):
            point = row(points, index)
            offset = point[0] - position[0], point[1] - position[1], point[2] - position[2]
            nearest[index] = max(nearest[index], focal_length / np.sqrt(dot(offset, offset) + 1e-60))
            depth = dot(row(projection, 2), offset)
            x, y = dot(row(projection, 0), offset) / depth, dot(row(projection, 1), offset) / depth
            in_frustum = depth > 0 and 0 <= x < width and 0 <= y < height
            if in_frustum and inv_depth[int(y), int(x)] * depth < 1 + _DEPTH_TOLERANCE:
                density[index] = focal_length / depth
