import numpy as np
import pytest
from scipy.linalg import expm
from scipy.spatial.transform import Rotation

from nvs.geometry.camera import Camera
from nvs.geometry.poses import rigid
from nvs.geometry.se3 import apply_twists, gauge_twists, pixel_jacobian, twist_gradient
from nvs.geometry.view_selection import interpolate_from_neighbours
from nvs.synthetic.still_life import photo_cameras

STEP = 1e-6


def random_poses(random, count):
    return rigid(Rotation.from_rotvec(random.normal(size=(count, 3))).as_matrix(), random.normal(size=(count, 3)))


def slopes(function, pose):
    """[..., 6] by central differences."""
    changes = [function(apply_twists(pose, twist)) - function(apply_twists(pose, -twist)) for twist in STEP * np.eye(6)]
    return np.stack(changes, -1) / (2 * STEP)


@pytest.mark.parametrize("size", [0, 1e-7, 1e-3, 1.0])
def test_a_twist_is_the_matrix_exponential(size):
    random = np.random.default_rng(0)
    pose, twist = random_poses(random, 1)[0], size * random.normal(size=6)
    generator = np.zeros((4, 4))
    generator[:3, :3], generator[:3, 3] = np.cross(np.eye(3), twist[:3]), twist[3:]
    assert np.allclose(apply_twists(pose, twist), pose @ expm(generator), rtol=0, atol=1e-11)


def test_gradients_and_pixel_motion_match_finite_differences():
    random = np.random.default_rng(1)
    pose, weights = random_poses(random, 1)[0], random.normal(size=(4, 4))
    assert np.allclose(twist_gradient(pose, weights), slopes(lambda moved: np.sum(moved * weights), pose))
    camera = Camera(64, 48, 50.0, 60.0, 30.0, 20.0, pose)
    pixels, depths = random.uniform(0, 48, (9, 2)), random.uniform(1, 5, 9)
    points = camera.position + depths[:, None] * camera.directions(pixels)
    expected = slopes(lambda moved: camera.at(moved).project(points)[0], pose)
    assert np.allclose(pixel_jacobian(camera, pixels, depths), expected, atol=1e-5)


def test_frame_twists_keep_the_cameras_in_one_piece():
    random = np.random.default_rng(2)
    poses, motion = random_poses(random, 5), STEP * random.normal(size=7)
    moved = apply_twists(poses, gauge_twists(poses) @ motion)
    before, after = (np.linalg.inv(each[0]) @ each for each in (poses, moved))
    before[:, :3, 3] *= 1 + motion[6]
    assert np.allclose(after, before, rtol=0, atol=1e-10)


def test_neighbours_pass_on_a_trend_but_not_noise():
    poses = np.array([camera.pose for camera in photo_cameras(120)])
    wanted, known = poses[::8], np.delete(poses, np.s_[::8], 0)
    guess = interpolate_from_neighbours(known, known[:, :2, 3], wanted, 3.0)
    assert np.abs(guess - wanted[:, :2, 3]).mean() < 0.1 * np.abs(wanted[:, :2, 3]).mean()
    assert not interpolate_from_neighbours(
        known, np.random.default_rng(3).normal(size=(len(known), 3)), wanted, 3.0
    ).any()


def _along_x(places):
    poses = np.tile(np.eye(4), (len(places), 1, 1))
    poses[:, 0, 3] = places
    return poses


def test_a_cluster_of_neighbours_on_one_side_does_not_bias_a_trend():
    places = np.concatenate([np.arange(-10.0, 11), [0.01, 0.02, 0.03, 0.04]])
    guess = interpolate_from_neighbours(_along_x(places), places[:, None], _along_x([0.4, -0.3]), 3.0)
    assert np.allclose(guess[:, 0], [0.4, -0.3], atol=0.02)


@pytest.mark.parametrize("copies", [1, 3, 12])
def test_repeated_poses_and_far_ones_get_values_within_those_known(copies):
    places = np.repeat(np.arange(-5.0, 6), copies)
    values = places + np.random.default_rng(copies).normal(0, 0.05, len(places))
    guess = interpolate_from_neighbours(_along_x(places), values[:, None], _along_x([2, 2.5, 7, -1e4]), 3.0)[:, 0]
    assert guess[0] == pytest.approx(2, abs=0.15) and 1.8 < guess[1] < 3.2
    assert np.abs(guess).max() <= np.abs(values).max()
