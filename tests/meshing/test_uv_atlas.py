"""These tests cover cutting a mesh into charts, packing them, and filling the gutters between them."""

import cv2
import numpy as np
import pytest
import trimesh

from nvs.errors import NvsError
from nvs.meshing.texturing.uv_atlas import list_texels, paint, unwrap


def lumpy(seed, roughness=0.1):
    ball = trimesh.creation.icosphere(3)
    vertices = ball.vertices * np.random.default_rng(seed).uniform(
        1 - roughness, 1 + roughness, (len(ball.vertices), 1)
    )
    return trimesh.Trimesh(vertices, ball.faces, process=False), ball.faces.astype(np.int32)


def read_on_faces(image, atlas, weights):
    """Filter an image of the atlas bilinearly at the barycentric `weights` [F, N, 3]."""
    x, y = (weights @ atlas.uvs[atlas.faces] * len(image) / atlas.size - 0.5).astype(np.float32).transpose(2, 0, 1)
    return cv2.remap(image, x, y, cv2.INTER_LINEAR, borderValue=(1e6,) * 3)


def near_the_edges(faces):
    return np.random.default_rng(0).dirichlet([0.3] * 3, (len(faces), 20))


@pytest.mark.parametrize("seed", range(3))
def test_filtering_anywhere_on_a_face_reads_only_texels_of_that_place(seed):
    mesh, faces = lumpy(seed)
    atlas, weights = unwrap(mesh.vertices, faces, np.full(len(mesh.vertices), 0.01), None), near_the_edges(faces)
    texels, image = list_texels(atlas), np.full((atlas.size, atlas.size, 3), 1e6, np.float32)
    image.reshape(-1, 3)[texels.indices] = texels.interpolate(mesh.vertices, faces)
    errors = np.linalg.norm(read_on_faces(image, atlas, weights) - weights @ mesh.triangles, axis=-1) / 0.01
    assert np.median(errors) < 0.2 and np.percentile(errors, 99.9) < 3 and errors.max() < 10
    assert 0.9 < atlas.density <= 1.6


@pytest.mark.parametrize(("size", "level"), [(512, 2), (700, 2), (2048, 2)])
def test_mipmaps_do_not_mix_the_charts(size, level):
    mesh, faces = lumpy(0, roughness=0.3)
    atlas = unwrap(mesh.vertices, faces, np.ones(len(mesh.vertices)), size)
    texels, colors = list_texels(atlas), np.random.default_rng(0).integers(256, size=(len(faces), 3), dtype=np.uint8)
    image = paint(atlas, texels, colors[atlas.face_charts[texels.face_ids]])
    mipmap = cv2.resize(image, (size >> level,) * 2, interpolation=cv2.INTER_AREA).astype(np.float32)
    assert atlas.face_charts.max() > 20
    assert np.abs(read_on_faces(mipmap, atlas, near_the_edges(faces)) - colors[atlas.face_charts][:, None]).max() < 4


def uv_areas(atlas):
    return trimesh.triangles.area(np.pad(atlas.uvs, ((0, 0), (0, 1)))[atlas.faces])


def test_a_rough_ball_takes_few_charts_which_fill_the_atlas():
    mesh, faces = lumpy(0, roughness=0.06)
    atlas = unwrap(mesh.vertices, faces, np.ones(len(mesh.vertices)), 1024)
    assert np.sort(np.bincount(atlas.face_charts, mesh.area_faces))[-20:].sum() > 0.9 * mesh.area
    assert uv_areas(atlas).sum() > 0.5 * 1024**2


def test_texels_follow_the_footprint():
    mesh, faces = lumpy(0, roughness=0)
    footprints = 0.02 * 3 ** mesh.vertices[:, 2]
    atlas = unwrap(mesh.vertices, faces, footprints, None)
    densities = np.sqrt(uv_areas(atlas) / mesh.area_faces) * footprints[faces].mean(1)
    for part in (mesh.triangles_center[:, 2] > 0.6, mesh.triangles_center[:, 2] < -0.6):
        assert np.median(densities[part]) == pytest.approx(atlas.density, rel=0.3)


def test_many_charts_get_narrower_gutters_and_too_many_are_refused():
    def shards(count):
        points = np.random.default_rng(0).normal(size=(3 * count, 3))
        return points, np.arange(len(points), dtype=np.int32).reshape(-1, 3), np.ones(len(points))

    assert unwrap(*shards(3000), 256).uvs.max() < 256
    with pytest.raises(NvsError, match="Raise --texture-size"):
        unwrap(*shards(20_000), 256)
