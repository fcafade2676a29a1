"""The browser's frame: the scene's, shifted and scaled to the size that viser's controls and clipping planes suit.

viser's cameras have OpenCV axes, and its angles are in radians.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import viser

from nvs.geometry.keyframes import Keyframe
from nvs.geometry.poses import quaternion_to_rotation, rigid, rotation_to_quaternion

REACH = 3.0  # in the browser, from a photo's camera to what it shows
FARTHEST = 1e9  # in the browser, along any axis

_OPENCV_AXES = np.array([1.0, -1.0, -1.0])
_STEEP = 0.9999


@dataclass(frozen=True, eq=False)
class Space:
    centre: np.ndarray  # [3] the scene's point that is the browser's origin
    distance: float  # the scene's length that is REACH

    @property
    def scale(self) -> float:
        return REACH / self.distance

    def enter(self, points: np.ndarray) -> np.ndarray:
        return (points - self.centre) * self.scale

    def leave(self, points: np.ndarray) -> np.ndarray:
        return points / self.scale + self.centre

    def frustum(self, frame: Keyframe) -> dict[str, Any]:
        """The arguments that place one in viser."""
        turn = rotation_to_quaternion(frame.pose[:3, :3] * _OPENCV_AXES)
        return {"fov": float(np.radians(frame.fov)), "wxyz": turn, "position": self.enter(frame.pose[:3, 3])}

    def seen_by(self, camera: viser.CameraHandle) -> Keyframe:
        pose = rigid(quaternion_to_rotation(camera.wxyz) * _OPENCV_AXES, self.leave(camera.position))
        return Keyframe(pose, float(np.degrees(camera.fov)))

    def move(self, camera: viser.CameraHandle | viser.InitialCameraConfig, frame: Keyframe) -> None:
        """The browser's camera stays level, so a frame's roll is lost."""
        forward = -frame.pose[:3, 2]
        if abs(forward[2]) > _STEEP:  # a slight tilt keeps the heading of a camera that looks straight down
            forward = forward - 0.01 * forward[2] * frame.pose[:3, 1]
        position = self.enter(frame.pose[:3, 3])
        camera.position = position
        camera.look_at = position + REACH * forward
        camera.fov = float(np.radians(frame.fov))


def is_sound(camera: viser.CameraHandle) -> bool:
    """Kernels and path files are not to be given numbers that no camera has."""
    bounded = np.abs([*camera.wxyz, *camera.position]).max() < FARTHEST and np.abs(camera.wxyz).max() > 0.1
    return bool(bounded and 1e-3 < camera.fov < 3.1)
