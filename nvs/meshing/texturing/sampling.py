"""This module projects points of a mesh into an image, tests their visibility in a z-buffer, and reads their colors."""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from nvs.geometry.camera import Camera
from nvs.kernels.cpu.runtime.jit import Jobs, Kernel, inline
from nvs.kernels.cpu.runtime.memory import Memory
from nvs.kernels.cpu.runtime.vec3 import dot, minus, row
from nvs.kernels.formulas.operations import Lanes
from nvs.kernels.formulas.vectors import Vector
from nvs.meshing.texturing.source_images import SourceImage

_JOB_SIZE = 1 << 11  # patches
_NUM_PROBES = 5  # points that stand for a patch
# A point is visible if it lies this many pixel footprints from the z-buffer at most, plus a bias for its slope.
_DEPTH_TOLERANCE, _MAX_SLOPE_BIAS = 1.0, 6.0
_SILHOUETTE_STEP = 12.0  # Neighboring pixels whose depths are this many footprints apart make a silhouette.
# A photo's silhouette is never quite the mesh's. So a pixel counts less, the more of the square about it lies on one.
_SILHOUETTE_MARGIN = 9
_SILHOUETTE_WEIGHTS = 1 / (1 + np.linspace(0, 60, 256, dtype=np.float32))


@dataclass(frozen=True, eq=False)
class Patches:
    """These are points of a surface, listed in small patches of neighbors."""

    origin: np.ndarray  # [3]: points are relative to it, so that float32 is accurate enough
    points: np.ndarray  # float32 [N, 3]
    starts: np.ndarray  # int64 [P + 1]
    centers: np.ndarray  # float32 [P, 3]: a point of each patch
    normals: np.ndarray  # float32 [P, 3]
    footprint: float  # a typical pixel's

    def __len__(self) -> int:
        return len(self.centers)

    def repeat(self, values: np.ndarray) -> np.ndarray:
        """Give each point its patch's row of `values` [P, ...]."""
        return values.repeat(np.diff(self.starts), axis=0)

    def only_centers(self, chosen: np.ndarray) -> "Patches":
        centers = self.centers[chosen]
        return Patches(self.origin, centers, np.arange(len(centers) + 1), centers, self.normals[chosen], self.footprint)

    def relative(self, camera: Camera) -> Camera:
        pose = camera.pose.copy()
        pose[:3, 3] -= self.origin
        return camera.at(pose)

    def pixels(self, camera: Camera, ids: np.ndarray) -> np.ndarray:
        """Return the nearest column and row [M, 2] of the image to each of those patches, which are before it."""
        matrix = self.relative(camera).projection().astype(np.float32)
        x, y, depth = matrix[:, :3] @ self.centers.take(ids, axis=0).T + matrix[:, 3:]
        return np.stack([(x / depth).clip(0, camera.width - 1), (y / depth).clip(0, camera.height - 1)]).astype(int).T


class SeenPatches(NamedTuple):
    """These are the patches that one image shows."""

    ids: np.ndarray  # int32 [M]
    colors: np.ndarray  # float32 [M, 3]: their means
    resolution: np.ndarray  # float32 [M]: pixels for the area of a typical footprint, times the share that is visible
    sharpness: np.ndarray  # float32 [M]: of the image there, in any unit that all images share


