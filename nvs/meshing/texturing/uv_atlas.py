"""This module packs a mesh's charts into a UV atlas, and finds the point of the surface that each texel covers."""

from dataclasses import dataclass

import numpy as np

from nvs.errors import NvsError
from nvs.formats.meshes.mesh import face_area_vectors
from nvs.kernels.cpu.runtime.jit import Jobs, Kernel, inline
from nvs.kernels.cpu.runtime.memory import Memory
from nvs.kernels.cpu.runtime.vec3 import mix, plus, put, row, scaled
from nvs.meshing.options import MIN_TEXTURE_SIZE
from nvs.meshing.texturing.charts import chart_bounds, segment_charts

_MAX_DEFAULT_SIZE = 4096
_PADDING = 1.5  # texels round each chart; bilinear filtering reaches the square root of two
_MIN_TEXEL_RATIO = 0.6  # Texels finer than this share of the size requested would cost time and show nothing more.
_TYPICAL_UTILIZATION = 0.4  # the surface's area over that of the atlas
_JOB_SIZE = 1 << 14  # texels


@dataclass(frozen=True, eq=False)
class UvAtlas:
    size: int  # in texels
    texel_size: float  # in the mesh's units
    uvs: np.ndarray  # [T, 2] in texels, right and down from the corner
    faces: np.ndarray  # int32 [F, 3] into `uvs`


def unwrap(vertices: np.ndarray, faces: np.ndarray, texel_size: float, size: int | None) -> UvAtlas:
    """Without a `size`, the atlas gets the power of two that gives about that `texel_size`, up to a limit."""
    area = np.linalg.norm(face_area_vectors(vertices, faces), axis=1).sum()
    finest = 0.0 if size else _MIN_TEXEL_RATIO * texel_size
    size = size or int(
        np.clip(
            2 ** np.ceil(np.log2((area / _TYPICAL_UTILIZATION) ** 0.5 / texel_size)),
            MIN_TEXTURE_SIZE,
            _MAX_DEFAULT_SIZE,
        )
    )
    unit = max(finest, (area / _TYPICAL_UTILIZATION) ** 0.5 / size)
    uv_faces, uvs, charts = segment_charts((vertices - vertices.mean(0)) / unit, faces)
    low, high = chart_bounds(uvs, charts)
    for scale in min(1.4, unit / max(finest, 1e-300)) * 0.97 ** np.arange(100):
        if (corners := _shelf_pack(np.ceil((high - low) * scale + 2 * _PADDING).astype(int), size)) is not None:
            return UvAtlas(size, unit / scale, (uvs - low[charts]) * scale + corners[charts] + _PADDING, uv_faces)
    raise NvsError(f"This mesh has too many parts for a texture of {size}. Raise --texture-size, or lower --faces.")


def _shelf_pack(sizes: np.ndarray, size: int) -> np.ndarray | None:
    """Pack rectangles [C, 2] in rows from the tallest down. Return their corners [C, 2], or None if they overflow."""
    if sizes.max() > size or sizes.prod(1).sum() > size**2:
        return None
    order = np.argsort(-sizes[:, 1], kind="stable")
    lefts = np.append(0, sizes[order, 0].cumsum())
    corners, first, top = np.empty_like(sizes), 0, 0
    while first < len(order):
        end = np.searchsorted(lefts, lefts[first] + size, "right") - 1
        corners[order[first:end], 0], corners[order[first:end], 1] = lefts[first:end] - lefts[first], top
        first, top = end, top + sizes[order[first], 1]
    return corners if top <= size else None


