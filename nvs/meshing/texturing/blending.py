"""This module colors points of a mesh from the photos that see them best.

The points come in patches of a few pixels across, and photos are chosen for each patch. That takes the place of the
choice for each face in Waechter et al. 2014, since one face of a decimated wall can be larger than a photo.

1. Each photo gives each patch that it sees a mean color, and a quality from its resolution and its sharpness there.
2. A photo is rejected where a whole neighborhood of patches is far from the median of the photos, as at a passer-by or
   a highlight. The mean of the others is the consensus color.
3. The few best photos give the points their colors. Where the photos do not line up, because the mesh or a pose is
   wrong, blending would show double edges, and so the best one alone does.
4. Each photo is first levelled: its low frequencies are replaced by the consensus. That leaves no seam where the choice
   changes, as in two-band blending (Baumberg 2002).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from nvs import progress
from nvs.geometry.camera import Camera
from nvs.meshing.parallel import map_views
from nvs.meshing.texturing.consensus import Observations
from nvs.meshing.texturing.sampling import Patches, ProjectedImage, SeenPatches
from nvs.meshing.texturing.source_images import PhotoSource, RenderedSource, SourceImage
from nvs.models.mesh_rasterizer import rasterize
from nvs.resources import return_freed_memory

_SHARPNESS_CELL, _SHARPNESS_SIGMA = 8, 4.0  # in pixels, and in those cells
_SHARPNESS_FLOOR = 0.01  # of the Laplacian; among photos of a plain surface, their noise does not decide
_FEATHER = 0.04  # of an image's shorter side; its weight falls to nothing over that margin
_NEIGHBORHOOD_SIGMA = 2.5  # in patches
# A neighborhood's color is an outlier beyond this many times the typical deviation, plus that distance in RGB.
_CUTOFF, _MIN_CUTOFF = 3.0, 0.06
_MIN_INLIER_WEIGHT = 1e-3
_MISALIGNMENT = 0.05  # The weights are squared where the photos' details differ by this distance in RGB.
_PRIOR_WEIGHT = 1e-5  # of a patch's fallback color in each of its points, which the best photos may not all see


@dataclass(frozen=True, eq=False)
class ViewChoice:
    observations: Observations
    consensus: np.ndarray  # float32 [P, 3]; 0 for a patch that no photo sees
    inlier: np.ndarray  # float32 [M], from 0 to 1
    weights: np.ndarray  # float32 [M]; those of a patch sum to 1


class _Neighborhoods:
    """This smooths values of the patches that a photo sees over its image, by normalized convolution."""

    def __init__(self, patches: Patches, ids: np.ndarray, camera: Camera, patch_pixels: float) -> None:
        coarse = camera.scaled(1 / max(patch_pixels, 2))
        x, y = patches.pixels(coarse, ids).T
        self._cells, self._shape = y * coarse.width + x, (coarse.height, coarse.width)

    def image(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the weighted means [h, w, C] of the `values` [m, C], with a pixel for about each patch."""
        size = self._shape[0] * self._shape[1]
        sums = np.stack([np.bincount(self._cells, each, size) for each in (*(weights * values.T), weights)], -1)
        blurred = cv2.GaussianBlur(sums.astype(np.float32).reshape(*self._shape, -1), (0, 0), _NEIGHBORHOOD_SIGMA)
        return blurred[..., :-1] / (blurred[..., -1:] + np.float32(1e-7))

    def means(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return those means at the patches, as [m, C]."""
        return self.image(values, weights).reshape(-1, values.shape[1]).take(self._cells, axis=0)


@dataclass(frozen=True, eq=False)
class PhotoBlender:
    vertices: np.ndarray  # float64 [V, 3]
    faces: np.ndarray  # int32 [F, 3]
    patches: Patches
    source: PhotoSource | RenderedSource
    scale: float  # at which the photos are read
    patch_pixels: float  # a patch's typical side in the photos at their full size

    def observe(self) -> Observations:
        def observe_in(numbered: tuple[int, SourceImage]) -> SeenPatches:
            found = self._project(image := numbered[1]).observe()
            pixels = self.patches.pixels(image.camera, found.ids)
            resolution = found.resolution * _feather(image.camera, pixels)
            return found._replace(resolution=resolution, sharpness=_sharpness(image, pixels))

        return_freed_memory()
        images = self._read("Choosing the best photos", range(len(self.source.views)))
        return Observations(list(map_views(observe_in, images)), len(self.patches))

    def choose(self, seen: Observations) -> ViewChoice:
        """Split each observation's difference from the median into that of its neighborhood and its own detail."""
        median, (offset, detail) = seen.median_colors(), np.empty((2, len(seen.ids)), np.float32)
        for index, rows in enumerate(seen.of_view):
            around, residuals = self._neighborhoods(seen, index), seen.colors[rows] - median[seen.ids[rows]]
            smooth = around.means(residuals, seen.resolution[rows])
            offset[rows] = _lengths(smooth)
            detail[rows] = around.means(_lengths(residuals - smooth)[:, None], seen.resolution[rows])[:, 0]
        cutoff = _CUTOFF * seen.mean(offset, 1 / (offset + 0.01)) + _MIN_CUTOFF
        inlier = (1 - (offset / cutoff) ** 2).clip(0) ** 2 + np.float32(_MIN_INLIER_WEIGHT)
        quality = seen.resolution * seen.sharpness * inlier
        weights = seen.best_views(quality, 1 + (seen.mean(detail, quality) / _MISALIGNMENT) ** 2)
        return ViewChoice(seen, seen.mean_colors(inlier), inlier, weights)

    def blend(self, choice: ViewChoice, fallback: np.ndarray) -> np.ndarray:
        """Return the points' colors as uint8 [N, 3]. Those that no chosen photo sees take their patch's `fallback`."""
        return_freed_memory()
        sums = self.patches.repeat(np.float32(_PRIOR_WEIGHT) * np.pad(fallback, ((0, 0), (0, 1)), constant_values=1))
        seen = choice.observations
        used = [index for index, rows in enumerate(seen.of_view) if (choice.weights[rows] > 0).any()]
        # The export's memory peaks here, so this takes one photo at a time.
        for index, image in self._read("Colouring from the photos", used):
            rows = seen.of_view[index]
            ids, weights = seen.ids[rows], choice.weights[rows]
            residuals = choice.consensus[ids] - seen.colors[rows]
            offsets = self._neighborhoods(seen, index).image(residuals, choice.inlier[rows] * seen.resolution[rows])
            levelled = cv2.resize(offsets, (image.camera.width, image.camera.height))
            levelled += image.color
            projected = self._project(SourceImage(image.camera, levelled, image.alpha, image.valid))
            projected.accumulate(ids[weights > 0], weights[weights > 0], sums)
        sums *= 255 / sums[:, 3:]
        rgba = np.rint(sums, out=sums).clip(0, 255, out=sums).astype(np.uint8)
        return cv2.cvtColor(rgba[None], cv2.COLOR_RGBA2RGB)[0]

    def _read(self, title: str, indices: Sequence[int]) -> Iterator[tuple[int, SourceImage]]:
        return zip(progress.track(title, indices), self.source.iterate(indices, self.scale), strict=True)

    def _project(self, image: SourceImage) -> ProjectedImage:
        inv_depth = rasterize(self.vertices, self.faces, image.camera, barycentric=False).inv_depth
        return ProjectedImage.of(image, inv_depth, self.patches)

    def _neighborhoods(self, seen: Observations, index: int) -> _Neighborhoods:
        camera = self.source.views[index].camera
        return _Neighborhoods(self.patches, seen.ids[seen.of_view[index]], camera, self.patch_pixels)


def _lengths(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", vectors, vectors))


def _sharpness(image: SourceImage, pixels: np.ndarray) -> np.ndarray:
    """Return the mean magnitude [M] of the Laplacian about each of the `pixels` [M, 2]."""
    camera, cells = image.camera, image.camera.scaled(1 / _SHARPNESS_CELL)
    detail = np.abs(cv2.Laplacian(cv2.cvtColor(image.color, cv2.COLOR_RGB2GRAY), -1))
    detail = cv2.resize(detail, (cells.width, cells.height), interpolation=cv2.INTER_AREA)
    x, y = (pixels * (cells.width, cells.height) // (camera.width, camera.height)).T
    return cv2.GaussianBlur(detail, (0, 0), _SHARPNESS_SIGMA)[y, x] + np.float32(_SHARPNESS_FLOOR)


def _feather(camera: Camera, pixels: np.ndarray) -> np.ndarray:
    """Return a weight [M] for each of the `pixels` [M, 2], which falls from 1 towards the image's border."""
    x, y = pixels.T
    margin = np.minimum(np.minimum(x + 1, camera.width - x), np.minimum(y + 1, camera.height - y))
    return (margin / (_FEATHER * min(camera.width, camera.height))).clip(max=1).astype(np.float32)
