"""This module bakes colors into a mesh's vertices or texture.

A point takes its color from the photos that see it best. If none does, it takes the model's color, and failing that,
the color of the nearest points that have one.
"""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
from scipy.spatial import KDTree

from nvs import progress
from nvs.formats.meshes.mesh import Mesh, Texture, face_area_vectors, normalized, vertex_normals
from nvs.meshing.cleanup.finishing import SurfaceDetail
from nvs.meshing.footprints import grid_keys, pixel_footprints
from nvs.meshing.texturing.blending import PhotoBlender
from nvs.meshing.texturing.consensus import Observations
from nvs.meshing.texturing.normal_map import bake_normal_map
from nvs.meshing.texturing.sampling import Patches, ProjectedImage
from nvs.meshing.texturing.source_images import PhotoSource, RenderedSource, fill_cameras, render_source_image
from nvs.meshing.texturing.spreading import spread_colors
from nvs.meshing.texturing.uv_atlas import MAX_DEFAULT_SIZE, list_texels, paint, unwrap
from nvs.models.base import Model
from nvs.models.mesh_rasterizer import rasterize
from nvs.resources import usable_cores

_MAX_PIXELS_PER_POINT = 1.5  # along a side; larger photos are shrunk, since their detail would only alias
_MIN_PATCH_PIXELS, _MAX_PATCHES = 3, 100_000  # for vertex colors; a texture's patches are the cells of its atlas
_MAX_OBJECT_SIZE = 2048  # of a texture, by default
# Bilinear filtering blurs once as the photos are read, and again as the texture is. An unsharp mask makes up for that.
_UNSHARP_AMOUNT, _UNSHARP_SIGMA = 0.4, 0.9  # The latter is in pixels or texels, whichever are larger.


@dataclass(frozen=True, eq=False)
class ColorBaker:
    vertices: np.ndarray  # float64 [V, 3] in the project frame
    faces: np.ndarray  # int32 [F, 3]
    model: Model | None  # None for an object, under which the model shows only its support
    source: PhotoSource | RenderedSource

    def with_vertex_colors(self) -> Mesh:
        """A patch is made of the vertices in one cell of a grid whose normals are nearest to the same axis."""
        vertices, normals = self.vertices, vertex_normals(self.vertices, self.faces)
        area, footprint = np.linalg.norm(face_area_vectors(vertices, self.faces), axis=1).sum(), self.footprint
        spacing = (area / len(vertices)) ** 0.5
        side = max(_MIN_PATCH_PIXELS * footprint, (area / _MAX_PATCHES) ** 0.5)
        keys = 6 * grid_keys(vertices, side) + np.hstack([normals, -normals]).argmax(1)
        order = np.argsort(keys, kind="stable")
        starts = np.append(np.flatnonzero(np.diff(keys[order], prepend=-1)), len(order))
        points, colors = (vertices[order] - vertices[0]).astype(np.float32), np.empty((len(order), 3), np.uint8)
        normals = normals[order[patch_middles(starts)]]
        colors[order] = self.bake(points, starts, normals, footprint / spacing, max(side / spacing, 1))
        return Mesh(vertices, self.faces, colors)

    def with_texture(self, size: int | None, detail: SurfaceDetail | None = None) -> Mesh:
        """With the `detail` that decimation took, the texture gets a normal map too."""
        vertices, faces = self.vertices, self.faces
        with progress.task("Unwrapping"):
            atlas = unwrap(
                vertices, faces, self._footprints, size, _MAX_OBJECT_SIZE if self.model is None else MAX_DEFAULT_SIZE
            )
            texels = list_texels(atlas)
            points = texels.interpolate(vertices - vertices[0], faces)
            middles = texels.subset(patch_middles(texels.cell_starts))
            normals = middles.interpolate(vertex_normals(vertices, faces), faces)
        image = paint(atlas, texels, self.bake(points, texels.cell_starts, normals, atlas.density, atlas.cell_size))
        del texels, points
        image, normal_map = sharpened(image, atlas.density), None
        if detail is not None:
            with progress.task("Baking the normal map"):
                normal_map = bake_normal_map(vertices, faces, atlas, detail)
        return Mesh(vertices, faces, Texture(image, atlas.uvs / atlas.size, atlas.faces, normal_map))

    @cached_property
    def _footprints(self) -> np.ndarray:
        return pixel_footprints(self.vertices, self.faces, [view.camera for view in self.source.views])

    @property
    def footprint(self) -> float:
        return float(np.median(self._footprints))

    def bake(
        self, points: np.ndarray, starts: np.ndarray, normals: np.ndarray, density: float, patch_side: float
    ) -> np.ndarray:
        """Return uint8 colors [N, 3] for `points` [N, 3], which are relative to the first vertex.

        They are listed in patches, with `starts` [P + 1] and `normals` [P, 3]. `density` of them lie along the side of
        a pixel, and `patch_side` along that of a patch.
        """
        normals = normalized(normals).astype(np.float32)
        patches = Patches(self.vertices[0], points, starts, points[patch_middles(starts)], normals, self.footprint)
        scale = min(1, _MAX_PIXELS_PER_POINT * density)
        blender = PhotoBlender(self.vertices, self.faces, patches, self.source, scale, patch_side / density)
        choice = blender.choose(blender.observe())
        colors, known = choice.consensus.copy(), choice.observations.seen.copy()
        if self.model is None:
            colors[~known] = spread_colors(patches.centers[known], colors[known], patches.centers[~known])
            return blender.blend(choice, colors)
        if (unknown := ~known).any():
            colors[unknown], known[unknown] = self._from_model(self.model, patches.only_centers(unknown))
        if known.any() and not known.all():
            tree = KDTree(patches.centers[known], balanced_tree=False)
            nearest = tree.query(patches.centers[~known], [1, 2, 3], eps=2, workers=usable_cores())[1]
            colors[~known] = colors[known].take(nearest, axis=0, mode="clip").mean(1)
        return blender.blend(choice, colors)

    def _from_model(self, model: Model, patches: Patches) -> tuple[np.ndarray, np.ndarray]:
        """Return the patches' colors [P, 3] in renderings from all round, and whether any showed them, as bool [P]."""
        views = []
        for camera in progress.track("Colouring what no photo shows", fill_cameras(self.vertices, self.source.views)):
            inv_depth = rasterize(self.vertices, self.faces, camera, barycentric=False).inv_depth
            views.append(ProjectedImage.of(render_source_image(model, camera, inv_depth), inv_depth, patches).observe())
        observations = Observations(views, len(patches))
        return observations.median_colors(), observations.seen


def sharpened(image: np.ndarray, density: float) -> np.ndarray:
    """Apply the unsharp mask to a uint8 image [H, W, 3] that has `density` texels along the side of a photo's pixel."""
    blurred = cv2.GaussianBlur(image, (0, 0), _UNSHARP_SIGMA * max(density, 1))
    return cv2.addWeighted(image, 1 + _UNSHARP_AMOUNT, blurred, -_UNSHARP_AMOUNT, 0)


def patch_middles(starts: np.ndarray) -> np.ndarray:
    """Return a point of each patch. In a square of texels, listed row by row, it is near the center."""
    counts = np.diff(starts)
    return starts[:-1] + (counts + np.sqrt(counts).astype(int) - 1) // 2
