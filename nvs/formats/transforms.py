"""transforms.json, in the dialects of nerfstudio, instant-ngp and the Blender scenes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import numpy as np

from nvs.errors import NvsError
from nvs.formats.files import read_json, write_json
from nvs.formats.names import folded
from nvs.geometry.lens import Lens
from nvs.geometry.poses import nearest_rotation, rigid

Split = Literal["train", "val", "test"]

_SPLITS: tuple[Split, ...] = ("val", "test", "train")  # a picture in several lists belongs to the last
_FOCAL_KEYS = ("fl_x", "fl_y", "x_fov", "y_fov", "camera_angle_x", "camera_angle_y")
_DISTORTION_KEYS = ("k1", "k2", "k3", "k4", "p1", "p2")
_PERSPECTIVE_MODELS = ("OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "SIMPLE_RADIAL", "RADIAL")


@dataclass(frozen=True, eq=False)
class Frame:
    file_path: str  # with forward slashes
    pose: np.ndarray  # [4, 4]
    intrinsics: dict[str, float]  # under the file's own keys; see `lens`
    model: str = "POLYNOMIAL"  # or OPENCV_FISHEYE, or EQUIRECTANGULAR
    mask_path: str | None = None
    split: Split | None = None
    time: float | None = None
    depth_bounds: tuple[float, float] | None = None
    panorama: str | None = None

    def lens(self, width: int, height: int) -> Lens:
        """The lens, at the size that the file states. Where it states none, the picture's own size is used."""
        stated = self.intrinsics
        width, height = round(stated.get("w", width)), round(stated.get("h", height))
        if self.model == "EQUIRECTANGULAR":
            return Lens.panorama(width, height)
        fx, fy = self._focal("x", width), self._focal("y", height)
        k1, k2, k3, k4, p1, p2 = (stated.get(key, 0.0) for key in _DISTORTION_KEYS)
        coefficients = (k1, k2, k3, k4) if self.model == "OPENCV_FISHEYE" else (k1, k2, p1, p2, k3, k4)
        cx, cy = stated.get("cx", width / 2), stated.get("cy", height / 2)
        return Lens(self.model, width, height, fx or fy, fy or fx, cx, cy, coefficients)

    def _focal(self, axis: str, pixels: int) -> float:
        stated = self.intrinsics
        if f"{axis}_fov" in stated:
            return pixels / 2 / math.tan(math.radians(stated[f"{axis}_fov"]) / 2)
        if f"fl_{axis}" not in stated and f"camera_angle_{axis}" in stated:
            return pixels / 2 / math.tan(stated[f"camera_angle_{axis}"] / 2)
        return stated.get(f"fl_{axis}", 0.0)


@dataclass(frozen=True)
class Transforms:
    frames: list[Frame]
    points_path: str | None = None


def read_transforms(path: Path) -> Transforms:
    top = read_json(path)
    if not isinstance(top, dict) or not isinstance(top.get("frames"), list):
        raise NvsError(f'{path} has no list of "frames", so it holds no camera poses. Export it again.')
    place = "its top level"
    try:
        splits = {_path(name): split for split in _SPLITS for name in _list(top, f"{split}_filenames")}
        points_path = _path(top["ply_file_path"]) if top.get("ply_file_path") else None
        frames = []
        for number, entry in enumerate(top["frames"], 1):
            place = f"frame {number}"
            if not isinstance(entry, dict):
                raise ValueError("it is not an object")
            if isinstance(name := entry.get("file_path"), str):
                place += f" ({name})"
            frames.append(_frame(top, {key: value for key, value in entry.items() if value is not None}, splits))
    except ValueError as error:
        raise NvsError(f"{path} is not valid at {place}: {error}. Correct it, or export it again.") from error
    return Transforms(frames, points_path)


def write_transforms(path: Path, transforms: Transforms) -> None:
    """Write pinhole frames for nerfstudio, whose parser wants each key in one place, and all splits or none."""
    frames = transforms.frames
    shared = frames[0].intrinsics if all(frame.intrinsics == frames[0].intrinsics for frame in frames) else {}
    top: dict[str, Any] = {"camera_model": "PINHOLE", **shared}
    if transforms.points_path:
        top["ply_file_path"] = transforms.points_path
    if any(frame.split for frame in frames):
        lists = {split: [frame.file_path for frame in frames if frame.split == split] for split in _SPLITS}
        lists["val"] = lists["val"] or lists["test"]  # nerfstudio evaluates on val while it trains
        top |= {f"{split}_filenames": names for split, names in lists.items()}
    top["frames"] = []
    for frame in frames:
        entry = {"file_path": frame.file_path, "mask_path": frame.mask_path, **({} if shared else frame.intrinsics)}
        extras = {"time": frame.time, "depth_bounds": frame.depth_bounds, "panorama": frame.panorama}
        extras |= {"transform_matrix": frame.pose.tolist()}
        top["frames"].append({key: value for key, value in (entry | extras).items() if value is not None})
    write_json(path, top)


