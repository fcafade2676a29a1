import numpy as np
import pytest

from nvs.geometry.keyframes import Keyframe, interpolate_keyframes, resample_path
from nvs.geometry.paths import look_at


def facing_north(*positions):
    return [Keyframe(look_at(position, position + np.array([0, 1, 0])), 50) for position in np.array(positions, float)]


def poses(frames):
    return np.array([frame.pose for frame in frames])


@pytest.mark.parametrize("loop", [False, True])
def test_uneven_keyframes_are_passed_at_an_even_speed_without_corners(loop):
    keyframes = facing_north((0, 0, 0), (0.5, 0, 0), (4, 1, 1), (3, 4, 0), (-2, 2, 0))
    positions = poses(interpolate_keyframes(keyframes, 400, loop=loop))[:, :3, 3]
    steps = np.diff(np.vstack([positions, positions[:2]]) if loop else positions, axis=0)
    speeds = np.linalg.norm(steps, axis=1)
    assert speeds.max() < 1.01 * speeds.min()
    assert np.linalg.norm(np.diff(steps, axis=0), axis=1).max() < 0.1 * speeds.mean()
    for keyframe in keyframes:
        assert np.linalg.norm(positions - keyframe.pose[:3, 3], axis=1).min() < 0.51 * speeds.max()


def test_a_loop_round_a_subject_keeps_a_level_horizon_and_faces_it():
    ring = [(3, 0, 1), (0, 3, 2.5), (-3, 0, 1), (0, -3, 2.5)]
    flown = poses(
        interpolate_keyframes([Keyframe(look_at(np.array(each), np.zeros(3)), 50) for each in ring], 60, loop=True)
    )
    np.testing.assert_allclose(flown[:, 2, 0], 0, atol=1e-9)
    assert ((flown[:, :3, 2] * flown[:, :3, 3]).sum(1) / np.linalg.norm(flown[:, :3, 3], axis=1)).min() > 0.995


@pytest.mark.parametrize("target", [(1, 0, 0), (0, 0, -1)])
def test_a_turn_on_the_spot_is_even(target):
    ends = [look_at(np.zeros(3), np.array(each), np.array([0, 0.01, 1])) for each in ((0, 1, 0), target)]
    backs = poses(interpolate_keyframes([Keyframe(pose, 50) for pose in ends], 10))[:, :3, 2]
    np.testing.assert_allclose(np.degrees(np.arccos((backs[1:] * backs[:-1]).sum(1))), 10, atol=0.01)


def test_zoom_time_and_repeated_keyframes():
    wide, narrow = Keyframe(np.eye(4), 90, 0.0), Keyframe(np.eye(4), 10, 1.0)
    frames = interpolate_keyframes([wide, wide, narrow], 5)
    focals = np.array([frame.camera(100, 100).fy for frame in frames])
    np.testing.assert_allclose(focals, np.geomspace(50, 50 / np.tan(np.radians(5)), 5))
    np.testing.assert_allclose([frame.time for frame in frames], np.linspace(0, 1, 5))
    assert interpolate_keyframes([wide], 3) == interpolate_keyframes([wide, wide], 3, loop=True) == [wide] * 3


def test_retiming_keeps_pauses():
    frames = resample_path(facing_north((0, 0, 0), (0, 0, 0), (2, 0, 0)), 5, loop=False)
    np.testing.assert_allclose(poses(frames)[[0, 1, 2, 4], 0, 3], [0, 0, 0, 2], atol=1e-12)
