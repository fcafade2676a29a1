"""`nvs.look_at` makes a camera from its position and the point that it faces."""

import numpy as np
from numpy.typing import ArrayLike

from nvs.arguments import check_count, check_number, coerce_arguments
from nvs.errors import NvsError
from nvs.formats.camera_path import MAX_SIDE
from nvs.geometry import paths
from nvs.geometry.camera import Camera
from nvs.geometry.keyframes import Keyframe


@coerce_arguments(options=False)
def look_at(position: ArrayLike, target: ArrayLike, *, fov: float = 50, size: tuple[int, int] = (1280, 720)) -> Camera:
    """Return a level camera, with Z up. `fov` is in degrees from top to bottom, and `size` is (width, height)."""
    check_number("fov", fov, 0.01, 179.99)
    for side in size:
        check_count("Each side of the size", side, 1, MAX_SIDE)
    message = "The position and the target must be two different points, each as (x, y, z)."
    start, end = (finite_array(point, (3,), message) for point in (position, target))
    if max(np.abs(start).max(), np.abs(end).max()) > 1e100 or not np.linalg.norm(end - start) > 0:
        raise NvsError(message)
    return Keyframe(paths.look_at(start, end), fov).camera(*size)


def finite_array(values: ArrayLike, shape: tuple[int, ...], message: str) -> np.ndarray:
    """Return the caller's numbers as float64. Any other shape or value raises an NvsError with the message."""
    try:
        array = np.asarray(values, np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise NvsError(message) from error
    if array.shape != shape or not np.isfinite(array).all():
        raise NvsError(message)
    return array
