"""The viewpoints of the camera paths that nvs makes up from a capture."""

from collections.abc import Callable, Sequence

import numpy as np

from nvs.errors import NvsError
from nvs.geometry.orbit import orbit, spiral
from nvs.geometry.paths import interpolate, typical_camera, visiting_order
from nvs.models.interface import Model, Viewpoint
from nvs.project.views import View
from nvs.rendering.pictures import viewpoint_of
from nvs.rendering.survey import depth_percentile, survey

FRAME_RATE = 30

# From the photos' poses [N, 4, 4], their distance from the scene and the number of frames, if given, to poses.
FLIGHTS: dict[str, Callable[[np.ndarray, float, int | None], np.ndarray]] = {
    "orbit": lambda poses, distance, frames: orbit(poses, distance, frames or 6 * FRAME_RATE),
    "spiral": lambda poses, distance, frames: spiral(poses, distance, frames or 10 * FRAME_RATE),
    "interpolate": lambda poses, distance, frames: interpolate(
        poses[visiting_order(poses, distance)], distance, frames
    ),
}


def plan_flight(name: str, model: Model, views: Sequence[View], frames: int | None) -> list[Viewpoint]:
    views = views
    distance = depth_percentile(survey(model, [viewpoint_of(view) for view in views], faint=True), 50)
    if distance is None:
        raise NvsError("The model shows no surface from the photos' cameras. Train for longer with `nvs train --time`.")
    camera = typical_camera([view.camera for view in views])
    poses = FLIGHTS[name](np.array([view.camera.pose for view in views]), distance, frames)
    return [Viewpoint(camera.at(pose)) for pose in poses]
