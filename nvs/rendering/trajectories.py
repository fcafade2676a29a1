"""This module turns the camera options of `nvs render` into the viewpoints of its frames.

A path is a trajectory that is fitted to the capture (nvs.geometry.orbit and fly_through), the photos' own cameras, or a
path file.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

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
from nvs.geometry.fly_through import fly_through
from nvs.geometry.focus import typical_depths
from nvs.geometry.framing import Subject, frame_alone, frame_in_scene, is_room, zoomed
from nvs.geometry.keyframes import Keyframe, resample_path
from nvs.geometry.orbit import orbit, orbit_focus, resize_orbit, spiral, suits_orbit
from nvs.geometry.paths import central_pose, reframed, typical_camera
from nvs.geometry.poses import invert_rigid, transform_points
from nvs.geometry.selection import Selection
from nvs.models.base import Viewpoint
from nvs.project.reference_poses import reference_poses
from nvs.project.runs import Run
from nvs.project.views import View
from nvs.rendering.channels import viewpoint_of
from nvs.rendering.depth import render_coarse_depth
from nvs.rendering.path_coordinates import file_to_scene, path_in_scene
from nvs.rendering.scene import LoadedScene

SPLITS = ("train", "test")
FLY_THROUGH = "interpolate"
_PHOTOS_PER_SECOND = 4
_SURFACE_VIEWS = 48  # the depth maps that tell a fly-through where the surfaces are
_EDITABLE_KEYFRAMES = 12  # in a saved path that was not made from keyframes


@dataclass(frozen=True)
class Trajectory:
    # It maps the photos' poses [N, 4, 4], their distance from the scene and an optional count to poses [frames, 4, 4].
    poses: Callable[[np.ndarray, float, int | None], np.ndarray]
    loops: bool  # if so, it has a radius and a height, and frames a subject


TRAJECTORIES = {
    "orbit": Trajectory(lambda poses, distance, frames: orbit(poses, distance, frames or 6 * DEFAULT_FPS), True),
    "spiral": Trajectory(lambda poses, distance, frames: spiral(poses, distance, frames or 10 * DEFAULT_FPS), True),
    "still": Trajectory(
        lambda poses, distance, frames: np.stack([central_pose(poses, distance)] * (frames or 4 * DEFAULT_FPS)), False
    ),
}


@dataclass(frozen=True)
class PathOptions:
    """`nvs.render` describes these options. Making one checks them, before any slow work."""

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
            check_choice("--path", self.path, [*TRAJECTORIES, FLY_THROUGH, *SPLITS, "FILE.json"])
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
                if not self.loops:
                    raise NvsError(f"{option} shapes an orbit or a spiral. Leave it out, or choose such a --path.")
                check_number(option, value, *limits)

    @property
    def is_file(self) -> bool:
        return self.path.lower().endswith(".json")

    @property
    def loops(self) -> bool:
        return self.path in TRAJECTORIES and TRAJECTORIES[self.path].loops

    def for_file(self, path: CameraPath, scene: LoadedScene) -> CameraPath:
        """Prepare a path in the scene's frame for saving.

        --path-frame and --dataparser give its coordinates, unless they describe a path that was read.
        """
        path = replace(path, references=reference_poses(scene.run.project) if scene.run else scene.references)
        if self.is_file:
            return path
        return path.transformed(np.linalg.inv(file_to_scene(self.path_frame, self.dataparser, scene)))

    def count_and_fps(self, default_seconds: float, default_fps: float, count: int | None) -> tuple[int, float]:
        """Return the number of frames, which is `count` if that is given, and the frame rate."""
        if count is not None and self.seconds is not None:
            check_number("The frames a second that --duration leads to", count / self.seconds, *FPS_RANGE)
            return count, count / self.seconds
        fps = self.fps or default_fps
        return count or frame_count(self.seconds or default_seconds, fps), fps


@dataclass(frozen=True)
class FrameSequence:
    viewpoints: list[Viewpoint]
    fps: float
    loop: bool = False
    views: list[View] = field(default_factory=list)  # if the viewpoints are photos' own
    keyframes: list[Keyframe] = field(default_factory=list)  # if they were made from any

    @property
    def size(self) -> tuple[int, int]:
        """The width and height of the first frame."""
        return self.viewpoints[0].camera.width, self.viewpoints[0].camera.height

    def resized(self, width: int, height: int) -> "FrameSequence":
        viewpoints = [replace(each, camera=reframed(each.camera, width, height)) for each in self.viewpoints]
        return replace(self, viewpoints=viewpoints)

    def at_one_size(self, max_side: int | None) -> "FrameSequence":
        """Give every frame the most typical size, as a video needs."""
        camera = typical_camera([viewpoint.camera for viewpoint in self.viewpoints])
        camera = camera.fitted(max_side) if max_side else camera
        return self.resized(camera.width, camera.height)

    def as_path(self) -> CameraPath:
        frames = [Keyframe.of(viewpoint.camera, viewpoint.time) for viewpoint in self.viewpoints]
        spaced = np.linspace(0, len(frames) - (not self.loop), _EDITABLE_KEYFRAMES, endpoint=not self.loop)
        keyframes = self.keyframes or [frames[index] for index in np.unique(spaced.astype(int))]
        return CameraPath(frames, *self.size, self.fps, keyframes, self.loop)


def default_path(run: Run, kept: Selection) -> str:
    """Choose a fly-through for a walk, unless a crop box makes a subject of a part of it. Otherwise choose an orbit."""
    cameras, points = [view.camera for view in run.training_views], run.project.read_points()[0]
    poses = np.array([camera.pose for camera in cameras])
    has_subject = run.project.has_alpha or (kept.box is not None and not is_room(kept.box, poses[:, :3, 3]))
    if has_subject or not len(points) or suits_orbit(poses, float(np.median(typical_depths(cameras, points)))):
        return "orbit"
    return FLY_THROUGH


def plan_frames(
    options: PathOptions, scene: LoadedScene, default_fps: float | None, subject: Subject | None = None
) -> FrameSequence:
    """`default_fps` is the output format's preferred frame rate, if it has one. A loop shows the `subject` whole."""
    if options.is_file:
        return _from_file(options, scene, default_fps)
    if options.path in SPLITS:
        sequence = _from_photos(options, scene)
    elif options.path == FLY_THROUGH:
        sequence = _from_fly_through(options, scene, default_fps or DEFAULT_FPS)
    else:
        sequence = _from_trajectory(options, scene, default_fps or DEFAULT_FPS, subject)
    return sequence if options.size is None else sequence.resized(*options.size)


