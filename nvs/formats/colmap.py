"""COLMAP's sparse models: binary and text in, binary out."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nvs.errors import NvsError
from nvs.formats.files import replacing
from nvs.geometry.lens import Lens
from nvs.geometry.poses import pose_from_opencv, pose_to_opencv, quaternion_to_rotation, rigid, rotation_to_quaternion

# Name: (focal lengths, distortion coefficients). The position in this table is the model's id in binary files.
LENS_MODELS = {
    "SIMPLE_PINHOLE": (1, 0),
    "PINHOLE": (2, 0),
    "SIMPLE_RADIAL": (1, 1),
    "RADIAL": (1, 2),
    "OPENCV": (2, 4),
    "OPENCV_FISHEYE": (2, 4),
    "FULL_OPENCV": (2, 8),
    "FOV": (2, 1),
    "SIMPLE_RADIAL_FISHEYE": (1, 1),
    "RADIAL_FISHEYE": (1, 2),
    "THIN_PRISM_FISHEYE": (2, 8),
    "RAD_TAN_THIN_PRISM_FISHEYE": (2, 12),
    "SIMPLE_DIVISION": (1, 1),
    "DIVISION": (2, 1),
    "SIMPLE_FISHEYE": (1, 0),
    "FISHEYE": (2, 0),
    "EUCM": (2, 2),
}
_PANORAMA_ID = 17
_OBSERVATION = np.dtype([("pixel", "<f8", 2), ("point", "<i8")])


@dataclass(frozen=True, eq=False)
class ModelImage:
    name: str
    lens: Lens
    pose: np.ndarray  # [4, 4], already camera-to-world with OpenGL axes
    pixels: np.ndarray  # [K, 2], where it sees points
    point_indices: np.ndarray  # [K], which rows of SparseModel.points those are


@dataclass(frozen=True, eq=False)
class SparseModel:
    images: list[ModelImage]
    points: np.ndarray  # [N, 3] float64
    colours: np.ndarray  # [N, 3] uint8
    errors: np.ndarray  # [N], mean reprojection error in pixels


def holds_model(folder: Path) -> bool:
    return _is_binary(folder) or ((folder / "cameras.txt").is_file() and (folder / "images.txt").is_file())


def read_model(folder: Path) -> SparseModel:
    """Read the binary model in `folder`, or else the text one. It need not have points."""
    binary = _is_binary(folder)
    suffix = ".bin" if binary else ".txt"
    with _blaming(folder / f"cameras{suffix}") as path:
        lenses = dict((_binary_lenses if binary else _text_lenses)(path))
    with _blaming(folder / f"points3D{suffix}") as path:
        rows = list((_binary_points if binary else _text_points)(path)) if path.exists() else []
        table = np.array(sorted(rows), np.float64).reshape(-1, 8)  # id, position, colour, error
        table = table[np.isfinite(table[:, :7]).all(1)]
    images = []
    with _blaming(folder / f"images{suffix}") as path:
        for name, lens_id, motion, seen in (_binary_images if binary else _text_images)(path):
            if lens_id not in lenses:
                raise ValueError(f"{name} uses camera {lens_id}, which cameras{suffix} lacks")
            if not np.isfinite(motion).all() or not motion[:4].any():
                raise ValueError(f"the pose of {name} is not valid")
            pose = pose_from_opencv(rigid(quaternion_to_rotation(motion[:4]), motion[4:]))
            indices = np.searchsorted(table[:, 0], seen["point"])
            known = indices < len(table)
            known[known] = table[indices[known], 0] == seen["point"][known]
            images.append(ModelImage(name, lenses[lens_id], pose, seen["pixel"][known], indices[known]))
    return SparseModel(images, table[:, 1:4], table[:, 4:7].clip(0, 255).astype(np.uint8), table[:, 7])


def write_model(folder: Path, model: SparseModel) -> None:
    lens_ids = {lens: number for number, lens in enumerate(dict.fromkeys(image.lens for image in model.images), 1)}
    cameras, images, points = [], [], []
    for lens, number in lens_ids.items():
        values = (*(lens.fx, lens.fy)[: LENS_MODELS[lens.model][0]], lens.cx, lens.cy, *lens.coefficients)
        kind = list(LENS_MODELS).index(lens.model)
        cameras.append(struct.pack(f"<IiQQ{len(values)}d", number, kind, lens.width, lens.height, *values))
    tracks: list[list[int]] = [[] for _ in model.points]
    for number, image in enumerate(model.images, 1):
        motion = pose_to_opencv(image.pose)
        seen = np.empty(len(image.pixels), _OBSERVATION)
        seen["pixel"], seen["point"] = image.pixels, image.point_indices + 1
        head = struct.pack(
            "<I7dI", number, *rotation_to_quaternion(motion[:3, :3]), *motion[:3, 3], lens_ids[image.lens]
        )
        images.append(head + image.name.encode() + b"\0" + struct.pack("<Q", len(seen)) + seen.tobytes())
        for slot, index in enumerate(image.point_indices.tolist()):
            tracks[index] += number, slot
    for index, track in enumerate(tracks):
        values = (index + 1, *model.points[index], *model.colours[index], model.errors[index], len(track) // 2)
        points.append(struct.pack(f"<Q3d3BdQ{len(track)}I", *values, *track))
    for part, records in ("cameras", cameras), ("images", images), ("points3D", points):
        with replacing(folder / f"{part}.bin") as temporary:
            temporary.write_bytes(struct.pack("<Q", len(records)) + b"".join(records))


def _is_binary(folder: Path) -> bool:
    return (folder / "cameras.bin").is_file() or (folder / "images.bin").is_file()


@contextmanager
def _blaming(path: Path) -> Iterator[Path]:
    try:
        yield path
    except OSError as error:
        raise NvsError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, struct.error, OverflowError) as error:
        cause = error if isinstance(error, ValueError) else "it is cut short"
        raise NvsError(f"{path} is not a valid COLMAP file ({cause}). Export the model again.") from error


def _parameter_count(model: str) -> int:
    if model == "EQUIRECTANGULAR":
        return 2  # its width and height
    if model not in LENS_MODELS:
        raise ValueError(f"the camera model {model} is unknown")
    return sum(LENS_MODELS[model]) + 2


def _lens(model: str, width: int, height: int, values: tuple[float, ...]) -> Lens:
    if len(values) != _parameter_count(model):
        raise ValueError(f"a {model} camera takes {_parameter_count(model)} parameters, not {len(values)}")
    if model == "EQUIRECTANGULAR":
        lens = Lens.panorama(width, height)
    else:
        focals = LENS_MODELS[model][0]
        cx, cy, *coefficients = values[focals:]
        lens = Lens(model, width, height, values[0], values[focals - 1], cx, cy, tuple(coefficients))
    if not lens.is_plausible:
        raise ValueError("a camera's size or parameters are not valid")
    return lens


class _Cursor:
    def __init__(self, path: Path) -> None:
        self.content, self.offset = path.read_bytes(), 0

    def take(self, layout: str) -> tuple:
        values = struct.unpack_from(layout, self.content, self.offset)
        self.offset += struct.calcsize(layout)
        return values

    def records(self) -> range:
        return range(self.take("<Q")[0])


def _binary_lenses(path: Path) -> Iterator[tuple[int, Lens]]:
    cursor, names = _Cursor(path), dict(enumerate(LENS_MODELS)) | {_PANORAMA_ID: "EQUIRECTANGULAR"}
    for _ in cursor.records():
        number, kind, width, height = cursor.take("<IiQQ")
        model = names.get(kind, f"number {kind}")
        yield number, _lens(model, width, height, cursor.take(f"<{_parameter_count(model)}d"))


def _binary_images(path: Path) -> Iterator[tuple[str, int, np.ndarray, np.ndarray]]:
    cursor = _Cursor(path)
    for _ in cursor.records():
        _, *motion, lens_id = cursor.take("<I7dI")
        length = max(cursor.content.find(b"\0", cursor.offset) - cursor.offset, 0)
        name, count = cursor.take(f"<{length}sxQ")
        seen = np.frombuffer(cursor.take(f"{count * _OBSERVATION.itemsize}s")[0], _OBSERVATION)
        yield name.decode(errors="surrogateescape"), lens_id, np.array(motion), seen


def _binary_points(path: Path) -> Iterator[tuple[float, ...]]:
    cursor = _Cursor(path)
    for _ in cursor.records():
        *row, track_length = cursor.take("<Q3d3BdQ")
        cursor.offset += 8 * track_length
        yield tuple(row)


def _lines(path: Path) -> list[str]:
    lines = (line.strip() for line in path.read_text(encoding="utf-8-sig").split("\n"))
    return [line for line in lines if line and not line.startswith("#")]


def _text_lenses(path: Path) -> Iterator[tuple[int, Lens]]:
    for line in _lines(path):
        number, model, width, height, *values = line.split()
        yield int(number), _lens(model, int(width), int(height), tuple(map(float, values)))


def _text_images(path: Path) -> Iterator[tuple[str, int, np.ndarray, np.ndarray]]:
    # An image's line of observations may be empty, and editors drop empty lines. Only its first line ends in a name.
    lines = _lines(path)
    for line, following in zip(lines, [*lines[1:], ""], strict=False):
        if _lists_observations(line):
            continue
        _, qw, qx, qy, qz, tx, ty, tz, lens_id, name = line.split(maxsplit=9)
        triples = np.array(following.split() if _lists_observations(following) else [], np.float64).reshape(-1, 3)
        seen = np.empty(len(triples), _OBSERVATION)
        seen["pixel"], seen["point"] = triples[:, :2], triples[:, 2]
        yield name, int(lens_id), np.array([qw, qx, qy, qz, tx, ty, tz], np.float64), seen


def _lists_observations(line: str) -> bool:
    return bool(line) and line.rsplit(maxsplit=1)[-1].removeprefix("-").isdigit()


def _text_points(path: Path) -> Iterator[tuple[float, ...]]:
    for line in _lines(path):
        row = tuple(map(float, line.split(maxsplit=8)[:8]))
        if len(row) < 8:
            raise ValueError(f"the line '{line[:60]}' is cut short")
        yield row
