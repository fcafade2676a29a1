"""Depth by plane sweeping (Collins 1996), on small copies of the photos. Nearness is one over depth."""

import cv2
import numpy as np

from nvs.geometry.camera import Camera
from nvs.project.photos import PhotoCache

SmallPhoto = tuple[Camera, np.ndarray]  # float32 [H, W, 4], with NaN where it is masked

_WINDOW = 5, 5
_NOISE = (2 / 255) ** 2  # a variance: smaller differences say little
_LEAST_LIKENESS = 0.35
_BACKWARDS = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP


def small_photo(photos: PhotoCache, index: int, side: int = 160) -> SmallPhoto:
    full = photos.views[index].camera
    photo = photos.get(index, min(1, side / max(full.width, full.height)))
    picture = np.ones((photo.camera.height, photo.camera.width, 4), np.float32)
    picture[..., : len(photo.pixels)] = photo.pixels.cpu().numpy().transpose(1, 2, 0) / 255
    if photo.mask is not None:
        picture[~photo.mask.cpu().numpy()] = np.nan
    return photo.camera, picture


def project_to_pixels(camera: Camera, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For `points` [3, N]: their pixels' flat indices, whether they are in the picture at all, and their nearness."""
    matrix = camera.projection()
    x, y, depths = matrix[:, :3] @ points + matrix[:, 3:]
    nearness = 1 / depths.clip(1e-30)
    x, y = x * nearness, y * nearness
    inside = (x >= 0) & (x < camera.width) & (y >= 0) & (y < camera.height)
    return np.where(inside, np.floor(y) * camera.width + x, 0).astype(int), inside, nearness


def inv_depth_range(camera: Camera, points: np.ndarray) -> tuple[float, float] | None:
    """The least and the most, with room for what has no `points` [N, 3]. None if it sees too few."""
    known = 1 / camera.project(points[camera.sees(points)])[1]
    if len(known) < 8:
        return None
    farthest, nearest = np.percentile(known, [1, 99]) * (0.4, 1.3)
    return float(farthest), float(nearest)


def plane_sweep(group: list[SmallPhoto], planes: np.ndarray, stride: int = 1) -> np.ndarray:
    """For every `stride`th row and column of the first photo, the nearness at which the others look most like it.

    It lies between the even `planes` [P], or is NaN where nothing matches.
    """
    (camera, picture), others = group[0], group[1:]
    grey, greys = _grey(picture), [_grey(other_picture) for _, other_picture in others]
    chosen = np.s_[stride // 2 :: stride, stride // 2 :: stride]
    scores = np.empty((len(planes), *grey[chosen].shape), np.float32)
    warps = [_warps(camera, other, planes) for other, _ in others]
    for plane, score in enumerate(scores):  # one at a time, which stays in the cache
        best, second = np.zeros((2, *grey.shape), np.float32)
        for other_grey, warp in zip(greys, warps, strict=True):
            warped = cv2.warpPerspective(other_grey, warp[plane], grey.shape[::-1], flags=_BACKWARDS)
            likeness = cv2.blur(warped * grey, _WINDOW)
            best, second = np.maximum(best, likeness), np.maximum(second, np.minimum(best, likeness))
        # The best two, since a surface that is right may still be hidden from some of them.
        score[:] = cv2.blur((best + second) / 2, _WINDOW)[chosen]
    winner = scores[1:-1].argmax(0)[None] + 1
    before, peak, after = (np.take_along_axis(scores, winner + shift, 0)[0] for shift in (-1, 0, 1))
    offset = (after - before) / np.maximum(2 * (2 * peak - before - after), 1e-6)
    matched = (peak > _LEAST_LIKENESS) & (np.abs(offset) <= 0.5) & (picture[chosen][..., 3] > 0.5)
    return np.where(matched, planes[winner[0]] + (planes[1] - planes[0]) * offset, np.nan)


def _warps(camera: Camera, other: Camera, planes: np.ndarray) -> np.ndarray:
    """[planes, 3, 3]: from the camera's pixels to the other's, through the plane at each nearness."""
    centring = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])  # OpenCV's pixel centres are whole numbers
    transfer = np.linalg.solve(centring, camera.transfer(other))
    return transfer[:, :3] @ centring + planes[:, None, None] * np.outer(transfer[:, 3], [0, 0, 1])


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
