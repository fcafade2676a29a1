"""This module tidies the open borders of a dense manifold mesh: it fills holes, trims the fringe and smooths the rest.

Lengths are in voxels, and so an edge is about one long. Half-edges and twins are as topology.py defines them.
"""

import numpy as np

from nvs.formats.meshes.mesh import face_area_vectors, normalized, vertex_normals
from nvs.kernels.cpu.runtime.jit import Jobs, Kernel
from nvs.kernels.cpu.runtime.memory import Memory
from nvs.kernels.cpu.runtime.vec3 import cross, dot, minus, row
from nvs.meshing.cleanup.adjacency import neighbor_means
from nvs.meshing.cleanup.topology import BOUNDARY, Triangles, find_twins, keep_vertices, make_manifold, touching

_MAX_HOLE_EDGES = 300
_MAX_HOLE_SHARE = 0.002  # of the mesh's faces, which the hole would take
_MIN_HOLE_COSINE = 0.2  # between the normals of a patch and of the faces around it, on average
_FRINGE_RINGS = 3  # Strips of surface that are less than twice this many edges wide are trimmed.
_SMOOTHING_STEPS = 12


def tidy_borders(vertices: np.ndarray, faces: np.ndarray, twins: np.ndarray) -> Triangles:
    """Holes are filled first, so that trimming does not widen them, and again once ragged ones have a short rim."""
    if not (twins == BOUNDARY).any():
        return vertices, faces
    vertices, faces = _trim_fringe(vertices, *_fill_holes(vertices, faces, twins))
    twins = find_twins(faces)
    vertices = _smooth_borders(vertices, faces, _border_edges(faces, twins))
    return vertices, _fill_holes(vertices, faces, twins)[0]


def _border_edges(faces: np.ndarray, twins: np.ndarray) -> np.ndarray:
    """Return the first and last vertex [B, 2] of each half-edge without a twin."""
    face, corner = np.divmod(np.flatnonzero(twins == BOUNDARY), 3)
    return np.column_stack([faces[face, corner], faces[face, (corner + 1) % 3]])


def _loops(border: np.ndarray) -> list[list[int]]:
    """Sort the rows of `border` into closed loops."""
    order = np.argsort(border[:, 0])
    following = dict(enumerate(order[np.searchsorted(border[order, 0], border[:, 1])].tolist()))
    loops = []
    while following:
        first, edge = following.popitem()
        loops.append([first])
        while edge != first:
            loops[-1].append(edge)
            edge = following.pop(edge)
    return loops


