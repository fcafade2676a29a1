"""What nvs states in a splat file's comments, as lines of `nvs NAME JSON`. Other programs pass over them."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nvs.formats.splats.values import MalformedError
from nvs.geometry.camera import Camera
from nvs.geometry.poses import nearest_rotation, quaternion_to_rotation, rigid, rotation_to_quaternion

MOST_CAMERAS = 24


@dataclass(frozen=True, eq=False)
class Setting:
    """How the scene was seen in training."""

    to_project: np.ndarray  # [4, 4] rigid, from the positions as stored
    cameras: list[Camera]  # in the project frame, all with one centred lens
    background: tuple[float, float, float]
    near: float
    baked_variance: float  # in square pixels; see nvs.models.splats.baking
    offset: np.ndarray = field(default_factory=lambda: np.zeros(3))  # the stored positions plus this are the source's


@dataclass(frozen=True, eq=False)
class Notes:
    antialiased: bool = False  # whether the splats, as stored, are for a renderer that keeps their coverage
    setting: Setting | None = None  # only in files that nvs wrote


def setting_lines(setting: Setting | None) -> list[str]:
    if setting is None:
        return []
    lens = setting.cameras[0]
    facts: list[tuple[str, Any]] = [("offset", setting.offset.tolist())] if setting.offset.any() else []
    facts += [
        ("to_project", (setting.to_project[:3].ravel() + 0.0).tolist()),
        ("background", _short(setting.background)),
        ("near", setting.near),
        ("baked_variance", setting.baked_variance),
        ("lens", [lens.width, lens.height, lens.fy]),
    ]
    for camera in setting.cameras:
        facts.append(("camera", _short([*camera.position, *rotation_to_quaternion(camera.pose[:3, :3])])))
    return [f"nvs {name} {json.dumps(value, separators=(',', ':'))}" for name, value in facts]


def read_setting(comments: Iterable[str]) -> Setting | None:
    stated: dict[str, list[str]] = {}
    for words in (comment.split(maxsplit=2) for comment in comments):
        if len(words) == 3 and words[0] == "nvs":
            stated.setdefault(words[1], []).append(words[2])
    if "to_project" not in stated:
        return None

    def numbers(name: str, *shape: int) -> np.ndarray:
        """[lines, *shape]"""
        values = np.array([json.loads(line) for line in stated[name][:MOST_CAMERAS]], float)
        if values.shape[1:] != shape or not (np.abs(values) < 1e15).all():
            raise ValueError(name)
        return values

    try:
        matrix, (width, height, focal) = numbers("to_project", 12)[0].reshape(3, 4), numbers("lens", 3)[0].tolist()
        places, near, variance = numbers("camera", 7), numbers("near")[0].item(), numbers("baked_variance")[0].item()
        if min(width, height, focal) < 1 or max(width, height) > 2**15 or min(near, variance) < 0:
            raise ValueError("out of range")
        if np.abs(places[:, 3:]).max(1).min() < 0.1:
            raise ValueError("no rotation")
        poses = rigid(quaternion_to_rotation(places[:, 3:]), places[:, :3])
        cameras = [Camera(int(width), int(height), focal, focal, width / 2, height / 2, pose) for pose in poses]
        red, green, blue = numbers("background", 3)[0].tolist()
        offset = numbers("offset", 3)[0] if "offset" in stated else np.zeros(3)
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise MalformedError('its comments that start with "nvs" are damaged') from error
    to_project = rigid(nearest_rotation(matrix[:, :3]), matrix[:, 3])
    return Setting(to_project, cameras, (red, green, blue), near, variance, offset)


def _short(values: Iterable[float]) -> list[float]:
    return [float(f"{value:.7g}") for value in values]
