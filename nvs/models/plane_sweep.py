"""Plane-sweep stereo (Collins 1996) estimates depth from small copies of the photos.

The other photos are warped into a reference one through planes that face it, evenly spaced in inverse depth. Each pixel
takes the plane at which a soft census transform of the photos correlates best.
"""

import cv2
import numpy as np

from nvs.geometry.camera import Camera
from nvs.project.photos import PhotoCache

SmallPhoto = tuple[Camera, np.ndarray]  # The image is float32 [H, W, 4], with NaN where it is masked.

SMALL_SIDE = 160  # pixels, along the long side

_WINDOW = 5, 5
_NOISE_VARIANCE = (2 / 255) ** 2  # Smaller differences say little.
_MIN_CORRELATION = 0.35
_MAX_RIVAL, _RIVAL_DISTANCE = 0.7, 0.15  # as shares of the best score, and of the planes
_WARP_FLAGS = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP


def small_photo(photos: PhotoCache, index: int, side: int = SMALL_SIDE) -> SmallPhoto:
    full = photos.views[index].camera
    photo = photos.get(index, min(1, side / max(full.width, full.height)))
    image = np.ones((photo.camera.height, photo.camera.width, 4), np.float32)
    image[..., : len(photo.pixels)] = photo.pixels.cpu().numpy().transpose(1, 2, 0) / 255
    if photo.mask is not None:
        image[~photo.mask.cpu().numpy()] = np.nan
    return photo.camera, image


def project_to_pixels(camera: Camera, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For `points` [3, N], return their flat pixel indices, whether they are in the image, and their inverse depth."""
    matrix = camera.projection()
    x, y, depths = matrix[:, :3] @ points + matrix[:, 3:]
    inv_depth = 1 / depths.clip(1e-30)
    x, y = x * inv_depth, y * inv_depth
    inside = (x >= 0) & (x < camera.width) & (y >= 0) & (y < camera.height)
    return np.where(inside, np.floor(y) * camera.width + x, 0).astype(int), inside, inv_depth


def inv_depth_range(camera: Camera, points: np.ndarray) -> tuple[float, float] | None:
    """Return the range of the visible `points` [N, 3], widened for surfaces without any. It is None if few show."""
    known = 1 / camera.project(points[camera.sees(points)])[1]
    if len(known) < 8:
        return None
    farthest, nearest = np.percentile(known, [1, 99]) * (0.4, 1.3)
    return float(farthest), float(nearest)


def plane_sweep(group: list[SmallPhoto], planes: np.ndarray, stride: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Return the inverse depth of every `stride`th row and column of the first photo, or NaN where nothing matches.

    A parabola through the scores refines it between the evenly spaced `planes` [P]. Also return where the match is
    unique: no plane well apart from the best scores nearly as high, as all do along a line that runs with the motion.
    """
    (camera, image), others = group[0], group[1:]
    features, other_features = _soft_census(image), [_soft_census(other_image) for _, other_image in others]
    chosen = np.s_[stride // 2 :: stride, stride // 2 :: stride]
    scores = np.empty((len(planes), *features[chosen].shape), np.float32)
    homographies = [_homographies(camera, other, planes) for other, _ in others]
    for plane, score in enumerate(scores):  # One plane at a time stays in the cache.
        best, second = np.zeros((2, *features.shape), np.float32)
        for other, homography in zip(other_features, homographies, strict=True):
            warped = cv2.warpPerspective(other, homography[plane], features.shape[::-1], flags=_WARP_FLAGS)
            correlation = cv2.blur(warped * features, _WINDOW)
            best, second = np.maximum(best, correlation), np.maximum(second, np.minimum(best, correlation))
        # Only the best two views count, since the true surface may be occluded in the others.
        score[:] = cv2.blur((best + second) / min(2, len(others)), _WINDOW)[chosen]
    winner = scores[1:-1].argmax(0)[None] + 1
    before, peak, after = (np.take_along_axis(scores, winner + shift, 0)[0] for shift in (-1, 0, 1))
    offset = (after - before) / np.maximum(2 * (2 * peak - before - after), 1e-6)
    matched = (peak > _MIN_CORRELATION) & (np.abs(offset) <= 0.5) & (image[chosen][..., 3] > 0.5)
    apart = np.abs(np.arange(len(planes))[:, None, None] - winner) > _RIVAL_DISTANCE * len(planes)
    unique = (scores * apart).max(0) < _MAX_RIVAL * peak
    return np.where(matched, planes[winner[0]] + (planes[1] - planes[0]) * offset, np.nan), unique


def _homographies(camera: Camera, other: Camera, planes: np.ndarray) -> np.ndarray:
    """Return the homography [P, 3, 3] that each plane induces from the camera's pixels to the other's."""
    centering = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])  # OpenCV's pixel centers are whole numbers.
    transfer = np.linalg.solve(centering, camera.transfer(other))
    return transfer[:, :3] @ centering + planes[:, None, None] * np.outer(transfer[:, 3], [0, 0, 1])


def _soft_census(image: np.ndarray) -> np.ndarray:
    """Return whether each pixel [H, W] is darker or lighter than those around it, with unit local power.

    By how much hardly counts, or a strong edge would lend its depth to the faint texture beside it.
    """
    gray = np.nan_to_num(image[..., :3].mean(-1) * image[..., 3])
    padded = np.pad(gray, 2, "edge")
    height, width = gray.shape
    steps = gray - np.array([padded[y : y + height, x : x + width] for y in (0, 2, 4) for x in (0, 2, 4)])
    signs = (steps / np.sqrt(steps**2 + _NOISE_VARIANCE)).mean(0)
    return signs / np.sqrt(cv2.blur(signs**2, _WINDOW) + 0.01)
