"""This module bakes colors into a mesh's vertices or texture, by projecting the photos onto it.

A point takes the weighted mean of the photos that see it. If none does, it takes the model's color, and failing that,
the color of the nearest points that have one.
"""

from dataclasses import dataclass

import cv2
import numpy as np
from scipy.spatial import KDTree

from nvs import progress
from nvs.formats.meshes.mesh import Mesh, Texture, face_area_vectors, vertex_normals
from nvs.kernels.cpu.runtime.jit import Jobs, Kernel
from nvs.kernels.cpu.runtime.memory import Memory
from nvs.kernels.cpu.runtime.vec3 import dot, minus, row
from nvs.meshing.texturing.rasterizer import rasterize
from nvs.meshing.texturing.source_images import (
    PhotoSource,
    RenderedSource,
    SourceImage,
    fill_cameras,
    render_source_image,
)
from nvs.meshing.texturing.uv_atlas import texel_points, unwrap
from nvs.models.base import Model
from nvs.resources import usable_cores

_JOB_SIZE = 1 << 14  # points
# A point is visible if it lies this many pixel footprints from the z-buffer at most, plus a bias for its slope.
_DEPTH_TOLERANCE, _MAX_SLOPE_BIAS = 1.0, 6.0
_SILHOUETTE_STEP = 12.0  # Neighboring pixels whose depths are this many footprints apart make a silhouette.
_SILHOUETTE_WEIGHT = 0.1  # It is low because the photo's silhouette is never quite the mesh's.
_MAX_INPAINTING_POINTS = 200_000


