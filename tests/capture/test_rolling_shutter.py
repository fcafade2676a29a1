"""The rolling shutter's bundle adjustment, on exact observations along a walk past a field of points."""

import numpy as np
import pytest

from nvs.capture import rolling_shutter
from nvs.capture.velocities import twist_jacobian
from nvs.formats.cameras.colmap import ModelImage
from nvs.geometry.lens import Lens
from nvs.geometry.paths import look_at
from nvs.geometry.se3 import apply_twists

READOUT = np.array([0, 0.03])
LENS = Lens("PINHOLE", 640, 480, 500, 500, 320, 240)


def sheared_walk(frames, points_a_frame):
    """Return a bundle whose cameras and points are a few pixels off, and which has no readout yet."""
    random = np.random.default_rng(0)
    points = random.uniform((-2, 3, -1), (frames / 4 + 2, 6, 1), (points_a_frame * (frames + 16) // 16, 3))
    images, flows = [], []
    for x in np.arange(frames) / 4:
        pose = look_at(np.array([x, 0, random.normal(0, 0.3)]), np.array([x + random.normal(0, 0.3), 4, 0]))
        seen = np.flatnonzero(np.abs(points[:, 0] - x) < 2)
        plane, jacobian = twist_jacobian(LENS, pose, points[seen])
        flows.append(jacobian @ random.normal(0, 0.5, 6))
        pixels = LENS.pixels(plane) + flows[-1] * (plane @ READOUT)[:, None]
        images.append(ModelImage(f"{x}", LENS, apply_twists(pose, random.normal(0, 0.002, 6)), pixels, seen))
    return rolling_shutter._Bundle(images, flows, points + random.normal(0, 0.01, points.shape), np.zeros(2))


def test_a_long_walk_is_adjusted_on_a_sample_and_all_its_points_follow(monkeypatch):
    start, solve, rows = sheared_walk(12, 400), rolling_shutter._solve, []
    monkeypatch.setattr(rolling_shutter, "_OBSERVATIONS", 12 * 60)
    monkeypatch.setattr(rolling_shutter, "_solve", lambda *given: rows.append(len(given[2])) or solve(*given))
    found = rolling_shutter._adjusted_on_a_sample(start)
    assert max(rows) / 2 < len(start.errors) / 4 and len(found.errors) == len(start.errors)
    assert found.readout == pytest.approx(READOUT, abs=1e-4)
    assert found.errors.max() < 0.05 < 1 < np.median(start.errors)
