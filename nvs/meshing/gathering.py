"""Collecting, at points of a mesh, what the pictures that show them have there."""

import cv2
import numpy as np

from nvs.geometry.camera import Camera
from nvs.kernels.cpu.access import Memory
from nvs.kernels.cpu.compiling import Kernel
from nvs.kernels.cpu.jobs import Jobs
from nvs.kernels.cpu.triples import dot, minus, row

_JOB = 1 << 14  # points
_SLACK = 1.0  # pixels' footprints that a point may be from the drawn surface, besides what its slope explains
_STEEPEST = 6.0
_STEP = 12.0  # footprints between neighbouring pixels, which make an outline
_BESIDE_OUTLINE = 0.1  # the weight there: the photo's outline is never quite the mesh's


class Gathering:
    """Weighted means. Near, head-on views count most."""

    def __init__(self, points: np.ndarray, normals: np.ndarray, origin: np.ndarray, pixel: float) -> None:
        """`points` and unit `normals` are float32 [N, 3], the points from `origin`. `pixel` is a typical footprint."""
        self.points, self._normals, self._origin, self._pixel = points, normals, origin, pixel
        self._totals = np.zeros((len(points), 4), np.float32)

    def add(self, camera: Camera, values: np.ndarray, weights: np.ndarray, nearness: np.ndarray) -> None:
        """A picture's `values` [H, W, 3] and `weights` [H, W], with the `nearness` [H, W] of the mesh in it."""
        steps = cv2.morphologyEx(nearness, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
        weights = np.where(steps * (camera.fx / (2 * _STEP)) > nearness, weights * np.float32(_BESIDE_OUTLINE), weights)
        pose = camera.pose.copy()
        pose[:3, 3] -= self._origin
        view = np.vstack([camera.at(pose).projection(), [*pose[:3, 3], 1 / camera.fx]]).astype(np.float32)
        pictures = values, weights, nearness
        _gather(
            self.points,
            self._normals,
            view,
            self._pixel,
            *pictures,
            self._totals,
            jobs=-(-len(self.points) // _JOB),
        )

    def means(self) -> tuple[np.ndarray, np.ndarray]:
        """The means [N, 3], 0 where nothing was added; and where something was, bool [N]."""
        found = self._totals[:, 3] > 0
        means = self._totals[:, :3] / np.where(found, self._totals[:, 3], 1)[:, None]
        return means, found

    def only(self, wanted: np.ndarray) -> "Gathering":
        return Gathering(self.points[wanted], self._normals[wanted], self._origin, self._pixel)


@Kernel
def _gather(
    jobs: Jobs,
    points: Memory,
    normals: Memory,
    view: Memory,
    pixel: float,
    values: Memory,
    weights: Memory,
    nearness: Memory,
    totals: Memory,
) -> None:
    """`view` [4, 4] has the projection, and then the camera's position and one over its focal length."""
    height, width = nearness.shape
    for job in jobs:
        for index in range(job * _JOB, min(job * _JOB + _JOB, len(points))):
            point = row(points, index)
            back = minus(row(view, 3), point)
            facing, depth = dot(back, row(normals, index)), dot(row(view, 2), point) + view[2, 3]
            if facing <= 0 or depth <= 0:
                continue
            x = (dot(row(view, 0), point) + view[0, 3]) / depth - np.float32(0.5)
            y = (dot(row(view, 1), point) + view[1, 3]) / depth - np.float32(0.5)
            if not (0 <= x < width - 1 and 0 <= y < height - 1):
                continue
            cosine = facing / np.sqrt(dot(back, back))
            slack = (_SLACK + min(1.5 / cosine, _STEEPEST)) * view[3, 3]
            left, top = int(x), int(y)
            red = green = blue = total = 0.0
            for below in range(2):
                for right in range(2):
                    at = top + below, left + right
                    if abs(nearness[at] * depth - 1) < slack:  # or that pixel shows something else
                        weight = abs(left + 1 - right - x) * abs(top + 1 - below - y) * weights[at]
                        red, green = red + weight * values[at][0], green + weight * values[at][1]
                        blue, total = blue + weight * values[at][2], total + weight
            if total > 0:
                worth = (cosine * pixel / (depth * view[3, 3])) ** 2
                for channel, value in enumerate((red, green, blue, total)):
                    totals[index, channel] += worth * value
