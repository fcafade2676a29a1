"""This module draws a mesh unlit, as a GPU does for a glTF viewer.

Edges are antialiased by 4x multisampling (MSAA): coverage is tested at four points of each pixel, and each face that
covers one is shaded once, at the pixel's center. A texture is filtered trilinearly in linear light, from box-filtered
mipmaps, with the level of detail that OpenGL specifies and no anisotropic filtering.
"""

from dataclasses import replace

import cv2
import numpy as np

from nvs.formats.images.color import srgb_to_linear
from nvs.formats.meshes.mesh import Mesh, Texture
from nvs.geometry.camera import Camera
from nvs.kernels.cpu.runtime.jit import Jobs, Kernel, inline
from nvs.kernels.cpu.runtime.memory import Memory
from nvs.kernels.cpu.runtime.vec3 import cross, dot, mix, plus, row, scaled
from nvs.kernels.formulas.vectors import Vector
from nvs.models.mesh_rasterizer import rasterize

_SAMPLE_OFFSETS = ((-0.125, -0.375), (0.375, -0.125), (-0.375, 0.125), (0.125, 0.375))  # the standard rotated grid
_LINEAR_LEVELS = 65535
_TO_LINEAR = srgb_to_linear(np.arange(256) / 255).astype(np.float32)
_TO_SRGB = np.interp(np.linspace(0, 1, _LINEAR_LEVELS + 1), _TO_LINEAR, np.arange(256) / 255).astype(np.float32)


class MeshRenderer:
    """Make one for a mesh and render many cameras with it, since it builds the mipmaps."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._mipmaps = _build_mipmaps(mesh.colors.image) if isinstance(mesh.colors, Texture) else None

    def render(self, camera: Camera) -> tuple[np.ndarray, np.ndarray]:
        """Return the sRGB color [H, W, 3] from 0 to 1, not premultiplied, and the share [H, W] that is covered."""
        mesh = self._mesh
        shifted = (replace(camera, cx=camera.cx - x, cy=camera.cy - y) for x, y in _SAMPLE_OFFSETS)
        samples = (rasterize(mesh.vertices, mesh.faces, each, barycentric=self._mipmaps is None) for each in shifted)
        if isinstance(mesh.colors, Texture):
            face_ids = np.stack([fragments.face_ids for fragments in samples], -1)
            total = self._shade(mesh.colors, face_ids, camera)
        else:
            listed = list(samples)
            face_ids = np.stack([fragments.face_ids for fragments in listed], -1)
            total = np.sum([fragments.interpolate(mesh.colors / 255, mesh.faces) for fragments in listed], axis=0)
        count = (face_ids >= 0) @ np.ones(len(_SAMPLE_OFFSETS), np.float32)
        return total / count.clip(1)[..., None], count / len(_SAMPLE_OFFSETS)

    def _shade(self, texture: Texture, face_ids: np.ndarray, camera: Camera) -> np.ndarray:
        """Return the sum [H, W, 3] of the colors of each pixel's samples, which show the faces [H, W, 4]."""
        assert self._mipmaps is not None
        matrix, total = camera.projection(), np.zeros((camera.height, camera.width, 3), np.float32)
        projected = self._mesh.vertices @ matrix[:, :3].T + matrix[:, 3]
        geometry = projected, self._mesh.faces, texture.uvs, texture.faces
        _shade_samples(face_ids, *geometry, *self._mipmaps, _TO_LINEAR, _TO_SRGB, total, jobs=camera.height)
        return total


