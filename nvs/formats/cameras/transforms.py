"""This module reads and writes transforms.json, in the dialects of nerfstudio, instant-ngp and the Blender scenes."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import numpy as np

from nvs.errors import NvsError
from nvs.formats.files import read_json, write_json
from nvs.formats.names import fold_name
from nvs.geometry.lens import Lens
from nvs.geometry.poses import nearest_rotation, rigid

Split = Literal["train", "val", "test"]

_SPLITS: tuple[Split, ...] = ("val", "test", "train")  # a picture in several lists belongs to the last
_FOCAL_KEYS = ("fl_x", "fl_y", "x_fov", "y_fov", "camera_angle_x", "camera_angle_y")
_DISTORTION_KEYS = ("k1", "k2", "k3", "k4", "p1", "p2")
_PERSPECTIVE_MODELS = ("OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "SIMPLE_RADIAL", "RADIAL")
_KEYS = {
    *("frames", "file_path", "mask_path", "ply_file_path", "depth_file_path", "depth_path", "depth_bounds", "time"),
    *("transform_matrix", "transform_matrix_start", "transform_matrix_end", "from_mitsuba", "normal_mts_args"),
    *("w", "h", "cx", "cy", *_FOCAL_KEYS, *_DISTORTION_KEYS, "distortion_params", "camera_model", "is_fisheye"),
    *("exposure_value", "latlong", "panorama", "up", "orientation_override", "white_transparent", "black_transparent"),
    *(
        "enable_ray_loading",
        "enable_depth_loading",
        "integer_depth_scale",
        *(f"{split}_filenames" for split in _SPLITS),
    ),
}
# These tell another trainer how to work, or record how the file was made. They change no camera and no picture.
_HINTS = {
    *("aabb_scale", "aabb", "render_aabb", "scale", "offset", "sharpness", "sharpen", "importance_sampling"),
    *("n_extra_learnable_dims", "fix_premult"),
    *("applied_transform", "applied_scale", "colmap_im_id", "rotation", "camera_twist"),
}
_REMEDY = "Correct it, or give the folder of pictures instead, and their poses will be estimated."
_STRING_OR_COMMENT = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*"?)|//[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)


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
    depth_path: str | None = None
    velocity: np.ndarray | None = None  # [6]; see nvs.project.views
    exposure_value: float | None = None

    def lens(self, width: int, height: int) -> Lens:
        """Return the intrinsics at the size that the file states. If it states none, the image's own size is used."""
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
class InvalidFrame:
    number: int  # from 1
    file_path: str
    cause: str


@dataclass(frozen=True)
class Transforms:
    frames: list[Frame]
    points_path: str | None = None
    # The rest is found by reading, and is not written.
    invalid: Sequence[InvalidFrame] = ()
    up: tuple[float, ...] | None = None  # a unit vector in the poses' frame, if the file says which way is up
    transparent: tuple[int, ...] = ()  # grey levels that stand for empty space: 0, 255 or both
    loads_rays: bool = True  # whether instant-ngp would take a picture's rays from a rays_NAME.dat beside it
    depth_unit: float | None = (
        None  # of the values in its depth maps, in the poses' units; None if they are switched off
    )
    unread_keys: Sequence[str] = ()  # those that are set, and could bear on cameras or pictures
    unmatched_splits: Sequence[str] = ()  # paths in a split's list that no frame has


class _CommentedJsonDecoder(json.JSONDecoder):
    """instant-ngp allows C's comments. They become blanks, so that an error's line and column stay right."""

    def decode(self, s: str, *rest: Any) -> Any:
        return super().decode(_STRING_OR_COMMENT.sub(lambda found: found[1] or re.sub(".", " ", found[0]), s), *rest)


def read_commented_json(path: Path) -> Any:
    return read_json(path, _CommentedJsonDecoder)


