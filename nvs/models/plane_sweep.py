"""Dense points on the surface, by plane sweeping (Collins 1996) on small copies of the photos.

Gradient descent only refines a depth that is nearly right. A search also finds the rest: bare floors, walls and
whatever else has too little texture for sparse points.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import cv2
import numpy as np
import torch

from nvs.geometry.camera import Camera
from nvs.geometry.depths import typical_depths
from nvs.geometry.partners import Partners
from nvs.models.surface_guess import small_picture
from nvs.project.photos import Photos

_VIEWS = 32
_SIDE = 160  # pixels
_PLANES = 96
_PARTNERS = 4
_WINDOW = 5, 5
_NOISE = (2 / 255) ** 2  # a variance: smaller differences say little
_LEAST_LIKENESS = 0.35
_AGREEMENT = 1.0  # planes
_MOST_POINTS = 20_000


@dataclass(frozen=True, eq=False)
class _Sweep:
    camera: Camera
    picture: np.ndarray  # [H, W, 4]
    nearness: np.ndarray  # [H, W]: one over the depth; NaN where nothing matched
    step: float  # in nearness, between the planes

    def confirms(self, points: np.ndarray) -> np.ndarray:
        """bool [N]: whether it found a surface at `points` [N, 3]."""
        confirmed = self.camera.sees(points)
        pixels, depths = self.camera.project(points[confirmed])
        x, y = pixels.astype(int).T
        confirmed[confirmed] = np.abs(self.nearness[y, x] - 1 / depths) < _AGREEMENT * self.step
        return confirmed


def sweep_surface(photos: Photos, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Positions [N, 3] that several photos agree on, and colours [N, 3] from 0 to 1. `points` bound the search."""
    cameras, points = [view.camera for view in photos.views], points[:: len(points) // _MOST_POINTS + 1]
    depths = typical_depths(cameras, points)
    partners = Partners(cameras, depths)
    chosen = np.unique(np.linspace(0, len(photos) - 1, _VIEWS).round().astype(int))
    groups = [[view, *partners.of(view, _PARTNERS)] for view in chosen]
    pictures = {view: small_picture(photos, view, _SIDE) for view in sorted({*np.concatenate(groups)})}
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        found = pool.map(lambda group: _sweep([pictures[view] for view in group], points), groups)
        sweeps = [sweep for sweep in found if sweep is not None]

    positions, colours = [np.empty((0, 3))], [np.empty((0, 3))]
    for number, sweep in enumerate(sweeps):
        camera, matched = sweep.camera, ~np.isnan(sweep.nearness[1::2, 1::2])
        rays = camera.directions(camera.pixel_centres()[1::2, 1::2][matched])
        own = camera.position + rays / sweep.nearness[1::2, 1::2][matched, None]
        confirmed = np.array([other.confirms(own) for other in sweeps])
        # Each photo that shows a place gives its share of the points there.
        witnesses = confirmed.sum(0)
        kept = (witnesses >= 2) & (np.random.default_rng(number).random(len(own)) * witnesses < 2)
        positions.append(own[kept])
        colours.append(sweep.picture[1::2, 1::2][matched][kept, :3])
    return np.concatenate(positions), np.concatenate(colours)


def _sweep(group: list[tuple[Camera, np.ndarray]], points: np.ndarray) -> _Sweep | None:
    """For the first of the cameras and pictures, against the others."""
    (camera, picture), others = group[0], group[1:]
    known = 1 / camera.project(points[camera.sees(points)])[1]
    if len(known) < 8 or not others:
        return None
    farthest, nearest = np.percentile(known, [1, 99]) * (0.4, 1.3)
    planes = np.linspace(farthest, nearest, _PLANES)
    best, second = np.full((2, _PLANES, camera.height, camera.width), 0, np.float32)
    for other in others:
        likeness = _likeness(camera, _grey(picture), other[0], _grey(other[1]), planes)
        second = np.maximum(second, np.minimum(best, likeness))
        best = np.maximum(best, likeness)
    # The best two, since a surface that is right may still be hidden from some of them.
    scores = _blurred((best + second) / 2)
    winner = scores[1:-1].argmax(0)[None] + 1
    before, peak, after = (np.take_along_axis(scores, winner + shift, 0)[0] for shift in (-1, 0, 1))
    offset = (after - before) / np.maximum(2 * (2 * peak - before - after), 1e-6)
    matched = (peak > _LEAST_LIKENESS) & (np.abs(offset) <= 0.5) & (picture[..., 3] > 0.5)
    step = planes[1] - planes[0]
    return _Sweep(camera, picture, np.where(matched, planes[winner[0]] + step * offset, np.nan), step)


def _likeness(
    camera: Camera, grey: np.ndarray, other: Camera, other_grey: np.ndarray, planes: np.ndarray
) -> np.ndarray:
    """[planes, H, W]: how well each pixel's patch correlates with the other picture, if it lies at each nearness."""
    # OpenCV's pixel centres are whole numbers.
    centring = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])
    projection = np.linalg.solve(centring, other.projection())
    at_infinity = projection[:, :3] @ np.linalg.solve(camera.projection()[:, :3], centring)
    parallax = np.outer(projection @ [*camera.position, 1], [0, 0, 1])
    warped = np.empty((len(planes), *grey.shape), np.float32)
    for nearness, into in zip(planes, warped, strict=True):
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        cv2.warpPerspective(other_grey, at_infinity + nearness * parallax, grey.shape[::-1], into, flags)
    return _blurred(warped * grey)


def _grey(picture: np.ndarray) -> np.ndarray:
    """[H, W] from -1 to 1: whether each pixel is darker or lighter than those around it.

    By how much hardly counts, or a bold outline would lend its depth to the faint things beside it.
    """
    grey = np.nan_to_num(picture[..., :3].mean(-1) * picture[..., 3])
    padded = np.pad(grey, 2, "edge")
    height, width = grey.shape
    steps = grey - np.array([padded[y : y + height, x : x + width] for y in (0, 2, 4) for x in (0, 2, 4)])
    signs = (steps / np.sqrt(steps**2 + _NOISE)).mean(0)
    return signs / np.sqrt(_blurred(signs**2) + 0.01)


def _blurred(pictures: np.ndarray) -> np.ndarray:
    """[..., H, W], as one tall picture. The rows that mix with the next one's are too few to matter."""
    return cv2.blur(pictures.reshape(-1, pictures.shape[-1]), _WINDOW).reshape(pictures.shape)