@dataclass(frozen=True, eq=False)
class ProjectedImage:
    """This is an image with the z-buffer of the mesh that the patches lie on."""

    patches: Patches
    view: np.ndarray  # float32 [4, 4]: the projection, and then the camera's position and 1 / its focal length
    maps: tuple[np.ndarray, np.ndarray, np.ndarray]  # colors [H, W, 3], weights [H, W] and inverse depth [H, W]

    @staticmethod
    def of(image: SourceImage, inv_depth: np.ndarray, patches: Patches) -> "ProjectedImage":
        camera = patches.relative(image.camera)
        steps = cv2.morphologyEx(inv_depth, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
        on_silhouette = cv2.compare(steps * np.float32(camera.fx / (2 * _SILHOUETTE_STEP)), inv_depth, cv2.CMP_GT)
        weights = cv2.LUT(cv2.blur(on_silhouette, (_SILHOUETTE_MARGIN,) * 2), _SILHOUETTE_WEIGHTS)
        weights *= image.alpha * image.valid
        view = np.vstack([camera.projection(), [*camera.position, 1 / camera.fx]]).astype(np.float32)
        return ProjectedImage(patches, view, (image.color, weights, inv_depth))

    def observe(self) -> SeenPatches:
        """Read a few points of each patch. The sharpness is left at 1."""
        patches, found = self.patches, np.zeros((len(self.patches), 4), np.float32)
        geometry = patches.points, patches.starts, patches.centers, patches.normals, self.view
        _observe(*geometry, *self.maps, patches.footprint, found, jobs=-(-len(found) // _JOB_SIZE))
        ids = np.flatnonzero(found[:, 3] > 0)
        found = found.take(ids, axis=0)
        return SeenPatches(ids.astype(np.int32), found[:, :3], found[:, 3], np.ones(len(ids), np.float32))

    def accumulate(self, ids: np.ndarray, weights: np.ndarray, sums: np.ndarray) -> None:
        """Add the weighted color and the weight of each visible point of those patches [M] to `sums` [N, 4]."""
        patches = self.patches
        geometry = patches.points, patches.starts, patches.centers, patches.normals, self.view
        _accumulate(*geometry, *self.maps, ids, weights, sums, jobs=-(-len(ids) // _JOB_SIZE))


@inline
def _project(view: Memory, point: Vector) -> Vector:
    """Return x and y, with pixel centers at whole numbers, and the depth."""
    depth = dot(row(view, 2), point) + view[2, 3]
    x, y = (dot(row(view, 0), point) + view[0, 3]) / depth, (dot(row(view, 1), point) + view[1, 3]) / depth
    return x - np.float32(0.5), y - np.float32(0.5), depth


@inline
def _facing(view: Memory, center: Vector, normal: Vector) -> tuple[float, float]:
    """Return the cosine at which a patch is seen, and the relative depth tolerance that suits it."""
    to_camera = minus(row(view, 3), center)
    cosine = dot(to_camera, normal) / np.sqrt(dot(to_camera, to_camera))
    return cosine, (_DEPTH_TOLERANCE + min(1.5 / cosine, _MAX_SLOPE_BIAS)) * view[3, 3]


@inline
def _read(
    view: Memory, colors: Memory, weights: Memory, inv_depth: Memory, point: Vector, tolerance: float
) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Return a point's weighted color and its weight, filtered bilinearly over the pixels that show its surface."""
    x, y, depth = _project(view, point)
    red = green = blue = total = np.float32(0)
    if depth > 0 and 0 <= x < inv_depth.shape[1] - 1 and 0 <= y < inv_depth.shape[0] - 1:
        left, top = np.uint32(x), np.uint32(y)
        for below in range(2):
            for right in range(2):
                v, u = np.uint32(top + below), np.uint32(left + right)
                if abs(inv_depth[v, u] * depth - np.float32(1)) < tolerance:
                    across, down = np.float32(left + 1 - right) - x, np.float32(top + 1 - below) - y
                    weight = abs(across * down) * weights[v, u]
                    red, green = red + weight * colors[v, u, 0], green + weight * colors[v, u, 1]
                    blue, total = blue + weight * colors[v, u, 2], total + weight
    return red, green, blue, total


@Kernel
def _observe(
    jobs: Jobs,
    points: Memory,
    starts: Memory,
    centers: Memory,
    normals: Memory,
    view: Memory,
    colors: Memory,
    weights: Memory,
    inv_depth: Memory,
    footprint: float,
    found: Memory,
) -> None:
    height, width = inv_depth.shape
    for job in jobs:
        for patch in range(job * _JOB_SIZE, min(job * _JOB_SIZE + _JOB_SIZE, len(centers))):
            x, y, depth = _project(view, row(centers, patch))
            cosine, tolerance = _facing(view, row(centers, patch), row(normals, patch))
            if not (cosine > 0 and depth > 0 and -1 < x < width and -1 < y < height):
                continue
            count = starts[patch + 1] - starts[patch]
            probes, red, green, blue, total = min(count, _NUM_PROBES), 0.0, 0.0, 0.0, 0.0
            for probe in range(probes):
                point = row(points, starts[patch] + int((probe + 0.5) * count / probes))
                r, g, b, weight = _read(view, colors, weights, inv_depth, point, tolerance)
                red, green, blue, total = red + r, green + g, blue + b, total + weight
            if total > 1e-3:
                found[patch, 0], found[patch, 1], found[patch, 2] = red / total, green / total, blue / total
                found[patch, 3] = total / probes * cosine * (footprint / (depth * view[3, 3])) ** 2


@Kernel
def _accumulate(
    jobs: Jobs,
    points: Memory,
    starts: Memory,
    centers: Memory,
    normals: Memory,
    view: Memory,
    colors: Memory,
    weights: Memory,
    inv_depth: Memory,
    ids: Memory,
    patch_weights: Memory,
    sums: Memory,
) -> None:
    for job in jobs:
        for index in range(job * _JOB_SIZE, min(job * _JOB_SIZE + _JOB_SIZE, len(ids))):
            patch = ids[index]
            tolerance = _facing(view, row(centers, patch), row(normals, patch))[1]
            for point in range(starts[patch], starts[patch + 1]):
                values = _read(view, colors, weights, inv_depth, row(points, point), tolerance)
                for channel in range(4):
                    sums[point, channel] += patch_weights[index] * values[channel]
