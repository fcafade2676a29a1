from dataclasses import replace

import numpy as np
import pytest

import nvs
from nvs.geometry.camera import Camera
from nvs.geometry.paths import look_at
from nvs.geometry.poses import transform_points
from nvs.project.directory import open_project
from nvs.synthetic.hard_scenes import HARD_SCENES, plain_room, street
from nvs.synthetic.materials import plain
from nvs.synthetic.scene import Solid, SyntheticScene
from nvs.synthetic.shapes import Cuboid, Sphere

SMALL = 4, (64, 48)


@pytest.mark.parametrize("name", HARD_SCENES)
def test_depth_and_distance_agree_and_only_the_street_has_a_sky(name):
    capture = HARD_SCENES[name](*SMALL)
    for camera in capture.cameras:
        depth = capture.scene.surface(camera).depth
        points = (camera.position + camera.directions(camera.pixel_centres()) * depth[..., None])[depth > 0]
        assert capture.scene.distance(points).max() < 1e-3 and capture.scene.distance(camera.position[None]) > 0.3
        assert (np.mean(depth == 0) > 0.1) == (name == "street")
        assert (capture.scene.picture(camera)[..., 3] == 1).all()


@pytest.mark.parametrize("make", [plain_room, street])
def test_a_sunken_floor_is_as_far_from_the_surface_as_it_has_sunk(make):
    depths = np.array([0.02, 0.1, 0.5, 3])
    np.testing.assert_allclose(make(*SMALL).scene.distance(np.outer(depths, (0, 0, -1))), depths, atol=3e-3)


def test_the_sky_has_no_parallax():
    capture = street(*SMALL)
    here = capture.cameras[0]
    there = here.at(here.pose + np.outer((0.5, 10, 0, 0), (0, 0, 0, 1)))
    sky = (capture.scene.surface(here).depth == 0) & (capture.scene.surface(there).depth == 0)
    first, second = (capture.scene.picture(camera, 1)[sky] for camera in (here, there))
    assert first[:, 0].std() > 0.05
    np.testing.assert_array_equal(first, second)


def test_a_mirror_shows_a_ball_at_its_mirror_image():
    floor, ball = Cuboid((0, 0, -1), (3, 3, 1)), Sphere((0, 0, 1), (0.3, 0.3, 0.3))
    camera = Camera(64, 48, 60, 60, 32, 24, look_at(np.array([0.0, -4, 2]), np.zeros(3)))
    mirror = SyntheticScene([Solid(floor, plain(0), 0.5, gloss=1), Solid(ball, plain(0xFF0000), 0.1)])
    red, green, *_ = mirror.picture(camera, 1)[24:].transpose(2, 0, 1)
    image = SyntheticScene([Solid(replace(ball, center=(0, 0, -1)), plain(0), 0.1)]).surface(camera).depth[24:] > 0
    assert image.sum() > 30
    np.testing.assert_array_equal(red > green + 0.1, image)


def test_photos_have_the_stated_noise_and_exposures_and_repeat():
    capture = plain_room(12, (64, 48))
    stops = []
    for index, camera in enumerate(capture.cameras):
        photo, exact = capture.photo(index) / 255, capture.scene.picture(camera)[..., :3]
        photo, exact = photo[exact < 0.85], exact[exact < 0.85]
        gain = photo.sum() / exact.sum()
        assert np.std(photo - gain * exact) == pytest.approx(capture.noise, rel=0.1)
        stops.append(2.2 * np.log2(gain))
    assert np.abs(stops).max() <= capture.stops < np.ptp(stops)
    np.testing.assert_array_equal(capture.photo(3), capture.photo(3))


def test_the_room_is_a_dataset_whose_points_miss_the_plain_walls(tmp_path):
    capture = plain_room(16, (256, 192))
    capture.write_dataset(tmp_path / "room")
    project = open_project(nvs.process(tmp_path / "room", project=tmp_path / "project").project)
    points = transform_points(np.linalg.inv(project.source_to_project), project.read_points()[0])
    assert len(points) > 50 and np.median(capture.scene.distance(points)) < 0.02
    assert np.mean(points[:, 2] > 2.1) < 0.02  # Above the door and the pictures, all is plain.
