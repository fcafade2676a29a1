"""A run's corrections.json holds the poses and exposures that it fitted, and the transients that it found."""

from base64 import b64decode, b64encode
from dataclasses import dataclass, field, replace
from pathlib import Path

import cv2
import numpy as np

from nvs.errors import NvsError
from nvs.formats.files import json_array, read_json, write_json
from nvs.geometry.se3 import apply_twists
from nvs.geometry.shutter import MOTION_SIZE
from nvs.project.views import View

GRID_SIDE = 4
# These are the parts of a photo's processing that a run may fit beside its gains, with the numbers that each has.
PART_SIZES = {
    "tone": 2,  # the curvature and the black level
    "local_gains": GRID_SIDE**2,  # a grid of log gains over the picture, in rows
    "light": 3,  # Its dot product with a pixel's normal, in the project frame, is a log gain.
}


@dataclass(frozen=True)
class Exposure:
    """A photo shows the scene's sRGB colour times exp(log_gains + vignetting . (r^2, r^4)), through a tone curve.

    r is the distance from the principal point, with half the picture's diagonal as 1. See nvs.models.exposure.
    """

    log_gains: np.ndarray  # [3]
    vignetting: np.ndarray  # [2]
    shoulder: float = 0.0  # of the camera's response curve
    parts: dict[str, np.ndarray] = field(default_factory=dict)  # some of PART_SIZES

    @property
    def curve(self) -> tuple[float, ...]:
        return self.shoulder, *np.asarray(self.parts.get("tone", (0.0, 0.0))).tolist()


@dataclass(frozen=True)
class Corrections:
    """The keys are the names of the training and the held-out views. What the run does not correct is empty."""

    twists: dict[str, np.ndarray]  # [6] each; see nvs.geometry.se3
    log_gains: dict[str, np.ndarray]  # [3] each
    vignetting: np.ndarray  # [2]
    transients: dict[str, np.ndarray] = field(default_factory=dict)  # as in `View`, for the views that show any
    motions: dict[str, np.ndarray] = field(default_factory=dict)  # of a video's frames; see nvs.geometry.shutter
    shoulder: float = 0.0
    parts: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)  # by part, as in `Exposure`, and then by view

    @classmethod
    def none(cls) -> "Corrections":
        return cls({}, {}, np.zeros(2))

    def __bool__(self) -> bool:
        """Tell whether any camera is corrected."""
        return bool(self.twists or self.log_gains or self.motions)

    def refined(self, view: View) -> View:
        if view.name in self.transients:
            view = replace(view, transients=self.transients[view.name])
        if view.name not in self.twists:
            return view
        return replace(view, camera=view.camera.at(apply_twists(view.camera.pose, self.twists[view.name])))

    def exposure(self, view: View) -> Exposure | None:
        if view.name not in self.log_gains:
            return None
        parts = {part: by_view[view.name] for part, by_view in self.parts.items()}
        return Exposure(self.log_gains[view.name], self.vignetting, self.shoulder, parts)

    @property
    def fits_light(self) -> bool:
        """Whether the light changed from photo to photo."""
        return "light" in self.parts


def write_corrections(path: Path, corrections: Corrections) -> None:
    twists = {name: twist.tolist() for name, twist in corrections.twists.items()}
    log_gains = {name: gains.tolist() for name, gains in corrections.log_gains.items()}
    cameras = {"twists": twists, "log_gains": log_gains, "vignetting": corrections.vignetting.tolist()}
    cameras |= {"motions": {name: motion.tolist() for name, motion in corrections.motions.items()}}
    cameras |= {"shoulder": corrections.shoulder}
    cameras |= {part: {name: each.tolist() for name, each in rows.items()} for part, rows in corrections.parts.items()}
    write_json(path, cameras | {"transients": {name: _to_png(mask) for name, mask in corrections.transients.items()}})


def read_corrections(path: Path, names: set[str]) -> Corrections:
    """`names` are those of the run's views."""

    def numbers(values: list[float], count: int) -> np.ndarray:
        if (array := json_array(values, [(count,)], 1e30)) is None:
            raise ValueError(f"expected {count} numbers")
        return array

    def by_name(rows: dict[str, list[float]], count: int) -> dict[str, np.ndarray]:
        return {name: numbers(rows[name], count) for name in sorted(names)} if rows != {} else {}

    try:
        content = read_json(path)
        twists, log_gains = by_name(content["twists"], 6), by_name(content["log_gains"], 3)
        transients = {name: _from_png(text) for name, text in dict(content.get("transients", {})).items()}
        motions = by_name(content.get("motions", {}), MOTION_SIZE)
        found = Corrections(twists, log_gains, numbers(content["vignetting"], 2), transients, motions)
        parts = {part: by_name(content[part], size) for part, size in PART_SIZES.items() if content.get(part)}
        return replace(found, shoulder=numbers([content.get("shoulder", 0)], 1).item(), parts=parts)
    except (NvsError, KeyError, TypeError, ValueError, cv2.error) as error:
        raise NvsError(f"{path} is missing or damaged. Restore it, or start a new run with `nvs train`.") from error


def _to_png(mask: np.ndarray) -> str:
    return b64encode(cv2.imencode(".png", mask.view(np.uint8), [cv2.IMWRITE_PNG_BILEVEL, 1])[1].tobytes()).decode()


def _from_png(text: str) -> np.ndarray:
    if (mask := cv2.imdecode(np.frombuffer(b64decode(text), np.uint8), cv2.IMREAD_GRAYSCALE)) is None:
        raise ValueError("expected a PNG")
    return mask > 0
