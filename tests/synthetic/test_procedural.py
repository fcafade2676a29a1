"""The tracer of random scenes is compared with the NumPy solids, and its photos with each other."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from nvs.geometry.camera import Camera
from nvs.geometry.paths import look_at
from nvs.synthetic.procedural.scenes import random_capture, random_shapes
from nvs.synthetic.procedural.tracer import BOX, CYLINDER, ELLIPSOID, ProceduralScene
from nvs.synthetic.shapes import Cuboid, Cylinder, Sphere

CAMERA = Camera(61, 47, 50, 55, 29, 25, look_at(np.array([0.3, -3, 1]), np.zeros(3)))


def test_depth_and_coverage_match_the_numpy_solids():
    solids = [
        Cuboid((-0.8, 0, 0), (0.5, 0.3, 0.4), turn=25),
        Cylinder((0.1, 0.5, 0.2), (0.4, 0.4, 0.6)),
        Sphere((0.6, -0.3, 0), (0.5, 0.5, 0.5)),
    ]
    centers, half_sizes = (np.array([getattr(each, name) for each in solids]) for name in ("center", "half_size"))
    shapes = random_shapes(
        np.random.default_rng(0), np.array([BOX, CYLINDER, ELLIPSOID]), centers, half_sizes, np.ones(3)
    )
    rotations = Rotation.from_euler("z", [[each.turn] for each in solids], degrees=True).as_matrix()
    image, depth = ProceduralScene(replace(shapes, rotations=rotations), np.array([0, 0, 1.0])).render(CAMERA)
    rays = CAMERA.directions(CAMERA.pixel_centres()).reshape(-1, 3).T
    exact = np.min([each.hit(CAMERA.position[:, None], rays) for each in solids], 0).reshape(depth.shape)
    assert 0.1 < np.isfinite(exact).mean() < 0.9
    np.testing.assert_allclose(depth, np.where(np.isfinite(exact), exact, 0), atol=1e-3)
    assert image[..., 3].mean() == pytest.approx(np.isfinite(exact).mean(), abs=0.005)
    assert set(np.unique(image[..., 3])) == {0, 0.25, 0.5, 0.75, 1}
    assert (image[..., :3] <= image[..., 3:]).all()


@pytest.mark.parametrize("rig", ["forward", "orbit", "walk"])
def test_photos_agree_when_warped_through_their_depth(rig):
    warped, unwarped = [], []
    for seed in range(6):
        capture = random_capture(np.random.default_rng(seed), 4, 96, 80, rig, flaws=False)
        assert capture.depths.min() > 0.1
        first, second = capture.cameras[1:3]
        points = first.position + capture.depths[1][..., None] * first.directions(first.pixel_centres())
        pixels, depths = second.project(points)
        places = (pixels - 0.5).astype(np.float32)
        seen = np.abs(cv2.remap(capture.depths[2], places, None, cv2.INTER_LINEAR) / depths - 1) < 0.01
        photos = capture.images.astype(np.float32)
        warped.append(np.abs(cv2.remap(photos[2], places, None, cv2.INTER_LINEAR) - photos[1])[seen])
        unwarped.append(np.abs(photos[2] - photos[1]))
    assert sum(map(len, warped)) > 0.4 * 6 * 96 * 80
    assert np.concatenate(warped).mean() < 0.25 * np.mean(unwarped)


def test_a_seed_fixes_the_capture():
    first, again, other = (random_capture(np.random.default_rng(seed), 2, 24, 16) for seed in (1, 1, 2))
    assert np.array_equal(first.images, again.images)
    assert not np.array_equal(first.images, other.images)
