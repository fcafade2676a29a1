"""This module reads COLMAP's sparse models in binary or text form, and writes them in binary."""

import re
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import TypeVar

import numpy as np

from nvs.errors import NvsError
from nvs.formats.files import atomic_write
from nvs.geometry.lens import Lens
from nvs.geometry.poses import pose_from_opencv, pose_to_opencv, quaternion_to_rotation, rigid, rotation_to_quaternion

Record = TypeVar("Record")

# Name: (focal lengths, distortion coefficients). The position in this table is the model's id in binary files.
CAMERA_MODELS = {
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
MODEL_FILES = tuple(f"{part}{suffix}" for part in ("cameras", "images", "points3D") for suffix in (".bin", ".txt"))
RIG_FILES = ("rigs.bin", "rigs.txt", "frames.bin", "frames.txt")  # the images' own poses include what these say

_PANORAMA_ID = 17
_WINDOWS_NAN = re.compile(r"[-+]?(nan\(\w*\)|1\.#\w+)", re.IGNORECASE)  # as its C library prints NaN and infinity
_HEADER_COUNT = re.compile(r"# Number of (?:cameras|images|points): (\d+)")
_OBSERVATION = np.dtype([("pixel", "<f8", 2), ("point", "<i8")])


@dataclass(frozen=True, eq=False)
class ModelImage:
    name: str
    lens: Lens
    pose: np.ndarray  # [4, 4], already camera-to-world with OpenGL axes
    pixels: np.ndarray  # [K, 2], the keypoints that have a 3D point
    point_indices: np.ndarray  # [K], their rows in SparseModel.points


@dataclass(frozen=True, eq=False)
class SparseModel:
    images: list[ModelImage]
    points: np.ndarray  # [N, 3] float64
    colors: np.ndarray  # [N, 3] uint8
    errors: np.ndarray  # [N], mean reprojection error in pixels
    invalid: dict[str, str] = field(default_factory=dict)  # why each named image has no usable camera
    shortfalls: dict[str, str] = field(default_factory=dict)  # a remark on each text file that lacks entries


def holds_model(folder: Path) -> bool:
    return _is_binary(folder) or ((folder / "cameras.txt").is_file() and (folder / "images.txt").is_file())


def model_files(folder: Path) -> tuple[Path, Path, Path]:
    """Return the paths of the cameras, images and points, preferring binary files. The last need not exist."""
    suffix = ".bin" if _is_binary(folder) else ".txt"
    return folder / f"cameras{suffix}", folder / f"images{suffix}", folder / f"points3D{suffix}"


def read_model(folder: Path) -> SparseModel:
    """Read the model in `folder`. An image whose camera or pose is not valid is left out."""
    cameras_path, images_path, points_path = model_files(folder)
    binary = _is_binary(folder)
    shortfalls: dict[str, str] = {}
    with _translate_errors(cameras_path) as path:
        lenses = dict(_binary_cameras(path) if binary else _text_records(path, _text_camera, shortfalls))
    with _translate_errors(points_path) as path:
        rows: list[tuple[float, ...]] = []
        if path.exists():
            rows += _binary_points(path) if binary else _text_records(path, _text_point, shortfalls)
        table = np.array(sorted(rows), np.float64).reshape(-1, 8)  # id, position, colour, error
        table = table[np.isfinite(table[:, :7]).all(1)]
    images, invalid = [], {}
    with _translate_errors(images_path) as path:
        entries = _binary_images(path) if binary else _text_records(path, _text_image, shortfalls)
        for name, camera_id, extrinsics, observed in entries:
            if camera_id not in lenses:
                cut = f"; {shortfalls[cameras_path.name]}" if cameras_path.name in shortfalls else ""
                raise ValueError(f"{name} uses camera {camera_id}, which {cameras_path.name} lacks{cut}")
            if not lenses[camera_id].is_plausible:
                invalid[name] = f"the size or parameters of camera {camera_id} in {cameras_path.name} are not valid"
            elif not (np.abs(extrinsics).max() < 1e100 and np.abs(extrinsics[:4]).max() > 1e-100):
                invalid[name] = f"its pose in {path.name} is not valid"
            else:
                pose = pose_from_opencv(rigid(quaternion_to_rotation(extrinsics[:4]), extrinsics[4:]))
                indices = np.searchsorted(table[:, 0], observed["point"])
                known = indices < len(table)
                known[known] = table[indices[known], 0] == observed["point"][known]
                images.append(ModelImage(name, lenses[camera_id], pose, observed["pixel"][known], indices[known]))
    colors = table[:, 4:7].clip(0, 255).astype(np.uint8)
    return SparseModel(images, table[:, 1:4], colors, table[:, 7], invalid, shortfalls)


def write_model(folder: Path, model: SparseModel) -> None:
    camera_ids = {lens: number for number, lens in enumerate(dict.fromkeys(image.lens for image in model.images), 1)}
    cameras, images, points = [], [], []
    for lens, number in camera_ids.items():
        values = (*(lens.fx, lens.fy)[: CAMERA_MODELS[lens.model][0]], lens.cx, lens.cy, *lens.coefficients)
        kind = list(CAMERA_MODELS).index(lens.model)
        cameras.append(struct.pack(f"<IiQQ{len(values)}d", number, kind, lens.width, lens.height, *values))
    tracks: list[list[int]] = [[] for _ in model.points]
    for number, image in enumerate(model.images, 1):
        extrinsics = pose_to_opencv(image.pose)
        observed = np.empty(len(image.pixels), _OBSERVATION)
        observed["pixel"], observed["point"] = image.pixels, image.point_indices + 1
        head = struct.pack(
            "<I7dI", number, *rotation_to_quaternion(extrinsics[:3, :3]), *extrinsics[:3, 3], camera_ids[image.lens]
        )
        images.append(head + image.name.encode() + b"\0" + struct.pack("<Q", len(observed)) + observed.tobytes())
        for slot, index in enumerate(image.point_indices.tolist()):
            tracks[index] += number, slot
    for index, track in enumerate(tracks):
        values = (index + 1, *model.points[index], *model.colors[index], model.errors[index], len(track) // 2)
        points.append(struct.pack(f"<Q3d3BdQ{len(track)}I", *values, *track))
    for part, records in ("cameras", cameras), ("images", images), ("points3D", points):
        with atomic_write(folder / f"{part}.bin") as temporary:
            temporary.write_bytes(struct.pack("<Q", len(records)) + b"".join(records))


def _is_binary(folder: Path) -> bool:
    return (folder / "cameras.bin").is_file() or (folder / "images.bin").is_file()


@contextmanager
def _translate_errors(path: Path) -> Iterator[Path]:
    try:
        yield path
    except OSError as error:
        raise NvsError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, struct.error, OverflowError) as error:
        cause = error if isinstance(error, ValueError) else "it is cut short"
        raise NvsError(
            f"{path} is not a valid COLMAP file ({cause}). Restore it, or export the model again."
        ) from error


def _parameter_count(model: str) -> int:
    if model == "EQUIRECTANGULAR":
        return 2  # its width and height
    if model not in CAMERA_MODELS:
        raise ValueError(f"the camera model {model} is unknown")
    return sum(CAMERA_MODELS[model]) + 2


def _lens(model: str, width: int, height: int, values: tuple[float, ...]) -> Lens:
    if len(values) != _parameter_count(model):
        raise ValueError(f"a {model} camera takes {_parameter_count(model)} parameters, not {len(values)}")
    if model == "EQUIRECTANGULAR":
        return Lens.panorama(width, height)
    focals = CAMERA_MODELS[model][0]
    cx, cy, *coefficients = values[focals:]
    return Lens(model, width, height, values[0], values[focals - 1], cx, cy, tuple(coefficients))


class _Cursor:
    def __init__(self, path: Path) -> None:
        self.content, self.offset = path.read_bytes(), 0

    def take(self, layout: str) -> tuple:
        values = struct.unpack_from(layout, self.content, self.offset)
        self.offset += struct.calcsize(layout)
        return values

    def records(self) -> Iterator[int]:
        yield from range(self.take("<Q")[0])
        if self.offset > len(self.content):
            raise ValueError("it is cut short")


def _binary_cameras(path: Path) -> Iterator[tuple[int, Lens]]:
    cursor, names = _Cursor(path), dict(enumerate(CAMERA_MODELS)) | {_PANORAMA_ID: "EQUIRECTANGULAR"}
    for _ in cursor.records():
        number, kind, width, height = cursor.take("<IiQQ")
        model = names.get(kind, f"number {kind}")
        yield number, _lens(model, width, height, cursor.take(f"<{_parameter_count(model)}d"))


def _binary_images(path: Path) -> Iterator[tuple[str, int, np.ndarray, np.ndarray]]:
    cursor = _Cursor(path)
    for _ in cursor.records():
        _, *extrinsics, camera_id = cursor.take("<I7dI")
        length = max(cursor.content.find(b"\0", cursor.offset) - cursor.offset, 0)
        name, count = cursor.take(f"<{length}sxQ")
        observed = np.frombuffer(cursor.take(f"{count * _OBSERVATION.itemsize}s")[0], _OBSERVATION)
        yield name.decode(errors="surrogateescape"), camera_id, np.array(extrinsics), observed


def _binary_points(path: Path) -> Iterator[tuple[float, ...]]:
    cursor = _Cursor(path)
    for _ in cursor.records():
        *row, track_length = cursor.take("<Q3d3BdQ")
        cursor.offset += 8 * track_length
        yield tuple(row)


def _text_records(
    path: Path, parse: Callable[[str, str], Record | None], shortfalls: dict[str, str]
) -> Iterator[Record]:
    """Parse each line of data, given the one that follows it, and compare their number with the header's.

    People delete entries by hand and leave the header as it is, so a shortfall is an error only if the file also ends
    within a line.
    """
    text = path.read_text(encoding="utf-8-sig", errors="surrogateescape")
    numbered = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1)]
    lines = [(number, line) for number, line in numbered if line and not line.startswith("#")]
    ends_within_a_line, count = not text.endswith("\n"), 0
    for (number, line), (next_number, following) in pairwise([*lines, (len(numbered), "")]):
        try:
            record = parse(line, following)
        except ValueError as error:
            cut = "; it may be cut short" if ends_within_a_line and next_number == len(numbered) else ""
            raise ValueError(f"line {number}: {error}{cut}") from error
        if record is not None:
            count += 1
            yield record
    if (stated := _HEADER_COUNT.search(text, 0, 1000)) and int(stated[1]) > count:
        shortfalls[path.name] = f"{path.name} has {count} of the {stated[1]} entries that its header states"
        if ends_within_a_line:
            raise ValueError(f"it is cut short, after {count} of the {stated[1]} entries that its header states")