def read_transforms(path: Path, *, skip_invalid: bool = False, needs_pictures: bool = True) -> Transforms:
    """Read any dialect. With `skip_invalid`, frames with invalid cameras are set aside if some other frame is valid."""
    top = read_commented_json(path)
    if not isinstance(top, dict) or not isinstance(top.get("frames"), list):
        raise NvsError(
            f'{path} has no list of "frames", so it is not a transforms.json of nerfstudio, instant-ngp or Blender. '
            "Give such a file, or the folder of pictures, whose poses will then be estimated."
        )
    top = _without_nulls(top)
    place, frames, invalid, keys = "its top level", [], [], _set_keys(top)
    try:
        splits = {listed_path(name): split for split in _SPLITS for name in _list(top, f"{split}_filenames")}
        points_path = listed_path(top["ply_file_path"]) if top.get("ply_file_path") else None
        up, depth_unit = _up(top), _number("integer_depth_scale", top.get("integer_depth_scale", 0.001))
        for number, entry in enumerate(top["frames"], 1):
            place = f"frame {number}"
            if not isinstance(entry, dict):
                raise ValueError("it is not an object")
            file_path = listed_path(entry.get("file_path") or (None if needs_pictures else str(number)))
            keys |= _set_keys(entry)
            try:
                frames.append(_frame(file_path, top, _without_nulls(entry), splits.get(file_path)))
            except ValueError as error:
                invalid.append(InvalidFrame(number, file_path, str(error)))
        if invalid and not (skip_invalid and frames):
            place = f"frame {invalid[0].number} ({invalid[0].file_path})"
            raise ValueError(invalid[0].cause)
    except ValueError as error:
        raise NvsError(f"{path} cannot be used, at {place}: {error}. {_REMEDY}") from error
    return Transforms(
        frames,
        points_path,
        invalid,
        up,
        transparent=tuple(level for level, name in ((0, "black"), (255, "white")) if top.get(f"{name}_transparent")),
        loads_rays=bool(top.get("enable_ray_loading", True)),
        depth_unit=depth_unit if top.get("enable_depth_loading", True) else None,
        unread_keys=sorted(keys - _KEYS - _HINTS),
        unmatched_splits=sorted(set(splits) - {frame.file_path for frame in frames} - {f.file_path for f in invalid}),
    )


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
        extras |= {"camera_twist": None if frame.velocity is None else frame.velocity.tolist()}
        extras |= {"exposure_value": frame.exposure_value}
        extras |= {"depth_file_path": frame.depth_path, "transform_matrix": frame.pose.tolist()}
        top["frames"].append({key: value for key, value in (entry | extras).items() if value is not None})
    write_json(path, top)


def listed_file(folder: Path, name: str) -> Path:
    """Find a file that a dataset lists. From Windows or a Mac, its case or accents may be different on disk."""
    if (folder / name).is_file():
        return folder / name
    path = folder
    for part in PurePosixPath(name).parts:
        if not (path / part).exists():
            matches = _spellings(path, path.stat().st_mtime_ns).get(fold_name(part), []) if path.is_dir() else []
            if len(matches) != 1:
                return folder / name
            part = matches[0]
        path = path / part
    return path


def rotation_without_scale(linear: np.ndarray) -> np.ndarray | None:
    """Remove a uniform scale from [3, 3], such as a Blender camera has. Return None if no rotation is left."""
    rotation = nearest_rotation(linear)
    scale = np.sum(rotation * linear) / 3
    return rotation if np.abs(linear - scale * rotation).max() < 0.02 * scale else None


@lru_cache(maxsize=8)
def _spellings(folder: Path, _changed: int) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for path in folder.glob("*"):
        names.setdefault(fold_name(path.name), []).append(path.name)
    return names


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _set_keys(values: dict[str, Any]) -> set[str]:
    """Return the keys whose values are not zero, false, empty, or a list of zeros."""
    return {key for key, value in values.items() if (any(value) if isinstance(value, list) else value)}


def _up(top: dict[str, Any]) -> tuple[float, ...] | None:
    """Return the up vector. instant-ngp states it, and it is Z if nerfstudio is told to leave the poses as they are."""
    if top.get("orientation_override") == "none":
        return 0.0, 0.0, 1.0
    if not (vector := [_number("up", value) for value in _list(top, "up")]):
        return None
    if len(vector) != 3 or not any(vector):
        raise ValueError('"up" must be three numbers that are not all zero')
    return tuple(value / math.hypot(*vector) for value in vector)


def _frame(file_path: str, top: dict[str, Any], entry: dict[str, Any], split: Split | None) -> Frame:
    own_focal = any(key in entry for key in _FOCAL_KEYS)  # then it wins, however the top level spells its own
    values = {key: value for key, value in top.items() if not (own_focal and key in _FOCAL_KEYS)}
    values |= entry
    values = dict(zip(_DISTORTION_KEYS, _list(values, "distortion_params"), strict=False)) | values
    keys = ("w", "h", "cx", "cy", *_FOCAL_KEYS, *_DISTORTION_KEYS)
    intrinsics = {key: _number(key, values[key]) for key in keys if key in values}
    model = _model(values)
    if model != "EQUIRECTANGULAR" and not any(key in intrinsics for key in _FOCAL_KEYS):
        others = [key for key in values if re.fullmatch("f|fx|k|.*(focal|intrinsic|fov).*", key, re.IGNORECASE)]
        unread = f', and "{others[0]}" is not a key of this format' if others else ""
        raise ValueError(f'it has no focal length as "fl_x" or "camera_angle_x"{unread}')
    for key, value in intrinsics.items():
        limit = math.pi if key.startswith("camera_angle") else 180 if key.endswith("fov") else math.inf
        if key in ("w", "h", *_FOCAL_KEYS) and not (0.5 if key in ("w", "h") else 0) < value < limit:
            raise ValueError(f'"{key}" cannot be {value:g}')
    depth_path = entry.get("depth_file_path") or entry.get("depth_path")
    bounds = [_number("depth_bounds", value) for value in _list(entry, "depth_bounds")]
    if len(velocity := [_number("camera_twist", value) for value in _list(entry, "camera_twist")]) not in (0, 6):
        raise ValueError('"camera_twist" must have 6 numbers')
    return Frame(
        file_path,
        _frame_pose(entry, values),
        intrinsics,
        model,
        mask_path=listed_path(entry["mask_path"]) if entry.get("mask_path") else None,
        split=split,
        time=_number("time", entry["time"]) if "time" in entry else None,
        depth_bounds=(min(bounds), max(bounds)) if bounds else None,
        exposure_value=_number("exposure_value", entry["exposure_value"]) if "exposure_value" in entry else None,
        panorama=str(entry["panorama"]) if "panorama" in entry else None,
        depth_path=listed_path(depth_path) if isinstance(depth_path, str) else None,
        velocity=np.array(velocity) if velocity else None,
    )


