"""Points for the parts of the photos where the sparse points have none: foliage, water, bare walls and the distance.

Splitting only refines splats that exist, so without these such parts stay blurred, at whatever depth something drifts.
"""

import numpy as np
from scipy.spatial import KDTree

from nvs.models.plane_sweep import small_photo
from nvs.project.photos import PhotoCache

_TRIES = 600  # pixels of each photo
_GAP = 0.05  # of the long side: a pixel this far from every point is in one
_NEIGHBOURS = 8
_MOST_POINTS = 12_000


def fill_gaps(photos: PhotoCache, points: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Positions [N, 3], and colours [N, 3] from 0 to 1. Each lies as deep as the farther of the `points` around it."""
    points = points[:: len(points) // _MOST_POINTS + 1]
    added, colours = np.empty((0, 3)), np.empty((0, 3))
    for index in photos.sample:
        camera, picture = small_photo(photos, index)
        known, depths = camera.project(points[camera.sees(points)])
        if len(known) < _NEIGHBOURS:
            continue
        pixels = random.random((_TRIES, 2)) * (camera.width, camera.height)
        values, gap = picture[pixels[:, 1].astype(int), pixels[:, 0].astype(int)], _GAP * max(picture.shape)
        distances, nearest = KDTree(known).query(pixels, _NEIGHBOURS)
        wanted = (distances[:, 1] > gap) & (values[:, 3] > 0.5)
        if len(earlier := added[camera.sees(added)]):
            wanted &= KDTree(camera.project(earlier)[0]).query(pixels)[0] > gap / 2
        depth = np.quantile(depths[nearest], 0.75, axis=1)[wanted, None]
        added = np.concatenate([added, camera.position + camera.directions(pixels[wanted]) * depth])
        colours = np.concatenate([colours, values[wanted, :3]])
    return added, colours
