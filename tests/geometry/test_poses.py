import numpy as np
from scipy.spatial.transform import Rotation

from nvs.geometry import poses
from nvs.geometry.camera import Camera
from tests.capture.datasets import random_motion


def test_quaternions_agree_with_scipy_even_at_half_turns():
    quaternions = np.vstack([np.random.default_rng(0).normal(size=(200, 4)), np.eye(4), [0, 1, -1, 0]])
    rotations = Rotation.from_quat(np.roll(quaternions, -1, axis=1)).as_matrix()
    np.testing.assert_allclose(poses.quaternion_to_rotation(quaternions), rotations, atol=1e-12)
    recovered = poses.rotation_to_quaternion(rotations)
    np.testing.assert_allclose(np.abs(np.sum(recovered * quaternions, 1)), np.linalg.norm(quaternions, axis=1))


def test_a_converted_pose_projects_as_opencv_does():
    world_to_camera, points = random_motion(1), np.random.default_rng(1).normal(size=(20, 3))
    local = points @ world_to_camera[:3, :3].T + world_to_camera[:3, 3]
    pose = poses.pose_from_opencv(world_to_camera)
    pixels, depths = Camera(64, 48, 50, 60, 30, 20, pose).project(points)
    np.testing.assert_allclose(pixels, local[:, :2] / local[:, 2:] * (50, 60) + (30, 20))
    np.testing.assert_allclose(depths, local[:, 2])
    np.testing.assert_allclose(poses.pose_to_opencv(pose), world_to_camera, atol=1e-12)


def test_a_similarity_is_recovered_from_solid_and_flat_point_sets():
    for seed in range(20):
        points = np.random.default_rng(seed).normal(size=(8, 3)) * (1, 1, seed % 2)
        motion = random_motion(seed)
        truth = motion @ np.diag([seed + 0.5] * 3 + [1])
        fitted = poses.fit_similarity(points, points @ truth[:3, :3].T + truth[:3, 3])
        np.testing.assert_allclose(fitted, truth, atol=1e-9)
        np.testing.assert_allclose(poses.transform_poses(fitted, np.eye(4)), motion, atol=1e-9)


def test_a_similarity_never_mirrors():
    points = np.random.default_rng(0).normal(size=(30, 3))
    assert np.linalg.det(poses.fit_similarity(points, points * (1, 1, -1))) > 0
