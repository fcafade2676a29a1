"""This module colors points of a mesh from the photos that see them best.

The points come in patches of a few pixels across, and views are chosen for each patch. That takes the place of the
choice for each face in Waechter et al. 2014, since one face of a decimated wall can be larger than a photo.

1. Each photo gives each patch that it sees a mean color and a quality, from its resolution and its sharpness there.
2. A robust mean over the photos gives the patch's consensus color. Photos that are far from it, because of a passer-by
   or a highlight, are rejected there.
3. The few best photos give the points their colors. Their weights fall to zero at the quality of the next best
   (Buehler et al. 2001), so the choice changes without a step. Each photo is first levelled: its low frequencies are
   replaced by the consensus. That leaves no seam where the choice does change, as in two-band blending (Baumberg 2002).
"""

from dataclasses import dataclass

import cv2
import numpy as np

from nvs import progress
from nvs.geometry.camera import Camera
from nvs.meshing.texturing.consensus import Observations, find_consensus
from nvs.meshing.texturing.rasterizer import rasterize
from nvs.meshing.texturing.sampling import Patches, ProjectedImage
from nvs.meshing.texturing.source_images import PhotoSource, RenderedSource, SourceImage

_SHARPNESS_CELL, _SHARPNESS_SIGMA = 8, 1.5  # in pixels, and in those cells
_SHARPNESS_FLOOR = 0.01  # of the Laplacian; among photos of a plain surface, their noise does not decide
_FEATHER = 0.04  # of an image's shorter side; its weight falls to nothing over that margin
_LEVELLING_SIGMA = 1.5  # in patches
_MIN_INLIER_WEIGHT = 0.25  # A patch with less is an outlier.
_MAX_OUTLIER_SHARE = 0.15  # A photo is not trusted where more of the patches nearby are outliers.
_MIN_TRUST = 1e-3
_PRIOR_WEIGHT = 1e-5  # of a patch's fallback color in each of its points, which the best photos may not all see


@dataclass(frozen=True, eq=False)
class PhotoBlender:
    vertices: np.ndarray  # float64 [V, 3]
    faces: np.ndarray  # int32 [F, 3]
    patches: Patches
    source: PhotoSource | RenderedSource
    scale: float  # at which the photos are read
    patch_pixels: float  # a patch's typical side in them, at that scale

    def observe(self) -> Observations:
        """Return the robust mean color of each patch, and the weight of each photo in it."""
        seen = []
        for index in progress.track("Choosing the best photos", range(len(self.source.views))):
            image = self._read(index)
            found = self._project(image).observe()
            pixels = self.patches.pixels(image.camera, found.ids)
            resolution = found.resolution * _feather(image.camera, pixels)
            seen.append(found._replace(resolution=resolution, sharpness=_sharpness(image, pixels)))
        return find_consensus(seen, len(self.patches))

    def blend(self, observations: Observations, fallback: np.ndarray) -> np.ndarray:
        """Return the points' colors as uint8 [N, 3]. Those that no chosen photo sees take their patch's `fallback`."""
        sums = self.patches.repeat(np.float32(_PRIOR_WEIGHT) * np.pad(fallback, ((0, 0), (0, 1)), constant_values=1))
        for index in progress.track("Colouring from the photos", range(len(self.source.views))):
            ids, colors, inlier, weights = observations.of_view(index)
            if (chosen := weights > 0).any():
                image = self._read(index)
                offsets, trust = self._level(image.camera, ids, observations.consensus[ids] - colors, inlier)
                levelled = SourceImage(image.camera, image.color + offsets, image.alpha * trust, image.valid)
                self._project(levelled).accumulate(ids[chosen], weights[chosen], sums)
        colors = sums[:, :3]
        colors *= 255 / sums[:, 3:]
        return np.rint(colors, out=colors).clip(0, 255, out=colors).astype(np.uint8)

    def _read(self, index: int) -> SourceImage:
        self.source.prefetch(index + 1, self.scale)
        return self.source.get(index, self.scale)

    def _project(self, image: SourceImage) -> ProjectedImage:
        return ProjectedImage.of(image, rasterize(self.vertices, self.faces, image.camera).inv_depth, self.patches)

    def _level(
        self, camera: Camera, ids: np.ndarray, residuals: np.ndarray, inlier: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return what to add to a photo [H, W, 3] to level it, and how far to trust each pixel [H, W].

        The `residuals` [M, 3] and `inlier` weights [M] of its patches are smoothed by normalized convolution.
        """
        coarse = camera.scaled(1 / max(self.patch_pixels, 2))
        x, y = self.patches.pixels(coarse, ids).T
        cells, shape = y * coarse.width + x, (coarse.height, coarse.width)
        fields = [inlier, *(inlier * residuals.T), inlier < _MIN_INLIER_WEIGHT]
        sums = [np.bincount(cells, each, np.prod(shape)).astype(np.float32).reshape(shape) for each in fields]
        inliers, *channels, outliers = (cv2.GaussianBlur(each, (0, 0), _LEVELLING_SIGMA) for each in sums)
        inliers = inliers + np.float32(1e-4)
        # A passer-by also reaches into the patches around those in which they were noticed.
        trust = (1 - outliers / (_MAX_OUTLIER_SHARE * (inliers + outliers))).clip(_MIN_TRUST)
        size = camera.width, camera.height
        return cv2.resize(cv2.merge(channels) / inliers[..., None], size), cv2.resize(trust, size)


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
