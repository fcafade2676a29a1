"""A camera path is interpolated through keyframes with cubic splines. Z is up."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.interpolate import CubicSpline, PchipInterpolator
from scipy.spatial.transform import Rotation

from nvs.geometry.camera import Camera
from nvs.geometry.poses import align_signs, rigid, transform_poses

_STEEP = np.sin(np.radians(80))  # at a steeper pitch, yaw and roll are hard to tell apart (gimbal lock)
_LAPS = 9  # a loop is the middle lap of a spline through this many, so far from its ends that it closes smoothly
_SAMPLES = 256  # per keyframe, for measuring arc length


@dataclass(frozen=True, eq=False)
class Keyframe:
    """A camera without an image size, which is either set by the user or is one frame of a path."""

    pose: np.ndarray  # [4, 4]
    fov: float  # vertical, in degrees
    time: float | None = None  # in a dynamic scene

    @classmethod
    def of(cls, camera: Camera, time: float | None = None) -> "Keyframe":
        return cls(camera.pose, float(np.degrees(2 * np.arctan(camera.height / 2 / camera.fy))), time)

    def camera(self, width: int, height: int) -> Camera:
        focal = float(height / 2 / np.tan(np.radians(self.fov) / 2))
        return Camera(width, height, focal, focal, width / 2, height / 2, self.pose)

    def transformed(self, similarity: np.ndarray) -> "Keyframe":
        return Keyframe(transform_poses(similarity, self.pose), self.fov, self.time)


def interpolate_keyframes(
    keyframes: Sequence[Keyframe], count: int, *, loop: bool = False, distance: float | None = None
) -> list[Keyframe]:
    """Return `count` frames through the keyframes, at constant speed. A loop ends just short of its start.

    Translation, rotation and zoom all count towards the arc length, so the camera can turn on the spot. `distance` is
    the scene's depth, and defaults to the extent of the keyframes. Between level keyframes the horizon stays level.
    """
    extent = float(np.linalg.norm(np.ptp([each.pose[:3, 3] for each in keyframes], axis=0)))
    scale = distance or extent or 1.0
    visits = [*list(keyframes) * _LAPS, keyframes[0]] if loop else keyframes
    knots = _arc_lengths(visits, scale)
    distinct = np.flatnonzero(np.diff(knots, prepend=-1) > 1e-6)
    if len(distinct) == 1:
        return [keyframes[0]] * count
    curve = _curve([visits[index] for index in distinct.tolist()], knots[distinct])
    start, end = knots[-1] * np.array([_LAPS // 2, _LAPS // 2 + 1]) / _LAPS if loop else (0, knots[-1])
    fine = np.linspace(start, end, _SAMPLES * len(keyframes))
    lengths = _arc_lengths(curve(fine), scale)
    return curve(np.interp(np.linspace(0, lengths[-1], count, endpoint=not loop), lengths, fine))


def resample_path(frames: Sequence[Keyframe], count: int, *, loop: bool) -> list[Keyframe]:
    """Return the same path, with its changes of speed, in another number of frames."""
    if len(frames) in (1, count):
        return list(frames) * (count // len(frames))
    visits = [*frames, frames[0]] if loop else frames
    return _curve(visits, np.arange(len(visits)), PchipInterpolator)(
        np.linspace(0, len(visits) - 1, count, endpoint=not loop)
    )


def _arc_lengths(frames: Sequence[Keyframe], distance: float) -> np.ndarray:
    """Return the arc length [N] up to each frame, which is about the change of the image in radians."""
    poses = np.array([each.pose for each in frames])
    rotations = Rotation.from_matrix(poses[:, :3, :3])
    angles = (rotations[1:] * rotations[:-1].inv()).magnitude() if len(frames) > 1 else np.empty(0)
    changes = np.column_stack([np.diff(poses[:, :3, 3], axis=0) / distance, angles, np.diff(_log_zooms(frames)) / 2])
    return np.append(0, np.linalg.norm(changes, axis=1).cumsum())


def _log_zooms(frames: Sequence[Keyframe]) -> np.ndarray:
    return np.log(np.tan(np.radians([each.fov for each in frames]) / 2))


def _natural_spline(knots: np.ndarray, values: np.ndarray) -> CubicSpline:
    return CubicSpline(knots, values, bc_type="natural")


def _curve(
    frames: Sequence[Keyframe], knots: np.ndarray, fit: Callable[..., Callable] = _natural_spline
) -> Callable[[np.ndarray], list[Keyframe]]:
    """Return a function from spline parameters to frames. Each of the `frames` lies at one of the `knots` [N]."""
    poses = np.array([each.pose for each in frames])
    rotations, use_euler = Rotation.from_matrix(poses[:, :3, :3]), np.abs(poses[:, 2, 2]).max() < _STEEP
    # Interpolating yaw, pitch and roll adds no roll where the keyframes have none.
    orientations = np.unwrap(rotations.as_euler("ZXZ"), axis=0) if use_euler else align_signs(rotations.as_quat())
    motion, zoom = fit(knots, np.hstack([poses[:, :3, 3], orientations])), PchipInterpolator(knots, _log_zooms(frames))
    times = [each.time for each in frames if each.time is not None]

    def sample(at: np.ndarray) -> list[Keyframe]:
        positions, values = np.hsplit(motion(at), [3])
        sampled = Rotation.from_euler("ZXZ", values) if use_euler else Rotation.from_quat(values)
        fovs = np.degrees(2 * np.arctan(np.exp(zoom(at)))).tolist()
        frame_times = np.interp(at, knots, times).tolist() if len(times) == len(frames) else [None] * len(at)
        return list(map(Keyframe, rigid(sampled.as_matrix(), positions), fovs, frame_times))

    return sample
