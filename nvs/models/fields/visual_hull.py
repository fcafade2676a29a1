"""This module carves the visual hull: the space that the silhouettes in the photos' alpha do not show to be empty."""

import math
from dataclasses import dataclass

import cv2
import numpy as np
import torch

from nvs.geometry.camera import Camera
from nvs.geometry.focus import find_focus
from nvs.geometry.view_selection import evenly_spaced
from nvs.project.photos import Photo, PhotoCache

_MAX_VIEWS = 64
_SILHOUETTE_SIZE = 400  # pixels: silhouettes are taken at about this size
_INIT_CELLS = 16
_MIN_SEEN_SHARE = 0.15  # of the views; a place that fewer can see is outside the capture
_MAX_MISSED_SHARE = 0.001  # of a picture's solid pixels, whose rays may miss the cube
_GROWTH = 1.06
_MOTION_MARGIN = 1.15  # few photos show how far an object ever moves, and none shows it along its own rays
_MAX_EMPTY_SHARE = 0.03  # of the views of a place, or one of eight, may show it empty through a faulty mask
_POSE_SLACK = math.radians(1)  # what is carved away never comes back, even if the poses are refined
_CORNERS = np.indices((2, 2, 2)).reshape(3, -1).T

_Silhouettes = list[tuple[Camera, np.ndarray]]


@dataclass(frozen=True)
class VisualHull:
    center: np.ndarray  # [3]
    radius: float  # half the side of the cube
    cells: np.ndarray  # bool [side, side, side], indexed [z, y, x]


def visual_hull(photos: PhotoCache, points: np.ndarray, side: int) -> VisualHull | None:
    """Carve a cube of `side` cells, a power of two. Return None unless the cameras surround an isolated object.

    The hull itself runs on for ever behind and below a subject, so the cube starts from `points` [N, 3] near the
    surface, and grows until it fills the silhouettes.
    """
    if (found := _object_silhouettes(photos)) is None:
        return None
    silhouettes = found[1]
    points = points[_may_be_occupied(silhouettes, points.T, 0.0)]  # sparse points may lie on the surroundings too
    if len(points) < 4:
        return None
    low, high = np.quantile(points, (0.02, 0.98), axis=0)
    center = (low + high) / 2
    if (radius := _filling_radius(silhouettes, center, float((high - low).max() / 2))) is None:
        return None
    grid = np.zeros((side,) * 3, bool)
    x, y, z = _carve(silhouettes, center, radius, side).T
    grid[z, y, x] = True
    return VisualHull(center, radius, grid) if grid.any() else None


def enclosing_cube(photos: PhotoCache) -> tuple[np.ndarray, float] | None:
    """Return the centre [3] and half the side of a cube around an object that moves, and so has no visual hull."""
    if (found := _object_silhouettes(photos)) is None:
        return None
    center, silhouettes = found
    radius = _filling_radius(silhouettes, center, 0.0)
    return None if radius is None else (center, _MOTION_MARGIN * radius)


def _object_silhouettes(photos: PhotoCache) -> tuple[np.ndarray, _Silhouettes] | None:
    """Return the point [3] that the cameras look at and some of their silhouettes, if those have space around them."""
    if (subject := find_focus(np.array([view.camera.pose for view in photos.views]))) is None:
        return None
    silhouettes = [_silhouette(photo) for photo in photos.iterate(evenly_spaced(len(photos), _MAX_VIEWS))]
    borders = [np.concatenate([each[0], each[-1], each[:, 0], each[:, -1]]) for _, each in silhouettes]
    if np.mean(np.concatenate(borders) != 0) < 0.5:  # alpha hides only a part of the surroundings, such as the sky
        return None
    return subject.point, silhouettes


