"""This module corrects one pixel's depth against the photos, by a plane sweep with NCC.

A model can look right from every camera and still be several percent off in depth, as on ink that glares.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from nvs.geometry.camera import Camera
from nvs.geometry.epipolar import angles_between
from nvs.geometry.paths import UP
from nvs.geometry.view_selection import evenly_spaced
from nvs.project.views import View

_FACTORS = np.exp(np.linspace(-0.12, 0.12, 161))  # on the model's depth
_NEAR = 10  # each photo's own best depth is sought within this many steps of the joint one
_MIN_PARALLAX, _MAX_PARALLAX = np.radians(5), np.radians(45)
_MAX_VIEWS, _MIN_VIEWS = 8, 3
_MIN_NCC = 0.8
_MIN_CONTRAST = 0.01  # the standard deviation of a patch's grey, where 1 is white
_MIN_ERROR = 1e-3


def sweep_depth(
    camera: Camera, color: np.ndarray, counted: np.ndarray, depth: float, normal: np.ndarray, views: Sequence[View]
) -> tuple[float, float] | None:
    """Return the depth at the middle of a small picture and its relative standard error, if the photos agree on one.

    The `camera` sees `color` [H, W, 3], whose `counted` pixels (bool [H, W]) show one surface. That is thought to lie
    at `depth`, with the `normal` [3]. The normal may be as wrong as the depth, so planes that face the camera and
    that are level are tried too.
    """
    patch, rays = color[counted].mean(1), camera.directions(camera.pixel_centres()[counted])
    middle = camera.directions(np.array([camera.width, camera.height]) / 2)
    point = camera.position + depth * middle
    angles = [angles_between(camera.position - point, view.camera.position - point) for view in views]
    order = [index for index in np.argsort(angles) if _MIN_PARALLAX < angles[index] < _MAX_PARALLAX]
    others = [views[index] for index in order if views[index].camera.sees(point)]
    if len(others) < _MIN_VIEWS or patch.std() < _MIN_CONTRAST:
        return None
    normals = [each for each in (normal, -middle, UP) if (rays @ each < 0).all()]
    planes = np.array([rays * (middle @ each / (rays @ each))[:, None] for each in normals])  # [normals, pixels, 3]
    points = camera.position + depth * _FACTORS[:, None, None, None] * planes
    scores = np.array([_ncc(patch, others[index], points).max(1) for index in evenly_spaced(len(others), _MAX_VIEWS)])
    # The worse half of the photos may have something in front of the place.
    best = int(np.sort(scores, axis=0)[len(scores) // 2 :].mean(0).argmax())
    near = slice(max(0, best - _NEAR), best + _NEAR + 1)
    peaks = scores[:, near].argmax(1)
    agree = (scores[:, near].max(1) > _MIN_NCC) & (peaks > 0) & (peaks < len(_FACTORS[near]) - 1)
    if agree.sum() < _MIN_VIEWS:
        return None
    factors = _FACTORS[near][peaks[agree]]
    return depth * float(np.median(factors)), float(np.hypot(factors.std(ddof=1) / np.sqrt(len(factors)), _MIN_ERROR))


def _ncc(patch: np.ndarray, view: View, points: np.ndarray) -> np.ndarray:
    """Return the NCC [...] of the grey `patch` [P] with what the photo shows at `points` [..., P, 3]."""
    pixels = np.nan_to_num(view.camera.project(points.reshape(-1, len(patch), 3))[0] - 0.5).astype(np.float32)
    photo = cv2.remap(view.read_unmasked(), pixels[..., 0], pixels[..., 1], cv2.INTER_LINEAR)
    samples, centred = photo.mean(-1).reshape(points.shape[:-1]), patch - patch.mean()
    return samples @ centred / (len(patch) * patch.std() * samples.std(-1) + 1e-6)
