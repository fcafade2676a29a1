"""Fitting a view's pose and exposure to its own photo, for the score that is reported apart from the plain one."""

from dataclasses import replace

import cv2
import numpy as np

from nvs.geometry.camera import Camera
from nvs.geometry.se3 import apply_twists, pixel_jacobian
from nvs.models.base import Model, Viewpoint
from nvs.rendering.survey import surface_depth

_LONG_SIDE = 320  # pixels; thousands of them together place a camera to a small part of one
_MOST_SAMPLES = 12_000
_BLURS = (4.0, 2.0, 0.8)  # pixels, coarse to fine
_ITERATIONS = 4
_OUTLIER = 0.05  # errors of colour beyond this count less and less
_DAMPING = 1e-4


def fit_camera(model: Model, viewpoint: Viewpoint, photo: np.ndarray, mask: np.ndarray) -> Camera:
    """The camera nearby from which the model looks most like `photo` [H, W, 3], where `mask` [H, W] is true.

    The model is drawn once, small. Its pixels are placed in space by their depth, and Gauss-Newton moves the camera
    until the photo shows their colours, up to a factor for each channel, where they fall.
    """
    given = viewpoint.camera
    camera = given.scaled(min(1, _LONG_SIDE / max(given.width, given.height)))
    rendering = model.render(replace(viewpoint, camera=camera), geometry=True)
    picture = rendering.color.nan_to_num(0).clamp(0, 1).permute(1, 2, 0).contiguous().cpu().numpy()
    depth = surface_depth(rendering, faint=True).cpu().numpy()
    depth = np.where(depth > 0, depth, cv2.dilate(depth, np.ones((5, 5), np.uint8)))  # an outline has two sides
    chosen = np.flatnonzero(depth > 0)
    if not len(chosen):
        return given
    chosen = np.random.default_rng(0).permutation(chosen)[:_MOST_SAMPLES]
    pixels, depths = camera.pixel_centres().reshape(-1, 2)[chosen], depth.ravel()[chosen]
    points = camera.position + depths[:, None] * camera.directions(pixels)
    motion = pixel_jacobian(camera, pixels, depths)
    full_planes = np.dstack([photo, mask]).astype(np.float32)
    planes = cv2.resize(full_planes, (camera.width, camera.height), interpolation=cv2.INTER_AREA)

    for blur in _BLURS:
        drawn, seen = (cv2.GaussianBlur(values, (0, 0), blur) for values in (picture, planes))
        colours = drawn.reshape(-1, 3)[chosen]
        slopes = np.stack([cv2.Sobel(drawn, -1, dx, 1 - dx, ksize=1, scale=0.5) for dx in (1, 0)], -1)
        # [samples, 3, 9]: how the photo's colour at each point changes with the twist, and the model's with the gains
        jacobian = np.dstack([slopes.reshape(-1, 3, 2)[chosen] @ motion, colours[..., None] * np.eye(3)]).reshape(-1, 9)
        gains = np.ones(3)
        for _ in range(_ITERATIONS):
            places = (camera.project(points)[0] - 0.5).astype(np.float32)
            found = cv2.remap(seen, places[None], None, cv2.INTER_LINEAR)[0]  # outside the photo, the mask reads 0
            errors = (colours - found[:, :3] / gains).ravel()
            weighted = jacobian.T * ((found[:, 3] > 0.99).repeat(3) / np.hypot(errors, _OUTLIER))
            normal = weighted @ jacobian
            step = np.linalg.solve(normal + np.diag(_DAMPING * normal.diagonal() + 1e-12), weighted @ errors)
            camera, gains = camera.at(apply_twists(camera.pose, step[:6])), gains * np.exp(-step[6:].clip(-1, 1))
    return given.at(camera.pose)


def fit_exposure(color: np.ndarray, behind: np.ndarray, photo: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """`colour` [H, W, 3] with the gain for each channel that brings it closest to `photo`.

    `behind` [H, W, 1] is the part of it that is background, and keeps its value.
    """
    scene = color - behind
    counted = scene * (mask[..., None] & (photo < 1))  # a clipped highlight says little about the gain
    power = np.einsum("yxc,yxc->c", counted, scene) + 1e-9
    return behind + scene * (np.einsum("yxc,yxc->c", counted, photo - behind) + 1e-9) / power
