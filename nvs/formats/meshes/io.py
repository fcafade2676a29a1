"""This module writes a mesh as PLY or Wavefront OBJ, and holds the table of all the mesh formats."""

import hashlib
import json
import os
import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nvs.formats.files import atomic_write, json_array
from nvs.formats.meshes.gltf import write_glb
from nvs.formats.meshes.mesh import Z_UP_TO_Y_UP, Mesh, Texture, vertex_normals, write_rows
from nvs.formats.meshes.printing import write_3mf, write_stl
from nvs.formats.meshes.usdz import check_openusd, write_usdz
from nvs.formats.ply import NORMAL, RGB, XYZ, write_ply

FROM_PROJECT = "from_project"  # the key in a mesh's metadata

_HEADER_BYTES = 4096


def write_mesh_ply(path: Path, mesh: Mesh, confidence: np.ndarray | None = None) -> None:
    """Write a mesh that has vertex colours. With a `confidence` [V], write only points, with that and normals."""
    vertices: dict[tuple[str, ...], np.ndarray] = {XYZ: mesh.vertices.astype("<f4" if mesh.fits_float32 else "<f8")}
    if confidence is not None:
        vertices[NORMAL] = vertex_normals(mesh.vertices, mesh.faces).astype("<f4")
    vertices[RGB] = np.asarray(mesh.colors, np.uint8)
    if confidence is not None:
        vertices["confidence",] = confidence.astype("<f4")[:, None]
    with atomic_write(path) as temporary, temporary.open("wb") as file:
        write_ply(file, vertices, mesh.faces if confidence is None else None, mesh.comments)


def obj_companions(path: Path) -> tuple[Path, ...]:
    """Return the paths of the material, texture and normal map. OBJ cannot quote names, so these are plain."""
    stem = re.sub(r"^-|[^A-Za-z0-9_.-]", "_", path.stem)
    if stem != path.stem:  # other meshes' names may be simplified to the same stem
        stem += "-" + hashlib.sha256(os.fsencode(path.stem)).hexdigest()[:6]
    return tuple(path.with_name(stem + ending) for ending in (".mtl", ".texture.jpg", ".normal.jpg"))


def write_obj(path: Path, mesh: Mesh) -> None:
    """A textured mesh gets a material file and its images beside it."""
    vertex_line = "v" + f" %.{max(0, 7 - int(np.log10(mesh.extent)))}f" * 3
    # No file takes its place until all are written, so that a full disk cannot pair a mesh with another's texture.
    with ExitStack() as files, files.enter_context(atomic_write(path)).open("wb") as file:
        file.writelines(f"# {line}\n".encode() for line in mesh.comments)
        if not isinstance(texture := mesh.colors, Texture):
            write_rows(file, vertex_line + " %.4f" * 3, np.hstack([mesh.vertices, texture / 255]))
            write_rows(file, "f %d %d %d", mesh.faces + 1)
            return
        material, image, normal_map = obj_companions(path)
        for target, content in zip((image, normal_map), texture.jpegs(), strict=False):
            files.enter_context(atomic_write(target)).write_bytes(content)
        definition = f"newmtl scan\nKa 1 1 1\nKd 1 1 1\nKs 0 0 0\nillum 1\nmap_Kd {image.name}\n"
        if texture.normal_map is not None:  # The PBR extension of MTL names it by the first, and Blender by the second.
            definition += f"norm {normal_map.name}\nmap_Bump {normal_map.name}\n"
        files.enter_context(atomic_write(material)).write_bytes(definition.encode())
        file.write(f"mtllib {material.name}\n".encode())
        write_rows(file, vertex_line, mesh.vertices)
        write_rows(file, "vt %.6f %.6f", texture.uvs * (1, -1) + (0, 1))
        write_rows(file, "vn %.4f %.4f %.4f", vertex_normals(mesh.vertices, mesh.faces))
        file.write(b"usemtl scan\ns 1\n")
        write_rows(file, "f" + " %d/%d/%d" * 3, np.stack([mesh.faces, texture.faces, mesh.faces], 2).reshape(-1, 9) + 1)


def read_header(path: Path) -> bytes:
    """Return the start of a .glb, .obj or .ply, which holds the mesh's metadata."""
    with path.open("rb") as file:
        return file.read(_HEADER_BYTES)


def read_from_project(path: Path) -> np.ndarray | None:
    """Return the similarity [4, 4] from the project frame that a .glb, .obj or .ply states, or None."""
    stated = re.search(rb'%s"?:? (\[[-+\de., ]+\])' % FROM_PROJECT.encode(), read_header(path))
    try:
        matrix = None if stated is None else json_array(json.loads(stated[1]), [(16,)], 1e15)
    except ValueError:
        return None
    return None if matrix is None or np.linalg.det(matrix.reshape(4, 4)) <= 0 else matrix.reshape(4, 4)


@dataclass(frozen=True)
class MeshFormat:
    write: Callable[[Path, Mesh], None]  # it does not move the mesh
    upright: np.ndarray  # [4, 4] from Z up to the axes customary for the format
    holds_texture: bool
    companions: Callable[[Path], tuple[Path, ...]] = lambda _: ()  # the other files that a texture needs
    physical: bool = False  # whether it stands in the real world, on a bed or a floor; if so, `write` takes metres
    solid: bool = False  # whether it is for a printer: it must be watertight, and holds no colours
    check_installed: Callable[[], None] = lambda: None


MESH_FORMATS = {
    ".glb": MeshFormat(write_glb, Z_UP_TO_Y_UP, True),
    ".obj": MeshFormat(write_obj, Z_UP_TO_Y_UP, True, obj_companions),
    ".ply": MeshFormat(write_mesh_ply, np.eye(4), False),
    ".stl": MeshFormat(write_stl, np.eye(4), False, physical=True, solid=True),
    ".3mf": MeshFormat(write_3mf, np.eye(4), False, physical=True, solid=True),
    ".usdz": MeshFormat(write_usdz, Z_UP_TO_Y_UP, True, physical=True, check_installed=check_openusd),
}
