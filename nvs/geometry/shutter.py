"""A video frame's motion is the MOTION_SIZE numbers that say how rolling shutter and motion blur changed it.

Twists are those of nvs.geometry.se3, and times are in seconds.
"""

import numpy as np

from nvs.geometry.camera import Camera
from nvs.geometry.focus import typical_depths
from nvs.geometry.se3 import flow_samples, pixel_jacobian

MOTION_SIZE = 15
VELOCITY = slice(0, 6)  # the camera's twist in a second
# This twist takes the view's camera, which is the pinhole that fits the sheared frame best, to where the camera was
# when the principal point was read out.
OFFSET = slice(6, 12)
# The pixel (x, y) is read out READOUT . ((x - cx) / fx, (y - cy) / fy) later than the principal point. It is a vector
# because the sensor's rows are the columns of a portrait video, and run backwards in one that was turned over.
READOUT = slice(12, 14)
TIME_VARIANCE = 14  # of the instants of an exposure, which is its length squared over 12


def absorbed_shear(camera: Camera, points: np.ndarray) -> np.ndarray:
    """Return [2, 6, 6], which takes a readout [2] and a velocity [6] to the twist that best imitates their shear.

    The fit is by least squares on the sparse `points` [N, 3] in view, as a pinhole's pose is fitted.
    """
    pixels, depths = flow_samples(camera, points, typical_depths([camera], points)[0])
    jacobian, plane = pixel_jacobian(camera, pixels, depths), (pixels - (camera.cx, camera.cy)) / (camera.fx, camera.fy)
    return np.linalg.pinv(jacobian.reshape(-1, 6)) @ (plane.T[..., None, None] * jacobian).reshape(2, -1, 6)
