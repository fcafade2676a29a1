"""The camera paths that nvs makes up from a capture."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from nvs.errors import NvsError
from nvs.formats.camera_path import DEFAULT_FPS
from nvs.geometry.orbit import orbit, resize_orbit, spiral
from nvs.geometry.paths import central_pose, interpolate_poses, visiting_order
from nvs.models.base import Model, Viewpoint
from nvs.rendering.survey import depth_percentile, survey


@dataclass(frozen=True)
class Flight:
    # From the photos' poses [N, 4, 4], their distance from the scene and the number of frames, if given, to poses.
    poses: Callable[[np.ndarray, float, int | None], np.ndarray]
    loops: bool  # if so, it has a radius and a height


FLIGHTS = {
    "orbit": Flight(lambda poses, distance, frames: orbit(poses, distance, frames or 6 * DEFAULT_FPS), True),
    "spiral": Flight(lambda poses, distance, frames: spiral(poses, distance, frames or 10 * DEFAULT_FPS), True),
    "interpolate": Flight(
        lambda poses, distance, frames: interpolate_poses(poses[visiting_order(poses, distance)], distance, frames),
        False,
    ),
    "still": Flight(
        lambda poses, distance, frames: np.stack([central_pose(poses, distance)] * (frames or 4 * DEFAULT_FPS)), False
    ),
}


def viewing_distance(model: Model, viewpoints: Sequence[Viewpoint]) -> float:
    distance = depth_percentile(survey(model, viewpoints, faint=True), 50)
    if distance is None:
        raise NvsError("The model shows no surface from the photos' cameras. Train for longer with `nvs train --time`.")
    return distance


def plan_flight(
    name: str, poses: np.ndarray, distance: float, frames: int | None, radius: float = 1, height: float = 0
) -> np.ndarray:
    """[frames, 4, 4] from the photos' poses. Without `frames`, as many as suit FRAME_RATE."""
    flown = FLIGHTS[name].poses(poses, distance, frames)
    return flown if (radius, height) == (1, 0) else resize_orbit(flown, poses, distance, radius, height)
