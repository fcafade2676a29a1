"""A mesh file as the one self-contained .glb that the browser draws."""

import json
import struct
from pathlib import Path
from typing import Any

import numpy as np
import trimesh

from nvs.errors import NvsError
from nvs.formats.meshes.mesh import Z_UP_TO_Y_UP

UPRIGHT = {".glb": Z_UP_TO_Y_UP, ".obj": Z_UP_TO_Y_UP, ".ply": np.eye(4)}  # from Z up, as `export-mesh` writes them

_FETCHING = {"uri", "KHR_draco_mesh_compression"}  # keys that make the browser's loader ask for other files
_PLY_HEADER = 4096  # bytes that are searched
_UNLIT, _COLOURS, _LINEAR = "KHR_materials_unlit", "_colours", 9729


def is_mesh(file: Path) -> bool:
    """Splats and points come as .ply too."""
    if file.suffix.lower() not in UPRIGHT or not file.is_file():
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
    if isinstance(mesh.visual, trimesh.visual.ColorVisuals):
        # glTF's vertex colours are linear, for which trimesh's bytes are too coarse.
        colours = trimesh.visual.color.srgb_to_linear(mesh.visual.vertex_colors[:, :3])
        mesh = trimesh.Trimesh(mesh.vertices, mesh.faces, process=False)
        mesh.vertex_attributes[_COLOURS] = colours.astype(np.float32)
    centre = mesh.bounds.mean(0)  # map coordinates do not fit a vertex's float32
    scene = trimesh.Scene()
    scene.add_geometry(mesh.apply_translation(-centre), transform=trimesh.transformations.translation_matrix(centre))
    return trimesh.exchange.gltf.export_glb(scene, tree_postprocessor=_show_colours_as_they_are)


def _show_colours_as_they_are(document: dict[str, Any]) -> None:
    """They hold the scene's light already."""
    (primitive,), finish = document["meshes"][0]["primitives"], {}
    if _COLOURS in primitive["attributes"]:
        primitive["attributes"]["COLOR_0"] = primitive["attributes"].pop(_COLOURS)
    if document.get("textures"):
        finish["baseColorTexture"] = {"index": 0}
        document["samplers"] = [{"minFilter": _LINEAR}]  # mipmaps would mix the charts of an atlas
        document["textures"][0]["sampler"] = 0
    primitive["material"], document["extensionsUsed"] = 0, [_UNLIT]
    document["materials"] = [{"pbrMetallicRoughness": finish, "extensions": {_UNLIT: {}}}]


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
