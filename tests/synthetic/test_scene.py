import numpy as np
import pytest
import trimesh
from PIL import Image

from nvs.synthetic.cube_map import CubeMap
from nvs.synthetic.shapes import Cuboid, Cylinder, Sphere
from nvs.synthetic.still_life import photo_cameras, still_life, write_photos

CENTRE = (0.3, -0.2, 0.5)
SHAPES = {
    "sphere": (Sphere(CENTRE, (0.6, 0.6, 0.6)), lambda: trimesh.creation.icosphere(3, 0.6)),
    "box": (Cuboid(CENTRE, (0.7, 0.4, 0.2), 25), lambda: trimesh.creation.box((1.4, 0.8, 0.4))),
    "cylinder": (Cylinder(CENTRE, (0.4, 0.4, 0.6)), lambda: trimesh.creation.cylinder(0.4, 1.2, sections=64)),
}


@pytest.mark.parametrize("kind", SHAPES)
def test_distances_match_a_triangle_mesh(kind):
    shape, make_mesh = SHAPES[kind]
    mesh = make_mesh().apply_transform(trimesh.transformations.rotation_matrix(np.radians(shape.turn), (0, 0, 1)))
    points = np.random.default_rng(0).normal(0, 0.5, (100, 3))
    expected = -trimesh.proximity.signed_distance(mesh, points)
    np.testing.assert_allclose(shape.signed_distance((points + CENTRE).T), expected, atol=4e-3)


@pytest.mark.parametrize("kind", SHAPES)
def test_a_skin_returns_what_was_painted(kind):
    shape = SHAPES[kind][0]
    points = shape.surface_towards(np.random.default_rng(0).normal(size=(3, 2000)))
    np.testing.assert_allclose(CubeMap(shape, 0.01, lambda at: at).at(points), points, atol=5e-3)


def test_depths_are_first_hits_and_normals_lead_away_from_the_surface():
    scene, camera = still_life(), photo_cameras(7, (64, 48))[2]
    surface = scene.surface(camera)
    rays = (camera.directions(camera.pixel_centres()) * surface.depth[..., None]).reshape(-1, 3)
    points = camera.position + rays
    assert scene.distance(points).max() < 1e-5
    for share in np.linspace(0, 0.995, 60):
        on_the_way = (camera.position + share * rays).T
        assert min(solid.shape.signed_distance(on_the_way).min() for solid in scene.solids) > 0
    lifted = scene.distance(points + 1e-3 * surface.normal.reshape(-1, 3))
    assert np.mean(np.abs(lifted - 1e-3) < 2e-5) > 0.99
    assert ((surface.normal.reshape(-1, 3) * rays).sum(1) <= 0).all()


def test_without_a_backdrop_there_is_empty_space_with_soft_edges():
    scene, camera = still_life(backdrop=False), photo_cameras(3, (64, 48))[0]
    assert set(np.unique(scene.picture(camera)[..., 3])) == {0, 0.25, 0.5, 0.75, 1}
    np.testing.assert_array_equal(scene.picture(camera, samples=1)[..., 3] > 0, scene.surface(camera).depth > 0)


def test_photos_agree_with_each_other_through_their_cameras(tmp_path):
    (first_name, first), (second_name, second) = write_photos(tmp_path, 2, (320, 240)).items()
    pictures = [np.array(Image.open(tmp_path / name)).astype(int) for name in (first_name, second_name)]
    depths = [still_life().surface(camera).depth for camera in (first, second)]
    points = first.position + first.directions(first.pixel_centres()) * depths[0][..., None]
    shared = second.sees(points)
    pixels, depth = second.project(points[shared])
    x, y = pixels.astype(int).T
    visible = np.abs(depths[1][y, x] - depth) < 0.01
    assert visible.sum() > 5000
    assert np.median(np.abs(pictures[0][shared] - pictures[1][y, x])[visible]) <= 3
    assert pictures[0].std() > 40
