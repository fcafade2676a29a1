"""This module holds what the viewer shows besides the model, and the transform into viser's coordinates."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import viser

from nvs.geometry.camera import Camera
from nvs.geometry.focus import typical_depths
from nvs.geometry.keyframes import Keyframe
from nvs.geometry.paths import look_at
from nvs.geometry.poses import quaternion_to_rotation, rigid, rotation_to_quaternion
from nvs.project.directory import Project
from nvs.project.reference_poses import reference_poses
from nvs.project.runs import Run, views_to_train_on
from nvs.project.views import View

_CAMERA_DISTANCE = 3.0  # in viser's frame, from a photo's camera to what it shows
MAX_VISER_COORDINATE = 1e9  # in viser's frame, along any axis

_OPENCV_AXES = np.array([1.0, -1.0, -1.0])
_STEEP = 0.9999  # the cosine from which a camera counts as looking straight up or down
_MAX_MEASURED_CAMERAS = 200  # for finding the scene's distance


@dataclass(frozen=True, eq=False)
class ViserFrame:
    """This is the scene's frame, shifted and scaled to the size that viser's controls and clipping planes suit.

    viser's cameras have OpenCV axes, and its angles are in radians.
    """

    centre: np.ndarray  # [3] the scene's point that is viser's origin
    distance: float  # the scene's length that becomes _CAMERA_DISTANCE

    @property
    def scale(self) -> float:
        return _CAMERA_DISTANCE / self.distance

    def to_viser(self, points: np.ndarray) -> np.ndarray:
        return (points - self.centre) * self.scale

    def from_viser(self, points: np.ndarray) -> np.ndarray:
        return points / self.scale + self.centre

    def frustum(self, frame: Keyframe) -> dict[str, Any]:
        """Return the arguments that place a camera frustum in viser."""
        wxyz = rotation_to_quaternion(frame.pose[:3, :3] * _OPENCV_AXES)
        return {"fov": float(np.radians(frame.fov)), "wxyz": wxyz, "position": self.to_viser(frame.pose[:3, 3])}

    def keyframe_of(self, camera: viser.CameraHandle) -> Keyframe:
        pose = rigid(quaternion_to_rotation(camera.wxyz) * _OPENCV_AXES, self.from_viser(camera.position))
        return Keyframe(pose, float(np.degrees(camera.fov)))

    def move_camera(
        self, camera: viser.CameraHandle | viser.InitialCameraConfig, frame: Keyframe, distance: float | None = None
    ) -> None:
        """The browser's camera stays level, so a frame's roll is lost. A drag orbits the point `distance` ahead."""
        forward = -frame.pose[:3, 2]
        if abs(forward[2]) > _STEEP:  # a slight tilt keeps the heading of a camera that looks straight down
            forward = forward - 0.01 * forward[2] * frame.pose[:3, 1]
        position = self.to_viser(frame.pose[:3, 3])
        camera.position = position
        camera.look_at = position + (distance or self.distance) * self.scale * forward
        camera.fov = float(np.radians(frame.fov))


def is_valid_camera(camera: viser.CameraHandle) -> bool:
    """Kernels and path files are not to be given numbers that no camera has."""
    bounded = np.abs([*camera.wxyz, *camera.position]).max() < MAX_VISER_COORDINATE and np.abs(camera.wxyz).max() > 0.1
    return bool(bounded and 1e-3 < camera.fov < 3.1)


@dataclass(frozen=True, eq=False)
class ViewerScene:
    title: str
    cameras: list[Camera]  # from which the scene is known to look right
    distance: float  # from them to it
    references: dict[str, np.ndarray] = field(default_factory=dict)  # poses [4, 4] to save with a path
    project: Project | None = None  # None for a splat file, which has none of the rest either
    views: list[View] = field(default_factory=list)
    held_out: set[str] = field(default_factory=set)
    trained_on: list[str] = field(default_factory=list)  # in the model's order
    file_units: float = 1.0  # of a splat file: how many of its own units one of the scene's is

    @classmethod
    def of_project(cls, project: Project, run: Run | None = None) -> "ViewerScene":
        """Take the cameras as the run refined them."""
        views = project.views if run is None else list(map(run.corrections.refined, project.views))
        cameras, title = [view.camera for view in views], project.root.resolve().name
        distance = float(
            np.median(typical_depths(cameras[:: len(cameras) // _MAX_MEASURED_CAMERAS + 1], project.read_points()[0]))
        )
        untrained = cls(title, cameras, distance, reference_poses(project), project, views)
        if run is None:
            return untrained
        trained_on = [view.name for view in views_to_train_on(project, run.config.held_out, run.config.sources)]
        return replace(
            untrained, title=f"{title}: {run.name}", held_out=set(run.config.held_out), trained_on=trained_on
        )

    @property
    def training_views(self) -> list[View]:
        return [view for view in self.views if view.name not in self.held_out]

    @cached_property
    def viser_frame(self) -> ViserFrame:
        aims = [camera.position + self.distance * camera.forward for camera in self.cameras]
        return ViserFrame(np.median(aims, axis=0), self.distance)

    @property
    def positions(self) -> np.ndarray:
        """The cameras' positions [N, 3]."""
        return np.array([camera.position for camera in self.cameras])

    @property
    def overview(self) -> Keyframe:
        """This view is from behind and above the first camera, and far enough to show the others."""
        centre, (x, y, _) = self.viser_frame.centre, -self.cameras[0].forward
        radius, bearing = np.quantile(np.linalg.norm(self.positions - centre, axis=1), 0.9), np.arctan2(y, x)
        return Keyframe(look_at(centre + 2 * radius * np.array([np.cos(bearing), np.sin(bearing), 0.7]), centre), 50)
