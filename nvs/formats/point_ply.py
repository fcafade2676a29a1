"""Coloured point clouds as PLY."""

from pathlib import Path

import numpy as np

from nvs.errors import NvsError
from nvs.formats.files import replacing
from nvs.formats.malformed import MalformedError
from nvs.formats.ply import colour_names, columns, plain_colours, read_header, read_vertices
from nvs.geometry.harmonics import CONSTANT

_SPLAT_COLOUR = ("f_dc_0", "f_dc_1", "f_dc_2")
_MAX_ROUNDING = 1e-5  # of the cloud's size


def write_points(path: Path, positions: np.ndarray, colours: np.ndarray) -> None:
    """Write positions [N, 3] and colours [N, 3] uint8.

    Positions are floats, since some readers, such as OpenSplat's, take them for floats whatever the header says. A
    project's frame is centred on its subject, so floats are fine enough. Only map coordinates are written as doubles.
    """
    name, kind = ("float", "<f4") if _fits_float32(positions) else ("double", "<f8")
    vertices = np.empty(len(positions), [("position", kind, 3), ("colour", "u1", 3)])
    vertices["position"], vertices["colour"] = positions, colours
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(vertices)}"]
    header += [f"property {name} {axis}" for axis in "xyz"]
    header += [f"property uchar {channel}" for channel in ("red", "green", "blue")]
    with replacing(path) as temporary:
        temporary.write_bytes("\n".join([*header, "end_header\n"]).encode() + vertices.tobytes())


def _fits_float32(positions: np.ndarray) -> bool:
    if len(positions) < 2:
        return True
    centre, limits = np.median(positions, axis=0), np.finfo(np.float32)
    size = np.median(np.abs(positions - centre).max(1))
    return bool(limits.eps * np.abs(centre).max() <= _MAX_ROUNDING * size and np.abs(positions).max() < limits.max)


def read_points(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Positions [N, 3] float64 and colours [N, 3] uint8, grey if the file has none. Non-finite points are dropped."""
    try:
        with path.open("rb") as file:
            header = read_header(file)
            names = header.vertex.properties.keys()
            if not names >= set("xyz"):
                raise MalformedError('it has no vertices with "x", "y" and "z"')
            vertices = read_vertices(file, header, path.stat().st_size)
    except OSError as error:
        raise NvsError(f"Cannot read {path}: {error.strerror}.") from error
    except MalformedError as error:
        raise NvsError(f"Cannot read {path} as a PLY point cloud: {error}. Export it again.") from error
    positions = columns(vertices, "xyz", np.float64)
    if channels := colour_names(header.vertex):
        colours = plain_colours(vertices, channels)
    elif names >= set(_SPLAT_COLOUR):
        colours = 0.5 + CONSTANT * np.nan_to_num(columns(vertices, _SPLAT_COLOUR))
    else:
        colours = np.full(positions.shape, 0.5)
    finite = np.isfinite(positions).all(1)
    return positions[finite], np.rint(255 * colours[finite].clip(0, 1)).astype(np.uint8)
