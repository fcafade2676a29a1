"""This finds a scene's planes before training, and tells how far each of them extends in a photo."""

from collections.abc import Mapping

import numpy as np
from scipy.spatial import ConvexHull, KDTree

from nvs.geometry.camera import Camera
from nvs.geometry.planes import Plane, find_planes
from nvs.models.init.dense_points import visible_depth
from nvs.models.init.ground import MIN_LEVEL, find_ground

_MAX_POINTS = 4000  # of the sparse points and of the dense ones, that are looked at
_MAX_PLANES, _MIN_PLANE_SHARE, _MIN_PLANE_POINTS = 10, 0.015, 20
_TOLERANCE = 0.005  # of the distance from which a sparse point is seen, within which it lies on a plane
_SPARSE_MARGIN, _DENSE_MARGIN = 0.015, 0.04  # of its distance, by which a point must lie behind a plane to count
_NEIGHBOURS, _MAX_DISSENT = 8, 3  # points around a pixel, and how many may contradict a plane that it shows
_MAX_MISMATCHES = 0.08  # of the dense points
_MIN_CLEAR_SHARE = 0.9  # of the pixels that face a plane; if so many show nothing behind it, it bounds the scene
_GROUND_REACH, _REACH = 2.0, 1.0  # how far the ground and any other such plane extend, over the scene's depth
_MIN_COSINE = 0.05  # between a ray and a plane's normal


class ScenePlanes:
    """These are the planes among the sparse points [N, 3], and the ground under each of the cameras, by view."""

    def __init__(
        self, cameras: Mapping[int, Camera], sparse: np.ndarray, dense: np.ndarray, rng: np.random.Generator
    ) -> None:
        self._cameras, self._sparse = cameras, sparse[:: len(sparse) // _MAX_POINTS + 1]
        self._depths = {view: visible_depth(camera, self._sparse) for view, camera in cameras.items()}
        distances = KDTree([camera.position for camera in cameras.values()]).query(self._sparse)[0]
        tolerances = _TOLERANCE * np.maximum(distances, np.median(list(self._depths.values())))
        least = max(_MIN_PLANE_POINTS, int(_MIN_PLANE_SHARE * len(self._sparse)))
        self._planes = find_planes(self._sparse, tolerances, least, most=_MAX_PLANES)
        self._grounds: dict[int, Plane] = {}
        for view, camera in cameras.items():
            if ground := find_ground(camera.position, self._depths[view], self._sparse, tolerances, rng):
                self._grounds[view] = ground
        self.mismatches = self._under_the_ground(dense)  # bool, for each of the dense points [M, 3]
        self._dense = dense[~self.mismatches][:: len(dense) // _MAX_POINTS + 1]

    def first_hits(self, view: int, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the depth [N] at which each of the `pixels` [N, 2] first meets a plane, and its normal [N, 3] or 0.

        A plane ends where the photo shows points behind it. Points in front of it do not count against it, since it may
        go on behind them. One that bounds the scene, as a floor or a wall does, reaches well beyond its own points. A
        table top only spans them. Other planes are not used: they may be the frame of a bicycle.
        """
        camera, nearest, normals = self._cameras[view], np.full(len(pixels), np.inf), np.zeros((len(pixels), 3))
        rays, ground = camera.directions(pixels), self._nearest_ground(camera.position)
        sparse, dense = (_points_around(camera, points, pixels) for points in (self._sparse, self._dense))
        for plane in self._planes if ground is None else [*self._planes, ground]:
            height = plane.signed_distance(camera.position)
            cosines = -np.sign(height) * rays @ plane.normal
            depths, faces = np.abs(height) / cosines.clip(_MIN_COSINE), cosines > _MIN_COSINE
            offsets = [_offsets(plane, camera.position, points) for points in (sparse, dense)]
            behind = np.maximum((offsets[0] < -_SPARSE_MARGIN).sum(1), (offsets[1] < -_DENSE_MARGIN).sum(1))
            clear, hits = faces & (behind <= _MAX_DISSENT), camera.position + rays * depths[:, None]
            if plane is ground or clear.sum() > _MIN_CLEAR_SHARE * faces.sum():
                reach = self._depths[view] * (_GROUND_REACH if plane is ground else _REACH)
                clear[clear] = KDTree(self._sparse[plane.inliers]).query(hits[clear])[0] < reach
            elif abs(plane.normal[2]) > MIN_LEVEL:
                clear &= (np.abs(offsets[0]) < _SPARSE_MARGIN).sum(1) >= _NEIGHBOURS - _MAX_DISSENT
                clear &= self._within_outline(plane, hits)
            else:
                continue
            chosen = clear & (depths < nearest)
            nearest[chosen], normals[chosen] = depths[chosen], plane.normal
        return nearest, normals

    def _nearest_ground(self, position: np.ndarray) -> Plane | None:
        distances = {view: float(np.linalg.norm(self._cameras[view].position - position)) for view in self._grounds}
        return self._grounds[min(distances, key=distances.__getitem__)] if distances else None

    def _under_the_ground(self, dense: np.ndarray) -> np.ndarray:
        """Tell which `dense` points [M, 3] are mismatches under the ground, of which forward motion gives many.

        Those beyond its outline are believed if they are many, because the floor around a table looks the same.
        """
        below, covered = np.zeros((2, len(dense)), bool)
        if not self._grounds or not len(dense):
            return below
        positions = np.array([self._cameras[view].position for view in self._grounds])
        distances, nearest = KDTree(positions).query(dense)
        for number, (ground, position) in enumerate(zip(self._grounds.values(), positions, strict=True)):
            heights, height = ground.signed_distance(dense), ground.signed_distance(position)
            own = (nearest == number) & (heights < -_DENSE_MARGIN * distances)
            crossings = position + (dense[own] - position) * (height / (height - heights[own, None]))
            below[own], covered[own] = True, self._within_outline(ground, crossings)
        return covered if np.mean(below & ~covered) > _MAX_MISMATCHES else below

    def _within_outline(self, plane: Plane, points: np.ndarray) -> np.ndarray:
        """Tell which `points` [N, 3] of a plane lie in the convex hull of its inliers."""
        edges = ConvexHull(self._sparse[plane.inliers] @ plane.axes[:2].T, qhull_options="QJ").equations
        return (points @ plane.axes[:2].T @ edges[:, :2].T + edges[:, 2] < 0).all(1)


def _offsets(plane: Plane, position: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return how far `points` [..., 3] lie before the plane, over their distance from a camera at `position` [3]."""
    side = np.sign(plane.signed_distance(position))
    return side * plane.signed_distance(points) / np.linalg.norm(points - position, axis=-1)


def _points_around(camera: Camera, points: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """Return [N, K, 3]: those of the `points` that project nearest to each of the `pixels` [N, 2]. K may be 0."""
    seen = points[camera.sees(points)]
    if len(seen) < _NEIGHBOURS:
        return np.empty((len(pixels), 0, 3))
    return seen[KDTree(camera.project(seen)[0]).query(pixels, _NEIGHBOURS)[1]]
