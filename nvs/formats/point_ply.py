"""Coloured point clouds as PLY."""

import io
from pathlib import Path

import numpy as np

from nvs.errors import NvsError
from nvs.formats.files import replacing

_TYPES = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4"}
_TYPES |= {"float": "f4", "double": "f8"}
_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_CHANNELS = ("red", "green", "blue")


def write_points(path: Path, positions: np.ndarray, colours: np.ndarray) -> None:
    """Write positions [N, 3] as doubles, which hold map coordinates too, and colours [N, 3] uint8."""
    vertices = np.empty(len(positions), [("position", "<f8", 3), ("colour", "u1", 3)])
    vertices["position"], vertices["colour"] = positions, colours
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(vertices)}"]
    header += [f"property double {axis}" for axis in "xyz"] + [f"property uchar {name}" for name in _CHANNELS]
    with replacing(path) as temporary:
        temporary.write_bytes("\n".join([*header, "end_header\n"]).encode() + vertices.tobytes())


def read_points(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Positions [N, 3] float64 and colours [N, 3] uint8, grey if the file has none. Non-finite points are dropped."""
    try:
        vertices = _read_vertices(path.read_bytes())
        positions = np.stack([vertices[axis] for axis in "xyz"], axis=1).astype(np.float64)
    except OSError as error:
        raise NvsError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, LookupError, TypeError, OverflowError) as error:
        raise NvsError(f"{path} is cut short, or is not a PLY point cloud. Export it again.") from error
    colours = np.full(positions.shape, 128, np.uint8)
    if set(_CHANNELS) <= set(vertices.dtype.names or ()):
        values = np.stack([vertices[name] for name in _CHANNELS], axis=1)
        white = 1 if values.dtype.kind == "f" else 65535 if values.dtype.itemsize == 2 else 255
        colours = np.rint(np.nan_to_num(values / white).clip(0, 1) * 255).astype(np.uint8)
    finite = np.isfinite(positions).all(1)
    return positions[finite], colours[finite]


def _read_vertices(content: bytes) -> np.ndarray:
    end = content.index(b"\n", content.index(b"end_header")) + 1
    lines = [line.split() for line in content[:end].decode("latin-1").split("\n") if line.strip()]
    encoding = next((words[1] for words in lines if words[0] == "format"), "")
    elements = [index for index, words in enumerate(lines) if words[0] == "element"] + [len(lines)]
    _, element, stated_count = lines[elements[0]]
    count = int(stated_count)
    if element != "vertex" or not 0 <= count <= len(content):
        raise ValueError("the vertices do not come first, or cannot fit")
    properties = [words[1:] for words in lines[elements[0] : elements[1]] if words[0] == "property"]
    layout = np.dtype([(name, _TYPES.get(kind, kind)) for kind, name in properties])
    layout = layout.newbyteorder(_BYTE_ORDERS[encoding])  # type: ignore[arg-type]
    if encoding != "ascii" or count == 0:
        return np.frombuffer(content[end:], layout, count)
    return np.loadtxt(io.BytesIO(content[end:]), layout, max_rows=count, ndmin=1).reshape(count)
