"""The visual hull: the space that the photos' alpha does not show to be empty."""

import math
from dataclasses import dataclass

import cv2
import numpy as np
import torch

from nvs.geometry.camera import Camera
from nvs.geometry.focus import find_focus
from nvs.geometry.view_selection import evenly_spaced
from nvs.project.photos import Photo, PhotoCache

_MOST_VIEWS = 64
_SIDE = 400  # pixels: silhouettes are taken at about this size
_FIRST_CELLS = 16
_LEAST_SEEN = 0.15  # of the views; a place that fewer can see is outside the capture
_MOST_MISSED = 0.001  # of a picture's solid pixels, whose rays may miss the cube
_GROWTH = 1.06
_ROOM_TO_MOVE = 1.15  # few photos show how far it ever goes, and none shows how far along its own rays
_DISSENT = 0.03  # of the views that see a place, which may call it empty because of a faulty mask; or one in eight
_POSE_SLACK = math.radians(1)  # what is carved away never comes back, even if the poses are refined
_CORNERS = np.indices((2, 2, 2)).reshape(3, -1).T

_Silhouettes = list[tuple[Camera, np.ndarray]]


@dataclass(frozen=True)
class VisualHull:
    centre: np.ndarray  # [3]
    radius: float  # half the side of the cube
    cells: np.ndarray  # bool [side, side, side], indexed [z, y, x]


def visual_hull(photos: PhotoCache, points: np.ndarray, side: int) -> VisualHull | None:
    """On a cube of `side` cells, a power of two. None unless the cameras close in on something with space around it.

    The hull itself runs on for ever behind and below a subject, so the cube starts from `points` [N, 3] near the
    surface, and grows until it fills the silhouettes.
    """
    if (outlined := _outlines(photos)) is None:
        return None
    silhouettes = outlined[1]
    points = points[_remains(silhouettes, points.T, 0.0)]  # sparse points may lie on the surroundings too
    if len(points) < 4:
        return None
    low, high = np.quantile(points, (0.02, 0.98), axis=0)
    centre = (low + high) / 2
    if (radius := _filling_radius(silhouettes, centre, float((high - low).max() / 2))) is None:
        return None
    grid = np.zeros((side,) * 3, bool)
    x, y, z = _carve(silhouettes, centre, radius, side).T
    grid[z, y, x] = True
    return VisualHull(centre, radius, grid) if grid.any() else None


def cube_of_motion(photos: PhotoCache) -> tuple[np.ndarray, float] | None:
    """The centre [3] and half the side of a cube that holds something that moves, and so has no hull."""
    if (outlined := _outlines(photos)) is None:
        return None
    centre, silhouettes = outlined
    radius = _filling_radius(silhouettes, centre, 0.0)
    return None if radius is None else (centre, _ROOM_TO_MOVE * radius)


def _outlines(photos: PhotoCache) -> tuple[np.ndarray, _Silhouettes] | None:
    """The point [3] that the cameras look at, and some of their silhouettes, if those have space around them."""
    if (subject := find_focus(np.array([view.camera.pose for view in photos.views]))) is None:
        return None
    silhouettes = [_silhouette(photo) for photo in photos.iterate(evenly_spaced(len(photos), _MOST_VIEWS))]
    rims = [np.concatenate([gaps[0], gaps[-1], gaps[:, 0], gaps[:, -1]]) for _, gaps in silhouettes]
    if np.mean(np.concatenate(rims) != 0) < 0.5:  # alpha hides only a part of the surroundings, such as the sky
        return None
    return subject.point, silhouettes


def _filling_radius(silhouettes: _Silhouettes, centre: np.ndarray, least: float) -> float | None:
    """Half the side of a cube that fills the silhouettes. None if it would have to reach the cameras."""
    reach = float(np.median([np.linalg.norm(camera.position - centre) for camera, _ in silhouettes]))
    radius = max(least, 0.01 * reach)
    while np.quantile([_missed(*silhouette, centre, radius) for silhouette in silhouettes], 0.9) > _MOST_MISSED:
        radius *= _GROWTH
        if radius > reach:
            return None
    return radius * _GROWTH**2


def _silhouette(photo: Photo) -> tuple[Camera, np.ndarray]:
    """The camera, and each pixel's distance from any that may show something: 0 if it is solid, -1 if ignored."""
    solid = photo.pixels[3] > 2 if len(photo.pixels) == 4 else torch.ones_like(photo.pixels[0], dtype=torch.bool)
    possible = (solid if photo.mask is None else solid | ~photo.mask).cpu().numpy().astype(np.float32)
    camera = photo.camera.scaled(min(1, _SIDE / max(possible.shape)))
    empty = cv2.resize(possible, (camera.width, camera.height), interpolation=cv2.INTER_AREA) == 0
    gaps = cv2.distanceTransform(empty.astype(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    if photo.mask is not None:
        gaps[
            cv2.resize((~photo.mask).cpu().numpy().astype(np.float32), gaps.shape[::-1], interpolation=cv2.INTER_AREA)
            > 0
        ] = -1
    return camera, gaps


def _missed(camera: Camera, gaps: np.ndarray, centre: np.ndarray, radius: float) -> float:
    """The share of the picture's solid pixels that do not look at the cube."""
    directions = camera.directions(np.argwhere(gaps == 0)[::7, ::-1] + 0.5)
    slowness = 1 / np.where(directions == 0, 1e-12, directions)
    middle, half = (centre - camera.position) * slowness, radius * np.abs(slowness)
    return np.sum(np.maximum((middle - half).max(1), 0) > (middle + half).min(1)) / max(len(directions), 1)


def _carve(silhouettes: _Silhouettes, centre: np.ndarray, radius: float, side: int) -> np.ndarray:
    """The cells [N, 3] of a cube that remain. Coarse cells are tried first, and only their survivors divided."""
    count = min(_FIRST_CELLS, side)
    cells = np.indices((count,) * 3).reshape(3, -1).T
    while True:
        size = 2 * radius / count
        cells = cells[_remains(silhouettes, (cells.T + 0.5) * size + (centre - radius)[:, None], 0.87 * size)]
        if count == side:
            return cells
        cells, count = (2 * cells[:, None] + _CORNERS).reshape(-1, 3), 2 * count


def _remains(silhouettes: _Silhouettes, points: np.ndarray, radius: float) -> np.ndarray:
    """bool [N]: whether the balls around `points` [3, N] may hold something."""
    seen, empty = np.zeros((2, points.shape[1]), np.int16)
    points = points.astype(np.float32, order="C")
    for camera, gaps in silhouettes:
        pose, focal = camera.pose.astype(np.float32), max(camera.fx, camera.fy)
        right, up, back = pose[:3, :3].T @ (points - pose[:3, 3:])
        nearness = -1 / np.minimum(back, -1e-15)
        x, y = right * nearness * camera.fx + camera.cx, camera.cy - up * nearness * camera.fy
        blur = nearness * (radius * focal) + 1  # the ball's radius, in pixels
        column, row = np.clip(x, 0, camera.width - 1), np.clip(y, 0, camera.height - 1)
        beyond = np.maximum(np.abs(x - column), np.abs(y - row))
        clear = gaps[row.astype(np.int32), column.astype(np.int32)] > blur + _POSE_SLACK * focal
        seen += (beyond < blur) & (back < 0)
        empty += (beyond == 0) & (back < 0) & clear
    return (seen >= _LEAST_SEEN * len(silhouettes)) & (empty <= np.maximum(_DISSENT * seen, seen >= 8))
