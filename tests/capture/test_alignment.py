"""GPS, on cameras whose places on Earth are known."""

from pathlib import Path

import numpy as np
import pytest

from nvs.capture.alignment import align, parse_up
from nvs.capture.shots import Capture, Shot
from nvs.formats.images.metadata import ImageInfo
from nvs.geometry.gps import locate_origin
from nvs.geometry.poses import transform_poses
from tests.capture.datasets import earth_coordinates, look_at, random_motion, ring

SURVEY = np.array([look_at((x, y, 50), (x, y, 0), up=(0, 1, 0)) for x in range(-40, 41, 20) for y in (-30, 0, 30)])
WALK = np.array([look_at((x, x / 2, 2), (x - 4, x / 2 + 8, 2)) for x in range(0, 60, 4)])


def placed(poses, noise=0.0, edit=lambda coordinates: None, up=None, origin=(46.8, -92.0, 200.0)):
    """The poses in the project, having been estimated in an arbitrary frame and scale; and its origin."""
    coordinates = earth_coordinates(
        poses[:, :3, 3] + np.random.default_rng(0).normal(0, noise, (len(poses), 3)), origin
    )
    coordinates[:, 1] = (coordinates[:, 1] + 180) % 360 - 180
    edit(coordinates)
    infos = [ImageInfo(4, 3, False, 0, "", None, None, tuple(each), False) for each in coordinates]
    shots = [Shot(f"{number}.jpg", Path(), info) for number, info in enumerate(infos)]
    estimated = transform_poses(random_motion(1) @ np.diag([0.07, 0.07, 0.07, 1]), poses)
    alignment = align(Capture("photos", shots), shots, estimated, up and parse_up(up))
    found = transform_poses(alignment.to_project, estimated)
    return found, locate_origin(found[:, :3, 3], coordinates) if alignment.in_metres else None


def assert_same_but_for_a_shift(found, poses, metres, turn):
    np.testing.assert_allclose(found[:, :3, :3], poses[:, :3, :3], atol=turn)
    np.testing.assert_allclose((found - found.mean(0))[:, :3, 3], (poses - poses.mean(0))[:, :3, 3], atol=metres)


@pytest.mark.parametrize("origin", [(46.8, -92.0, 200.0), (-16.8, 180.0, 5.0)])
def test_a_survey_with_one_heading_lies_flat_in_metres_where_it_was_flown(origin):
    found, place_on_earth = placed(SURVEY, origin=origin)
    assert_same_but_for_a_shift(found, SURVEY, 0.02, 1e-3)
    expected = earth_coordinates([SURVEY[0, :3, 3] - found[0, :3, 3]], origin)[0]
    misses = np.array(list(place_on_earth.values())) - expected
    assert np.all(np.abs((misses + 180) % 360 - 180) < (3e-7, 3e-7, 0.03))


def test_noise_and_stale_readings_do_little_harm():
    def stale(coordinates):
        coordinates[:3] += (0.3, -0.2, 40)

    assert_same_but_for_a_shift(placed(SURVEY, 0.5, stale)[0], SURVEY, 0.7, 0.02)


@pytest.mark.parametrize("altitude", [None, np.nan])
def test_a_straight_walk_gets_scale_and_north_from_gps_and_up_from_the_cameras(altitude):
    def edit(coordinates):
        coordinates[:, 2] = altitude or coordinates[:, 2] + np.linspace(0, 9, len(coordinates))

    found, place_on_earth = placed(WALK, 0.5, edit)
    assert_same_but_for_a_shift(found, WALK, 1.0, 0.03)
    assert (place_on_earth["altitude"] is None) == (altitude is not None)


@pytest.mark.parametrize("noise", [0, 8])
def test_a_small_orbit_takes_nothing_from_gps(noise):
    found, place_on_earth = placed(np.array(ring(20)), noise)
    assert place_on_earth is None
    np.testing.assert_allclose(found[:, 2, 3], 0.07, rtol=0.02)


def test_up_for_photos_is_an_axis_of_the_frame_that_they_would_get():
    before, after = (placed(np.array(ring(20)), up=up)[0] for up in (None, "-y"))
    np.testing.assert_allclose(after[:, 2, :3], -before[:, 1, :3], atol=1e-9)
