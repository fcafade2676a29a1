"""This module writes a mesh as Wavefront OBJ. A textured mesh gets a material file and an image beside it."""

import hashlib
import os
import re
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import numpy as np

from nvs.formats.files import atomic_write
from nvs.formats.meshes.mesh import Mesh, Texture

_CHUNK_ROWS = 1 << 16  # this many lines are formatted at a time


def companions(path: Path) -> tuple[Path, Path]:
    """Return the paths of the material and the image. OBJ cannot quote a name, so these use only plain characters."""
    stem = re.sub(r"^-|[^A-Za-z0-9_.-]", "_", path.stem)
    if stem != path.stem:  # other meshes' names may be simplified to the same stem
        stem += "-" + hashlib.sha256(os.fsencode(path.stem)).hexdigest()[:6]
    return path.with_name(f"{stem}.mtl"), path.with_name(f"{stem}.texture.jpg")


def write_obj(path: Path, mesh: Mesh) -> None:
    vertex_line = "v" + f" %.{max(0, 7 - int(np.log10(mesh.extent)))}f" * 3
    # No file takes its place until all are written, so that a full disk cannot pair a mesh with another's texture.
    with ExitStack() as files, files.enter_context(atomic_write(path)).open("wb") as file:
        file.writelines(f"# {line}\n".encode() for line in mesh.comments)
        if not isinstance(texture := mesh.colors, Texture):
            _write_rows(file, vertex_line + " %.4f" * 3, np.hstack([mesh.vertices, texture / 255]))
            _write_rows(file, "f %d %d %d", mesh.faces + 1)
            return
        material, image = companions(path)
        files.enter_context(atomic_write(image)).write_bytes(texture.jpeg())
        definition = f"newmtl scan\nKa 1 1 1\nKd 1 1 1\nKs 0 0 0\nillum 1\nmap_Kd {image.name}\n"
        files.enter_context(atomic_write(material)).write_bytes(definition.encode())
        file.write(f"mtllib {material.name}\n".encode())
        _write_rows(file, vertex_line, mesh.vertices)
        _write_rows(file, "vt %.6f %.6f", texture.uvs * (1, -1) + (0, 1))
        file.write(b"usemtl scan\ns 1\n")
        _write_rows(file, "f" + " %d/%d" * 3, np.stack([mesh.faces, texture.faces], 2).reshape(-1, 6) + 1)


def _write_rows(file: BinaryIO, line: str, rows: np.ndarray) -> None:
    for first in range(0, len(rows), _CHUNK_ROWS):
        part = rows[first : first + _CHUNK_ROWS]
        file.write((f"{line}\n" * len(part) % tuple(part.ravel().tolist())).encode())
