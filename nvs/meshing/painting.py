"""Colour for a surface: at its vertices, or baked into a texture."""

from dataclasses import dataclass

import cv2
import numpy as np
from scipy.spatial import KDTree

from nvs import progress
from nvs.formats.mesh import Mesh, Texture, face_areas, vertex_normals
from nvs.meshing.atlas import texel_points, unwrap
from nvs.meshing.drawing import draw
from nvs.meshing.finishing import Reconstruction
from nvs.meshing.gathering import Gathering
from nvs.meshing.shots import PhotoShots, RenderedShots, cameras_all_round, model_shot
from nvs.models.interface import Model
from nvs.resources import usable_cores

_MOST_DONORS = 200_000


@dataclass(frozen=True)
class Painter:
    surface: Reconstruction
    model: Model
    photos: PhotoShots | RenderedShots

    def with_vertex_colours(self) -> Mesh:
        vertices, faces = self.surface.vertices, self.surface.faces
        spacing = (np.linalg.norm(face_areas(vertices, faces), axis=1).sum() / len(vertices)) ** 0.5
        gathering = self._gathering(vertices - self._origin, vertex_normals(vertices, faces))
        return Mesh(vertices, faces, _to_bytes(self._colours(gathering, spacing)))

    def with_texture(self, side: int | None) -> Mesh:
        vertices, faces = self.surface.vertices, self.surface.faces
        with progress.task("Unwrapping"):
            atlas = unwrap(vertices, faces, self._pixel, side)
            texels, owners, points = texel_points(atlas, vertices - self._origin, faces)
            normals = face_areas(vertices, faces)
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

    def _gathering(self, points: np.ndarray, normals: np.ndarray) -> Gathering:
        return Gathering(np.asarray(points, np.float32), np.asarray(normals, np.float32), self._origin, self._pixel)

    def _colours(self, gathering: Gathering, spacing: float) -> np.ndarray:
        """[N, 3] from the photos; failing those, from the model; failing that, from the nearest that have any."""
        colours, known = self._from_photos(gathering, spacing)
        if not known.all():
            unknown = ~known
            colours[unknown], known[unknown] = self._from_model(gathering.only(unknown))
        if known.any() and not known.all():
            donors = np.flatnonzero(known)[:: known.sum() // _MOST_DONORS + 1]
            tree = KDTree(gathering.points[donors], balanced_tree=False)
            nearest = tree.query(gathering.points[~known], [1, 2, 3], eps=2, workers=usable_cores())[1]
            colours[~known] = colours[donors[nearest.clip(max=len(donors) - 1)]].mean(1)
        return colours

    def _from_photos(self, gathering: Gathering, spacing: float) -> tuple[np.ndarray, np.ndarray]:
        """What the photos show at points `spacing` apart."""
        scale = min(1, 2 * self._pixel / spacing)  # finer detail would only alias
        for index in progress.track("Colouring from the photos", range(len(self.photos.views))):
            self.photos.expect(index + 1, scale)
            shot = self.photos.get(index, scale)
            drawing = draw(self.surface.vertices, self.surface.faces, shot.camera)
            gathering.add(shot.camera, shot.colour, shot.alpha * shot.kept, drawing.nearness)
        return gathering.means()

    def _from_model(self, gathering: Gathering) -> tuple[np.ndarray, np.ndarray]:
        cameras = cameras_all_round(self.surface.vertices, self.photos.views)
        for camera in progress.track("Colouring what no photo shows", cameras):
            nearness = draw(self.surface.vertices, self.surface.faces, camera).nearness
            shot = model_shot(self.model, camera, nearness)
            gathering.add(camera, shot.colour, shot.alpha * shot.kept, nearness)
        return gathering.means()


def _nearest_texels(texels: np.ndarray, side: int) -> np.ndarray:
    """int32 [side, side]: which of the sorted `texels` is nearest. So charts are padded with their own colours."""
    vacant = np.ones(side * side, np.uint8)
    vacant[texels] = 0
    labels = cv2.distanceTransformWithLabels(vacant.reshape(side, side), cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL)
    return labels[1] - 1


def _to_bytes(colours: np.ndarray) -> np.ndarray:
    return (colours * 255 + 0.5).clip(0, 255).astype(np.uint8)
