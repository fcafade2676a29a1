"""This module writes a mesh as PLY or Wavefront OBJ, and holds the table of the mesh formats, which includes GLB."""

import hashlib
import os
import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from nvs.formats.files import atomic_write
from nvs.formats.meshes.gltf import write_glb
from nvs.formats.meshes.mesh import Z_UP_TO_Y_UP, Mesh, Texture, vertex_normals
from nvs.formats.ply import NORMAL, RGB, XYZ, write_ply

_CHUNK_ROWS = 1 << 16  # this many lines are formatted at a time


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
            _write_rows(file, vertex_line + " %.4f" * 3, np.hstack([mesh.vertices, texture / 255]))
            _write_rows(file, "f %d %d %d", mesh.faces + 1)
            return
        material, image, normal_map = obj_companions(path)
        for target, content in zip((image, normal_map), texture.jpegs(), strict=False):
            files.enter_context(atomic_write(target)).write_bytes(content)
        definition = f"newmtl scan\nKa 1 1 1\nKd 1 1 1\nKs 0 0 0\nillum 1\nmap_Kd {image.name}\n"
        if texture.normal_map is not None:  # The PBR extension of MTL names it by the first, and Blender by the second.
            definition += f"norm {normal_map.name}\nmap_Bump {normal_map.name}\n"
        files.enter_context(atomic_write(material)).write_bytes(definition.encode())
        file.write(f"mtllib {material.name}\n".encode())
        _write_rows(file, vertex_line, mesh.vertices)
        _write_rows(file, "vt %.6f %.6f", texture.uvs * (1, -1) + (0, 1))
        _write_rows(file, "vn %.4f %.4f %.4f", vertex_normals(mesh.vertices, mesh.faces))
        file.write(b"usemtl scan\ns 1\n")
        _write_rows(
            file, "f" + " %d/%d/%d" * 3, np.stack([mesh.faces, texture.faces, mesh.faces], 2).reshape(-1, 9) + 1
        )


def _write_rows(file: BinaryIO, line: str, rows: np.ndarray) -> None:
    for first in range(0, len(rows), _CHUNK_ROWS):
        part = rows[first : first + _CHUNK_ROWS]
        file.write((f"{line}\n" * len(part) % tuple(part.ravel().tolist())).encode())


@dataclass(frozen=True)
class MeshFormat:
    write: Callable[[Path, Mesh], None]  # it writes the coordinates as they are
    upright: np.ndarray  # [4, 4] from Z up to the axes customary for the format
    holds_texture: bool
    companions: Callable[[Path], tuple[Path, ...]] = lambda _: ()  # the other files that a texture needs


MESH_FORMATS = {
    ".glb": MeshFormat(write_glb, Z_UP_TO_Y_UP, True),
    ".obj": MeshFormat(write_obj, Z_UP_TO_Y_UP, True, obj_companions),
    ".ply": MeshFormat(write_mesh_ply, np.eye(4), False),
}
