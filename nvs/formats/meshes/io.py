"""The files that hold a mesh, or its vertices alone."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nvs.formats.files import atomic_write
from nvs.formats.meshes.gltf import write_glb
from nvs.formats.meshes.mesh import Z_UP_TO_Y_UP, Mesh, vertex_normals
from nvs.formats.meshes.obj import companions, write_obj


def write_mesh_ply(path: Path, mesh: Mesh, *, as_points: bool = False) -> None:
    """The mesh has vertex colours. `as_points` writes the vertices' normals in the place of the faces."""
    name, kind = ("float", "<f4") if mesh.fits_float32 else ("double", "<f8")
    normals = vertex_normals(mesh.vertices, mesh.faces) if as_points else np.empty((len(mesh.vertices), 0))
    vertices = np.empty(
        len(normals), [("position", kind, 3), ("normal", "<f4", normals.shape[1:]), ("colour", "u1", 3)]
    )
    vertices["position"], vertices["normal"], vertices["colour"] = mesh.vertices, normals, mesh.colors
    faces = np.empty(0 if as_points else len(mesh.faces), [("count", "u1"), ("corners", "<i4", 3)])
    faces["count"], faces["corners"] = 3, mesh.faces[: len(faces)]
    header = [
        "ply",
        "format binary_little_endian 1.0",
        *(f"comment {name} {json.dumps(value)}" for name, value in mesh.metadata.items()),
        f"element vertex {len(vertices)}",
        *(f"property {name} {axis}" for axis in "xyz"),
        *(f"property float n{axis}" for axis in "xyz" if as_points),
        *(f"property uchar {channel}" for channel in ("red", "green", "blue")),
        *([] if as_points else [f"element face {len(faces)}", "property list uchar int vertex_indices"]),
        "end_header\n",
    ]
    with atomic_write(path) as temporary, temporary.open("wb") as file:
        file.writelines(["\n".join(header).encode(), vertices.tobytes(), faces.tobytes()])


@dataclass(frozen=True)
class MeshFormat:
    write: Callable[[Path, Mesh], None]  # with the coordinates as they are
    upright: np.ndarray  # [4, 4] from Z up to the axes customary for the format
    holds_texture: bool
    companions: Callable[[Path], tuple[Path, ...]] = lambda _: ()  # the other files that a texture needs


MESH_FORMATS = {
    ".glb": MeshFormat(write_glb, Z_UP_TO_Y_UP, True),
    ".obj": MeshFormat(write_obj, Z_UP_TO_Y_UP, True, companions),
    ".ply": MeshFormat(write_mesh_ply, np.eye(4), False),
}
