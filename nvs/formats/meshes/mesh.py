"""This module defines a triangle mesh, which has either vertex colours or a texture."""

import json
from dataclasses import dataclass, field, replace
from typing import IO, Any

import cv2
import numpy as np
from scipy.sparse import csc_array

Z_UP_TO_Y_UP = np.array([[1.0, 0, 0, 0], [0, 0, 1, 0], [0, -1, 0, 0], [0, 0, 0, 1]])

_CACHED_FACES = 4096  # The intermediate arrays of so many stay in the processor's cache.
_CHUNK_ROWS = 1 << 16  # this many lines are formatted at a time


@dataclass(frozen=True, eq=False)
class Texture:
    image: np.ndarray  # uint8 sRGB [H, W, 3]
    uvs: np.ndarray  # [T, 2] from 0 to 1, right and down from the image's corner; each belongs to one vertex
    faces: np.ndarray  # int [F, 3] into `uvs`, corner for corner with the mesh's
    normal_map: np.ndarray | None = None  # uint8 [h, w, 3] with the same `uvs`, in the frames of tangents.py

    def jpegs(self) -> list[bytes]:
        """Encode the image and any normal map, without chroma subsampling, which would blur all but brightness."""
        # Pillow's buffer for optimized tables is too small for a noisy image, so OpenCV does this.
        sampling = cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444
        options = [cv2.IMWRITE_JPEG_QUALITY, 90, cv2.IMWRITE_JPEG_OPTIMIZE, 1, *sampling]
        images = (self.image,) if self.normal_map is None else (self.image, self.normal_map)
        return [cv2.imencode(".jpg", cv2.cvtColor(image, cv2.COLOR_RGB2BGR), options)[1].tobytes() for image in images]


@dataclass(frozen=True, eq=False)
class Mesh:
    vertices: np.ndarray  # float64 [V, 3]
    faces: np.ndarray  # int [F, 3], anticlockwise from outside
    colors: np.ndarray | Texture  # the array is uint8 sRGB [V, 3]
    metadata: dict[str, Any] = field(default_factory=dict)  # JSON values that are written into the mesh's file

    def transformed(self, matrix: np.ndarray) -> "Mesh":
        """Apply a [4, 4] matrix that does not mirror."""
        return replace(self, vertices=self.vertices @ matrix[:3, :3].T + matrix[:3, 3])

    @property
    def comments(self) -> list[str]:
        return [f"{name} {json.dumps(value)}" for name, value in self.metadata.items()]

    @property
    def extent(self) -> float:
        return float(np.ptp(self.vertices, axis=0).max())

    @property
    def fits_float32(self) -> bool:
        """This is false for map coordinates, where the distance from the origin would use up the digits."""
        return bool(np.abs(self.vertices).max() < 16 * self.extent)


def face_area_vectors(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Return each face's unit normal times its area [F, 3]."""
    areas = np.empty((len(faces), 3), np.result_type(vertices, 0.5))
    for first in range(0, len(faces), _CACHED_FACES):
        a, b, c = vertices.take(faces[first : first + _CACHED_FACES].T, axis=0)
        areas[first : first + _CACHED_FACES] = np.cross(b - a, c - a) / 2
    return areas


def incidence(faces: np.ndarray, vertex_count: int, dtype: type) -> csc_array:
    """Return the matrix [V, F] that has a 1 for each corner of each face."""
    firsts = np.arange(0, faces.size + 1, 3, dtype=faces.dtype)
    return csc_array((np.ones(faces.size, dtype), faces.ravel(), firsts), shape=(vertex_count, len(faces)))


def vertex_normals(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Return unit vectors [V, 3]: the area-weighted mean over each vertex's faces, or Z where those cancel."""
    sums = incidence(faces, len(vertices), float) @ face_area_vectors(vertices, faces)
    sums[~sums.any(axis=1), 2] = 1
    return normalized(sums)


def normalized(vectors: np.ndarray) -> np.ndarray:
    """Scale `vectors` [..., 3] to unit length. Those that are zero, as at a degenerate face, stay so."""
    lengths = np.sqrt(np.einsum("...i,...i->...", vectors, vectors))
    return vectors / np.where(lengths > 0, lengths, 1)[..., None]


def write_rows(file: IO[bytes], line: str, rows: np.ndarray) -> None:
    """Write a line of text for each of the `rows` [N, K]. `line` is a %-format with K fields."""
    for first in range(0, len(rows), _CHUNK_ROWS):
        part = rows[first : first + _CHUNK_ROWS]
        file.write((f"{line}\n" * len(part) % tuple(part.ravel().tolist())).encode())
