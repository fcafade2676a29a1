"""Triangle meshes with vertex colours, and the files that hold them."""

import json
import struct
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from nvs.formats.files import replacing

Z_UP_TO_Y_UP = np.array([[1.0, 0, 0, 0], [0, 0, 1, 0], [0, -1, 0, 0], [0, 0, 0, 1]])


@dataclass(frozen=True, eq=False)
class Mesh:
    vertices: np.ndarray  # float64 [V, 3]
    faces: np.ndarray  # int [F, 3], anticlockwise from outside
    colours: np.ndarray  # uint8 sRGB [V, 3]
    facts: dict[str, Any] = field(default_factory=dict)  # JSON values, which its file is to state

    def transformed(self, matrix: np.ndarray) -> "Mesh":
        """Moved by a [4, 4] matrix that does not mirror."""
        return replace(self, vertices=self.vertices @ matrix[:3, :3].T + matrix[:3, 3])


def vertex_normals(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """[V, 3] unit vectors: the area-weighted mean over each vertex's faces, or Z where those cancel."""
    a, b, c = (vertices[corner] for corner in faces.T)
    areas = np.cross(b - a, c - a)
    sums = np.column_stack([np.bincount(faces.ravel(), axis.repeat(3), len(vertices)) for axis in areas.T])
    sums[~sums.any(axis=1), 2] = 1
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def write_mesh(path: Path, mesh: Mesh) -> None:
    """In the format that the suffix names, with the coordinates as they are."""
    with replacing(path) as temporary, temporary.open("wb") as file:
        MESH_FORMATS[path.suffix.lower()].write(file, mesh)


def _extent(mesh: Mesh) -> float:
    return float(np.ptp(mesh.vertices, axis=0).max())


def _fits_float32(mesh: Mesh) -> bool:
    """False for map coordinates, where the distance from the origin would use up the digits."""
    return bool(np.abs(mesh.vertices).max() < 16 * _extent(mesh))


def _write_ply(file: BinaryIO, mesh: Mesh) -> None:
    name, kind = ("float", "<f4") if _fits_float32(mesh) else ("double", "<f8")
    header = [
        "ply",
        "format binary_little_endian 1.0",
        *(f"comment {name} {json.dumps(value)}" for name, value in mesh.facts.items()),
        f"element vertex {len(mesh.vertices)}",
        *(f"property {name} {axis}" for axis in "xyz"),
        *(f"property uchar {channel}" for channel in ("red", "green", "blue")),
        f"element face {len(mesh.faces)}",
        "property list uchar int vertex_indices",
        "end_header\n",
    ]
    vertices = np.empty(len(mesh.vertices), [("position", kind, 3), ("colour", "u1", 3)])
    vertices["position"], vertices["colour"] = mesh.vertices, mesh.colours
    faces = np.empty(len(mesh.faces), [("count", "u1"), ("corners", "<i4", 3)])
    faces["count"], faces["corners"] = 3, mesh.faces
    file.writelines(["\n".join(header).encode(), vertices.tobytes(), faces.tobytes()])


def _write_obj(file: BinaryIO, mesh: Mesh) -> None:
    decimals = max(0, 7 - int(np.log10(_extent(mesh))))
    vertex_line = "v" + f" %.{decimals}f" * 3 + " %.4f" * 3
    file.writelines(f"# {name} {json.dumps(value)}\n".encode() for name, value in mesh.facts.items())
    np.savetxt(file, np.hstack([mesh.vertices, mesh.colours / 255]), vertex_line)
    np.savetxt(file, mesh.faces + 1, "f %d %d %d")


def _write_glb(file: BinaryIO, mesh: Mesh) -> None:
    offset = np.zeros(3) if _fits_float32(mesh) else mesh.vertices.mean(0)
    positions = (mesh.vertices - offset).astype("<f4")
    srgb = np.arange(256) / 255
    linear = np.where(srgb <= 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4)  # as glTF wants vertex colours
    arrays = [
        positions,
        vertex_normals(mesh.vertices, mesh.faces).astype("<f4"),
        linear.astype("<f4")[mesh.colours],
        mesh.faces.astype("<u4"),
    ]
    starts = np.cumsum([0, *(array.nbytes for array in arrays)]).tolist()
    float_type, uint_type, vertex_buffer, index_buffer = 5126, 5125, 34962, 34963
    per_vertex = {"componentType": float_type, "type": "VEC3", "count": len(positions)}
    primitive = {"attributes": {"POSITION": 0, "NORMAL": 1, "COLOR_0": 2}, "indices": 3, "material": 0}
    document: dict[str, Any] = {
        "asset": {"version": "2.0", "generator": "nvs", **({"extras": mesh.facts} if mesh.facts else {})},
        "scene": 0,
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0, "translation": offset.tolist()}],
        "meshes": [{"primitives": [primitive]}],
        # The colours hold the scene's light already. glTF's default material is a metal, which shows dark.
        "extensionsUsed": ["KHR_materials_unlit"],
        "materials": [
            {
                "pbrMetallicRoughness": {"baseColorFactor": [1.0] * 4, "metallicFactor": 0, "roughnessFactor": 1},
                "extensions": {"KHR_materials_unlit": {}},
            }
        ],
        "accessors": [
            {"bufferView": 0, **per_vertex, "min": positions.min(0).tolist(), "max": positions.max(0).tolist()},
            {"bufferView": 1, **per_vertex},
            {"bufferView": 2, **per_vertex},
            {"bufferView": 3, "componentType": uint_type, "type": "SCALAR", "count": mesh.faces.size},
        ],
        "bufferViews": [
            {"buffer": 0, "byteOffset": start, "byteLength": array.nbytes, "target": target}
            for start, array, target in zip(starts[:-1], arrays, [vertex_buffer] * 3 + [index_buffer], strict=True)
        ],
        "buffers": [{"byteLength": starts[-1]}],
    }
    text = json.dumps(document).encode()
    text += b" " * (-len(text) % 4)
    file.write(struct.pack("<4sIII4s", b"glTF", 2, 28 + len(text) + starts[-1], len(text), b"JSON") + text)
    file.write(struct.pack("<I4s", starts[-1], b"BIN\0"))
    file.writelines(array.tobytes() for array in arrays)


@dataclass(frozen=True)
class MeshFormat:
    write: Callable[[BinaryIO, Mesh], None]
    upright: np.ndarray  # [4, 4] from Z up to the axes customary for the format


MESH_FORMATS = {
    ".glb": MeshFormat(_write_glb, Z_UP_TO_Y_UP),
    ".obj": MeshFormat(_write_obj, Z_UP_TO_Y_UP),
    ".ply": MeshFormat(_write_ply, np.eye(4)),
}
