"""What is found before training: the sky, the ground and other planes, and points in the gaps."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from nvs.geometry.paths import look_at
from nvs.models.init.ground import find_ground
from nvs.models.init.sky import SKY, SOLID
from nvs.models.init.survey import survey_scene
from nvs.synthetic import materials
from nvs.synthetic.capture import SyntheticCapture
from nvs.synthetic.hard_scenes import plain_room, street
from nvs.synthetic.scene import Solid, SyntheticScene
from nvs.synthetic.shapes import Cuboid
from nvs.synthetic.still_life import photo_cameras, still_life
from tests.support.sparse_points import in_memory, off_the_road

SIZE = 128, 96
STREET, ROOM = street(12, SIZE), plain_room(16, SIZE)


def survey_of(capture, keep, stereo=False, **options):
    return survey_scene(in_memory(capture, keep, **options), 10**6 if stereo else 100, np.random.default_rng(0))


def under(sky, capture):
    """Return the capture with another sky, and the same baked solids."""
    scene = SyntheticScene(capture.scene.solids, sky)
    scene.cube_maps = capture.scene.cube_maps
    return replace(capture, scene=scene)


def recall_and_false_share(sky, capture):
    labels = np.array(list(sky.labels.values()))
    truth = np.array([capture.scene.surface(camera).depth == 0 for camera in sky.cameras.values()])
    return np.mean(labels[truth] == SKY), np.mean(labels[~truth] == SKY)


def on_the_furniture(points):
    return (np.abs(points[:, :2]) < (2.48, 1.98)).all(1) & (points[:, 2] < 2.5)


@pytest.mark.parametrize("sky", [materials.sky, materials.plain(0xE4E6EA)], ids=["blue", "overcast"])
def test_the_sky_is_found_and_the_houses_are_not_taken_for_it(sky):
    """Outlines, the far hills and clouds that touch a roof are left to training."""
    capture = under(sky, STREET)
    recall, false_share = recall_and_false_share(survey_of(capture, off_the_road).sky, capture)
    assert recall > 0.6 and false_share < 0.003


def test_stereo_finds_a_far_background_of_any_color_even_below_the_horizon():
    plinth = SyntheticCapture(still_life(backdrop=False), photo_cameras(72, SIZE)[:12])
    capture = under(materials.stone(0x8A5A30, 25, 0.6), plinth)
    survey = survey_of(capture, lambda points: points[:, 2] > -1, stereo=True)
    recall, false_share = recall_and_false_share(survey.sky, capture)
    assert recall > 0.3 and false_share < 0.02


@pytest.mark.parametrize("paint", [(255, 255, 255), (110, 160, 230)], ids=["white", "blue"])
def test_plain_walls_and_ceilings_are_not_sky(paint):
    def painted(index, photo):
        camera = ROOM.cameras[index]
        depth = ROOM.scene.surface(camera).depth[..., None]
        points = (camera.position + camera.directions(camera.pixel_centres()) * depth).reshape(-1, 3)
        return np.where(on_the_furniture(points).reshape(depth.shape), photo, paint).astype(np.uint8)

    assert survey_of(ROOM, on_the_furniture, retouch=painted).sky is None


@pytest.mark.parametrize("lit", [False, True])
def test_a_white_ceiling_is_told_from_an_overcast_sky_by_the_parallax_of_its_shading(lit):
    """Without shading nothing tells them apart, which shows that the other cues do not decide this."""

    def roofed(index, photo):
        camera = STREET.cameras[index]
        rays = camera.directions(camera.pixel_centres())
        x, y, _ = np.moveaxis(camera.position + rays * (12 - camera.position[2]) / rays[..., 2:].clip(0.01), -1, 0)
        ceiling = 235 + 15 * lit * np.sin(x / 2) * np.sin(y / 4) * (y < 90)
        return np.where((STREET.scene.surface(camera).depth == 0)[..., None], ceiling[..., None], photo).astype(
            np.uint8
        )

    assert (survey_of(STREET, off_the_road, retouch=roofed).sky is None) == lit


def test_a_blue_poster_is_not_sky():
    poster = Solid(Cuboid((0, 1.9, 1.9), (0.6, 0.01, 0.3)), materials.plain(0x5188D2), 0.1)
    wall = Solid(Cuboid((0, 2, 1.5), (9, 0.05, 4)), materials.stone(0xB5654A, 6, 0.4), 0.05)
    cameras = [camera.at(camera.pose @ np.eye(4)) for camera in STREET.cameras[:6]]
    for number, camera in enumerate(cameras):
        camera.pose[:3, 3] = 0.2 * number - 0.5, -1, 1.2
    capture = SyntheticCapture(SyntheticScene([poster, wall]), cameras)
    assert survey_of(capture, lambda points: points[:, 1] > 1.93).sky is None


def test_points_in_the_sky_are_dropped():
    data = in_memory(STREET, off_the_road)
    strays = np.array([[0.5, 50, 14], [1.5, 70, 20], [-1, 90, 22]])
    data = replace(
        data, points=np.vstack([data.points, strays]), point_colors=np.pad(data.point_colors, ((0, 3), (0, 0)))
    )
    survey = survey_scene(data, 100, np.random.default_rng(0))
    assert cdist(strays, np.vstack([survey.anchors[:, :3], survey.points])).min() > 1
    assert len(survey.points) > 0.98 * len(data.points)
    assert not survey.sky.contains(survey.anchors[:, :3]).any()


def test_a_road_without_points_is_filled_on_its_plane_and_the_sky_is_not_filled():
    survey = survey_of(STREET, off_the_road, stereo=True)
    added, flat = survey.points[: len(survey.normals)], survey.normals.any(1)
    road = flat & (np.abs(added[:, 0]) < 3)
    assert road.sum() > 200 and np.abs(added[road, 2]).max() < 0.2 and np.abs(survey.normals[road, 2]).min() > 0.999
    assert np.mean(survey.points[:, 2] < -0.5) < 0.02
    assert np.mean(survey.sky.contains(added)) < 0.02 and all(
        (each == SOLID).any() for each in survey.sky.labels.values()
    )


def test_a_table_top_is_not_extended_over_the_floor_around_it():
    capture = SyntheticCapture(still_life(), photo_cameras(12, SIZE))
    anchors = survey_of(capture, lambda points: np.hypot(*points[:, :2].T) < 2.5).anchors
    at_its_height = np.abs(anchors[:, 2]) < 0.02
    assert at_its_height.sum() > 1000 and np.quantile(np.hypot(*anchors[at_its_height, :2].T), 0.97) < 1.25


def test_the_ground_follows_a_slope_and_neither_a_lone_wall_nor_a_cloud_of_points_has_any():
    random = np.random.default_rng(0)
    x, y = random.choice([-4.0, 4.0], 1000), random.uniform(-20, 20, 1000)
    heights = random.uniform(-0.5, 6, 1000).clip(0)  # One point in thirteen is at the foot of a wall.
    points, camera = np.column_stack([x, y, 0.05 * y + heights]), np.array([0, 0, 1.6])
    ground = find_ground(camera, 10, points, np.full(1000, 0.05), random)
    assert ground.normal == pytest.approx([0, -0.05, 1], abs=0.003)
    assert ground.signed_distance(camera) == pytest.approx(1.6, abs=0.02)
    assert find_ground(camera, 10, points[x > 0], np.full(np.sum(x > 0), 0.05), random) is None
    assert find_ground(camera, 10, random.normal(0, 3, (1000, 3)), np.full(1000, 0.05), random) is None


def test_a_plain_cupboard_door_is_not_painted_on_the_floor_behind_it():
    floor = Solid(Cuboid((0, 3, -0.1), (9, 9, 0.1)), materials.terrazzo, 0.1)
    cupboard = Solid(Cuboid((0, 4.5, 0.6), (5, 0.5, 0.6)), materials.plain(0x9E2B33), 0.1)
    cameras = [STREET.cameras[0].at(look_at(np.array([x, 0, 1.8]), np.array([x, 4, 0.5]))) for x in (-1, -0.3, 0.3, 1)]
    capture = SyntheticCapture(SyntheticScene([floor, cupboard]), cameras)
    survey = survey_of(
        capture, lambda points: (points[:, 1] < 3.99) | (np.abs(points[:, 2] - 1.15) < 0.06) & (points[:, 1] < 6)
    )
    added = survey.points[: len(survey.normals)]
    red = survey.colors[: len(added), 0] > 2 * survey.colors[: len(added), 1]
    assert red.sum() > 20 and np.median(added[red, 2]) > 0.3
