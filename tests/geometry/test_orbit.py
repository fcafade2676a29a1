import numpy as np
import pytest

from nvs.geometry.focus import find_focus
from nvs.geometry.orbit import orbit, spiral
from nvs.geometry.paths import look_at

DISTANCE = 4.0


def outward(bearing, elevation=0.0):
    bearing, elevation = np.radians([bearing, elevation])
    return np.array([np.cos(bearing) * np.cos(elevation), np.sin(bearing) * np.cos(elevation), np.sin(elevation)])


def ring(bearings, rng):
    return [look_at(DISTANCE * outward(b, rng.uniform(15, 35)), rng.normal(0, 0.1, 3)) for b in bearings]


def facing(positions, directions, up=(0, 0, 1.0)):
    directions = np.broadcast_to(directions, np.shape(positions))
    return [look_at(p, p + d, np.array(up)) for p, d in zip(np.array(positions, float), directions, strict=True)]


CAPTURES = {
    "ring": lambda rng: ring(range(0, 360, 10), rng),
    "arc across the seam": lambda rng: ring(range(130, 240, 4), rng),
    "two sides": lambda rng: ring([*range(0, 70, 3), *range(180, 220, 5)], rng),
    "ellipse": lambda rng: [look_at(outward(b, 20) * (6, 3, 4), np.zeros(3)) for b in range(0, 360, 6)],
    "forward": lambda rng: facing(rng.uniform(-1, 1, (20, 3)) * (0.6, 0.05, 0.3), (0, 1, 0)),
    "inside out": lambda rng: facing(rays := [outward(b, rng.normal(0, 5)) for b in range(0, 360, 10)], rays),
    "tripod": lambda rng: facing(np.ones((18, 3)), [outward(b) for b in range(0, 180, 10)]),
    "walk along a wall": lambda rng: facing([(x, 0, 1.5) for x in range(40)], (0, 1, 0)),
    "walk round a block": lambda rng: [
        pose
        for b in range(0, 360, 90)
        for pose in facing([10 * outward(b) + s * outward(b + 90) for s in range(-10, 10)], outward(b + 90))
    ],
    "drone": lambda rng: [
        pose
        for y in range(6)
        for pose in facing([(x, y, 4) for x in range(8)], rng.normal((0, 0, -1), 0.02, (8, 3)), ((-1.0) ** y, 0, 0))
    ],
    "one photo": lambda rng: ring([0], rng),
}


def capture(name, seed=0):
    return np.array(CAPTURES[name](np.random.default_rng(seed)))


def differences(a, b):
    """Steps, in distances, and turns of the optical axis, in degrees."""
    steps = np.linalg.norm(a[..., :3, 3] - b[..., :3, 3], axis=-1) / DISTANCE
    return steps, np.degrees(np.arccos((a[..., :3, 2] * b[..., :3, 2]).sum(-1).clip(-1, 1)))


@pytest.mark.parametrize("path", [orbit, spiral])
@pytest.mark.parametrize("name", CAPTURES)
def test_paths_loop_smoothly_and_stay_near_some_photo(name, path):
    for seed in range(3):
        photos = capture(name, seed)
        poses = path(photos, DISTANCE, 240)
        steps, turns = differences(poses[:, None], photos[None])
        assert ((steps < 0.3) & (turns < 17)).any(axis=1).all()
        steps, turns = differences(poses, np.roll(poses, 1, axis=0))
        assert steps.max() < 0.1 and turns.max() < 5
        assert (steps + np.radians(turns)).min() > 1e-6
        assert np.abs(poses[:, :3, :3] - np.roll(poses, 1, axis=0)[:, :3, :3]).max() < 0.1
        np.testing.assert_allclose(np.linalg.det(poses), 1)
        if name != "drone":
            np.testing.assert_allclose(poses[:, 2, 0], 0, atol=1e-9)
            assert (poses[:, 2, 1] > 0).all()


@pytest.mark.parametrize(
    ("name", "least", "most"),
    [
        ("ring", 350, 360),
        ("inside out", 350, 360),
        ("arc across the seam", 80, 108),
        ("two sides", 45, 69),
        ("tripod", 120, 170),
        ("forward", 5, 20),
    ],
)
def test_only_a_capture_that_goes_all_round_gets_a_full_turn(name, least, most):
    poses = orbit(capture(name), DISTANCE, 120)
    assert least < np.degrees(np.ptp(np.unwrap(np.arctan2(poses[:, 1, 2], poses[:, 0, 2])))) < most


def test_an_even_ring_gets_a_circle():
    positions = orbit(capture("ring"), DISTANCE, 60)[:, :3, 3]
    np.testing.assert_allclose(np.linalg.norm(positions, axis=1), DISTANCE, rtol=0.02)
    assert np.ptp(positions[:, 2]) < 0.05 * DISTANCE


@pytest.mark.parametrize("name", ["ring", "forward", "inside out"])
def test_scale_and_place_do_not_matter(name):
    photos, shift = capture(name), np.array([4e5, 5e6, 100])
    moved = photos.copy()
    moved[:, :3, 3] = 50 * photos[:, :3, 3] + shift
    poses = orbit(moved, 50 * DISTANCE, 20)
    poses[:, :3, 3] = (poses[:, :3, 3] - shift) / 50
    np.testing.assert_allclose(poses, orbit(photos, DISTANCE, 20), atol=1e-6)


def test_stray_photos_do_not_move_the_subject():
    rng = np.random.default_rng(0)
    strays = facing(rng.normal(3, 1, (8, 3)), (0, 1, 0.2))
    subject = find_focus(np.array([*capture("ring"), *strays]))
    assert np.linalg.norm(subject.point) < 0.1
    assert subject.inliers.tolist() == [True] * 36 + [False] * 8
