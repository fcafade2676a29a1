"""Small motions of a camera, in se(3).

A twist is [..., 6]: a rotation vector in radians, then a translation, both in the camera's own axes.
"""

import numpy as np

from nvs.geometry.camera import Camera
from nvs.geometry.poses import rigid


def apply_twists(poses: np.ndarray, twists: np.ndarray) -> np.ndarray:
    """Poses [..., 4, 4] times the exponentials of their twists."""
    turn = _cross_matrix(twists[..., :3])
    angle = np.maximum(np.linalg.norm(twists[..., :3], axis=-1), 1e-4)[..., None, None]  # below, the factors are flat
    first, second = np.sin(angle) / angle, 2 * (np.sin(angle / 2) / angle) ** 2
    third, squared = (1 - first) / angle**2, turn @ turn
    shift = (np.eye(3) + second * turn + third * squared) @ twists[..., 3:, None]
    return poses @ rigid(np.eye(3) + first * turn + second * squared, shift[..., 0])


def twist_gradient(poses: np.ndarray, d_poses: np.ndarray) -> np.ndarray:
    """From the gradient by the matrices `poses` [..., 4, 4] to that by a further twist of each."""
    local = np.swapaxes(poses[..., :3, :3], -1, -2) @ d_poses[..., :3, :]
    torque = local[..., (2, 0, 1), (1, 2, 0)] - local[..., (1, 2, 0), (2, 0, 1)]
    return np.concatenate([torque, local[..., 3]], -1)


def pixel_jacobian(camera: Camera, pixels: np.ndarray, depths: np.ndarray) -> np.ndarray:
    """[N, 2, 6]: how the points seen at `pixels` [N, 2] and `depths` [N] move in the picture as the camera twists."""
    x, y = ((pixels - (camera.cx, camera.cy)) / (camera.fx, -camera.fy)).T
    nearness, zero = 1 / depths, np.zeros_like(x)
    across = np.stack([-x * y, 1 + x * x, y, -nearness, zero, -x * nearness], -1)
    up = np.stack([-1 - y * y, x * y, -x, zero, -nearness, -y * nearness], -1)
    return np.stack([across * camera.fx, up * -camera.fy], 1)


def gauge_twists(poses: np.ndarray) -> np.ndarray:
    """[N, 6, 7]: the twists by which poses [N, 4, 4] all follow a turn, a shift or a scaling of the whole scene."""
    inverse = np.swapaxes(poses[:, :3, :3], 1, 2)
    offsets = poses[:, :3, 3] - poses[:, :3, 3].mean(0)
    twists = np.zeros((len(poses), 6, 7))
    twists[:, :3, :3] = twists[:, 3:, 3:6] = inverse
    twists[:, 3:, :3] = -inverse @ _cross_matrix(offsets)
    twists[:, 3:, 6:] = inverse @ offsets[..., None]
    return twists


def _cross_matrix(vectors: np.ndarray) -> np.ndarray:
    matrix = np.zeros((*vectors.shape, 3))
    matrix[..., (2, 0, 1), (1, 2, 0)], matrix[..., (1, 2, 0), (2, 0, 1)] = vectors, -vectors
    return matrix
