"""This module finds the connected components of a mesh that are artifacts: floaters, doubtful parts and cavities.

Vertices are [V, 3], and faces are int [F, 3].
"""

from collections.abc import Callable

import numpy as np

from nvs.formats.meshes.mesh import face_area_vectors
from nvs.meshing.cleanup.topology import find_components, touching

_MAJOR_SHARE, _LARGE_SHARE = 0.2, 0.01  # of the largest component's faces
_LARGE_FACES = 5000  # A component with more is an object in its own right, however large the rest are.
_MIN_FACES = 200  # as many as a sphere of five voxels across has
_MAX_BOUNDARY_RATIO = 2.0  # boundary vertices over the square root of the faces; a flat patch has three or more
_MIN_SUPPORT = 0.5  # relative to the major components
_AMPLE_SUPPORT = 3.0  # This is enough for a large one, however many views the major ones have.
_MAX_GAP_SHARE, _MAX_GAP_BOUNDARY = 0.002, 24  # of the vertices, and how many of a gap's may be on a border
_NUM_SAMPLES = 20_000


def in_floaters(vertices: np.ndarray, faces: np.ndarray, support: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Mark the vertices of floaters, as bool [V]. `support` adds up the depth maps' votes for points [N, 3].

    A lesser component must have about half the support that is typical of the surface, and if it is small, be nearly
    closed too. Reflections and moving water give sheets that only a pair of views agrees on.
    """
    count, labels = find_components(faces, len(vertices))
    sizes = np.bincount(labels[faces[:, 0]], minlength=count)
    major = sizes > _MAJOR_SHARE * sizes.max(initial=0)
    large = sizes > min(_LARGE_SHARE * sizes.max(initial=0), _LARGE_FACES)
    boundaries = np.bincount(labels, _on_boundary(faces, len(vertices)), count)
    closed = (sizes >= _MIN_FACES) & (boundaries <= _MAX_BOUNDARY_RATIO * np.sqrt(sizes))
    doubtful = (~major & (large | closed))[labels]
    if not doubtful.any():
        return ~major[labels]
    typical = np.median(support(vertices[major[labels]][:: len(vertices) // _NUM_SAMPLES + 1]))
    needed = np.where(large, min(_MIN_SUPPORT * typical, _AMPLE_SUPPORT), _MIN_SUPPORT * typical)
    excess = np.bincount(labels[doubtful], support(vertices[doubtful]) - needed[labels[doubtful]], count)
    return ~(major | (excess > 0))[labels]


def with_small_gaps(faces: np.ndarray, trusted: np.ndarray) -> np.ndarray:
    """Add to the `trusted` vertices (bool [V]) the small patches of others that they surround, which would be holes."""
    count, labels = find_components(faces[touching(~trusted, faces)], len(trusted))
    exposed = np.bincount(labels, ~trusted & _on_boundary(faces, len(trusted)), count) > _MAX_GAP_BOUNDARY
    held = np.bincount(labels, trusted, count) > 0
    return trusted | (held & ~exposed & (np.bincount(labels, minlength=count) < _MAX_GAP_SHARE * len(trusted)))[labels]


def in_cavities(vertices: np.ndarray, faces: np.ndarray, cameras: np.ndarray) -> np.ndarray:
    """Mark, as bool [V], the closed components that face inwards, except rooms about one of the `cameras` [N, 3]."""
    count, labels = find_components(faces, len(vertices))
    closed = np.bincount(labels, _on_boundary(faces, len(vertices)), count) == 0
    faces = faces.compress(closed[labels][faces[:, 0]], axis=0)
    volumes = np.einsum("fk,fk->f", vertices[faces[:, 0]], face_area_vectors(vertices, faces))
    inward = np.bincount(labels[faces[:, 0]], volumes, count) < 0
    low, high = np.full((count, 3), np.inf), np.full((count, 3), -np.inf)
    suspects = inward[labels]
    np.minimum.at(low, labels[suspects], vertices[suspects])
    np.maximum.at(high, labels[suspects], vertices[suspects])
    rooms = ((low < cameras[:, None]) & (cameras[:, None] < high)).all(2).any(0)
    return (inward & ~rooms)[labels]


def _on_boundary(faces: np.ndarray, vertex_count: int) -> np.ndarray:
    """Return bool [V]. Around an interior vertex, each neighbor comes once before it in a face and once after."""
    turns = np.zeros(vertex_count, faces.dtype)
    for corner in range(3):
        np.add.at(turns, faces[:, corner], faces[:, corner - 1] - faces[:, corner - 2])
    return turns != 0
