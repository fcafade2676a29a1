"""This module writes a mesh as binary glTF 2.0 (GLB) with an unlit material, for exports and for the viewer."""

import json
import struct
from pathlib import Path
from typing import Any

import numpy as np

from nvs.formats.files import atomic_write
from nvs.formats.images.color import srgb_to_linear
from nvs.formats.meshes.mesh import Mesh, Texture, vertex_normals

_FLOAT, _UINT, _VERTEX_BUFFER, _INDEX_BUFFER, _LINEAR, _CLAMP = 5126, 5125, 34962, 34963, 9729, 33071


def write_glb(path: Path, mesh: Mesh) -> None:
    with atomic_write(path) as temporary:
        temporary.write_bytes(encode_glb(mesh))


def encode_glb(mesh: Mesh) -> bytes:
    """Map coordinates do not fit float32, so their mean goes into the node's translation."""
    offset = np.zeros(3) if mesh.fits_float32 else mesh.vertices.mean(0)
    attributes = {"POSITION": mesh.vertices - offset, "NORMAL": vertex_normals(mesh.vertices, mesh.faces)}
    # The colours hold the scene's light already. glTF's default material is a metal, which shows dark.
    pbr: dict[str, Any] = {"baseColorFactor": [1.0] * 4, "metallicFactor": 0, "roughnessFactor": 1}
    faces, images, textures = mesh.faces, [], {}
    if isinstance(texture := mesh.colors, Texture):
        owners = np.zeros(len(texture.uvs), int)  # glTF wants a vertex for each UV coordinate
        owners[texture.faces] = mesh.faces
        attributes = {name: values[owners] for name, values in attributes.items()} | {"TEXCOORD_0": texture.uvs}
        faces, images, pbr["baseColorTexture"] = texture.faces, [texture.jpeg()], {"index": 0}
        textures = {
            "textures": [{"source": 0, "sampler": 0}],
            "images": [{"bufferView": len(attributes) + 1, "mimeType": "image/jpeg"}],
            # No mipmaps: they would mix charts that lie side by side in the atlas and far apart on the mesh.
            "samplers": [{"magFilter": _LINEAR, "minFilter": _LINEAR, "wrapS": _CLAMP, "wrapT": _CLAMP}],
        }
    else:
        attributes["COLOR_0"] = srgb_to_linear(texture / 255)

    arrays = [values.astype("<f4") for values in attributes.values()]
    accessors = [{"componentType": _FLOAT, "type": f"VEC{each.shape[1]}", "count": len(each)} for each in arrays]
    accessors[0] |= {"min": arrays[0].min(0).tolist(), "max": arrays[0].max(0).tolist()}
    accessors.append({"componentType": _UINT, "type": "SCALAR", "count": faces.size})
    parts = [*(each.tobytes() for each in arrays), faces.astype("<u4").tobytes(), *images]
    starts = np.cumsum([0, *map(len, parts)]).tolist()
    views = [{"buffer": 0, "byteOffset": starts[index], "byteLength": len(part)} for index, part in enumerate(parts)]
    for index in range(len(accessors)):
        accessors[index]["bufferView"] = index
        views[index]["target"] = _VERTEX_BUFFER if index < len(arrays) else _INDEX_BUFFER
    primitive = {"attributes": {name: index for index, name in enumerate(attributes)}, "indices": len(arrays)}
    document = {
        "asset": {"version": "2.0", "generator": "nvs", **({"extras": mesh.metadata} if mesh.metadata else {})},
        "scene": 0,
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0, "translation": offset.tolist()}],
        "meshes": [{"primitives": [primitive | {"material": 0}]}],
        "extensionsUsed": ["KHR_materials_unlit"],
        "materials": [{"pbrMetallicRoughness": pbr, "extensions": {"KHR_materials_unlit": {}}}],
        **textures,
        "accessors": accessors,
        "bufferViews": views,
        "buffers": [{"byteLength": starts[-1]}],
    }
    text, padding = json.dumps(document).encode(), bytes(-starts[-1] % 4)
    text, length = text + b" " * (-len(text) % 4), starts[-1] + len(padding)
    header = struct.pack("<4sIII4s", b"glTF", 2, 28 + len(text) + length, len(text), b"JSON")
    return b"".join([header, text, struct.pack("<I4s", length, b"BIN\0"), *parts, padding])