def listed_file(folder: Path, name: str) -> Path:
    """A dataset from Windows or a Mac may spell letter case or accents one way in its lists, and another on disk."""
    if (folder / name).is_file():
        return folder / name
    path = folder
    for part in PurePosixPath(name).parts:
        if not (path / part).exists():
            twins = _spellings(path, path.stat().st_mtime_ns).get(folded(part), []) if path.is_dir() else []
            if len(twins) != 1:
                return folder / name
            part = twins[0]
        path = path / part
    return path


@lru_cache(maxsize=8)
def _spellings(folder: Path, _changed: int) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for path in folder.glob("*"):
        names.setdefault(folded(path.name), []).append(path.name)
    return names


def _frame(top: dict[str, Any], entry: dict[str, Any], splits: dict[str, Split]) -> Frame:
    own_focal = any(key in entry for key in _FOCAL_KEYS)  # then it wins, however the top level spells its own
    values = {key: value for key, value in top.items() if value is not None and not (own_focal and key in _FOCAL_KEYS)}
    values |= entry
    values = dict(zip(_DISTORTION_KEYS, _list(values, "distortion_params"), strict=False)) | values
    keys = ("w", "h", "cx", "cy", *_FOCAL_KEYS, *_DISTORTION_KEYS)
    intrinsics = {key: _number(key, values[key]) for key in keys if key in values}
    model = _model(values)
    if model != "EQUIRECTANGULAR" and not any(key in intrinsics for key in _FOCAL_KEYS):
        raise ValueError('it has no focal length ("fl_x" or "camera_angle_x")')
    for key, value in intrinsics.items():
        limit = math.pi if key.startswith("camera_angle") else 180 if key.endswith("fov") else math.inf
        if key in ("w", "h", *_FOCAL_KEYS) and not (0.5 if key in ("w", "h") else 0) < value < limit:
            raise ValueError(f'"{key}" cannot be {value:g}')
    file_path = _path(entry.get("file_path"))
    bounds = [_number("depth_bounds", value) for value in _list(entry, "depth_bounds")]
    return Frame(
        file_path,
        _pose(entry.get("transform_matrix")),
        intrinsics,
        model,
        mask_path=_path(entry["mask_path"]) if entry.get("mask_path") else None,
        split=splits.get(file_path),
        time=_number("time", entry["time"]) if "time" in entry else None,
        depth_bounds=(min(bounds), max(bounds)) if bounds else None,
        panorama=str(entry["panorama"]) if "panorama" in entry else None,
    )


def _model(values: dict[str, Any]) -> str:
    model = "EQUIRECTANGULAR" if values.get("latlong") else values.get("camera_model", "OPENCV")
    if values.get("equirectangular") or "ftheta_p0" in values:  # instant-ngp's own, of which the first is equal-area
        model = "equirectangular" if values.get("equirectangular") else "ftheta"
    if model in _PERSPECTIVE_MODELS:
        return "OPENCV_FISHEYE" if values.get("is_fisheye") is True else "POLYNOMIAL"
    if model not in ("OPENCV_FISHEYE", "EQUIRECTANGULAR"):
        raise ValueError(
            f"the camera model {model!r} is not one of PINHOLE, OPENCV, OPENCV_FISHEYE and EQUIRECTANGULAR"
        )
    return str(model)


def _list(values: dict[str, Any], key: str) -> Sequence[Any]:
    if not isinstance(found := values.get(key) or [], list):
        raise ValueError(f'"{key}" must be a list')
    return found


def _path(value: Any) -> str:
    if not isinstance(value, str) or not value or "\0" in value:
        raise ValueError(f"a file's path is missing or is not text ({value!r:.40})")
    return PurePosixPath(value.replace("\\", "/")).as_posix()


def _number(key: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e300:
        raise ValueError(f'"{key}" must be a number, not {value!r:.40}')
    return float(value)


def _pose(rows: Any) -> np.ndarray:
    cells = np.array(rows, object)
    if cells.shape not in ((4, 4), (3, 4)):
        raise ValueError('"transform_matrix" must have 3 or 4 rows of 4 numbers')
    matrix = np.array([[_number("transform_matrix", value) for value in row] for row in cells])
    if len(matrix) == 4 and not np.allclose(matrix[3], (0, 0, 0, 1), atol=1e-3):
        raise ValueError('the last row of "transform_matrix" must be 0 0 0 1; it may be transposed')
    linear = matrix[:3, :3]
    rotation = nearest_rotation(linear)
    if not np.abs(linear - rotation).max() < 0.02:
        raise ValueError('"transform_matrix" mirrors, scales or shears, so it is not a camera pose')
    # An exact rotation keeps its bits, so that a project's cameras read the same on every machine.
    return rigid(linear if np.abs(linear - rotation).max() < 1e-9 else rotation, matrix[:3, 3])
