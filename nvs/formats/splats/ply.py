"""The .ply of 3D Gaussian splatting: one vertex a splat, with logarithms of scales and a logit of opacity."""

import warnings
from dataclasses import dataclass, field
from typing import BinaryIO

import numpy as np

from nvs.formats.splats.notes import Notes, read_setting, setting_lines
from nvs.formats.splats.values import TERMS, MalformedError, Splats

_TYPES = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4"}
_TYPES |= {name: name for name in ("int8", "uint8", "int16", "uint16", "int32", "uint32", "float32", "float64")}
_TYPES |= {"float": "f4", "double": "f8", "half": "f2", "float16": "f2"}
_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_LONGEST_HEADER = 1 << 16
_ANTIALIASED = "antialiased 1"


def _numbered(prefix: str, count: int) -> list[str]:
    return [f"{prefix}_{index}" for index in range(count)]


_COLOUR, _SCALE, _ROTATION = _numbered("f_dc", 3), _numbered("scale", 3), _numbered("rot", 4)


def write_ply(file: BinaryIO, splats: Splats, notes: Notes) -> None:
    """Always the usual 62 floats, since some readers take no other layout."""
    names = [*"xyz", "nx", "ny", "nz", *_COLOUR, *_numbered("f_rest", 45), "opacity", *_SCALE, *_ROTATION]
    comments = [_ANTIALIASED] * notes.antialiased + setting_lines(notes.setting)
    header = ["ply", "format binary_little_endian 1.0", *(f"comment {line}" for line in comments)]
    header += [f"element vertex {len(splats)}", *(f"property float {name}" for name in names), "end_header\n"]
    terms = splats.with_all_terms().harmonics
    columns = [splats.positions, np.zeros((len(splats), 3)), terms[:, 0], *terms[:, 1:].transpose(2, 0, 1)]
    columns += [splats.opacity_logits[:, None], splats.log_scales, splats.unit_quaternions]
    file.write("\n".join(header).encode())
    file.write(np.concatenate(columns, axis=1, dtype="<f4").tobytes())


def read_ply(file: BinaryIO, size: int) -> tuple[Splats, Notes]:
    header = _read_header(file)
    names = set(header.properties)
    if missing := [name for name in [*"xyz", *_COLOUR, "opacity", *_SCALE[:2], *_ROTATION] if name not in names]:
        raise MalformedError(f'it holds a mesh or plain points, not splats: its vertices have no "{missing[0]}"')
    rest = _numbered("f_rest", sum(name.startswith("f_rest_") for name in names))
    if len(rest) not in [3 * (terms - 1) for terms in (*TERMS, 25)] or not names.issuperset(rest):
        raise MalformedError(f'its {len(rest)} "f_rest" properties are not the harmonics of any degree')
    vertices = _read_vertices(file, header, size - file.tell())

    def columns(wanted: list[str], kind: type = np.float32) -> np.ndarray:
        result: np.ndarray = np.empty((len(vertices), len(wanted)), kind)
        for index, name in enumerate(wanted):
            result[:, index] = vertices[name]
        return result

    log_scales = columns([name for name in _SCALE if name in names])
    if _SCALE[2] not in names:  # the discs of 2D Gaussian splatting
        log_scales = np.column_stack([log_scales, log_scales.min(1) - 7])
    higher = columns(rest).reshape(len(vertices), 3, len(rest) // 3).transpose(0, 2, 1)[:, : TERMS[-1] - 1]
    terms = np.concatenate([columns(_COLOUR)[:, None], higher], axis=1)
    log_scales = log_scales.clip(min=-40)  # a flat splat may have minus infinity
    splats = Splats(columns([*"xyz"], np.float64), log_scales, columns(_ROTATION), columns(["opacity"])[:, 0], terms)
    return splats, Notes(_ANTIALIASED in header.comments, read_setting(header.comments))


@dataclass
class _Header:
    encoding: str = ""
    count: int = 0
    properties: dict[str, str] = field(default_factory=dict)  # the vertices', in order, with numpy's types
    comments: list[str] = field(default_factory=list)


def _read_header(file: BinaryIO) -> _Header:
    if file.readline(8).strip() != b"ply":
        raise MalformedError('it does not start with "ply"')
    header, elements = _Header(), 0
    while (line := file.readline(_LONGEST_HEADER)) and file.tell() < _LONGEST_HEADER:
        match line.decode("ascii", "replace").split():
            case ["end_header"] if header.encoding:
                return header
            case ["format", encoding, _] if encoding in _BYTE_ORDERS:
                header.encoding = encoding
            case ["comment" | "obj_info", *words]:
                header.comments.append(" ".join(words))
            case ["element", "chunk", _] if not elements:
                raise MalformedError("it is a compressed PLY, and nvs reads only plain ones")
            case ["element", "vertex", count] if not elements and count.isdecimal() and len(count) < 20:
                header.count, elements = int(count), 1
            case ["property", kind, name] if elements == 1 and kind in _TYPES and name not in header.properties:
                header.properties[name] = _TYPES[kind]
            case ["element", _, _] if elements:  # what follows the vertices is not read
                elements += 1
            case ["property", *_] if elements > 1:
                pass
            case [_, *_] as words:
                raise MalformedError(f"its header has a line that makes no sense there, {' '.join(words)[:60]!r}")
    raise MalformedError("its header has no end")


def _read_vertices(file: BinaryIO, header: _Header, size: int) -> np.ndarray:
    order, is_text = _BYTE_ORDERS[header.encoding], header.encoding == "ascii"
    layout = np.dtype(list(header.properties.items())).newbyteorder(order)  # type: ignore[arg-type]
    cut_short = MalformedError(f"it is cut short: its header promises {header.count:,} splats")
    if header.count * (len(header.properties) if is_text else layout.itemsize) > size:
        raise cut_short
    if not is_text or not header.count:
        return np.frombuffer(file.read(header.count * layout.itemsize), layout)
    try:
        with warnings.catch_warnings(action="ignore"):  # about blank lines
            vertices = np.loadtxt(file, layout, max_rows=header.count, ndmin=1)
    except ValueError as error:
        raise MalformedError(f"its rows are not each {len(header.properties)} numbers") from error
    if len(vertices) < header.count:
        raise cut_short
    return vertices
