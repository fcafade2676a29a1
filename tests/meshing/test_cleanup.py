"""Topology repair and decimation are checked with trimesh."""

import numpy as np
import pytest
import trimesh
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from nvs.meshing.cleanup.floaters import in_floaters, with_small_gaps
from nvs.meshing.cleanup.quadric_decimation import decimate
from nvs.meshing.cleanup.topology import BOUNDARY, NON_MANIFOLD, find_twins, graph_components, make_manifold


def assert_sound(vertices, faces):
    mesh = trimesh.Trimesh(vertices, faces, process=False)
    assert len(np.unique(mesh.edges, axis=0)) == len(mesh.edges)  # so at most two faces share an edge, and they agree
    assert mesh.area_faces.min() > 1e-4 and mesh.referenced_vertices.all()
    rim = mesh.edges[trimesh.grouping.group_rows(mesh.edges_sorted, require_count=1)]
    assert np.bincount(rim.ravel(), minlength=1).max() <= 2  # no two fans meet in a vertex
    return mesh


@pytest.mark.parametrize("seed", range(8))
def test_a_damaged_ball_is_mended_and_stays_so_when_decimated(seed):
    random, ball = np.random.default_rng(seed), trimesh.creation.icosphere(3, 20)
    faces = ball.faces[random.random(len(ball.faces)) > 0.05 * (1 + seed)].astype(np.int32)
    fins = np.column_stack([faces[:5, :2], random.integers(len(ball.vertices), size=5)])
    faces = np.concatenate([faces, fins, faces[5:8, ::-1]], dtype=np.int32)
    mended = make_manifold(ball.vertices, faces, max_hole_edges=6)
    before, after = assert_sound(*mended), assert_sound(*decimate(*mended, 500))
    assert after.euler_number == before.euler_number and len(after.faces) < 0.8 * len(before.faces)
    assert assert_sound(*make_manifold(ball.vertices, faces, np.inf)).is_watertight


def test_decimation_keeps_corners_and_tunnels():
    box = trimesh.creation.box((40, 30, 20)).subdivide(iterations=4)
    simple = assert_sound(*decimate(box.vertices, box.faces, 100))
    assert 98 <= len(simple.faces) <= 100 and simple.volume == pytest.approx(24_000, rel=0.005)
    ring = trimesh.creation.torus(20, 6, 64, 32)
    simple = assert_sound(*decimate(ring.vertices, ring.faces, 400))
    assert simple.is_volume and simple.euler_number == 0 and simple.volume == pytest.approx(ring.volume, rel=0.04)


def test_decimation_keeps_an_open_surfaces_outline():
    box = trimesh.creation.box((40, 30, 20)).subdivide(iterations=4)
    sheet = box.submesh([box.face_normals[:, 2] > 0.5], append=True)
    simple = assert_sound(*decimate(sheet.vertices, sheet.faces, 40))
    assert simple.area == pytest.approx(1200, rel=0.01) and (simple.face_normals[:, 2] > 0.999).all()


def test_a_doubtful_patch_stays_only_if_it_is_small_and_surrounded():
    sheet = trimesh.creation.box((64, 64, 2)).subdivide(iterations=7)
    sheet = sheet.submesh([sheet.face_normals[:, 2] > 0.5], append=True)
    x, y, _ = sheet.vertices.T
    small, large, rim = np.hypot(x, y) < 0.9, np.hypot(x - 15, y) < 6, (y == 32) & (np.abs(x) < 7.1)
    assert np.array_equal(with_small_gaps(sheet.faces, ~(small | large)), ~large)
    assert not with_small_gaps(sheet.faces, ~rim)[rim].any()


@pytest.mark.parametrize(("views", "stays"), [(2, False), (4, True)])
def test_a_large_loose_sheet_needs_more_than_a_pair_of_views(views, stays):
    ball = trimesh.creation.icosphere(5)
    cap = ball.submesh([ball.triangles_center[:, 2] > 0.8], append=True).apply_translation((0, 0, 5))
    both = trimesh.util.concatenate([ball, cap])
    floating = in_floaters(both.vertices, both.faces, lambda points: np.where(points[:, 2] > 2, views, 30.0))
    assert np.array_equal(floating, (both.vertices[:, 2] > 2) & (not stays))


@pytest.mark.parametrize("seed", range(5))
def test_twins_and_components_of_random_faces_agree_with_brute_force(seed):
    rng = np.random.default_rng(seed)
    faces = np.array([rng.choice(14, 3, replace=False) for _ in range(40)], np.int32)
    edges = [(face[corner], face[(corner + 1) % 3]) for face in faces for corner in range(3)]
    for edge, twin in zip(edges, find_twins(faces), strict=True):
        counts = edges.count(edge), edges.count(edge[::-1])
        assert twin == (edges.index(edge[::-1]) if counts == (1, 1) else BOUNDARY if counts == (1, 0) else NON_MANIFOLD)
    starts, ends = rng.integers(200, size=(2, 130))
    count, labels = connected_components(coo_array((np.ones(130), (starts, ends)), shape=(200, 200)), directed=False)
    found = graph_components(200, starts, ends)
    assert found[0] == count and found[1].tolist() == labels.tolist()
