"""Smoothing, borders, footprints and decimation to an error in pixels are checked on shapes that are known exactly."""

import numpy as np
import pytest
import trimesh

from nvs.meshing.cleanup.borders import tidy_borders
from nvs.meshing.cleanup.finishing import finish_surface
from nvs.meshing.cleanup.topology import find_twins
from nvs.meshing.footprints import pixel_footprints
from nvs.meshing.options import MeshOptions
from tests.meshing.scenes import ALL_ROUND, views_from
from tests.meshing.test_cleanup import assert_sound

DENSE, TEXTURED = MeshOptions(), MeshOptions(faces=10**6, textured=True)


def sheet(keep=lambda x, y: x > -np.inf, side=160):
    """Return the part of a square grid in z = 0 for whose cells `keep` holds. Its edges are 1 long."""
    x, y = np.indices((side + 1, side + 1)).reshape(2, -1)
    first = np.flatnonzero((x < side) & (y < side) & keep(x + 0.5 - side / 2, y + 0.5 - side / 2))
    faces = (first[:, None] + [0, side + 1, side + 2, 0, side + 2, 1]).reshape(-1, 3)
    mesh = trimesh.Trimesh(np.column_stack([x, y, 0 * x]) - (side / 2, side / 2, 0), faces, process=False)
    mesh.remove_unreferenced_vertices()
    return mesh


def cameras_above(height, target=(0, 0, 0)):
    """A pixel's footprint is 1/90 of their distance."""
    return [view.camera for view in views_from(np.array([(0, -1, height), (1, 0, height)]) + target, target)]


def finish(mesh, options, cameras=None):
    arguments = np.array(mesh.vertices), mesh.faces.astype(np.int32), 1.0, cameras or cameras_above(200)
    return assert_sound(*finish_surface(*arguments, options)[:2])


def outline_length(mesh):
    rim = mesh.edges[trimesh.grouping.group_rows(mesh.edges_sorted, require_count=1)]
    return np.linalg.norm(np.subtract(*mesh.vertices[rim.T]), axis=1).sum()


def test_noise_goes_and_creases_stay():
    cube = trimesh.creation.box((32, 32, 32)).subdivide(iterations=5)
    noisy = cube.copy()
    noisy.vertices += np.random.default_rng(0).normal(0, 0.08, cube.vertices.shape)
    smooth = finish(noisy, DENSE)
    before, after = (np.abs(each.face_normals).max(1) for each in (noisy, smooth))
    assert np.degrees(np.arccos(np.median(before))) > 6 and np.degrees(np.arccos(np.median(after))) < 2
    on_edges = np.sort(np.abs(cube.vertices))[:, 1] == 16
    assert np.sort(np.abs(smooth.vertices[on_edges]))[:, 1:].mean() == pytest.approx(16, abs=0.03)
    assert smooth.is_volume and len(smooth.faces) == len(cube.faces)


def test_a_plane_stays_exactly_flat_and_takes_few_faces():
    tilted = sheet().apply_transform(turn := trimesh.transformations.euler_matrix(0.3, 0.2, 0.1))
    flat = finish(tilted, TEXTURED)
    assert len(flat.faces) < 150 and flat.area == pytest.approx(160**2, rel=0.02)
    np.testing.assert_allclose(flat.face_normals @ turn[:3, 2], 1, atol=1e-9)
    assert len(finish(tilted, MeshOptions(faces=10**6)).faces) > 0.99 * len(tilted.faces)  # for vertex colors


def test_a_small_hole_is_closed_and_a_large_one_is_not():
    def keep(x, y):
        bent = (np.abs(x + 40) < 5) & (np.abs(y) < 5) & ((x < -43) | (y < -3))
        return ~bent & (np.hypot(x - 30, y) > 25)

    mended = finish(sheet(keep), DENSE)
    assert mended.euler_number == 0 and (mended.face_normals[:, 2] > 0.999).all()
    assert mended.area == pytest.approx(160**2 - np.pi * 25**2, rel=0.01)


def test_the_end_of_a_cut_tube_and_the_back_of_a_small_sheet_stay_open():
    ring = trimesh.creation.torus(20, 2, 128, 12)
    tube, scrap = ring.submesh([ring.triangles_center[:, 0] > 0], append=True), sheet(side=8)
    parts = trimesh.util.concatenate([sheet(), tube.apply_translation((0, 0, 9)), scrap.apply_translation((0, 0, 20))])
    faces = parts.faces.astype(np.int32)
    tidy = assert_sound(*tidy_borders(np.array(parts.vertices), faces, find_twins(faces)))
    assert sorted(part.euler_number for part in tidy.split(only_watertight=False, repair=False)) == [0, 1, 1]


def test_a_scrap_on_a_thread_goes_with_the_thread():
    def keep(x, y):
        return (x < 40) | (np.abs(y) < 1) | (np.maximum(np.abs(x - 70), np.abs(y)) < 5)

    assert finish(sheet(keep), DENSE).bounds[1, 0] < 42


def test_a_staircase_with_a_fringe_becomes_a_smooth_outline():
    ragged = sheet(lambda x, y: (np.hypot(x, y) < 50) | ((np.abs(x) < 70) & (np.abs(y) < 30) & (y % 12 < 2)))
    tidy = finish(ragged, DENSE)
    assert outline_length(ragged) > 2 * 100 * np.pi and outline_length(tidy) == pytest.approx(100 * np.pi, rel=0.02)
    assert np.linalg.norm(tidy.vertices, axis=1).max() < 52 and (tidy.face_normals[:, 2] > 0.999).all()


@pytest.mark.parametrize("footprint", [0.8, 2.4])
def test_decimation_stops_at_an_error_of_a_fraction_of_a_pixel(footprint):
    ball, positions = trimesh.creation.icosphere(5, 20), np.array([view.camera.position for view in ALL_ROUND])
    cameras = [view.camera for view in views_from(positions / 3.5 * (20 + 90 * footprint), np.zeros(3))]
    simple = finish(ball, TEXTURED, cameras)
    errors = (np.linalg.norm(trimesh.sample.sample_surface(simple, 5000, seed=0)[0], axis=1) - 20) / footprint
    assert 0.08 < np.sqrt(np.mean(errors**2)) < 0.25 and np.abs(errors).max() < 1 and simple.is_volume


@pytest.mark.parametrize("options", [TEXTURED, MeshOptions(faces=1500)])
def test_faces_go_where_the_photos_are_close(options):
    waves = sheet()
    waves.vertices[:, 2] = 2 * np.sin(waves.vertices[:, :2] / 5).prod(1)
    simple = finish(waves, options, cameras_above(40, (40, 0, 0)) + cameras_above(400))
    near, far = (np.sum(np.abs(simple.triangles_center[:, :2] - (x, 0)).max(1) < 15) for x in (40, -40))
    assert near > 3 * far and len(simple.faces) <= options.faces


def test_a_footprint_is_that_of_the_nearest_photos_that_are_not_blocked():
    ground, roof = sheet(side=80), sheet(side=16).apply_translation((0, 0, 45))
    both = trimesh.util.concatenate([ground, roof])
    found = pixel_footprints(
        np.array(both.vertices), both.faces.astype(np.int32), cameras_above(90) + cameras_above(500)
    )
    x, y, z = both.vertices.T
    distance = np.maximum(np.abs(x), np.abs(y))
    np.testing.assert_allclose(found[z > 0], 0.5, rtol=0.03)
    np.testing.assert_allclose(found[(distance > 23) & (distance < 28)], 1, rtol=0.03)
    assert found[(distance < 8) & (z == 0)].min() > 2.9
