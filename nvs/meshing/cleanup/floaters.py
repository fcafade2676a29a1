"""Which connected pieces of a surface are not real things. Vertices are [V, 3], faces int [F, 3]."""

from collections.abc import Callable

import numpy as np

from nvs.meshing.cleanup.topology import find_pieces

_LARGE_SHARE = 0.01  # of the largest piece's faces
_LARGE = 5000  # faces: a piece with more is a thing in its own right, however large the rest
_SMALLEST = 200  # faces: a ball of five voxels across
_LONGEST_RIM = 2.0  # vertices, over the root of the faces; a flat scrap has three or more
_LEAST_SUPPORT = 0.5  # of what the large pieces have
_SAMPLES = 20_000


def in_real_pieces(vertices: np.ndarray, faces: np.ndarray, support: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """bool [V]: false for floating fragments. `support` says how many views show a surface at points [N, 3].

    A small piece is real if it is a body and not a scrap, and the views vouch for it as they do for the large ones.
    """
    count, pieces = find_pieces(faces, len(vertices))
    sizes = np.bincount(pieces[faces[:, 0]], minlength=count)
    large = sizes > min(_LARGE_SHARE * sizes.max(initial=0), _LARGE)
    rims = np.bincount(pieces, _on_rim(faces, len(vertices)), count)
    doubtful = (~large & (sizes >= _SMALLEST) & (rims <= _LONGEST_RIM * np.sqrt(sizes)))[pieces]
    if not doubtful.any():
        return large[pieces]
    usual = support(vertices[large[pieces]][:: len(vertices) // _SAMPLES + 1]).mean()
    excess = np.bincount(pieces[doubtful], support(vertices[doubtful]) - _LEAST_SUPPORT * usual, count)
    return (large | (excess > 0))[pieces]


def in_cavities(vertices: np.ndarray, faces: np.ndarray, eyes: np.ndarray) -> np.ndarray:
    """bool [V]: on a closed piece that faces inwards, unless it is a room about one of the `eyes` [N, 3]."""
    count, pieces = find_pieces(faces, len(vertices))
    a, b, c = (vertices[corner] for corner in faces.T)
    inward = np.bincount(pieces[faces[:, 0]], (a * np.cross(b - a, c - a)).sum(1), count) < 0
    inward[pieces[_on_rim(faces, len(vertices))]] = False
    low, high = np.full((count, 3), np.inf), np.full((count, 3), -np.inf)
    suspects = inward[pieces]
    np.minimum.at(low, pieces[suspects], vertices[suspects])
    np.maximum.at(high, pieces[suspects], vertices[suspects])
    rooms = ((low < eyes[:, None]) & (eyes[:, None] < high)).all(2).any(0)
    return (inward & ~rooms)[pieces]


def _on_rim(faces: np.ndarray, vertex_count: int) -> np.ndarray:
    """bool [V]. Around any other vertex, each neighbour comes once before it in a face and once after."""
    turns = np.roll(faces, 1, axis=1) - np.roll(faces, -1, axis=1)
    return np.bincount(faces.ravel(), turns.ravel(), vertex_count) != 0
