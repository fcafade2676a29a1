"""This is a z-buffer rasterizer for triangle meshes, with one sample at each pixel's center.

It works in homogeneous coordinates (Olano and Greer 1997), which need no clipping.
"""

from dataclasses import dataclass

import numpy as np
import torch

from nvs.geometry.camera import Camera
from nvs.kernels.cpu.runtime.jit import Jobs, Kernel, inline
from nvs.kernels.cpu.runtime.memory import Memory
from nvs.kernels.cpu.runtime.vec3 import cross, dot, row, scaled
from nvs.kernels.formulas.vectors import Vector

_NARROW_FACE = 8  # In a face of up to this many columns, it is faster to test every pixel than to clip each row.


@dataclass(frozen=True, eq=False)
class Fragments:
    face_ids: np.ndarray  # int32 [H, W]; -1 where there is none
    inv_depth: np.ndarray  # float32 [H, W]; 0 where there is no face
    barycentric: np.ndarray  # float32 [H, W, 2]: the weights of the face's corners 1 and 2

    def interpolate(self, values: np.ndarray, corners: np.ndarray) -> np.ndarray:
        """Return float32 [H, W, C] from the `values` [N, C] that the faces' `corners` [F, 3] refer to."""
        result = np.zeros((*self.face_ids.shape, values.shape[1]), np.float32)
        values = np.ascontiguousarray(values, np.float32)
        _interpolate(self.face_ids, self.barycentric, values, corners, result, jobs=len(result))
        return result


def rasterize(vertices: np.ndarray, faces: np.ndarray, camera: Camera, *, barycentric: bool = True) -> Fragments:
    """Back faces are not culled. It is faster without the `barycentric` weights, which are then [H, W, 0]."""
    size, matrix, bands = (camera.height, camera.width), camera.projection(), torch.get_num_threads()
    weights = np.empty((*size, 2 * barycentric), np.float32)
    fragments = Fragments(np.full(size, -1, np.int32), np.zeros(size, np.float32), weights)
    projected = np.empty((len(vertices), 5))
    _project(vertices, matrix, projected, jobs=1)
    _rasterize_bands(
        projected, faces, bands, fragments.face_ids, fragments.inv_depth, fragments.barycentric, jobs=bands
    )
    return fragments


@Kernel
def _project(jobs: Jobs, vertices: Memory, matrix: Memory, projected: Memory) -> None:
    """Write (x depth, y depth, depth, x, y) for each vertex."""
    for _ in jobs:
        for vertex in range(len(vertices)):
            for axis in range(3):
                projected[vertex, axis] = dot(row(matrix, axis), row(vertices, vertex)) + matrix[axis, 3]
            for axis in range(2):
                projected[vertex, 3 + axis] = projected[vertex, axis] / projected[vertex, 2]


@inline
def _span(projected: Memory, face: Memory, axis: int, first: int, end: int) -> tuple[int, int]:
    """Return the range of columns or rows, within the one given, whose centers a face may cover."""
    a, b, c = face[0], face[1], face[2]
    if min(projected[a, 2], projected[b, 2], projected[c, 2]) > 0:
        coords = projected[a, 3 + axis], projected[b, 3 + axis], projected[c, 3 + axis]
        return int(np.ceil(min(max(min(coords) - 0.5, first), end))), int(max(min(max(coords) + 0.5, end), first))
    # Part of it is behind the camera, so it can only be ruled out by a side of the image.
    lowest = min(projected[a, axis] - end * projected[a, 2], projected[b, axis] - end * projected[b, 2])
    lowest = min(lowest, projected[c, axis] - end * projected[c, 2])
    in_front = max(projected[a, 2], projected[b, 2], projected[c, 2]) > 0
    reaches = in_front and lowest < 0 and max(projected[a, axis], projected[b, axis], projected[c, axis]) > 0
    return first, end if reaches else first


@inline
def _clip_row(edge: Vector, y: int, first: int, end: int) -> tuple[int, int]:
    """Narrow a range of columns of a row to those where the edge function may be positive."""
    crossing = -(edge[1] * (y + 0.5) + edge[2]) / edge[0]
    if edge[0] > 0 and crossing > first + 1:
        return int(min(crossing - 0.501, end)), end
    if edge[0] < 0 and crossing < end - 1:
        return first, int(max(crossing + 0.501, first))
    return first, end


@Kernel
def _rasterize_bands(
    jobs: Jobs, projected: Memory, faces: Memory, bands: int, face_ids: Memory, inv_depth: Memory, weights: Memory
) -> None:
    height, width = face_ids.shape
    for band in jobs:
        for face in range(len(faces)):
            top, bottom = _span(projected, faces[face], 1, height * band // bands, height * (band + 1) // bands)
            if top >= bottom:
                continue
            left, right = _span(projected, faces[face], 0, 0, width)
            if left >= right:
                continue
            a, b, c = row(projected, faces[face, 0]), row(projected, faces[face, 1]), row(projected, faces[face, 2])
            inverse = 1 / dot(a, cross(b, c))
            for_a, for_b = scaled(cross(b, c), inverse), scaled(cross(c, a), inverse)
            for_c = scaled(cross(a, b), inverse)
            for y in range(top, bottom):
                first_x, end_x = left, right
                if right - left > _NARROW_FACE:
                    for edge in (for_a, for_b, for_c):
                        first_x, end_x = _clip_row(edge, y, first_x, end_x)
                v = np.uint64(y)  # An unsigned index needs no test for wrapping round.
                for x in range(first_x, end_x):
                    pixel, u = (x + 0.5, y + 0.5, 1.0), np.uint64(x)
                    first, second, third = dot(for_a, pixel), dot(for_b, pixel), dot(for_c, pixel)
                    total = first + second + third
                    if (first >= 0) & (second >= 0) & (third >= 0) & (total > inv_depth[v, u]):
                        face_ids[v, u], inv_depth[v, u] = face, total
                        if weights.shape[2]:
                            weights[v, u, 0], weights[v, u, 1] = second / total, third / total


@Kernel
def _interpolate(
    jobs: Jobs, face_ids: Memory, weights: Memory, values: Memory, corners: Memory, result: Memory
) -> None:
    for y in jobs:
        for x in range(face_ids.shape[1]):
            face = face_ids[y, x]
            if face >= 0:
                for channel in range(values.shape[1]):
                    a = values[corners[face, 0], channel]
                    b, c = values[corners[face, 1], channel], values[corners[face, 2], channel]
                    result[y, x, channel] = a + (b - a) * weights[y, x, 0] + (c - a) * weights[y, x, 1]
