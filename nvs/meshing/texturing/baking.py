"""Collecting, at points of a mesh, what the pictures that show them have there.

Colour for a surface: at its vertices, or baked into a texture.
"""

from dataclasses import dataclass

import cv2
import numpy as np
from scipy.spatial import KDTree

from nvs import progress
from nvs.formats.meshes.mesh import Mesh, Texture, face_area_vectors, vertex_normals
from nvs.geometry.camera import Camera
from nvs.kernels.cpu.runtime.jit import Jobs, Kernel
from nvs.kernels.cpu.runtime.memory import Memory
from nvs.kernels.cpu.runtime.vec3 import dot, minus, row
from nvs.meshing.pipeline import Reconstruction
from nvs.meshing.texturing.rasterizer import rasterize
from nvs.meshing.texturing.source_images import PhotoSource, RenderedSource, cameras_all_round, model_shot
from nvs.meshing.texturing.uv_atlas import texel_points, unwrap
from nvs.models.base import Model
from nvs.resources import usable_cores

_JOB = 1 << 14  # points
_SLACK = 1.0  # pixels' footprints that a point may be from the drawn surface, besides what its slope explains
_STEEPEST = 6.0
_STEP = 12.0  # footprints between neighbouring pixels, which make an outline
_BESIDE_OUTLINE = 0.1  # the weight there: the photo's outline is never quite the mesh's


class ColorAccumulator:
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

    def only(self, wanted: np.ndarray) -> "ColorAccumulator":
        return ColorAccumulator(self.points[wanted], self._normals[wanted], self._origin, self._pixel)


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


_MOST_DONORS = 200_000


@dataclass(frozen=True)
class ColorBaker:
    surface: Reconstruction
    model: Model
    photos: PhotoSource | RenderedSource

    def with_vertex_colors(self) -> Mesh:
        vertices, faces = self.surface.vertices, self.surface.faces
        spacing = (np.linalg.norm(face_area_vectors(vertices, faces), axis=1).sum() / len(vertices)) ** 0.5
        gathering = self._gathering(vertices - self._origin, vertex_normals(vertices, faces))
        return Mesh(vertices, faces, _to_bytes(self._colours(gathering, spacing)))

    def with_texture(self, side: int | None) -> Mesh:
        vertices, faces = self.surface.vertices, self.surface.faces
        with progress.task("Unwrapping"):
            atlas = unwrap(vertices, faces, self._pixel, side)
            texels, owners, points = texel_points(atlas, vertices - self._origin, faces)
            normals = face_area_vectors(vertices, faces)
            normals /= np.linalg.norm(normals, axis=1, keepdims=True).clip(1e-300)
            gathering = self._gathering(points, normals.astype(np.float32)[owners])
        picture = np.take(_to_bytes(self._colours(gathering, atlas.texel)), _nearest_texels(texels, atlas.side), axis=0)
        return Mesh(vertices, faces, Texture(picture, atlas.places / atlas.side, atlas.faces))

    @property
    def _origin(self) -> np.ndarray:
        """Near the surface, so that float32 does for the points on it."""
        return self.surface.vertices[0]

    @property
    def _pixel(self) -> float:
        return self.surface.distance / float(np.median([view.camera.fx for view in self.photos.views]))

    def _gathering(self, points: np.ndarray, normals: np.ndarray) -> ColorAccumulator:
        return ColorAccumulator(
            np.asarray(points, np.float32), np.asarray(normals, np.float32), self._origin, self._pixel
        )

    def _colours(self, gathering: ColorAccumulator, spacing: float) -> np.ndarray:
        """[N, 3] from the photos; failing those, from the model; failing that, from the nearest that have any."""
        colors, known = self._from_photos(gathering, spacing)
        if not known.all():
            unknown = ~known
            colors[unknown], known[unknown] = self._from_model(gathering.only(unknown))
        if known.any() and not known.all():
            donors = np.flatnonzero(known)[:: known.sum() // _MOST_DONORS + 1]
            tree = KDTree(gathering.points[donors], balanced_tree=False)
            nearest = tree.query(gathering.points[~known], [1, 2, 3], eps=2, workers=usable_cores())[1]
            colors[~known] = colors[donors[nearest.clip(max=len(donors) - 1)]].mean(1)
        return colors

    def _from_photos(self, gathering: ColorAccumulator, spacing: float) -> tuple[np.ndarray, np.ndarray]:
        """What the photos show at points `spacing` apart."""
        scale = min(1, 2 * self._pixel / spacing)  # finer detail would only alias
        for index in progress.track("Colouring from the photos", range(len(self.photos.views))):
            self.photos.prefetch(index + 1, scale)
            shot = self.photos.get(index, scale)
            drawing = rasterize(self.surface.vertices, self.surface.faces, shot.camera)
            gathering.add(shot.camera, shot.color, shot.alpha * shot.kept, drawing.nearness)
        return gathering.means()

    def _from_model(self, gathering: ColorAccumulator) -> tuple[np.ndarray, np.ndarray]:
        cameras = cameras_all_round(self.surface.vertices, self.photos.views)
        for camera in progress.track("Colouring what no photo shows", cameras):
            nearness = rasterize(self.surface.vertices, self.surface.faces, camera).nearness
            shot = model_shot(self.model, camera, nearness)
            gathering.add(camera, shot.color, shot.alpha * shot.kept, nearness)
        return gathering.means()


def _nearest_texels(texels: np.ndarray, side: int) -> np.ndarray:
    """int32 [side, side]: which of the sorted `texels` is nearest. So charts are padded with their own colours."""
    vacant = np.ones(side * side, np.uint8)
    vacant[texels] = 0
    labels = cv2.distanceTransformWithLabels(vacant.reshape(side, side), cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL)
    return labels[1] - 1


def _to_bytes(colors: np.ndarray) -> np.ndarray:
    return (colors * 255 + 0.5).clip(0, 255).astype(np.uint8)