def _filling_radius(silhouettes: _Silhouettes, center: np.ndarray, min_radius: float) -> float | None:
    """Return half the side of a cube that fills the silhouettes, or None if it would have to reach the cameras."""
    reach = float(np.median([np.linalg.norm(camera.position - center) for camera, _ in silhouettes]))
    radius = max(min_radius, 0.01 * reach)
    while np.quantile([_missed_share(*each, center, radius) for each in silhouettes], 0.9) > _MAX_MISSED_SHARE:
        radius *= _GROWTH
        if radius > reach:
            return None
    return radius * _GROWTH**2


def _silhouette(photo: Photo) -> tuple[Camera, np.ndarray]:
    """Return a small camera, and each pixel's distance to the silhouette: 0 inside it, and -1 where masked."""
    solid = photo.pixels[3] > 2 if len(photo.pixels) == 4 else torch.ones_like(photo.pixels[0], dtype=torch.bool)
    possible = (solid if photo.mask is None else solid | ~photo.mask).cpu().numpy().astype(np.float32)
    camera = photo.camera.fitted(_SILHOUETTE_SIZE)
    empty = cv2.resize(possible, (camera.width, camera.height), interpolation=cv2.INTER_AREA) == 0
    distances = cv2.distanceTransform(empty.astype(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    if photo.mask is not None:
        masked = (~photo.mask).cpu().numpy().astype(np.float32)
        distances[cv2.resize(masked, distances.shape[::-1], interpolation=cv2.INTER_AREA) > 0] = -1
    return camera, distances


def _missed_share(camera: Camera, distances: np.ndarray, center: np.ndarray, radius: float) -> float:
    """Return the share of the picture's solid pixels that do not look at the cube."""
    directions = camera.directions(np.argwhere(distances == 0)[::7, ::-1] + 0.5)
    inv_directions = 1 / np.where(directions == 0, 1e-12, directions)
    middle, half = (center - camera.position) * inv_directions, radius * np.abs(inv_directions)
    return np.sum(np.maximum((middle - half).max(1), 0) > (middle + half).min(1)) / max(len(directions), 1)


def _carve(silhouettes: _Silhouettes, center: np.ndarray, radius: float, side: int) -> np.ndarray:
    """Return the cells [N, 3] that survive carving. Coarse cells are tried first, and only survivors are divided."""
    count = min(_INIT_CELLS, side)
    cells = np.indices((count,) * 3).reshape(3, -1).T
    while True:
        size = 2 * radius / count
        cells = cells[_may_be_occupied(silhouettes, (cells.T + 0.5) * size + (center - radius)[:, None], 0.87 * size)]
        if count == side:
            return cells
        cells, count = (2 * cells[:, None] + _CORNERS).reshape(-1, 3), 2 * count


def _may_be_occupied(silhouettes: _Silhouettes, points: np.ndarray, radius: float) -> np.ndarray:
    """Return whether each of the balls around `points` [3, N] may hold something."""
    seen, empty = np.zeros((2, points.shape[1]), np.int16)
    points = points.astype(np.float32, order="C")
    for camera, distances in silhouettes:
        pose, focal = camera.pose.astype(np.float32), max(camera.fx, camera.fy)
        right, up, back = pose[:3, :3].T @ (points - pose[:3, 3:])
        inv_depth = -1 / np.minimum(back, -1e-15)
        x, y = right * inv_depth * camera.fx + camera.cx, camera.cy - up * inv_depth * camera.fy
        blur = inv_depth * (radius * focal) + 1  # the ball's radius, in pixels
        column, row = np.clip(x, 0, camera.width - 1), np.clip(y, 0, camera.height - 1)
        beyond = np.maximum(np.abs(x - column), np.abs(y - row))
        clear = distances[row.astype(np.int32), column.astype(np.int32)] > blur + _POSE_SLACK * focal
        seen += (beyond < blur) & (back < 0)
        empty += (beyond == 0) & (back < 0) & clear
    return (seen >= _MIN_SEEN_SHARE * len(silhouettes)) & (empty <= np.maximum(_MAX_EMPTY_SHARE * seen, seen >= 8))
