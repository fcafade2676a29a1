from dataclasses import replace

import numpy as np
import pytest

from nvs import progress
from nvs.errors import NvsError
from nvs.meshing.cleanup.floaters import in_cavities
from nvs.meshing.options import MeshOptions
from nvs.meshing.pipeline import reconstruct
from nvs.synthetic.shapes import Cuboid
from tests.meshing.scenes import ALL_ROUND, BALL, as_trimesh, plain, views_from
from tests.support.exact_model import ExactVolume, soft_edge

VIEWS = ALL_ROUND[:12]  # an icosahedron's corners
SCENE = plain(BALL).scene


def mesh_by_marching_cubes(model, views, options):
    return reconstruct(model, views, replace(options, method="marching-cubes"))


def ball(profile, fixed_level=None, **options):
    return mesh_by_marching_cubes(ExactVolume(SCENE, profile, fixed_level), VIEWS, MeshOptions(64, **options))


def radii(built):
    return np.linalg.norm(built.vertices, axis=1)


def assert_one_closed_surface(built):
    surface = as_trimesh(built)
    assert surface.is_watertight and surface.body_count == 1 and surface.euler_number == 2
    assert surface.volume == pytest.approx(4 / 3 * np.pi, rel=0.1)


@pytest.mark.parametrize("at_surface", [2, 50])
def test_the_level_is_the_density_at_the_rendered_surface(at_surface):
    built = ball(soft_edge(at_surface, width=0.1))
    assert built.level == pytest.approx(at_surface, rel=0.1)
    errors = np.abs(radii(built) - 1) / built.voxel_size
    assert np.median(errors) < 0.1 and errors.max() < 0.6
    assert_one_closed_surface(built)


@pytest.mark.parametrize("depth", [-0.03, 0.04])
def test_a_given_level_is_followed(depth):
    level = 10 * (1 + np.tanh(depth / 0.1))
    built = ball(soft_edge(10, width=0.1), level=level)
    assert built.level == level
    assert np.percentile(np.abs(radii(built) - (1 - depth)), 80) < 0.1 * built.voxel_size


def test_a_signed_distance_keeps_its_own_level_unless_given_another():
    own, given = (ball(lambda _, inside: inside + 0.02, 0.0, level=level) for level in (None, -0.02))
    assert (own.level, given.level) == (0, -0.02)
    assert [np.median(radii(own)), np.median(radii(given))] == pytest.approx([1.02, 1.04], abs=1e-3)


@pytest.mark.parametrize("thickness", [0.045, 0.15])
def test_a_hollow_crust_with_rubbish_inside_has_no_hidden_shells(thickness):
    def profile(points, inside):
        rubbish = np.sin(20 * points).prod(1) > 0.2
        return soft_edge(20, 0.01)(points, inside) * ((inside < thickness) | ((inside > 2 * thickness) & rubbish))

    built = ball(profile)
    assert_one_closed_surface(built)
    assert radii(built).min() > 1 - built.voxel_size


def test_a_gap_in_the_density_leaves_no_hole_and_broken_values_no_trace():
    def profile(points, inside):
        values = soft_edge(20)(points, inside)
        values[points[:, 0] > 0.9], values[points[:, 1] > 0.9], values[inside > 0.06] = 0, np.nan, np.inf
        return values

    assert_one_closed_surface(ball(profile))


def test_fog_that_the_cameras_see_through_or_never_see_is_left_out():
    def profile(points, inside):
        return soft_edge(20)(points, inside) * (inside < 0.1) + 99 * ((inside < -0.6) | (inside > 0.3))

    positions = np.array([(x, -3, z) for x in np.linspace(-2, 2, 5) for z in (0, 0.4)])
    model = ExactVolume(plain(Cuboid((0, 1, 0), (9, 1, 3))).scene, profile)
    built = mesh_by_marching_cubes(model, views_from(positions, np.add(positions, (0, 1, 0))), MeshOptions(160))
    surface = as_trimesh(built)
    np.testing.assert_allclose(surface.vertices[:, 1], 0, atol=0.3 * built.voxel_size)
    assert (surface.face_normals[:, 1] < -0.9).all() and surface.extents[0] > 6


def test_the_level_follows_the_scenes_scale():
    model = ExactVolume(SCENE, soft_edge(20, width=0.1), scale=1e-3, shift=(0.01, 0, 0))
    views = [replace(view, camera=model.placed(view.camera)) for view in VIEWS]
    assert mesh_by_marching_cubes(model, views, MeshOptions(48)).level == pytest.approx(20e3, rel=0.1)


@pytest.mark.parametrize(
    ("at_surface", "level", "message"),
    [(20, 41, r"Try --level (19|20|21)"), (20, 1e-30, "Try --level"), (20, 0, "above 0"), (0, None, "--method tsdf")],
)
def test_a_level_without_a_surface_is_refused_with_a_remedy(at_surface, level, message):
    with pytest.raises(NvsError, match=message):
        ball(soft_edge(at_surface, width=0.1), level=level)


def test_a_level_that_little_of_the_surface_reaches_is_remarked_on():
    notes, reporter = [], progress.Reporter()
    reporter.note = notes.append
    with progress.reporting_to(reporter):
        for level in (None, 100):
            ball(lambda points, inside: soft_edge(20)(points, inside) * (1 + 4 * (points[:, 2] > 0.6)), level=level)
    assert len(notes) == 1 and "near level 100" in notes[0]


def test_only_closed_inward_pieces_without_a_camera_are_cavities():
    corners = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1.0]])
    outward = np.array([[0, 2, 1], [0, 1, 3], [0, 3, 2], [1, 2, 3]])
    solid, cavity, bowl, room = outward, outward[:, ::-1] + 4, outward[1:, ::-1] + 8, outward[:, ::-1] + 12
    vertices = np.concatenate([corners + 2 * index for index in range(4)])
    found = in_cavities(vertices, np.concatenate([solid, cavity, bowl, room]), np.array([[6.2, 6.2, 6.2]]))
    assert found.tolist() == np.repeat([False, True, False, False], 4).tolist()
