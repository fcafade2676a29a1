"""This module lists the mesh formats that nvs writes, and writes a mesh or its vertices as PLY."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nvs.formats.files import atomic_write
from nvs.formats.meshes.gltf import write_glb
from nvs.formats.meshes.mesh import Z_UP_TO_Y_UP, Mesh, vertex_normals
from nvs.formats.meshes.obj import companions, write_obj
from nvs.formats.ply import NORMAL, RGB, XYZ, write_ply


def write_mesh_ply(path: Path, mesh: Mesh, *, as_points: bool = False) -> None:
    """Write a mesh that has vertex colours. With `as_points`, the vertex normals are written and the faces are not."""
    vertices: dict[tuple[str, ...], np.ndarray] = {XYZ: mesh.vertices.astype("<f4" if mesh.fits_float32 else "<f8")}
    if as_points:
        vertices[NORMAL] = vertex_normals(mesh.vertices, mesh.faces).astype("<f4")
    vertices[RGB] = np.asarray(mesh.colors, np.uint8)
    with atomic_write(path) as temporary, temporary.open("wb") as file:
        write_ply(file, vertices, None if as_points else mesh.faces, mesh.comments)


@dataclass(frozen=True)
class MeshFormat:
    write: Callable[[Path, Mesh], None]  # it writes the coordinates as they are
    upright: np.ndarray  # [4, 4] from Z up to the axes customary for the format
    holds_texture: bool
    companions: Callable[[Path], tuple[Path, ...]] = lambda _: ()  # the other files that a texture needs


MESH_FORMATS = {
    ".glb": MeshFormat(write_glb, Z_UP_TO_Y_UP, True),
    ".obj": MeshFormat(write_obj, Z_UP_TO_Y_UP, True, companions),
    ".ply": MeshFormat(write_mesh_ply, np.eye(4), False),
}
