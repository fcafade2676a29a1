"""From the options of `nvs render` that concern the camera, to the viewpoints of its frames."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from nvs.api.path_frames import file_to_scene, path_in_scene
from nvs.api.subjects import Subject
from nvs.arguments import check_choice, check_count, check_number
from nvs.errors import NvsError
from nvs.formats.camera_path import (
    DEFAULT_FPS,
    FPS_RANGE,
    MAX_FRAMES,
    MAX_SIDE,
    CameraPath,
    frame_count,
    read_camera_path,
)
from nvs.geometry.keyframes import Keyframe, resample_path
from nvs.geometry.paths import reframed, typical_camera
from nvs.models.base import Viewpoint
from nvs.project.reference_poses import reference_poses
from nvs.project.views import View
from nvs.rendering.flights import FLIGHTS, plan_flight
from nvs.rendering.pictures import viewpoint_of

SPLITS = ("train", "test")

_PHOTOS_PER_SECOND = 4


@dataclass(frozen=True)
class Route:
    """As `nvs.render` describes these. They are checked here, before the slow work."""

    path: str
    size: tuple[int, int] | None
    frames: int | None
    seconds: float | None
    fps: float | None
    radius: float | None
    height: float | None
    path_frame: str | Path | None
    dataparser: str | Path | None

    def __post_init__(self) -> None:
        if not self.is_file:
            check_choice("--path", self.path, [*FLIGHTS, *SPLITS, "FILE.json"])
        if self.size is not None:
            for side in self.size:
                check_count("Each side of --size", side, 1, MAX_SIDE)
        if self.frames is not None:
            if self.path in SPLITS:
                raise NvsError(f"--path {self.path} renders one picture for each photo. Leave out --frames.")
            check_count("--frames", self.frames, 1, MAX_FRAMES)
        if self.fps is not None:
            check_number("--fps", self.fps, *FPS_RANGE)
            if self.seconds is not None and (self.frames is not None or self.path in SPLITS):
                raise NvsError("The number of frames is fixed, so --duration and --fps set each other. Leave out one.")
        for option, value, limits in (("--radius", self.radius, (0.01, 100)), ("--height", self.height, (-10, 10))):
            if value is not None:
                if not (self.path in FLIGHTS and FLIGHTS[self.path].loops):
                    raise NvsError(f"{option} shapes an orbit or a spiral. Leave it out, or choose such a --path.")
                check_number(option, value, *limits)

    @property
    def is_file(self) -> bool:
        return self.path.lower().endswith(".json")

    def for_file(self, path: CameraPath, subject: Subject) -> CameraPath:
        """A path in the scene's frame, as it is to be saved. The options describe it unless they describe an input."""
        path = replace(path, references=reference_poses(subject.run.project) if subject.run else subject.references)
        if self.is_file:
            return path
        return path.transformed(np.linalg.inv(file_to_scene(self.path_frame, self.dataparser, subject)))

    def pace(self, usual_seconds: float, usual_fps: float, count: int | None) -> tuple[int, float]:
        """The number of frames, which is `count` if that is given, and how many are shown each second."""
        if count is not None and self.seconds is not None:
            check_number("The frames a second that --duration leads to", count / self.seconds, *FPS_RANGE)
            return count, count / self.seconds
        fps = self.fps or usual_fps
        return count or frame_count(self.seconds or usual_seconds, fps), fps


@dataclass(frozen=True)
class Shots:
    viewpoints: list[Viewpoint]
    fps: float
    loop: bool = False
    views: list[View] = field(default_factory=list)  # if the viewpoints are photos' own
    keyframes: list[Keyframe] = field(default_factory=list)  # if they were made from any


def plan(route: Route, subject: Subject, usual_fps: float | None) -> Shots:
    """`usual_fps` is the output's, if it has a preference."""
    if route.is_file:
        return _from_file(route, subject, usual_fps)
    shots = _photos(route, subject) if route.path in SPLITS else _flight(route, subject, usual_fps or DEFAULT_FPS)
    if route.size is None:
        return shots
    return replace(
        shots, viewpoints=[replace(each, camera=reframed(each.camera, *route.size)) for each in shots.viewpoints]
    )


def _photos(route: Route, subject: Subject) -> Shots:
    if (run := subject.run) is None:
        raise NvsError(f"A splat file has no photos for --path {route.path}. Use orbit, spiral or a path file.")
    views = run.training_views if route.path == "train" else run.held_out_views
    if not views:
        otherwise = ", or `nvs train --holdout 8` first" if run.project.has_poses else ""
        raise NvsError(f"The run '{run.name}' held no photos out. Use --path train{otherwise}.")
    return Shots(list(map(viewpoint_of, views)), route.pace(0, _PHOTOS_PER_SECOND, len(views))[1], views=views)


def _flight(route: Route, subject: Subject, usual_fps: float) -> Shots:
    distance = subject.distance()
    usual_seconds = len(plan_flight(route.path, subject.poses, distance, None)) / DEFAULT_FPS
    count, fps = route.pace(usual_seconds, usual_fps, route.frames)
    poses = plan_flight(route.path, subject.poses, distance, count, route.radius or 1, route.height or 0)
    camera = typical_camera([viewpoint.camera for viewpoint in subject.viewpoints])
    return Shots([Viewpoint(camera.at(pose)) for pose in poses], fps, FLIGHTS[route.path].loops)


def _from_file(route: Route, subject: Subject, usual_fps: float | None) -> Shots:
    file = Path(route.path)
    path = path_in_scene(read_camera_path(file), file, route.path_frame, route.dataparser, subject)
    count, fps = route.pace(path.seconds, min(path.fps, usual_fps or path.fps), route.frames)
    size = route.size or (path.width, path.height)
    viewpoints = [
        Viewpoint(frame.camera(*size), frame.time) for frame in resample_path(path.frames, count, loop=path.loop)
    ]
    return Shots(viewpoints, fps, path.loop, keyframes=path.keyframes)
