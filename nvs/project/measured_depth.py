"""This module resamples the depth that a phone measured, for training and meshing."""

import cv2
import numpy as np

from nvs.geometry.camera import Camera
from nvs.project.views import View

_MAX_SMOOTH_SPREAD = 0.15


def measured_inv_depth(view: View, camera: Camera) -> np.ndarray | None:
    """Return the inverse of the view's measured depth, float32 [H, W], for a `camera` of all or part of the view.

    It is 0 where nothing was measured, and next to edges, where a sensor's samples hang between the two surfaces.
    """
    if (depth := view.read_depth()) is None:
        return None
    inv_depth = np.divide(1, depth, out=np.zeros_like(depth), where=depth > 0)
    own = view.camera.resized(depth.shape[1], len(depth))
    return interpolate_inv_depth(inv_depth, own, camera, _MAX_SMOOTH_SPREAD)


def interpolate_inv_depth(inv_depth: np.ndarray, own: Camera, camera: Camera, max_spread: float) -> np.ndarray:
    """Resample bilinearly, but give 0 at edges and holes, where 3x3 samples spread by more than that share."""
    smooth = cv2.morphologyEx(inv_depth, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) < max_spread * inv_depth
    return resample_map(inv_depth, own, camera, cv2.INTER_LINEAR) * resample_map(smooth.view(np.uint8), own, camera)


def resample_map(image: np.ndarray, own: Camera, camera: Camera, interpolation: int = cv2.INTER_NEAREST) -> np.ndarray:
    """Carry an `image` [h, w] from its `own` camera to another size or window of the same view."""
    across, down = own.fx / camera.fx, own.fy / camera.fy
    to_own = np.array(
        [[across, 0, own.cx - (camera.cx - 0.5) * across - 0.5], [0, down, own.cy - (camera.cy - 0.5) * down - 0.5]]
    )
    size, flags = (camera.width, camera.height), interpolation | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(image, to_own, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