def texel_points(atlas: UvAtlas, vertices: np.ndarray, faces: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the flat indices [N] of the texels that filtering can reach, their faces [N], and their points [N, 3]."""
    face_ids, distances = np.full(atlas.size**2, -1, np.int32), np.full(atlas.size**2, 2, np.float32)
    _assign_texels(atlas.uvs, atlas.faces, atlas.size, face_ids, distances, jobs=1)
    texels = np.flatnonzero(face_ids >= 0).astype(np.int32)
    face_ids, points = face_ids[texels], np.empty((len(texels), 3), np.float32)
    _interpolate_points(
        atlas.uvs, atlas.faces, atlas.size, vertices, faces, texels, face_ids, points, jobs=-(-len(texels) // _JOB_SIZE)
    )
    return texels, face_ids, points


@inline
def _corners(uvs: Memory, face: Memory) -> tuple[complex, complex, complex]:
    a, b, c = uvs[face[0]], uvs[face[1]], uvs[face[2]]
    return complex(a[0], a[1]), complex(b[0], b[1]), complex(c[0], c[1])


@inline
def _closest_on_edge(start: complex, end: complex) -> tuple[float, float]:
    """Return the squared distance from the origin to an edge, and where from 0 to 1 along it the closest point is."""
    edge = end - start
    t = min(max(-(start * edge.conjugate()).real / (edge.real**2 + edge.imag**2 + 1e-30), 0.0), 1.0)
    return (start.real + t * edge.real) ** 2 + (start.imag + t * edge.imag) ** 2, t


@inline
def _closest_on_face(corners: tuple[complex, complex, complex], x: int, y: int) -> tuple[float, float, float]:
    """Return the squared distance from a texel to a face, and the barycentric weights of corners 1 and 2 there."""
    center = complex(x + 0.5, y + 0.5)
    a, b, c = corners[0] - center, corners[1] - center, corners[2] - center
    for_a, for_b, for_c = (b.conjugate() * c).imag, (c.conjugate() * a).imag, (a.conjugate() * b).imag
    if min(for_a, for_b, for_c) > 0:
        return 0.0, for_b / (for_a + for_b + for_c), for_c / (for_a + for_b + for_c)
    (ab, to_b), (bc, to_c), (ca, to_a) = _closest_on_edge(a, b), _closest_on_edge(b, c), _closest_on_edge(c, a)
    if ab <= min(bc, ca):
        return ab, to_b, 0.0
    return (bc, 1 - to_c, to_c) if bc <= ca else (ca, 0.0, 1 - to_a)


@Kernel
def _assign_texels(jobs: Jobs, uvs: Memory, faces: Memory, size: int, face_ids: Memory, distances: Memory) -> None:
    """Assign each texel to the nearest face whose squared distance is less than its entry in `distances`."""
    for _ in jobs:
        for face in range(len(faces)):
            a, b, c = corners = _corners(uvs, faces[face])
            for y in range(int(min(a.imag, b.imag, c.imag) - 0.5), int(max(a.imag, b.imag, c.imag) + 1.5)):
                for x in range(int(min(a.real, b.real, c.real) - 0.5), int(max(a.real, b.real, c.real) + 1.5)):
                    texel = y * size + x
                    distance = _closest_on_face(corners, x, y)[0] if distances[texel] > 0 else 0.0
                    if distance < distances[texel]:
                        face_ids[texel], distances[texel] = face, distance


@Kernel
def _interpolate_points(
    jobs: Jobs,
    uvs: Memory,
    uv_faces: Memory,
    size: int,
    vertices: Memory,
    faces: Memory,
    texels: Memory,
    face_ids: Memory,
    points: Memory,
) -> None:
    for job in jobs:
        for index in range(job * _JOB_SIZE, min(job * _JOB_SIZE + _JOB_SIZE, len(texels))):
            face, texel = face_ids[index], texels[index]
            _, second, third = _closest_on_face(_corners(uvs, uv_faces[face]), texel % size, texel // size)
            a, b, c = row(vertices, faces[face, 0]), row(vertices, faces[face, 1]), row(vertices, faces[face, 2])
            put(points, index, plus(scaled(a, 1 - second - third), mix(b, second, c, third)))