def _fields(line: str, count: int) -> list[str]:
    """Split off the first `count` - 1 fields, and return them with the rest of the line."""
    if len(fields := line.split(maxsplit=count - 1)) < count:
        raise ValueError(f"it has {len(fields)} of at least {count} fields, which are separated by spaces")
    return fields


def _floats(words: list[str]) -> tuple[float, ...]:
    try:
        return tuple(map(float, words))
    except ValueError:
        return tuple(float("nan" if _WINDOWS_NAN.fullmatch(word) else word) for word in words)


def _text_camera(line: str, _following: str) -> tuple[int, Lens]:
    number, model, width, height, values = _fields(line, 5)
    size = _floats([width, height])
    if not all(side.is_integer() for side in size):
        raise ValueError(f"a camera's size cannot be {width}x{height}")
    return int(number), _lens(model, int(size[0]), int(size[1]), _floats(values.split()))


def _text_image(line: str, following: str) -> tuple[str, int, np.ndarray, np.ndarray] | None:
    # An image's line of observations may be empty, and editors drop empty lines. Only its first line ends in a name.
    if _lists_observations(line):
        return None
    _, *extrinsics, camera_id, name = _fields(line, 10)
    numbers = _floats(following.split()) if _lists_observations(following) else ()
    if len(numbers) % 3:
        raise ValueError("the observations that follow it do not come in threes")
    triples = np.array(numbers, np.float64).reshape(-1, 3)
    observed = np.empty(len(triples), _OBSERVATION)
    observed["pixel"], observed["point"] = triples[:, :2], np.nan_to_num(triples[:, 2], nan=-1).clip(-1, 2**53)
    return name, int(camera_id), np.array(_floats(extrinsics)), observed


def _lists_observations(line: str) -> bool:
    return bool(line) and re.fullmatch(r"-?\d*\.?\d*(e[-+]\d+)?", line.rsplit(maxsplit=1)[-1]) is not None


def _text_point(line: str, _following: str) -> tuple[float, ...]:
    *values, rest = _fields(line, 8)
    return _floats([*values, rest.split(maxsplit=1)[0]])
