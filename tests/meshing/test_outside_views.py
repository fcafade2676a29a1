import numpy as np
import pytest
import trimesh

from nvs.geometry.camera import Camera
from nvs.geometry.paths import look_at
from nvs.meshing.outside_views import draw_outside_views, unseen_sides


def arrays(mesh):
    return np.array(mesh.vertices), np.array(mesh.faces, np.int32)


def middles(image):
    """Return the middle pixel of each panel, [2, 4, 3]."""
    return image[40::80, 40::80].astype(int)


def test_each_side_shows_the_proportions_of_a_box_far_from_the_origin():
    box = trimesh.creation.box((4, 2, 1)).apply_translation((4e5, 5e6, 300))
    panels = draw_outside_views(*arrays(box), size=400).reshape(2, 400, 4, 400, 3)
    for row, column, ratio in [(0, 0, 2), (0, 3, 2), (1, 0, 4), (1, 1, 2), (1, 2, 4), (1, 3, 2)]:
        drawn = panels[row, :, column, :, 0] < 200
        assert drawn[200].sum() / drawn[25:375, 200].sum() == pytest.approx(ratio, rel=0.03)


def test_a_room_is_seen_into_and_the_back_of_a_floor_is_blue():
    box = trimesh.creation.box()
    vertices, faces = arrays(box)
    faces = faces[:, ::-1].copy()
    inside = middles(draw_outside_views(vertices, faces, size=80))
    assert (np.ptp(inside, axis=2) == 0).all() and inside.max() < 250
    floor = faces[box.triangles_center[:, 2] < -0.4]
    top, *_, bottom = middles(draw_outside_views(vertices, floor, size=80))[0]
    assert top[0] == top[2] < 250 and bottom[2] > bottom[0] + 40


@pytest.mark.parametrize(
    ("positions", "unseen"),
    [
        ([(0, -4, 0)], ("right", "back", "left", "top", "bottom")),
        ([(3, -3, 2)], ("back", "left", "bottom")),
        ([(3, -3, 2), (-3, 3, -2)], ()),
    ],
)
def test_the_unseen_sides_are_those_that_face_away_from_every_camera(positions, unseen):
    box = trimesh.creation.box().subdivide().subdivide().subdivide()
    cameras = [Camera(64, 64, 90, 90, 32, 32, look_at(np.array(at, float), np.zeros(3))) for at in positions]
    box.unmerge_vertices()  # This keeps its edges sharp.
    assert unseen_sides(*arrays(box), cameras) == unseen


def test_a_glancing_look_under_an_overhang_does_not_show_the_bottom():
    roof = trimesh.creation.box((2, 2, 0.1)).apply_translation((0, 0, 0.6))
    roof.unmerge_vertices()
    glancing, steep = (Camera(64, 64, 90, 90, 32, 32, look_at(np.array([0, -5, z]), np.zeros(3))) for z in (0.0, -3.0))
    assert "bottom" in unseen_sides(*arrays(roof), [glancing])
    assert "bottom" not in unseen_sides(*arrays(roof), [steep])
