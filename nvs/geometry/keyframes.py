"""A smooth camera path through keyframes. Z is up."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.interpolate import CubicSpline, PchipInterpolator
from scipy.spatial.transform import Rotation

from nvs.geometry.camera import Camera
from nvs.geometry.poses import rigid, transform_poses

_STEEP = np.sin(np.radians(80))  # beyond this, a camera's bearing and its roll are hard to tell apart
_LAPS = 9  # a loop is the middle lap of a spline through this many, so far from its ends that it closes smoothly
_SAMPLES = 256  # for measuring the way from one keyframe to the next


@dataclass(frozen=True, eq=False)
class Keyframe:
    """A camera without a picture size: one that the user set, or one frame of a path."""

    pose: np.ndarray  # [4, 4]
    fov: float  # degrees, from the picture's top to its bottom
    time: float | None = None  # in a scene that moves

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
    """`count` frames through the keyframes, without corners, at an even pace. A loop ends just short of its start.

    Steps, turns and zooms all count as progress, so that the camera can turn on the spot. `distance` is as in
    paths.py; by default it is the keyframes' own extent. Between level keyframes the horizon stays level.
    """
    extent = float(np.linalg.norm(np.ptp([each.pose[:3, 3] for each in keyframes], axis=0)))
    scale = distance or extent or 1.0
    visits = [*list(keyframes) * _LAPS, keyframes[0]] if loop else keyframes
    knots = _travelled(visits, scale)
    distinct = np.flatnonzero(np.diff(knots, prepend=-1) > 1e-6)
    if len(distinct) == 1:
        return [keyframes[0]] * count
    curve = _curve([visits[index] for index in distinct.tolist()], knots[distinct])
    start, end = knots[-1] * np.array([_LAPS // 2, _LAPS // 2 + 1]) / _LAPS if loop else (0, knots[-1])
    fine = np.linspace(start, end, _SAMPLES * len(keyframes))
    travelled = _travelled(curve(fine), scale)
    return curve(np.interp(np.linspace(0, travelled[-1], count, endpoint=not loop), travelled, fine))


def resample_path(frames: Sequence[Keyframe], count: int, *, loop: bool) -> list[Keyframe]:
    """The same flight, with its changes of pace, in another number of frames."""
    if len(frames) in (1, count):
        return list(frames) * (count // len(frames))
    visits = [*frames, frames[0]] if loop else frames
    return _curve(visits, np.arange(len(visits)), PchipInterpolator)(
        np.linspace(0, len(visits) - 1, count, endpoint=not loop)
    )


def _travelled(frames: Sequence[Keyframe], distance: float) -> np.ndarray:
    """[N] how much the picture has changed on the way to each frame, in about radians."""
    poses = np.array([each.pose for each in frames])
    turns = Rotation.from_matrix(poses[:, :3, :3])
    angles = (turns[1:] * turns[:-1].inv()).magnitude() if len(frames) > 1 else np.empty(0)
    changes = np.column_stack([np.diff(poses[:, :3, 3], axis=0) / distance, angles, np.diff(_zooms(frames)) / 2])
    return np.append(0, np.linalg.norm(changes, axis=1).cumsum())


def _zooms(frames: Sequence[Keyframe]) -> np.ndarray:
    return np.log(np.tan(np.radians([each.fov for each in frames]) / 2))


def _natural_spline(knots: np.ndarray, values: np.ndarray) -> CubicSpline:
    return CubicSpline(knots, values, bc_type="natural")


def _curve(
    frames: Sequence[Keyframe], knots: np.ndarray, fit: Callable[..., Callable] = _natural_spline
) -> Callable[[np.ndarray], list[Keyframe]]:
    """From places along the `knots` [N], one for each frame, to frames."""
    poses = np.array([each.pose for each in frames])
    turns, by_angles = Rotation.from_matrix(poses[:, :3, :3]), np.abs(poses[:, 2, 2]).max() < _STEEP
    if by_angles:  # bearing, tilt and roll: no roll arises where the keyframes have none
        orientations = np.unwrap(turns.as_euler("ZXZ"), axis=0)
    else:
        orientations = turns.as_quat()
        flips = np.where((orientations[1:] * orientations[:-1]).sum(1) < 0, -1, 1)
        orientations[1:] *= flips.cumprod()[:, None]
    motion, zoom = fit(knots, np.hstack([poses[:, :3, 3], orientations])), PchipInterpolator(knots, _zooms(frames))
    times = [each.time for each in frames if each.time is not None]

    def sample(places: np.ndarray) -> list[Keyframe]:
        positions, values = np.hsplit(motion(places), [3])
        rotations = Rotation.from_euler("ZXZ", values) if by_angles else Rotation.from_quat(values)
        fovs = np.degrees(2 * np.arctan(np.exp(zoom(places)))).tolist()
        moments = np.interp(places, knots, times).tolist() if len(times) == len(frames) else [None] * len(places)
        return list(map(Keyframe, rigid(rotations.as_matrix(), positions), fovs, moments))

    return sample
