"""A UV atlas: the mesh's charts packed into a square, and the point of the surface that each texel stands for."""

from dataclasses import dataclass

import numpy as np

from nvs.errors import NvsError
from nvs.formats.meshes.mesh import face_area_vectors
from nvs.kernels.cpu.runtime.jit import Jobs, Kernel, inline
from nvs.kernels.cpu.runtime.memory import Memory
from nvs.kernels.cpu.runtime.vec3 import mix, plus, put, row, scaled
from nvs.meshing.texturing.charts import chart_bounds, cut_into_charts

MIN_TEXTURE_SIZE, USUAL_MOST_SIDE, MAX_TEXTURE_SIZE = 256, 4096, 8192

_PADDING = 1.5  # texels round each chart: bilinear filtering reaches the root of two
_FINEST = 0.6  # of the texel that was asked for; finer ones would fill the square, but cost time and show nothing more
_USUAL_USE = 0.4  # of the square, by the surface's own area
_JOB = 1 << 14  # texels


@dataclass(frozen=True, eq=False)
class UvAtlas:
    side: int  # texels
    texel: float  # in the mesh's units
    places: np.ndarray  # [T, 2] in texels, right and down from the corner
    faces: np.ndarray  # int32 [F, 3] into `places`


def unwrap(vertices: np.ndarray, faces: np.ndarray, texel: float, side: int | None) -> UvAtlas:
    """Without a `side`, it is the power of two that gives about that `texel`, up to USUAL_MOST_SIDE."""
    area = np.linalg.norm(face_area_vectors(vertices, faces), axis=1).sum()
    finest = 0.0 if side else _FINEST * texel
    side = side or int(
        np.clip(2 ** np.ceil(np.log2((area / _USUAL_USE) ** 0.5 / texel)), MIN_TEXTURE_SIZE, USUAL_MOST_SIDE)
    )
    unit = max(finest, (area / _USUAL_USE) ** 0.5 / side)
    flat_faces, places, charts = cut_into_charts((vertices - vertices.mean(0)) / unit, faces)
    low, high = chart_bounds(places, charts)
    for scale in min(1.4, unit / max(finest, 1e-300)) * 0.97 ** np.arange(100):
        if (corners := _shelved(np.ceil((high - low) * scale + 2 * _PADDING).astype(int), side)) is not None:
            return UvAtlas(side, unit / scale, (places - low[charts]) * scale + corners[charts] + _PADDING, flat_faces)
    raise NvsError(f"This mesh has too many parts for a texture of {side}. Raise --texture-size, or lower --faces.")


def _shelved(sizes: np.ndarray, side: int) -> np.ndarray | None:
    """The corners [C, 2] of rectangles [C, 2], in rows from the tallest down. None if they do not fit."""
    if sizes.max() > side or sizes.prod(1).sum() > side**2:
        return None
    order = np.argsort(-sizes[:, 1], kind="stable")
    lefts = np.append(0, sizes[order, 0].cumsum())
    corners, first, top = np.empty_like(sizes), 0, 0
    while first < len(order):
        end = np.searchsorted(lefts, lefts[first] + side, "right") - 1
        corners[order[first:end], 0], corners[order[first:end], 1] = lefts[first:end] - lefts[first], top
        first, top = end, top + sizes[order[first], 1]
    return corners if top <= side else None


def texel_points(atlas: UvAtlas, vertices: np.ndarray, faces: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The texels [N] that filtering can reach, as flat indices; their faces [N]; and their points, float32 [N, 3]."""
    owners, gaps = np.full(atlas.side**2, -1, np.int32), np.full(atlas.side**2, 2, np.float32)
    _own_texels(atlas.places, atlas.faces, atlas.side, owners, gaps, jobs=1)
    texels = np.flatnonzero(owners >= 0).astype(np.int32)
    owners, points = owners[texels], np.empty((len(texels), 3), np.float32)
    _place(atlas.places, atlas.faces, atlas.side, vertices, faces, texels, owners, points, jobs=-(-len(texels) // _JOB))
    return texels, owners, points


@inline
def _corners(places: Memory, face: Memory) -> tuple[complex, complex, complex]:
    a, b, c = places[face[0]], places[face[1]], places[face[2]]
    return complex(a[0], a[1]), complex(b[0], b[1]), complex(c[0], c[1])


@inline
def _along(start: complex, end: complex) -> tuple[float, float]:
    """Of the point on a side that is nearest to the origin: its squared distance, and its share of the way."""
    way = end - start
    share = min(max(-(start * way.conjugate()).real / (way.real**2 + way.imag**2 + 1e-30), 0.0), 1.0)
    return (start.real + share * way.real) ** 2 + (start.imag + share * way.imag) ** 2, share


@inline
def _nearest(corners: tuple[complex, complex, complex], x: int, y: int) -> tuple[float, float, float]:
    """Of the point of a face that is nearest to a texel: its squared distance, and the weights of corners 1 and 2."""
    centre = complex(x + 0.5, y + 0.5)
    a, b, c = corners[0] - centre, corners[1] - centre, corners[2] - centre
    for_a, for_b, for_c = (b.conjugate() * c).imag, (c.conjugate() * a).imag, (a.conjugate() * b).imag
    if min(for_a, for_b, for_c) > 0:
        return 0.0, for_b / (for_a + for_b + for_c), for_c / (for_a + for_b + for_c)
    (ab, to_b), (bc, to_c), (ca, to_a) = _along(a, b), _along(b, c), _along(c, a)
    if ab <= min(bc, ca):
        return ab, to_b, 0.0
    return (bc, 1 - to_c, to_c) if bc <= ca else (ca, 0.0, 1 - to_a)


@Kernel
def _own_texels(jobs: Jobs, places: Memory, faces: Memory, side: int, owners: Memory, gaps: Memory) -> None:
    """Each texel goes to the nearest face whose squared distance is less than its `gaps`."""
    for _ in jobs:
        for face in range(len(faces)):
            a, b, c = corners = _corners(places, faces[face])
            for y in range(int(min(a.imag, b.imag, c.imag) - 0.5), int(max(a.imag, b.imag, c.imag) + 1.5)):
                for x in range(int(min(a.real, b.real, c.real) - 0.5), int(max(a.real, b.real, c.real) + 1.5)):
                    texel = y * side + x
                    gap = _nearest(corners, x, y)[0] if gaps[texel] > 0 else 0.0
                    if gap < gaps[texel]:
                        owners[texel], gaps[texel] = face, gap


@Kernel
def _place(
    jobs: Jobs,
    places: Memory,
    flat_faces: Memory,
    side: int,
    vertices: Memory,
    faces: Memory,
    texels: Memory,
    owners: Memory,
    points: Memory,
) -> None:
    for job in jobs:
        for index in range(job * _JOB, min(job * _JOB + _JOB, len(texels))):
            face, texel = owners[index], texels[index]
            _, second, third = _nearest(_corners(places, flat_faces[face]), texel % side, texel // side)
            a, b, c = row(vertices, faces[face, 0]), row(vertices, faces[face, 1]), row(vertices, faces[face, 2])
            put(points, index, plus(scaled(a, 1 - second - third), mix(b, second, c, third)))
