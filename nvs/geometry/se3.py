"""Small motions of a camera are expressed in se(3), the Lie algebra of rigid motions.

A twist is [..., 6]: a rotation vector in radians and then a translation, both in the camera's own axes.
"""

import numpy as np

from nvs.geometry.camera import Camera
from nvs.geometry.poses import rigid

_MAX_POINTS, _MIN_POINTS = 2000, 20


def apply_twists(poses: np.ndarray, twists: np.ndarray) -> np.ndarray:
    """Multiply poses [..., 4, 4] by the exponentials of their twists (Rodrigues' formula)."""
    skew = _skew_matrix(twists[..., :3])
    angle = np.maximum(np.linalg.norm(twists[..., :3], axis=-1), 1e-4)[
        ..., None, None
    ]  # The factors are flat below that.
    first, second = np.sin(angle) / angle, 2 * (np.sin(angle / 2) / angle) ** 2
    third, squared = (1 - first) / angle**2, skew @ skew
    translation = (np.eye(3) + second * skew + third * squared) @ twists[..., 3:, None]
    return poses @ rigid(np.eye(3) + first * skew + second * squared, translation[..., 0])


def twist_gradient(poses: np.ndarray, d_poses: np.ndarray) -> np.ndarray:
    """Convert the gradient by the matrices `poses` [..., 4, 4] to the gradient by a further twist of each."""
    local = np.swapaxes(poses[..., :3, :3], -1, -2) @ d_poses[..., :3, :]
    d_rotation = local[..., (2, 0, 1), (1, 2, 0)] - local[..., (1, 2, 0), (2, 0, 1)]
    return np.concatenate([d_rotation, local[..., 3]], -1)


def pixel_jacobian(camera: Camera, pixels: np.ndarray, depths: np.ndarray) -> np.ndarray:
    """Return the Jacobian [N, 2, 6], by the camera's twist, of the points at `pixels` [N, 2] and `depths` [N]."""
    x, y = ((pixels - (camera.cx, camera.cy)) / (camera.fx, -camera.fy)).T
    inv_depth, zero = 1 / depths, np.zeros_like(x)
    across = np.stack([-x * y, 1 + x * x, y, -inv_depth, zero, -x * inv_depth], -1)
    up = np.stack([-1 - y * y, x * y, -x, zero, -inv_depth, -y * inv_depth], -1)
    return np.stack([across * camera.fx, up * -camera.fy], 1)


def flow_samples(camera: Camera, points: np.ndarray, depth: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixels [N, 2] and depths [N] of some sparse points in view, or else of a grid near that `depth`."""
    points = points[:: len(points) // _MAX_POINTS + 1]
    pixels, depths = camera.project(points[camera.sees(points)])
    if len(depths) < _MIN_POINTS:
        x, y, z = np.reshape(np.meshgrid([0.2, 0.5, 0.8], [0.2, 0.5, 0.8], [0.8, 1, 1.25]), (3, -1))
        pixels, depths = np.column_stack([x * camera.width, y * camera.height]), depth * z
    return pixels, np.maximum(depths, depth / 3)


def gauge_twists(poses: np.ndarray) -> np.ndarray:
    """Return the gauge freedom of poses [N, 4, 4]: their twists [N, 6, 7] under a similarity of the whole scene."""
    inverse = np.swapaxes(poses[:, :3, :3], 1, 2)
    offsets = poses[:, :3, 3] - poses[:, :3, 3].mean(0)
    twists = np.zeros((len(poses), 6, 7))
    twists[:, :3, :3] = twists[:, 3:, 3:6] = inverse
    twists[:, 3:, :3] = -inverse @ _skew_matrix(offsets)
    twists[:, 3:, 6:] = inverse @ offsets[..., None]
    return twists


def _skew_matrix(vectors: np.ndarray) -> np.ndarray:
    matrix = np.zeros((*vectors.shape, 3))
    matrix[..., (2, 0, 1), (1, 2, 0)], matrix[..., (1, 2, 0), (2, 0, 1)] = vectors, -vectors
    return matrix