class ColorAccumulator:
    """This keeps the weighted mean color of each point. Near views and head-on views count most."""

    def __init__(self, points: np.ndarray, normals: np.ndarray, origin: np.ndarray, footprint: float) -> None:
        """`points`, relative to `origin`, and unit `normals` are float32 [N, 3]. `footprint` is a typical pixel's."""
        self._points, self._normals, self._origin, self._footprint = points, normals, origin, footprint
        self._sums = np.zeros((len(points), 4), np.float32)

    def add(self, image: SourceImage, inv_depth: np.ndarray) -> None:
        """Add an image, in which the mesh has that `inv_depth` [H, W]."""
        camera, weights = image.camera, image.alpha * image.valid
        steps = cv2.morphologyEx(inv_depth, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
        on_silhouette = steps * (camera.fx / (2 * _SILHOUETTE_STEP)) > inv_depth
        weights = np.where(on_silhouette, weights * np.float32(_SILHOUETTE_WEIGHT), weights)
        pose = camera.pose.copy()
        pose[:3, 3] -= self._origin
        view = np.vstack([camera.at(pose).projection(), [*pose[:3, 3], 1 / camera.fx]]).astype(np.float32)
        maps, jobs = (image.color, weights, inv_depth), -(-len(self._points) // _JOB_SIZE)
        _accumulate(self._points, self._normals, view, self._footprint, *maps, self._sums, jobs=jobs)

    def means(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean colors [N, 3], which are 0 for unseen points, and which points were seen, as bool [N]."""
        seen = self._sums[:, 3] > 0
        return self._sums[:, :3] / np.where(seen, self._sums[:, 3], 1)[:, None], seen


@dataclass(frozen=True, eq=False)
class ColorBaker:
    vertices: np.ndarray  # float64 [V, 3] in the project frame
    faces: np.ndarray  # int32 [F, 3]
    median_depth: float  # at which the cameras see the mesh
    model: Model
    source: PhotoSource | RenderedSource

    def with_vertex_colors(self) -> Mesh:
        vertices, faces = self.vertices, self.faces
        spacing = (np.linalg.norm(face_area_vectors(vertices, faces), axis=1).sum() / len(vertices)) ** 0.5
        return Mesh(vertices, faces, self._bake(vertices - self._origin, vertex_normals(vertices, faces), spacing))

    def with_texture(self, size: int | None) -> Mesh:
        vertices, faces = self.vertices, self.faces
        with progress.task("Unwrapping"):
            atlas = unwrap(vertices, faces, self._footprint, size)
            texels, face_ids, points = texel_points(atlas, vertices - self._origin, faces)
            normals = face_area_vectors(vertices, faces)
            normals /= np.linalg.norm(normals, axis=1, keepdims=True).clip(1e-300)
        colors = self._bake(points, normals.astype(np.float32)[face_ids], atlas.texel_size)
        image = np.take(colors, _nearest_texels(texels, atlas.size), axis=0)
        return Mesh(vertices, faces, Texture(image, atlas.uvs / atlas.size, atlas.faces))

    @property
    def _origin(self) -> np.ndarray:
        """Points are taken relative to a vertex, so that float32 is accurate enough for them."""
        return self.vertices[0]

    @property
    def _footprint(self) -> float:
        return self.median_depth / float(np.median([view.camera.fx for view in self.source.views]))

    def _bake(self, points: np.ndarray, normals: np.ndarray, spacing: float) -> np.ndarray:
        """Return uint8 colors [N, 3] for `points` [N, 3] that lie `spacing` apart."""
        points, normals = np.asarray(points, np.float32), np.asarray(normals, np.float32)
        colors, known = self._from_source(ColorAccumulator(points, normals, self._origin, self._footprint), spacing)
        if (unknown := ~known).any():
            rest = ColorAccumulator(points[unknown], normals[unknown], self._origin, self._footprint)
            colors[unknown], known[unknown] = self._from_model(rest)
        if known.any() and not known.all():
            samples = np.flatnonzero(known)[:: known.sum() // _MAX_INPAINTING_POINTS + 1]
            tree = KDTree(points[samples], balanced_tree=False)
            nearest = tree.query(points[~known], [1, 2, 3], eps=2, workers=usable_cores())[1]
            colors[~known] = colors[samples[nearest.clip(max=len(samples) - 1)]].mean(1)
        return (colors * 255 + 0.5).clip(0, 255).astype(np.uint8)

    def _from_source(self, accumulator: ColorAccumulator, spacing: float) -> tuple[np.ndarray, np.ndarray]:
        scale = min(1, 2 * self._footprint / spacing)  # Finer detail would only alias.
        for index in progress.track("Colouring from the photos", range(len(self.source.views))):
            self.source.prefetch(index + 1, scale)
            image = self.source.get(index, scale)
            accumulator.add(image, rasterize(self.vertices, self.faces, image.camera).inv_depth)
        return accumulator.means()

    def _from_model(self, accumulator: ColorAccumulator) -> tuple[np.ndarray, np.ndarray]:
        for camera in progress.track("Colouring what no photo shows", fill_cameras(self.vertices, self.source.views)):
            inv_depth = rasterize(self.vertices, self.faces, camera).inv_depth
            accumulator.add(render_source_image(self.model, camera, inv_depth), inv_depth)
        return accumulator.means()


def _nearest_texels(texels: np.ndarray, size: int) -> np.ndarray:
    """Return which of the sorted `texels` is nearest, as int32 [size, size]. That dilates each chart's colors."""
    vacant = np.ones(size * size, np.uint8)
    vacant[texels] = 0
    labels = cv2.distanceTransformWithLabels(vacant.reshape(size, size), cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL)
    return labels[1] - 1


@Kernel
def _accumulate(
    jobs: Jobs,
    points: Memory,
    normals: Memory,
    view: Memory,
    footprint: float,
    colors: Memory,
    weights: Memory,
    inv_depth: Memory,
    sums: Memory,
) -> None:
    """`view` [4, 4] holds the projection, and then the camera's position and the reciprocal of its focal length."""
    height, width = inv_depth.shape
    for job in jobs:
        for index in range(job * _JOB_SIZE, min(job * _JOB_SIZE + _JOB_SIZE, len(points))):
            point = row(points, index)
            to_camera = minus(row(view, 3), point)
            facing, depth = dot(to_camera, row(normals, index)), dot(row(view, 2), point) + view[2, 3]
            if facing <= 0 or depth <= 0:
                continue
            x = (dot(row(view, 0), point) + view[0, 3]) / depth - np.float32(0.5)
            y = (dot(row(view, 1), point) + view[1, 3]) / depth - np.float32(0.5)
            if not (0 <= x < width - 1 and 0 <= y < height - 1):
                continue
            cosine = facing / np.sqrt(dot(to_camera, to_camera))
            tolerance = (_DEPTH_TOLERANCE + min(1.5 / cosine, _MAX_SLOPE_BIAS)) * view[3, 3]
            left, top = int(x), int(y)
            red = green = blue = total = 0.0
            for below in range(2):
                for right in range(2):
                    at = top + below, left + right
                    if abs(inv_depth[at] * depth - 1) < tolerance:  # Otherwise that pixel shows another surface.
                        weight = abs(left + 1 - right - x) * abs(top + 1 - below - y) * weights[at]
                        red, green = red + weight * colors[at][0], green + weight * colors[at][1]
                        blue, total = blue + weight * colors[at][2], total + weight
            if total > 0:
                view_weight = (cosine * footprint / (depth * view[3, 3])) ** 2
                for channel, value in enumerate((red, green, blue, total)):
                    sums[index, channel] += view_weight * value
