"""The files that hold a mesh, or its vertices alone."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nvs.formats.files import replacing
from nvs.formats.gltf import write_glb
from nvs.formats.mesh import Z_UP_TO_Y_UP, Mesh, vertex_normals
from nvs.formats.wavefront import companions, write_obj


def write_ply(path: Path, mesh: Mesh, *, as_points: bool = False) -> None:
    """The mesh has vertex colours. `as_points` writes the vertices' normals in the place of the faces."""
    name, kind = ("float", "<f4") if mesh.fits_float32 else ("double", "<f8")
    normals = vertex_normals(mesh.vertices, mesh.faces) if as_points else np.empty((len(mesh.vertices), 0))
    vertices = np.empty(
        len(normals), [("position", kind, 3), ("normal", "<f4", normals.shape[1:]), ("colour", "u1", 3)]
    )
    vertices["position"], vertices["normal"], vertices["colour"] = mesh.vertices, normals, mesh.colours
    faces = np.empty(0 if as_points else len(mesh.faces), [("count", "u1"), ("corners", "<i4", 3)])
    faces["count"], faces["corners"] = 3, mesh.faces[: len(faces)]
    header = [
        "ply",
        "format binary_little_endian 1.0",
        *(f"comment {name} {json.dumps(value)}" for name, value in mesh.facts.items()),
        f"element vertex {len(vertices)}",
        *(f"property {name} {axis}" for axis in "xyz"),
        *(f"property float n{axis}" for axis in "xyz" if as_points),
        *(f"property uchar {channel}" for channel in ("red", "green", "blue")),
        *([] if as_points else [f"element face {len(faces)}", "property list uchar int vertex_indices"]),
        "end_header\n",
    ]
    with replacing(path) as temporary, temporary.open("wb") as file:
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
    ".ply": MeshFormat(write_ply, np.eye(4), False),
}
