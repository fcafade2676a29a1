"""This gives a depth to the parts of the photos that show no point: that of a plane, or else that of the points nearby.

Splitting only refines splats that exist, and gradient descent leaves a plain surface at whatever depth it starts.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.spatial import ConvexHull, KDTree

from nvs.geometry.camera import Camera
from nvs.geometry.planes import Plane, find_planes
from nvs.models.init.dense_points import visible_depth
from nvs.models.init.ground import find_ground
from nvs.models.init.sky import SOLID, Sky
from nvs.models.plane_sweep import SmallPhoto

_MAX_POINTS, _MAX_PLANE_POINTS = 12_000, 4000  # of the given points, that are looked at
_GAP = 0.05  # of the long side: a pixel this far from every point is in a gap
_PIXELS, _NEIGHBOURS = 600, 8  # pixels tried in each photo, and the points around each that it is compared with
_MAX_PLANES, _MIN_PLANE_SHARE, _MIN_PLANE_POINTS = 10, 0.015, 20
_TOLERANCE = 0.005  # of the distance from which a point is seen, within which it lies on a plane
_SPARSE_MARGIN, _DENSE_MARGIN = 0.015, 0.04  # of its distance, by which a point must lie behind a plane to count
_MAX_MISMATCHES = 0.08  # of the dense points; more under the ground show a lower level, as around a table
_MAX_BEHIND = 3  # of the neighbours; more end the plane
_MIN_CLEAR_SHARE = 0.9  # of the pixels that face a plane; if so many show nothing behind it, it bounds the scene
_GROUND_REACH, _REACH = 2.0, 1.0  # how far such a plane extends from its points, over the scene's depth
_MIN_COSINE = 0.05  # between a ray and a plane's normal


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
    planes: "ScenePlanes",
    sky: Sky | None,
    rng: np.random.Generator,
) -> tuple[Samples, Samples]:
    """Return samples where the `photos` show neither the `sky` nor any of the `points` [N, 3].

    Also return samples of the `planes` wherever the photos may show them, in gaps or not.
    """
    points = points[:: len(points) // _MAX_POINTS + 1]
    added, on_planes = np.empty((2, 0, 10))
    for view, (camera, image) in photos.items():
        known, depths = camera.project(points[camera.sees(points)])
        if len(known) < _NEIGHBOURS:
            continue
        pixels = rng.random((_PIXELS, 2)) * (camera.width, camera.height)
        rows, columns = pixels.T[::-1].astype(int)
        solid = (image[rows, columns, 3] > 0.5) & (sky is None or sky.labels[view][rows, columns] == SOLID)
        pixels, colors, gap = pixels[solid], image[rows, columns, :3][solid], _GAP * max(image.shape)
        distances, nearest = KDTree(known).query(pixels, _NEIGHBOURS)
        depth, normals = planes.first_hits(view, pixels)
        depth = np.where(normals.any(1), depth, np.quantile(depths[nearest], 0.75, axis=1))[:, None]
        samples = np.hstack([camera.position + camera.directions(pixels) * depth, colors, normals, depth])
        wanted = distances[:, 1] > gap
        if len(earlier := added[camera.sees(added[:, :3]), :3]):
            wanted &= KDTree(camera.project(earlier)[0]).query(pixels)[0] > gap / 2
        added, on_planes = np.vstack([added, samples[wanted]]), np.vstack([on_planes, samples[normals.any(1)]])
    gaps, flat = (Samples(each[:, :3], each[:, 3:6], each[:, 6:9], each[:, 9]) for each in (added, on_planes))
    return gaps, flat


class ScenePlanes:
    """These are the planes among the sparse points, and the ground under each camera."""

    def __init__(
        self, cameras: Mapping[int, Camera], sparse: np.ndarray, dense: np.ndarray, rng: np.random.Generator
    ) -> None:
        self._cameras, self._sparse = cameras, sparse[:: len(sparse) // _MAX_PLANE_POINTS + 1]
        self._depths = {view: visible_depth(camera, self._sparse) for view, camera in cameras.items()}
        distances = KDTree([camera.position for camera in cameras.values()]).query(self._sparse)[0]
        tolerances = _TOLERANCE * np.maximum(distances, np.median(list(self._depths.values())))
        least = max(_MIN_PLANE_POINTS, int(_MIN_PLANE_SHARE * len(self._sparse)))
        self._planes = find_planes(self._sparse, tolerances, least, most=_MAX_PLANES)
        grounds = {
            view: find_ground(camera.position, self._depths[view], self._sparse, tolerances, rng)
            for view, camera in cameras.items()
        }
        self._grounds = {view: ground for view, ground in grounds.items() if ground is not None}
        self.plausible = self._above_ground(dense)
        self._dense = dense[self.plausible][:: len(dense) // _MAX_PLANE_POINTS + 1]

    def _above_ground(self, dense: np.ndarray) -> np.ndarray:
        """Tell which `dense` points [N, 3] to keep. If only a few lie under the ground, they are mismatches."""
        below = np.zeros(len(dense), bool)
        if self._grounds and len(dense):
            distances, nearest = KDTree([self._cameras[view].position for view in self._grounds]).query(dense)
            for number, ground in enumerate(self._grounds.values()):
                own = nearest == number
                below[own] = ground.signed_distance(dense[own]) < -_DENSE_MARGIN * distances[own]
        return ~below | (below.sum() > _MAX_MISMATCHES * len(dense))

    def first_hits(self, view: int, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the depth [N] at which each of the `pixels` [N, 2] first meets a plane, and its normal [N, 3] or 0.

        A plane ends where the photo shows points behind it. Points in front of it do not count against it, since it may
        go on behind them. One that bounds the scene, as a floor or a wall does, reaches well beyond its own points. Any
        other, such as a table top, only spans them.
        """
        camera, nearest, normals = self._cameras[view], np.full(len(pixels), np.inf), np.zeros((len(pixels), 3))
        rays, ground = camera.directions(pixels), self._ground(view)
        around = [
            (_points_around(camera, points, pixels), margin)
            for points, margin in ((self._sparse, _SPARSE_MARGIN), (self._dense, _DENSE_MARGIN))
        ]
        for plane in self._planes + ground:
            height = plane.signed_distance(camera.position)
            cosines = -np.sign(height) * rays @ plane.normal
            depths, faces = np.abs(height) / cosines.clip(_MIN_COSINE), cosines > _MIN_COSINE
            clear = faces.copy()
            for points, margin in around:
                slack = margin * np.linalg.norm(points - camera.position, axis=-1)
                clear &= (np.sign(height) * plane.signed_distance(points) < -slack).sum(1) <= _MAX_BEHIND
            hits, inliers = camera.position + rays * depths[:, None], self._sparse[plane.inliers]
            if plane in ground or clear.sum() > _MIN_CLEAR_SHARE * faces.sum():
                reach = self._depths[view] * (_GROUND_REACH if plane in ground else _REACH)
                clear &= np.isfinite(KDTree(inliers).query(hits, distance_upper_bound=reach)[0])
            else:
                edges = ConvexHull(inliers @ plane.axes[:2].T, qhull_options="QJ").equations
                clear &= (hits @ plane.axes[:2].T @ edges[:, :2].T + edges[:, 2] < 0).all(1)
            clear &= depths < nearest
            nearest[clear], normals[clear] = depths[clear], plane.normal
        return nearest, normals

    def _ground(self, view: int) -> list[Plane]:
        """Return the ground under this camera, or else that under the nearest camera that has any."""
        position = self._cameras[view].position
        others = sorted(
            self._grounds, key=lambda other: float(np.linalg.norm(self._cameras[other].position - position))
        )
        return [self._grounds[other] for other in others[:1]]


def _points_around(camera: Camera, points: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """Return [N, K, 3]: those of the `points` that project nearest to each of the `pixels` [N, 2]. K may be 0."""
    seen = points[camera.sees(points)]
    if len(seen) < _NEIGHBOURS:
        return np.empty((len(pixels), 0, 3))
    return seen[KDTree(camera.project(seen)[0]).query(pixels, _NEIGHBOURS)[1]]
