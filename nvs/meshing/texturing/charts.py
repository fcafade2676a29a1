"""This module cuts a mesh into the charts of a UV atlas, and scales and turns each for packing."""

import numpy as np

from nvs.formats.meshes.mesh import face_area_vectors
from nvs.meshing.texturing.chart_growth import grow_charts

_ANGLES = np.linspace(0, np.pi / 2, 8, endpoint=False)


def segment_charts(
    vertices: np.ndarray, faces: np.ndarray, footprints: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the faces' UV indices [F, 3], the UVs [T, 2] and each UV's chart [T], for the faces' `footprints` [F].

    The UVs are in pixel footprints, and are sorted by chart. Each chart is rotated to fit a small rectangle that is no
    taller than it is wide.
    """
    pixel_areas = np.linalg.norm(face_area_vectors(vertices, faces), axis=1) / footprints**2
    face_charts, points = grow_charts(vertices, faces, footprints)
    first, second = (points[:, 1:] - points[:, :1]).T
    chart_areas = np.bincount(face_charts, np.abs((first.conj() * second).imag) / 2)
    scales = np.sqrt(np.bincount(face_charts, pixel_areas) / chart_areas.clip(1e-30))
    points = points.conj() * scales[face_charts, None]  # An image's rows run down, and the surface is not mirrored.

    keys = face_charts[:, None].astype(np.int64) * len(vertices) + faces
    keys, firsts, corners = np.unique(keys.ravel(), return_index=True, return_inverse=True)
    charts = keys // len(vertices)
    return corners.reshape(-1, 3).astype(np.int32), _align_charts(points.ravel()[firsts], charts), charts


def chart_bounds(uvs: np.ndarray, charts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the lowest and the highest corner [C, 2] of each chart."""
    firsts = np.flatnonzero(np.diff(charts, prepend=-1))
    return np.minimum.reduceat(uvs, firsts), np.maximum.reduceat(uvs, firsts)


def _align_charts(points: np.ndarray, charts: np.ndarray) -> np.ndarray:
    def rotate(angles: np.ndarray) -> np.ndarray:
        return (points * np.exp(1j * angles))[:, None].view(float)

    spans = np.array([np.subtract(*chart_bounds(rotate(angle), charts)[::-1]) for angle in _ANGLES])
    best = spans.prod(2).argmin(0)
    width, height = spans[best, np.arange(len(best))].T
    return rotate((_ANGLES[best] + (height > width) * np.pi / 2)[charts])