def _fill_holes(vertices: np.ndarray, faces: np.ndarray, twins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the faces with a patch for each small hole, and the border edges [B, 2] that are left.

    A loop is a hole if its patch would face the same way as the surface around it. That leaves open the outline of a
    small sheet, and the end of a tube that the crop box has cut.
    """
    border, border_faces = _border_edges(faces, twins), np.flatnonzero(twins == BOUNDARY) // 3
    joined = neighbor_means(faces[touching(_near(border, faces, len(vertices), 0), faces)], len(vertices))
    around, patches, filled = face_area_vectors(vertices, faces[border_faces]), [], np.zeros(len(border), bool)
    for loop in (each for each in _loops(border) if len(each) <= _MAX_HOLE_EDGES):
        corners = border[loop[::-1], 0]
        points = vertices[corners] - vertices[corners[0]]
        spanned, sizes = np.cross(points, np.roll(points, -1, axis=0)).sum(0) / 2, np.linalg.norm(around[loop], axis=1)
        area = np.linalg.norm(spanned)
        agrees = spanned @ around[loop].sum(0) > _MIN_HOLE_COSINE * area * sizes.sum()
        if agrees and area < _MAX_HOLE_SHARE * len(faces) * sizes.mean():
            patch = _triangulate(points, spanned / area, joined[corners][:, corners].toarray() > 0)
            if patch is not None:
                patches.append(corners[patch])
                filled[loop] = True
    return np.concatenate([faces, *patches]), border[~filled]


def _triangulate(points: np.ndarray, normal: np.ndarray, joined: np.ndarray) -> np.ndarray | None:
    """Return the triangles [n - 2, 3] of least area that span a loop [n, 3] (Barequet and Sharir 1995).

    No diagonal runs between points that the mesh has `joined` [n, n] already. If that leaves no way, return None.
    """
    costs, apexes = np.zeros(joined.shape), np.zeros(joined.shape, np.int32)
    _least_areas(points, tuple(normal), joined, costs, apexes, jobs=1)
    if not np.isfinite(costs[0, -1]):
        return None
    triangles, spans = [], [(0, len(points) - 1)]
    while spans:
        first, last = spans.pop()
        if last - first > 1:
            triangles.append((first, apex := apexes[first, last], last))
            spans += [(first, apex), (apex, last)]
    return np.array(triangles)


@Kernel
def _least_areas(jobs: Jobs, points: Memory, normal: Memory, joined: Memory, costs: Memory, apexes: Memory) -> None:
    """By dynamic programming, find the cost of spanning each run of points, and the apex over its closing edge.

    On a plane all ways have the same area, so long edges, slivers and faces that turn from the `normal` cost extra.
    """
    count = len(points)
    for _ in jobs:
        for length in range(2, count):
            for first in range(count - length):
                last = first + length
                costs[first, last] = np.inf
                if joined[first, last] and length < count - 1:
                    continue
                edge = minus(row(points, last), row(points, first))
                for apex in range(first + 1, last):
                    area = cross(minus(row(points, apex), row(points, first)), edge)
                    size = np.sqrt(dot(area, area))
                    own = 2 * size - dot(area, normal) + 0.05 * dot(edge, edge) * (1 + 1 / (size + 1e-6))
                    cost = costs[first, apex] + costs[apex, last] + own
                    if cost < costs[first, last]:
                        costs[first, last], apexes[first, last] = cost, apex


def _grow(marked: np.ndarray, faces: np.ndarray, rings: int) -> np.ndarray:
    """Dilate a set of vertices, bool [V], by that many rings of neighbors."""
    marked = marked.copy()
    for _ in range(rings):
        marked[faces[touching(marked, faces)]] = True
    return marked


def _near(border: np.ndarray, faces: np.ndarray, vertex_count: int, rings: int) -> np.ndarray:
    """Mark the vertices within that many rings of the `border` edges, as bool [V]."""
    marked = np.zeros(vertex_count, bool)
    marked[border] = True
    return _grow(marked, faces, rings)


def _trim_fringe(vertices: np.ndarray, faces: np.ndarray, border: np.ndarray) -> Triangles:
    """This is a morphological opening: it erodes the mesh from its `border`, and grows what is left back."""
    core = ~_near(border, faces, len(vertices), _FRINGE_RINGS - 1)
    if not core.any():
        return vertices, faces
    return make_manifold(*keep_vertices(vertices, faces, _grow(core, faces, _FRINGE_RINGS)), max_hole_edges=0)


def _smooth_borders(vertices: np.ndarray, faces: np.ndarray, border: np.ndarray) -> np.ndarray:
    """Smooth each border as a curve. The vertices next to it give way, so that their faces do not fold over."""
    band = _near(border, faces, len(vertices), _FRINGE_RINGS)
    means = neighbor_means(faces[touching(band, faces)], len(vertices))[band]
    previous = np.empty(len(vertices), np.int32)
    previous[border[:, 1]] = border[:, 0]
    here, after = border.T
    normals = normalized(means @ vertex_normals(vertices, faces[touching(band, faces)]))
    vertices, inner, before = vertices.copy(), np.flatnonzero(band), vertices[band]
    for _ in range(_SMOOTHING_STEPS):
        curve = (vertices[previous[here]] + vertices[here] + vertices[after]) / 3
        vertices[inner] = means @ vertices
        vertices[here] = curve
    # They only slide along the surface, or a rounded edge would shrink.
    vertices[inner] -= normals * ((vertices[inner] - before) * normals).sum(1, keepdims=True)
    return vertices