def _build_mipmaps(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sRGB texels of all levels as uint8 [N, 3], and each level's first texel, width and height [L, 3]."""
    levels, linear = [image], cv2.LUT(image, _TO_LINEAR)
    while max(linear.shape[:2]) > 1:
        height, width = linear.shape[:2]
        linear = cv2.resize(linear, (max(1, width // 2), max(1, height // 2)), interpolation=cv2.INTER_AREA)
        levels.append(np.rint(255 * _TO_SRGB[(linear * _LINEAR_LEVELS + 0.5).astype(np.uint16)]).astype(np.uint8))
    sizes = np.array([level.shape[1::-1] for level in levels])
    firsts = sizes.prod(1).cumsum() - sizes.prod(1)
    return np.concatenate([level.reshape(-1, 3) for level in levels]), np.column_stack([firsts, sizes])


@inline
def _bilinear(texels: Memory, levels: Memory, to_linear: Memory, level: int, u: float, v: float) -> Vector:
    first, width, height = row(levels, level)
    x, y = min(max(u * width - 0.5, 0.0), width - 1), min(max(v * height - 0.5, 0.0), height - 1)
    left, top, color = int(x), int(y), (0.0, 0.0, 0.0)
    for below in range(2):
        for right in range(2):
            red, green, blue = row(texels, first + min(top + below, height - 1) * width + min(left + right, width - 1))
            weight = abs(left + 1 - right - x) * abs(top + 1 - below - y)
            color = plus(color, scaled((to_linear[red], to_linear[green], to_linear[blue]), weight))
    return color


@inline
def _trilinear(
    texels: Memory, levels: Memory, to_linear: Memory, for_u: Vector, for_v: Vector, for_one: Vector, pixel: Vector
) -> Vector:
    """The planes `for_u`, `for_v` and `for_one` give u, v and 1, each divided by the depth, at a `pixel` (x, y, 1)."""
    depth = 1 / dot(for_one, pixel)
    u, v = dot(for_u, pixel) * depth, dot(for_v, pixel) * depth
    if not abs(u) + abs(v) < np.inf:  # The face is seen edge on.
        return 0.0, 0.0, 0.0
    du = scaled(mix(for_u, 1.0, for_one, -u), depth * levels[0, 1])
    dv = scaled(mix(for_v, 1.0, for_one, -v), depth * levels[0, 2])
    lod = min(0.5 * np.log2(max(du[0] ** 2 + dv[0] ** 2, du[1] ** 2 + dv[1] ** 2, 1.0)), len(levels) - 1)
    finer = int(lod)
    color = _bilinear(texels, levels, to_linear, finer, u, v)
    if lod > finer:
        color = mix(color, finer + 1 - lod, _bilinear(texels, levels, to_linear, finer + 1, u, v), lod - finer)
    return color


@Kernel
def _shade_samples(
    jobs: Jobs,
    face_ids: Memory,
    projected: Memory,
    faces: Memory,
    uvs: Memory,
    uv_faces: Memory,
    texels: Memory,
    levels: Memory,
    to_linear: Memory,
    to_srgb: Memory,
    total: Memory,
) -> None:
    for y in jobs:
        for x in range(face_ids.shape[1]):
            shaded, color = -1, (0.0, 0.0, 0.0)
            for face in face_ids[y, x]:
                if face < 0:
                    continue
                if face != shaded:
                    a, b = row(projected, faces[face, 0]), row(projected, faces[face, 1])
                    c = row(projected, faces[face, 2])
                    for_a, for_b, for_c = cross(b, c), cross(c, a), cross(a, b)
                    i, j, k = row(uv_faces, face)
                    for_u = plus(mix(for_a, uvs[i, 0], for_b, uvs[j, 0]), scaled(for_c, uvs[k, 0]))
                    for_v = plus(mix(for_a, uvs[i, 1], for_b, uvs[j, 1]), scaled(for_c, uvs[k, 1]))
                    for_one, center = plus(plus(for_a, for_b), for_c), (x + 0.5, y + 0.5, 1.0)
                    shaded, color = face, _trilinear(texels, levels, to_linear, for_u, for_v, for_one, center)
                for channel in range(3):
                    total[y, x, channel] += to_srgb[int(color[channel] * _LINEAR_LEVELS + 0.5)]
