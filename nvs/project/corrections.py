"""A run's corrections.json holds the poses and exposures that camera optimization fitted."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nvs.errors import NvsError
from nvs.formats.files import json_array, read_json, write_json
from nvs.geometry.se3 import apply_twists
from nvs.project.views import View


@dataclass(frozen=True)
class Exposure:
    """A photo shows the scene's sRGB colour times exp(log_gains + vignetting . (r^2, r^4)).

    r is the distance from the principal point, with half the picture's diagonal as 1.
    """

    log_gains: np.ndarray  # [3]
    vignetting: np.ndarray  # [2]


@dataclass(frozen=True)
class Corrections:
    """The keys are the names of the training and the held-out views. What the run does not correct is empty."""

    twists: dict[str, np.ndarray]  # [6] each; see nvs.geometry.se3
    log_gains: dict[str, np.ndarray]  # [3] each
    vignetting: np.ndarray  # [2]

    @classmethod
    def none(cls) -> "Corrections":
        return cls({}, {}, np.zeros(2))

    def __bool__(self) -> bool:
        return bool(self.twists or self.log_gains)

    def refined(self, view: View) -> View:
        if view.name not in self.twists:
            return view
        return replace(view, camera=view.camera.at(apply_twists(view.camera.pose, self.twists[view.name])))

    def exposure(self, view: View) -> Exposure | None:
        return Exposure(self.log_gains[view.name], self.vignetting) if view.name in self.log_gains else None


def write_corrections(path: Path, corrections: Corrections) -> None:
    twists = {name: twist.tolist() for name, twist in corrections.twists.items()}
    log_gains = {name: gains.tolist() for name, gains in corrections.log_gains.items()}
    write_json(path, {"twists": twists, "log_gains": log_gains, "vignetting": corrections.vignetting.tolist()})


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
        return Corrections(
            by_name(content["twists"], 6), by_name(content["log_gains"], 3), numbers(content["vignetting"], 2)
        )
    except (NvsError, KeyError, TypeError, ValueError) as error:
        raise NvsError(f"{path} is missing or damaged. Restore it, or start a new run with `nvs train`.") from error
