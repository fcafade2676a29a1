"""A video frame's velocity is measured by tracking its sparse points into the frames just before and after it.

The chosen frames are too far apart to show the shake of a hand, which causes most blur and shear.
"""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from nvs.capture.shots import Shot
from nvs.formats.cameras.colmap import ModelImage
from nvs.formats.images.photos import write_image
from nvs.geometry.camera import Camera
from nvs.geometry.lens import Lens
from nvs.geometry.se3 import apply_twists, pixel_jacobian
from nvs.geometry.shutter import absorbed_shear
from nvs.project.views import View

_MAX_POINTS, _MIN_POINTS = 200, 12
_WINDOW = (15, 15)
_ROBUST_SCALE, _MAX_ERROR = 0.5, 2.0  # pixels of the tracked frames
_ITERATIONS = 8
_DAMPING = 0.01  # A twist that moves the points less than this share of what a pan does is drawn towards zero.
_STEP = 1e-6  # on the plane at depth 1, for the derivative of the lens's distortion


def write_adjacent_frames(path: Path, greys: list[np.ndarray]) -> None:
    """Save three consecutive upright frames, uint8 [H, W], one above the other."""
    write_image(path, np.vstack(greys))


def measure_velocity(shot: Shot, image: ModelImage, points: np.ndarray) -> np.ndarray | None:
    """Return the camera's twist [6] in a second, or None if the shot is no frame or its points cannot be tracked.

    `image` has the shot's pose and its observations of `points` [N, 3].
    """
    if shot.adjacent is None or image.lens.is_panorama:
        return None
    path, seconds = shot.adjacent
    stacked = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_GRAYSCALE)
    before, own, after = np.split(np.asarray(stacked), 3)
    lens, points = image.lens.resized(*own.shape[::-1]), points[image.point_indices]
    points = points[:: len(points) // _MAX_POINTS + 1]
    if len(points) < _MIN_POINTS or not seconds:
        return None
    plane, jacobian = twist_jacobian(lens, image.pose, points)
    corners = (lens.pixels(plane) - 0.5).astype(np.float32)
    (start, found_before, _), (end, found_after, _) = (
        cv2.calcOpticalFlowPyrLK(own, other, corners, corners.copy(), winSize=_WINDOW) for other in (before, after)
    )
    units = np.repeat([1, np.median(np.linalg.norm(points - image.pose[:3, 3], axis=1))], 3)
    jacobian, flow = jacobian * units, end - start
    weights = found = np.logical_and(found_before, found_after).ravel()
    for _ in range(_ITERATIONS):  # iteratively reweighted least squares, under a Cauchy loss
        weighted = (jacobian * weights[:, None, None]).reshape(-1, 6).T
        normal = weighted @ jacobian.reshape(-1, 6) + np.eye(6) * (_DAMPING * lens.fx) ** 2 * (weights.mean() + 1e-9)
        twist = np.linalg.solve(normal, weighted @ flow.ravel())
        errors = np.linalg.norm(jacobian @ twist - flow, axis=1)
        weights = found / (1 + (errors / _ROBUST_SCALE) ** 2)
    inliers = np.count_nonzero(found & (errors < _MAX_ERROR))
    return twist * units / seconds if inliers >= max(_MIN_POINTS, len(points) / 4) else None


def twist_jacobian(lens: Lens, pose: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return where `points` [K, 3] fall on the plane at depth 1, and their pixels' Jacobian [K, 2, 6] by a twist."""
    camera = Camera(1, 1, 1, 1, 0, 0, pose)
    plane, depths = camera.project(points)
    distortion = np.dstack([lens.pixels(plane + step) - lens.pixels(plane) for step in np.eye(2) * _STEP]) / _STEP
    return plane, distortion @ pixel_jacobian(camera, plane, depths)


def as_frame(view: View, velocity: np.ndarray | None, readout: np.ndarray, points: np.ndarray) -> View:
    """Give the view its velocity, and the pinhole camera that fits its sheared picture best.

    Meshing and most methods know no shutter, and would do worse with the camera of the frame's middle row.
    """
    if velocity is None or not readout.any():
        return replace(view, velocity=velocity)
    twist = readout @ (absorbed_shear(view.camera, points) @ velocity)
    return replace(view, camera=view.camera.at(apply_twists(view.camera.pose, twist)), velocity=velocity)
