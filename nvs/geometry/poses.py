"""Rotations, rigid motions and similarities, in float64. Quaternions are w x y z, and leading axes are batched."""

import numpy as np

FLIP_YZ = np.diag([1.0, -1.0, -1.0, 1.0])  # between OpenGL's camera axes and OpenCV's


def rigid(rotation: np.ndarray, translation: np.ndarray) -> np.ndarray:
    """Join a rotation [..., 3, 3] and a translation [..., 3] into [..., 4, 4]."""
    matrix = np.zeros((*rotation.shape[:-2], 4, 4))
    matrix[..., :3, :3], matrix[..., :3, 3], matrix[..., 3, 3] = rotation, translation, 1
    return matrix


def invert_rigid(matrix: np.ndarray) -> np.ndarray:
    inverse = np.swapaxes(matrix[..., :3, :3], -1, -2)
    return rigid(inverse, -(inverse @ matrix[..., :3, 3:])[..., 0])


def transform_points(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Apply one affine [4, 4] matrix to points [..., 3]."""
    return points @ matrix[:3, :3].T + matrix[:3, 3]


def pose_from_opencv(world_to_camera: np.ndarray) -> np.ndarray:
    """Convert COLMAP's world-to-camera matrix (y down, z forward) to a pose (camera-to-world, y up, z back)."""
    return invert_rigid(world_to_camera) @ FLIP_YZ


def pose_to_opencv(pose: np.ndarray) -> np.ndarray:
    return invert_rigid(pose @ FLIP_YZ)


def quaternion_to_rotation(quaternion: np.ndarray) -> np.ndarray:
    """Convert quaternions [..., 4] of any non-zero length to matrices [..., 3, 3]."""
    w, x, y, z = np.moveaxis(quaternion / np.linalg.norm(quaternion, axis=-1, keepdims=True), -1, 0)
    rows = [
        [1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)],
        [2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)],
        [2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)],
    ]
    return np.moveaxis(np.array(rows), (0, 1), (-2, -1))


def rotation_to_quaternion(rotation: np.ndarray) -> np.ndarray:
    """Convert matrices [..., 3, 3] to unit quaternions [..., 4] with w >= 0."""
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = np.moveaxis(rotation, (-2, -1), (0, 1))
    # This matrix is 4 q q^T - I, so its leading eigenvector is q, with no special case for half turns.
    rows = [
        [xx + yy + zz, zy - yz, xz - zx, yx - xy],
        [zy - yz, xx - yy - zz, xy + yx, xz + zx],
        [xz - zx, xy + yx, yy - xx - zz, yz + zy],
        [yx - xy, xz + zx, yz + zy, zz - xx - yy],
    ]
    quaternion = np.linalg.eigh(np.moveaxis(np.array(rows), (0, 1), (-2, -1)))[1][..., -1]
    return np.where(quaternion[..., :1] < 0, -quaternion, quaternion)


def align_signs(quaternions: np.ndarray) -> np.ndarray:
    """Flip the signs in a sequence of quaternions [N, 4], so that interpolating them takes the short way."""
    flips = np.where((quaternions[1:] * quaternions[:-1]).sum(1) < 0, -1, 1)
    return quaternions * np.append(1, flips.cumprod())[:, None]


def nearest_rotation(matrix: np.ndarray) -> np.ndarray:
    """Return the rotation that is closest to each [..., 3, 3] matrix (orthogonal Procrustes, without reflections)."""
    left, _, right = np.linalg.svd(matrix)
    left[..., 2] *= np.sign(np.linalg.det(left @ right))[..., None]
    return left @ right


def fit_similarity(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the [4, 4] similarity that brings points `source` [N, 3] closest to `target` [N, 3] (Umeyama 1991)."""
    source_centre, target_centre = source.mean(0), target.mean(0)
    covariance = (target - target_centre).T @ (source - source_centre)
    rotation = nearest_rotation(covariance)
    linear = rotation * np.sum(rotation * covariance) / np.sum((source - source_centre) ** 2)
    return rigid(linear, target_centre - linear @ source_centre)


def transform_poses(similarity: np.ndarray, poses: np.ndarray) -> np.ndarray:
    """Carry poses [..., 4, 4] into another frame. A scale in `similarity` moves the cameras but leaves them rigid."""
    moved = similarity @ poses
    moved[..., :3, :3] /= np.cbrt(np.linalg.det(similarity[:3, :3]))
    return moved
