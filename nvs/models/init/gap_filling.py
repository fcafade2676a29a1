"""This adds initial points where the photos show none: on foliage, water, bare walls and in the distance.

Splitting only refines splats that exist, so without these points such parts stay blurred, at an arbitrary depth.
"""

import numpy as np
from scipy.spatial import KDTree

from nvs.models.plane_sweep import small_photo
from nvs.project.photos import PhotoCache

_PIXELS_PER_PHOTO = 600
_GAP = 0.05  # of the long side: a pixel this far from every point is in a gap
_NEIGHBOURS = 8
_MAX_POINTS = 12_000


def fill_gaps(photos: PhotoCache, points: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return positions [N, 3] and colors [N, 3] from 0 to 1. Each is as deep as the farther `points` around it."""
    points = points[:: len(points) // _MAX_POINTS + 1]
    added, colors = np.empty((0, 3)), np.empty((0, 3))
    for index in photos.sample:
        camera, image = small_photo(photos, index)
        known, depths = camera.project(points[camera.sees(points)])
        if len(known) < _NEIGHBOURS:
            continue
        pixels = rng.random((_PIXELS_PER_PHOTO, 2)) * (camera.width, camera.height)
        values, gap = image[pixels[:, 1].astype(int), pixels[:, 0].astype(int)], _GAP * max(image.shape)
        distances, nearest = KDTree(known).query(pixels, _NEIGHBOURS)
        wanted = (distances[:, 1] > gap) & (values[:, 3] > 0.5)
        if len(earlier := added[camera.sees(added)]):
            wanted &= KDTree(camera.project(earlier)[0]).query(pixels)[0] > gap / 2
        depth = np.quantile(depths[nearest], 0.75, axis=1)[wanted, None]
        added = np.concatenate([added, camera.position + camera.directions(pixels[wanted]) * depth])
        colors = np.concatenate([colors, values[wanted, :3]])
    return added, colors
