import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from nvs.geometry.planes import find_planes


def ball(rng, count):
    points = rng.normal(size=(count, 3))
    return points / np.linalg.norm(points, axis=1, keepdims=True)


@pytest.mark.parametrize("seed", range(4))
def test_a_floor_and_a_wall_are_found_among_a_ball_a_can_and_clutter(seed):
    rng = np.random.default_rng(seed)
    floor, wall = rng.uniform((-3, -3, 0), (3, 3, 0), (900, 3)), rng.uniform((3, -3, 0), (3, 3, 2), (400, 3))
    bearings = rng.uniform(0, 2 * np.pi, 2000)
    can = np.column_stack([np.cos(bearings) - 2, np.sin(bearings), rng.uniform(0.2, 2, 2000)])
    points = np.concatenate([floor, wall, can, ball(rng, 2000) + np.array([1, 0, 1.2]), rng.uniform(-3, 3, (500, 3))])
    turn, shift = Rotation.random(random_state=seed).as_matrix(), np.array([4e5, 5e6, 0])
    points = (points + rng.normal(0, 0.004, points.shape)) @ turn.T + shift
    planes = find_planes(points, np.full(len(points), 0.01), 100)
    first, second = sorted(planes, key=lambda plane: -len(plane.inliers))[:2]
    for curved in (points[1300:3300], points[3300:5300]):
        assert find_planes(curved, np.full(2000, 0.01), 100) == []
    assert abs(first.normal @ turn[:, 2]) > np.cos(np.radians(0.1)) and abs(first.signed_distance(shift)) < 0.002
    assert abs(second.normal @ turn[:, 0]) > np.cos(np.radians(0.2))
    assert np.mean(first.inliers < 900) > 0.98 and len(first.inliers) > 870


def test_normals_tell_the_two_sides_of_a_sheet_apart():
    points = np.random.default_rng(0).uniform((0, 0, 0), (1, 1, 0), (500, 3))
    normals = np.repeat([[0.0, 0, 1], [0, 0, -1]], [300, 200], axis=0)
    top, bottom = find_planes(points, np.full(500, 0.005), 50, normals)
    np.testing.assert_allclose([top.normal, bottom.normal], normals[[0, -1]], atol=1e-9)
    assert (len(top.inliers), len(bottom.inliers)) == (300, 200)


@pytest.mark.parametrize(
    "points", [np.zeros((0, 3)), np.ones((2, 3)), np.ones((50, 3)), np.outer(range(50), [1, 2, 3])]
)
def test_points_that_span_no_plane_give_none(points):
    assert find_planes(points.astype(float), np.full(len(points), 0.01), 1) == []