def _model(values: dict[str, Any]) -> str:
    model = "EQUIRECTANGULAR" if values.get("latlong") else values.get("camera_model", "OPENCV")
    for key, kind in ("equirectangular", "equal-area"), ("orthographic", "orthographic"), ("ftheta_p0", "f-theta"):
        if values.get(key) or (key == "ftheta_p0" and key in values):  # these are instant-ngp's own
            raise ValueError(f'"{key}" asks for an {kind} projection, which is not supported')
    if model in _PERSPECTIVE_MODELS:
        return "OPENCV_FISHEYE" if values.get("is_fisheye") in (True, "true", "True") else "POLYNOMIAL"
    if model not in ("OPENCV_FISHEYE", "EQUIRECTANGULAR"):
        raise ValueError(
            f"the camera model {model!r} is not one of PINHOLE, OPENCV, OPENCV_FISHEYE and EQUIRECTANGULAR"
        )
    return str(model)


def _list(values: dict[str, Any], key: str) -> Sequence[Any]:
    if not isinstance(found := values.get(key) or [], list):
        raise ValueError(f'"{key}" must be a list')
    return found


def listed_path(value: Any) -> str:
    """Return a path that a camera file states, with forward slashes."""
    if not isinstance(value, str) or not value or "\0" in value:
        raise ValueError(f"a file's path is missing or is not text ({value!r:.40})")
    return PurePosixPath(value.replace("\\", "/")).as_posix()


def _number(key: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e300:
        raise ValueError(f'"{key}" must be a number, not {value!r:.40}')
    return float(value)


def _frame_pose(entry: dict[str, Any], values: dict[str, Any]) -> np.ndarray:
    pose = _pose(entry, "transform_matrix_start" if "transform_matrix_start" in entry else "transform_matrix")
    if "transform_matrix_end" in entry:
        # instant-ngp exposes the pixel (u, v) at the time A + B u + C v + D t of the way from start to end, with u, v
        # and t from 0 to 1. One pose must serve for the whole picture, so it is that of the middle.
        terms = [_number("rolling_shutter", value) for value in _list(values, "rolling_shutter")]
        fraction = min(max(sum(terms[:1]) + sum(terms[1:4]) / 2, 0), 1)
        blend = (1 - fraction) * pose + fraction * _pose(entry, "transform_matrix_end")
        pose = rigid(nearest_rotation(blend[:3, :3]), blend[:3, 3])
    if values.get("from_mitsuba", "normal_mts_args" in values):
        pose = pose * (-1, 1, -1, 1)  # Mitsuba's cameras have x left and z forward
    return pose


def _pose(entry: dict[str, Any], key: str) -> np.ndarray:
    """Return the pose [4, 4] under `key`, without any uniform scale."""
    rows = entry.get(key)
    if not (
        isinstance(rows, list) and len(rows) in (3, 4) and all(type(row) is list and len(row) == 4 for row in rows)
    ):
        raise ValueError(f'"{key}" must have 3 or 4 rows of 4 numbers')
    numbers = [[_number(key, value) for value in row] for row in rows]
    *shift, weight = numbers[3] if len(numbers) == 4 else (0, 0, 0, 1)
    if max(map(abs, shift)) > 1e-3 * abs(weight):
        raise ValueError(f'the last row of "{key}" must be 0 0 0 1; it may be transposed')
    if abs(weight) < 1e-100 or max(abs(value) for row in numbers for value in row) > 1e100:
        raise ValueError(f'"{key}" ends in {weight:g} or has a huge number, so it is not a camera pose')
    matrix = np.array(numbers[:3]) / (1 if abs(weight - 1) <= 1e-3 else weight)  # homogeneous, so any multiple will do
    linear = matrix[:, :3]
    # An exact rotation keeps its bits, so that a project's cameras read the same on every machine.
    if np.abs(linear - nearest_rotation(linear)).max() < 1e-9:
        return rigid(linear, matrix[:, 3])
    if (rotation := rotation_without_scale(linear)) is None:
        raise ValueError(f'"{key}" mirrors, shears or scales its axes unequally, so it is not a camera pose')
    return rigid(rotation, matrix[:, 3])
