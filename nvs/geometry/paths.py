"""Camera paths through given poses, and what all paths share. Z is up.

`distance` is always how far the cameras typically are from what they see. It makes steps comparable with turns:
a step of one distance changes a picture about as much as a turn of one radian.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from scipy.interpolate import PchipInterpolator
from scipy.spatial.transform import Rotation

from nvs.geometry import view_selection
from nvs.geometry.camera import Camera

UP = np.array([0.0, 0.0, 1.0])

_RADIANS_PER_FRAME = 0.02
_FEWEST_FRAMES, _MOST_FRAMES = 60, 900


def look_at(position: np.ndarray, target: np.ndarray, up: np.ndarray = UP) -> np.ndarray:
    """The pose [4, 4] at `position` that faces `target`, with its picture's top as near to `up` as can be."""
    back = (position - target) / np.linalg.norm(position - target)
    right = np.cross(up, back)
    if np.linalg.norm(right) < 1e-9:
        right = np.cross(np.eye(3)[np.abs(back).argmin()], back)
    right /= np.linalg.norm(right)
    pose = np.eye(4)
    pose[:3] = np.column_stack([right, np.cross(back, right), back, position])
    return pose


def typical_camera(cameras: Sequence[Camera]) -> Camera:
    """A camera of the commonest picture size, with the median focal length, square pixels and a centred axis."""
    width, height = Counter((camera.width, camera.height) for camera in cameras).most_common(1)[0][0]
    focal = float(np.median([camera.fy for camera in cameras if (camera.width, camera.height) == (width, height)]))
    return Camera(width, height, focal, focal, width / 2, height / 2, np.eye(4))


def reframed(camera: Camera, width: int, height: int) -> Camera:
    """The camera for another picture size, unstretched: the shorter side keeps its angle of view."""
    zoom = min(width, height) / min(camera.width, camera.height)
    cx, cy = width / 2 + zoom * (camera.cx - camera.width / 2), height / 2 + zoom * (camera.cy - camera.height / 2)
    return Camera(width, height, camera.fx * zoom, camera.fy * zoom, cx, cy, camera.pose)


def farthest_point_sample(poses: np.ndarray, distance: float, count: int) -> list[int]:
    """The sorted indices of up to `count` of the poses [N, 4, 4], each as unlike the others as can be."""
    if len(poses) <= count:
        return list(range(len(poses)))
    places = view_selection.pose_embedding(poses, distance)
    gaps, chosen = np.full(len(poses), np.inf), []
    for _ in range(count):
        chosen.append(int(gaps.argmax()))
        gaps = np.minimum(gaps, _apart(places, places[chosen[-1]]))
        gaps[chosen[-1]] = -1
    return sorted(chosen)


def central_pose(poses: np.ndarray, distance: float) -> np.ndarray:
    """The one of the poses [N, 4, 4] that is most like the others."""
    places = view_selection.pose_embedding(poses, distance)
    return poses[_apart(places, places.mean(0)).argmin()]


def visiting_order(poses: np.ndarray, distance: float) -> np.ndarray:
    """The poses' own order where it follows the photographer; where it jumps about, a short tour of them."""
    places = view_selection.pose_embedding(poses, distance)
    given, tour = np.arange(len(poses)), _short_tour(places)
    return given if _steps(places).sum() <= 2 * _steps(places[tour]).sum() else tour


def interpolate_poses(poses: np.ndarray, distance: float, frames: int | None = None) -> np.ndarray:
    """[frames, 4, 4] through the poses [N, 4, 4] at an even pace. Without `frames`, as many as make it a calm one."""
    poses = poses[np.append(True, _steps(view_selection.pose_embedding(poses, distance)) > 1e-6)]
    knots = np.append(0, _steps(view_selection.pose_embedding(poses, distance)).cumsum())
    frames = frames or int(np.clip(knots[-1] / _RADIANS_PER_FRAME, _FEWEST_FRAMES, _MOST_FRAMES))
    if len(poses) == 1:
        return poses.repeat(frames, axis=0)
    quaternions = Rotation.from_matrix(poses[:, :3, :3]).as_quat()
    flips = np.where((quaternions[1:] * quaternions[:-1]).sum(1) < 0, -1, 1)
    quaternions[1:] *= flips.cumprod()[:, None]  # q and -q are one rotation: take the short way
    # A monotone spline never overshoots, so the camera stays between the photos.
    spline = PchipInterpolator(knots, np.hstack([poses[:, :3, 3], quaternions]))

    def sample(times: np.ndarray) -> np.ndarray:
        values, result = spline(times), np.tile(np.eye(4), (len(times), 1, 1))
        result[:, :3, 3], result[:, :3, :3] = values[:, :3], Rotation.from_quat(values[:, 3:]).as_matrix()
        return result

    times = np.linspace(0, knots[-1], 32 * len(poses))
    travelled = np.append(0, _steps(view_selection.pose_embedding(sample(times), distance)).cumsum())
    return sample(np.interp(np.linspace(0, travelled[-1], frames), travelled, times))


def _apart(places: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.linalg.norm(places - others, axis=-1)


def _steps(places: np.ndarray) -> np.ndarray:
    return _apart(places[1:], places[:-1])


def _short_tour(places: np.ndarray) -> np.ndarray:
    """Always on to the nearest place; then stretches are reversed where that removes the long jumps this leaves."""
    tour = np.arange(len(places))
    for index in range(1, len(tour)):
        nearest = index + int(_apart(places[tour[index:]], places[tour[index - 1]]).argmin())
        tour[[index, nearest]] = tour[[nearest, index]]
    for _ in range(4):
        tour = tour[::-1].copy()  # so that both ends get to move
        for index in range(1, len(tour) - 1):
            before, rest = places[tour[index - 1]], places[tour[index:]]
            gain = _apart(rest[0], before) - _apart(rest, before)
            gain[:-1] += _steps(rest) - _apart(rest[1:], rest[0])
            if gain.max() > 1e-9:
                end = index + gain.argmax() + 1
                tour[index:end] = tour[index:end][::-1].copy()
    return tour
