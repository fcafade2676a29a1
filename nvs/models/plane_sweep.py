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

_PLANES = 48
_PARTNERS = 3
_WINDOW = 5, 5
_NOISE = (2 / 255) ** 2  # a variance: smaller differences say little
_LEAST_LIKENESS = 0.35
_AGREEMENT = 1.0  # planes
_MOST_POINTS = 5000
_BACKWARDS = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP


@dataclass(frozen=True, eq=False)
class _Sweep:
    """Of every second row and column."""

    camera: Camera
    picture: np.ndarray  # [H, W, 4]
    nearness: np.ndarray  # [H, W]: one over the depth; NaN where nothing matched
    step: float  # in nearness, between the planes

    def confirms(self, points: np.ndarray) -> np.ndarray:
        """[N, 4]: where it found a surface at `points` [3, N], its colour and 1; elsewhere zeros."""
        matrix, (height, width) = self.camera.projection(), self.nearness.shape
        x, y, depths = matrix[:, :3] @ points + matrix[:, 3:]
        nearness = 1 / depths.clip(1e-30)
        x, y = x * nearness, y * nearness
        inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
        pixels = np.where(inside, np.floor(y) * width + x, 0).astype(int)
        agreed = inside & (np.abs(self.nearness.take(pixels, mode="clip") - nearness) < _AGREEMENT * self.step)
        found = np.zeros((len(agreed), 4), np.float32)
        found[agreed, :3], found[agreed, 3] = self.picture.reshape(-1, 4).take(pixels[agreed], 0, mode="clip")[:, :3], 1
        return found

    def exposure(self, points: np.ndarray, colours: np.ndarray) -> np.ndarray:
        """[3]: the logarithm of how much brighter it shows `points` [N, 3] than their `colours` [N, 3] are."""
        found = self.confirms(points.T)
        ratios = np.log((found[:, :3] + 0.02) / (colours + 0.02))[found[:, 3] > 0]
        return np.median(ratios, 0) if len(ratios) else np.zeros(3)


def sweep_surface(photos: Photos, points: np.ndarray, point_colours: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Positions [N, 3] that several photos agree on, and colours [N, 3] from 0 to 1. The sparse points guide both."""
    cameras, stride = [view.camera for view in photos.views], len(points) // _MOST_POINTS + 1
    points, point_colours = points[::stride], point_colours[::stride]
    depths = typical_depths(cameras, points)
    partners = Partners(cameras, depths)
    groups = [[view, *partners.of(view, _PARTNERS)] for view in photos.sample]
    pictures = {view: small_picture(photos, view) for view in sorted({*np.concatenate(groups)})}
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        found = pool.map(lambda group: _sweep([pictures[view] for view in group], points), groups)
        sweeps = [sweep for sweep in found if sweep is not None]

    # Colours that kept their photos' exposures would be mistaken for the scene's own.
    exposures = np.array([sweep.exposure(points, point_colours) for sweep in sweeps])
    for sweep, exposure in zip(sweeps, exposures, strict=True):
        sweep.picture[..., :3] *= np.exp(np.clip(exposures.mean(0) - exposure, -0.5, 0.5))

    positions, colours = [np.empty((0, 3))], [np.empty((0, 3))]
    for number, sweep in enumerate(sweeps):
        camera, matched = sweep.camera, ~np.isnan(sweep.nearness)
        rays = camera.directions(camera.pixel_centres()[matched])
        own = camera.position + rays / sweep.nearness[matched, None]
        totals = np.sum([other.confirms(own.T) for other in sweeps], 0)
        # Each photo that shows a place gives its share of the points there.
        witnesses = totals[:, 3]
        kept = (witnesses >= 2) & (np.random.default_rng(number).random(len(own)) * witnesses < 2)
        positions.append(own[kept])
        colours.append(totals[kept, :3] / witnesses[kept, None])
    return np.concatenate(positions), np.concatenate(colours)


def _sweep(group: list[tuple[Camera, np.ndarray]], points: np.ndarray) -> _Sweep | None:
    """For the first of the cameras and pictures, against the others."""
    (camera, picture), others = group[0], group[1:]
    known = 1 / camera.project(points[camera.sees(points)])[1]
    if len(known) < 8 or not others:
        return None
    farthest, nearest = np.percentile(known, [1, 99]) * (0.4, 1.3)
    planes = np.linspace(farthest, nearest, _PLANES)
    grey, greys = _grey(picture), [_grey(other_picture) for _, other_picture in others]
    scores = np.empty((_PLANES, *grey.shape), np.float32)
    warps = [_warps(camera, other, planes) for other, _ in others]
    for plane, score in enumerate(scores):  # one at a time, which stays in the cache
        best, second = np.zeros((2, *grey.shape), np.float32)
        for other_grey, warp in zip(greys, warps, strict=True):
            warped = cv2.warpPerspective(other_grey, warp[plane], grey.shape[::-1], flags=_BACKWARDS)
            likeness = cv2.blur(warped * grey, _WINDOW)
            best, second = np.maximum(best, likeness), np.maximum(second, np.minimum(best, likeness))
        # The best two, since a surface that is right may still be hidden from some of them.
        score[:] = cv2.blur((best + second) / 2, _WINDOW)
    scores = scores[:, 1::2, 1::2]
    winner = scores[1:-1].argmax(0)[None] + 1
    before, peak, after = (np.take_along_axis(scores, winner + shift, 0)[0] for shift in (-1, 0, 1))
    offset = (after - before) / np.maximum(2 * (2 * peak - before - after), 1e-6)
    picture, step = picture[1::2, 1::2].copy(), planes[1] - planes[0]
    matched = (peak > _LEAST_LIKENESS) & (np.abs(offset) <= 0.5) & (picture[..., 3] > 0.5)
    sampled = Camera(
        picture.shape[1],
        len(picture),
        camera.fx / 2,
        camera.fy / 2,
        camera.cx / 2 - 0.25,
        camera.cy / 2 - 0.25,
        camera.pose,
    )
    return _Sweep(sampled, picture, np.where(matched, planes[winner[0]] + step * offset, np.nan), step)


def _warps(camera: Camera, other: Camera, planes: np.ndarray) -> np.ndarray:
    """[planes, 3, 3]: from the camera's pixels to the other's, through the plane at each nearness."""
    centring = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])  # OpenCV's pixel centres are whole numbers
    projection = np.linalg.solve(centring, other.projection())
    at_infinity = projection[:, :3] @ np.linalg.solve(camera.projection()[:, :3], centring)
    return at_infinity + planes[:, None, None] * np.outer(projection @ [*camera.position, 1], [0, 0, 1])


def _grey(picture: np.ndarray) -> np.ndarray:
    """[H, W] from -1 to 1: whether each pixel is darker or lighter than those around it.

    By how much hardly counts, or a bold outline would lend its depth to the faint things beside it.
    """
    grey = np.nan_to_num(picture[..., :3].mean(-1) * picture[..., 3])
    padded = np.pad(grey, 2, "edge")
    height, width = grey.shape
    steps = grey - np.array([padded[y : y + height, x : x + width] for y in (0, 2, 4) for x in (0, 2, 4)])
    signs = (steps / np.sqrt(steps**2 + _NOISE)).mean(0)
    return signs / np.sqrt(cv2.blur(signs**2, _WINDOW) + 0.01)
