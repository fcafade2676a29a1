"""`nvs.look_at`: a camera from where it stands and what it faces."""

import numpy as np
from numpy.typing import ArrayLike

from nvs.api.arguments import check_number
from nvs.errors import NvsError
from nvs.geometry import paths
from nvs.geometry.camera import Camera
from nvs.geometry.keyframes import Keyframe


def look_at(position: ArrayLike, target: ArrayLike, *, fov: float = 50, size: tuple[int, int] = (1280, 720)) -> Camera:
    """A level camera, with Z up. `fov` is in degrees from top to bottom, and `size` is (width, height)."""
    check_number("fov", fov, 0.01, 179.99)
    start, end = np.asarray(position, np.float64), np.asarray(target, np.float64)
    if start.shape != (3,) or end.shape != (3,) or not 0 < np.linalg.norm(end - start) < np.inf:
        raise NvsError("The position and the target must be two different points, each as (x, y, z).")
    return Keyframe(paths.look_at(start, end), fov).camera(*size)
