"""This gives a depth to the parts of the photos that show no point: that of a plane, or else that of the points nearby.

Splitting only refines splats that exist, and gradient descent leaves a plain surface at whatever depth it starts.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from nvs.models.init.scene_planes import ScenePlanes
from nvs.models.init.sky import SOLID, Sky
from nvs.models.plane_sweep import SmallPhoto

_MAX_POINTS = 12_000  # of the given points, that are looked at
_GAP = 0.05  # of the long side: a pixel this far from every point is in a gap
_MAX_OCCLUDER_DEPTH, _MIN_OCCLUDER_HEIGHT = 0.9, 0.03  # over the plane's depth; off it, over the occluder's own depth
_PIXELS, _NEIGHBOURS = 600, 8  # pixels tried in each photo, and the points that give each its depth


@dataclass(frozen=True, eq=False)
class Samples:
    """These are points on the rays of pixels."""

    positions: np.ndarray  # [N, 3]
    colors: np.ndarray  # [N, 3] from 0 to 1
    normals: np.ndarray  # [N, 3] of the plane that each lies on, or 0
    depths: np.ndarray  # [N] in the photo that each comes from


def fill_gaps(
    photos: Mapping[int, SmallPhoto],
    points: np.ndarray,
    planes: ScenePlanes,
    sky: Sky | None,
    rng: np.random.Generator,
) -> tuple[Samples, Samples]:
    """Return samples where the `photos` show neither the `sky` nor any of the `points` [N, 3].

    Also return samples of the `planes` wherever the photos may show them, in gaps or not.
    """
    points = points[:: len(points) // _MAX_POINTS + 1]
    added, on_planes = np.empty((2, 0, 10))
    for view, (camera, image) in photos.items():
        seen = points[camera.sees(points)]
        known, depths = camera.project(seen)
        if len(known) < _NEIGHBOURS:
            continue
        pixels = rng.random((_PIXELS, 2)) * (camera.width, camera.height)
        rows, columns = pixels.T[::-1].astype(int)
        solid = (image[rows, columns, 3] > 0.5) & (sky is None or sky.labels[view][rows, columns] == SOLID)
        pixels, colors, gap = pixels[solid], image[rows, columns, :3][solid], _GAP * max(image.shape)
        distances, nearest = KDTree(known).query(pixels, _NEIGHBOURS)
        depth, normals = planes.first_hits(view, pixels)
        nearby = np.quantile(depths[nearest], 0.75, axis=1)
        # Where the points around a pixel stand well before its plane, it shows something plain like a cupboard door.
        hits = camera.position + camera.directions(pixels) * np.where(normals.any(1), depth, 0)[:, None]
        heights = np.median(np.abs(np.einsum("nkj,nj->nk", seen[nearest] - hits[:, None], normals)), axis=1)
        normals[(nearby < _MAX_OCCLUDER_DEPTH * depth) & (heights > _MIN_OCCLUDER_HEIGHT * nearby)] = 0
        depth = np.where(normals.any(1), depth, nearby)[:, None]
        samples = np.hstack([camera.position + camera.directions(pixels) * depth, colors, normals, depth])
        wanted = distances[:, 1] > gap
        if len(earlier := added[camera.sees(added[:, :3]), :3]):
            wanted &= KDTree(camera.project(earlier)[0]).query(pixels)[0] > gap / 2
        added, on_planes = np.vstack([added, samples[wanted]]), np.vstack([on_planes, samples[normals.any(1)]])
    gaps, flat = (Samples(each[:, :3], each[:, 3:6], each[:, 6:9], each[:, 9]) for each in (added, on_planes))
    return gaps, flat
