"""The visual hull: the space that the photos' alpha does not show to be empty."""

from dataclasses import dataclass

import cv2
import numpy as np
import torch

from nvs.geometry.camera import Camera
from nvs.geometry.subject import find_subject
from nvs.project.photos import Photos

_MOST_VIEWS = 64
_SIDE = 400  # pixels: silhouettes are taken at about this size
_FIRST_CELLS = 16
# A place that fewer of the views can see is outside the capture. Where the subject overflows the pictures, nothing
# bounds it but that, so the share is raised until the cube is clear of the cameras.
_SEEN_SHARES = (0.15, 0.3, 0.5)
_LARGEST = 0.7  # of the distance to the farthest camera
_DISSENT = 0.03  # of the views that see a place, which may call it empty because of a faulty mask
_CORNERS = np.indices((2, 2, 2)).reshape(3, -1).T

_Silhouettes = list[tuple[Camera, np.ndarray]]


@dataclass(frozen=True)
class Hull:
    centre: np.ndarray  # [3]
    radius: float  # half the side of the cube
    cells: np.ndarray  # bool [side, side, side], indexed [z, y, x]


def visual_hull(photos: Photos, side: int) -> Hull | None:
    """On a cube that just holds it; `side` is a power of two. None unless the cameras close in on something."""
    subject = find_subject(np.array([view.camera.pose for view in photos.views]))
    if subject is None:
        return None
    chosen = np.unique(np.linspace(0, len(photos) - 1, _MOST_VIEWS).round().astype(int))
    silhouettes = [_silhouette(photos, index) for index in chosen]
    rims = [np.concatenate([gaps[0], gaps[-1], gaps[:, 0], gaps[:, -1]]) for _, gaps in silhouettes]
    if np.mean(np.concatenate(rims) > 0) < 0.5:  # alpha hides only a part of the surroundings, such as the sky
        return None
    reach = max(float(np.linalg.norm(camera.position - subject.point)) for camera, _ in silhouettes)
    cubes = (_enclosing_cube(silhouettes, subject.point, reach, share) for share in _SEEN_SHARES)
    centre, radius = next((cube for cube in cubes if 0 < cube[1] < _LARGEST * reach), (subject.point, 0.0))
    if not radius:
        return None
    grid = np.zeros((side,) * 3, bool)
    x, y, z = _carve(silhouettes, centre, radius, side, _SEEN_SHARES[0]).T
    grid[z, y, x] = True
    return Hull(centre, radius, grid) if grid.any() else None


def _silhouette(photos: Photos, index: int) -> tuple[Camera, np.ndarray]:
    """The camera, and each pixel's distance from any that may show something."""
    photo = photos.get(index)
    solid = photo.pixels[3] > 2 if len(photo.pixels) == 4 else torch.ones_like(photo.pixels[0], dtype=torch.bool)
    possible = (solid if photo.mask is None else solid | ~photo.mask).cpu().numpy().astype(np.float32)
    camera = photo.camera.scaled(min(1, _SIDE / max(possible.shape)))
    empty = cv2.resize(possible, (camera.width, camera.height), interpolation=cv2.INTER_AREA) == 0
    return camera, cv2.distanceTransform(empty.astype(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)


def _enclosing_cube(
    silhouettes: _Silhouettes, centre: np.ndarray, radius: float, share: float
) -> tuple[np.ndarray, float]:
    """Within the given one. The radius is 0 if nothing remains."""
    for _ in range(2):  # the second time with smaller cells, if the subject is small
        cells = _carve(silhouettes, centre, radius, 64, share)
        if not len(cells):
            return centre, 0.0
        low, high = (centre + radius * (corner / 32 - 1) for corner in (cells.min(0), cells.max(0) + 1))
        centre, radius = (low + high) / 2, float((high - low).max() / 2)
    return centre, radius


def _carve(silhouettes: _Silhouettes, centre: np.ndarray, radius: float, side: int, share: float) -> np.ndarray:
    """The cells [N, 3] of a cube that remain. Coarse cells are tried first, and only their survivors divided."""
    count = min(_FIRST_CELLS, side)
    cells = np.indices((count,) * 3).reshape(3, -1).T
    while True:
        size = 2 * radius / count
        points = (cells.T + 0.5) * size + (centre - radius)[:, None]
        seen, empty = np.zeros((2, len(cells)), np.int16)
        for camera, gaps in silhouettes:
            right, up, back = (camera.pose[:3, :3].T @ (points - camera.position[:, None])).astype(np.float32)
            nearness = -1 / np.minimum(back, -1e-6 * size)
            x, y = right * nearness * camera.fx + camera.cx, camera.cy - up * nearness * camera.fy
            blur = nearness * (0.87 * size * max(camera.fx, camera.fy)) + 1  # the cell's radius, in pixels
            column, row = np.clip(x, 0, camera.width - 1), np.clip(y, 0, camera.height - 1)
            beyond = np.maximum(np.abs(x - column), np.abs(y - row))
            seen += (beyond < blur) & (back < 0)
            empty += (beyond == 0) & (back < 0) & (gaps[row.astype(np.int32), column.astype(np.int32)] > blur)
        cells = cells[(seen >= share * len(silhouettes)) & (empty <= _DISSENT * seen)]
        if count == side:
            return cells
        cells, count = (2 * cells[:, None] + _CORNERS).reshape(-1, 3), 2 * count