def _from_photos(options: PathOptions, scene: LoadedScene) -> FrameSequence:
    if (run := scene.run) is None:
        raise NvsError(f"A splat file has no photos for --path {options.path}. Use orbit, spiral or a path file.")
    views = run.training_views if options.path == "train" else run.held_out_views
    if not views:
        otherwise = ", or `nvs train --holdout 8` first" if run.project.has_poses else ""
        raise NvsError(f"The run '{run.name}' held no photos out. Use --path train{otherwise}.")
    return FrameSequence(
        list(map(viewpoint_of, views)), options.count_and_fps(0, _PHOTOS_PER_SECOND, len(views))[1], views=views
    )


def _from_fly_through(options: PathOptions, scene: LoadedScene, default_fps: float) -> FrameSequence:
    depth_maps = render_coarse_depth(scene.model, scene.viewpoints, _SURFACE_VIEWS) if scene.model.has_geometry else []
    surface = np.concatenate([np.empty((0, 3)), *(each.surface()[0] for each in depth_maps)])
    usual = fly_through(scene.poses, scene.distance(), surface)
    count, fps = options.count_and_fps(len(usual) / DEFAULT_FPS, default_fps, options.frames)
    camera = typical_camera([viewpoint.camera for viewpoint in scene.viewpoints])
    frames = resample_path([Keyframe.of(camera.at(pose)) for pose in usual], count, loop=False)
    return FrameSequence([Viewpoint(camera.at(frame.pose)) for frame in frames], fps)


def _from_trajectory(
    options: PathOptions, scene: LoadedScene, default_fps: float, subject: Subject | None
) -> FrameSequence:
    """The path is planned in the frame in which the subject stands upright."""
    levelling = np.eye(4) if subject is None or subject.levelling is None else subject.levelling
    trajectory, distance, photos = TRAJECTORIES[options.path], scene.distance(), levelling @ scene.poses
    usual = trajectory.poses(photos, distance, None)
    count, fps = options.count_and_fps(len(usual) / DEFAULT_FPS, default_fps, options.frames)
    poses, focus = trajectory.poses(photos, distance, count), orbit_focus(photos)
    camera = typical_camera([viewpoint.camera for viewpoint in scene.viewpoints])
    camera = camera if options.size is None else reframed(camera, *options.size)
    if subject is not None:  # The usual frames decide, so that the framing is the same for any number of them.
        points, framing = transform_points(levelling, subject.points), None
        if subject.is_alone:
            framing = frame_alone(camera, usual, points)
        elif focus is not None:
            framing = frame_in_scene(camera, usual, points, focus)
        if framing is not None:
            poses, camera, focus = framing.moved(poses), zoomed(camera, framing.zoom), framing.target
    if (shape := (options.radius or 1, options.height or 0)) != (1, 0):
        poses = resize_orbit(poses, focus, distance, *shape)
    return FrameSequence(
        [Viewpoint(camera.at(pose)) for pose in invert_rigid(levelling) @ poses], fps, trajectory.loops
    )


def _from_file(options: PathOptions, scene: LoadedScene, default_fps: float | None) -> FrameSequence:
    file = Path(options.path)
    path = path_in_scene(read_camera_path(file), file, options.path_frame, options.dataparser, scene)
    count, fps = options.count_and_fps(path.seconds, min(path.fps, default_fps or path.fps), options.frames)
    size = options.size or (path.width, path.height)
    viewpoints = [
        Viewpoint(frame.camera(*size), frame.time) for frame in resample_path(path.frames, count, loop=path.loop)
    ]
    return FrameSequence(viewpoints, fps, path.loop, keyframes=path.keyframes)
