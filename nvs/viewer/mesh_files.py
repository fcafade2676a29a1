"""A mesh file as the one self-contained .glb that the browser draws."""

import json
import struct
from pathlib import Path
from typing import Any

import numpy as np
import trimesh

from nvs.errors import NvsError
from nvs.formats.meshes.gltf import encode_glb
from nvs.formats.meshes.io import MESH_FORMATS
from nvs.formats.meshes.mesh import Mesh, Texture

_FETCHING = {"uri", "KHR_draco_mesh_compression"}  # keys that make the browser's loader ask for other files
_PLY_HEADER = 4096  # bytes that are searched


def is_mesh(file: Path) -> bool:
    """Splats and points come as .ply too."""
    if file.suffix.lower() not in MESH_FORMATS or not file.is_file():
        return False
    with file.open("rb") as content:
        return file.suffix.lower() != ".ply" or b"\nelement face " in content.read(_PLY_HEADER)


def as_glb(file: Path) -> bytes:
    """With the file's own coordinates."""
    try:
        return _self_contained(file.read_bytes() if file.suffix.lower() == ".glb" else _converted(file))
    except (OSError, MemoryError):
        raise
    except Exception as error:  # trimesh's parsers raise errors of every kind
        raise NvsError(f"{file.name} is damaged, or needs other files. Run `nvs export-mesh` again.") from error


def _converted(file: Path) -> bytes:
    mesh = trimesh.load_mesh(file, process=False)
    if not len(mesh.faces):
        raise ValueError("it has no faces")
    visual, colors = mesh.visual, None
    if isinstance(visual, trimesh.visual.TextureVisuals) and (image := getattr(visual.material, "image", None)):
        colors = Texture(np.asarray(image.convert("RGB")), visual.uv * (1, -1) + (0, 1), mesh.faces)
    elif not isinstance(visual, trimesh.visual.ColorVisuals):
        visual = trimesh.visual.ColorVisuals(mesh)
    return encode_glb(Mesh(mesh.vertices, mesh.faces, colors or visual.vertex_colors[:, :3]))


def _self_contained(glb: bytes) -> bytes:
    """The same, if it needs nothing else. The project may have come from anyone."""

    def check(pairs: list[tuple[str, Any]]) -> None:
        if _FETCHING & {key for key, _ in pairs}:
            raise ValueError("it refers to other files")

    magic, text_length, first_kind = struct.unpack_from("<4s8xI4s", glb)
    data_length, second_kind = struct.unpack_from("<I4s", glb, 20 + text_length)
    if (magic, first_kind, second_kind) != (b"glTF", b"JSON", b"BIN\0") or len(glb) != 28 + text_length + data_length:
        raise ValueError("it is not one description and one buffer")
    json.loads(glb[20 : 20 + text_length].decode(), object_pairs_hook=check)
    return glb
