"""These tests cover rasterizing, unwrapping and coloring a mesh."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
import trimesh
from PIL import Image

from nvs.errors import NvsError
from nvs.meshing.texturing.baking import ColorBaker
from nvs.meshing.texturing.rasterizer import rasterize
from nvs.meshing.texturing.source_images import PhotoSource
from nvs.meshing.texturing.uv_atlas import texel_points, unwrap
from nvs.project.corrections import Corrections
from nvs.synthetic.scene import Solid, SyntheticScene
from nvs.synthetic.shapes import Sphere
from tests.meshing.scenes import ALL_ROUND
from tests.support.exact_model import ExactModel
from tests.support.exact_run import exact_run


def lumpy(seed):
    ball = trimesh.creation.icosphere(3)
    vertices = ball.vertices * np.random.default_rng(seed).uniform(0.9, 1.1, (len(ball.vertices), 1))
    return trimesh.Trimesh(vertices, ball.faces, process=False), ball.faces.astype(np.int32)


@pytest.mark.parametrize("distance", [1, 0.24])
def test_drawing_agrees_with_ray_casting_from_outside_and_inside(distance):
    (mesh, faces), camera = lumpy(0), ALL_ROUND[5].camera
    camera = replace(camera, fx=40, fy=30, pose=camera.pose * (1, 1, 1, distance) + np.diag([0, 0, 0, 1 - distance]))
    rays = camera.directions(camera.pixel_centres()).reshape(-1, 3)
    points, hit, owners = mesh.ray.intersects_location(np.tile(camera.position, (len(rays), 1)), rays, False)
    fragments = rasterize(mesh.vertices, faces, camera)
    assert (
        np.mean(fragments.face_ids.ravel()[hit] == owners) > 0.995
        and abs((fragments.face_ids >= 0).sum() - len(hit)) < 3
    )
    assert np.percentile(np.abs(fragments.interpolate(mesh.vertices, faces).reshape(-1, 3)[hit] - points), 99) < 1e-4
    assert np.percentile(np.abs(fragments.inv_depth.ravel()[hit] * camera.project(points)[1] - 1), 99) < 1e-4


@pytest.mark.parametrize("seed", range(3))
def test_filtering_anywhere_on_a_face_reads_only_texels_of_that_place(seed):
    mesh, faces = lumpy(seed)
    atlas = unwrap(mesh.vertices, faces, 0.02, None)
    texels, _, points = texel_points(atlas, mesh.vertices, faces)
    image = np.full((atlas.size**2, 3), 1e6, np.float32)
    image[texels] = points
    weights = np.random.default_rng(seed).dirichlet([0.3] * 3, (len(faces), 20))  # many near the edges
    x, y = (weights @ atlas.uvs[atlas.faces] - 0.5).astype(np.float32).transpose(2, 0, 1)
    read = cv2.remap(image.reshape(atlas.size, -1, 3), x, y, cv2.INTER_LINEAR)
    errors = np.linalg.norm(read - weights @ mesh.triangles, axis=-1) / atlas.texel_size
    assert np.median(errors) < 0.2 and errors.max() < 30
    assert np.percentile(errors, 99.9) < 2**0.5 / 0.2  # the reach of the filter, on the steepest faces of a chart
    assert 0.012 <= atlas.texel_size < 0.025


def test_a_texture_too_small_for_the_charts_is_refused():
    shards = np.random.default_rng(0).normal(size=(30_000, 3))
    with pytest.raises(NvsError, match="Raise --texture-size"):
        unwrap(shards, np.arange(len(shards), dtype=np.int32).reshape(-1, 3), 0.01, 256)


BALLS = {(0, 0, -0.2): 0.7, (0, 0, 0.85): 0.3}  # the small one hides part of the large one from above
COLOURS = (lambda points: 0.5 + 0.4 * np.sin(5 * points), lambda points: 0 * points + [[1], [0], [1]])


def balls(colors):
    pairs = zip(BALLS.items(), colors, strict=True)
    return ExactModel(
        SyntheticScene([Solid(Sphere(centre, (size,) * 3), color, 0.01) for (centre, size), color in pairs])
    )


@pytest.fixture
def baker(tmp_path):
    """With photos from above alone, and a model that is green all over."""
    views = [replace(view, picture_path=tmp_path / view.name) for view in ALL_ROUND if view.camera.position[2] > 1.5]
    exact_run(balls(COLOURS), tmp_path, views)
    mesh = trimesh.util.concatenate([trimesh.creation.icosphere(3, r).apply_translation(at) for at, r in BALLS.items()])
    vertices, faces = np.array(mesh.vertices), mesh.faces.astype(np.int32)
    return ColorBaker(
        vertices,
        faces,
        3.0,
        balls([lambda points: 0 * points + [[0], [1], [0]]] * 2),
        PhotoSource(views, Corrections.none()),
    )


def colours_at_vertices(baker, textured):
    if not textured:
        return baker.with_vertex_colors().colors / 255
    mesh = baker.with_texture(None)
    x, y = (mesh.colors.uvs[mesh.colors.faces] * len(mesh.colors.image)).astype(int).transpose(2, 0, 1)
    colors = np.empty_like(mesh.vertices)
    colors[mesh.faces] = mesh.colors.image[y, x] / 255
    return colors


@pytest.mark.parametrize("textured", [False, True])
def test_colour_comes_from_the_photos_that_show_a_place_and_else_from_the_model(baker, textured):
    vertices, colors = baker.vertices, colours_at_vertices(baker, textured)
    seen = (vertices[:, 2] > -0.2) & (vertices[:, 2] < 0.45)
    errors = np.abs(colors - balls(COLOURS).scene.cube_maps[0].at(vertices.T).T)[seen]
    assert errors.mean() < 0.02 and errors.max() < 0.15
    red, green, blue = colors[vertices[:, 2] < -0.88].T
    assert green.min() > 0.2 and max(red.max(), blue.max()) < 0.05


def test_masked_pixels_give_no_colour(baker, tmp_path):
    Image.new("L", (80, 80)).save(tmp_path / "black.png")
    views = [replace(view, mask_path=tmp_path / "black.png") for view in baker.source.views]
    red, green, _ = replace(baker, source=PhotoSource(views, Corrections.none())).with_vertex_colors().colors.T
    assert red.max() < 10 and green.min() > 50


def test_each_photos_exposure_is_taken_out(baker):
    views = baker.source.views
    brighter = Corrections({}, {view.name: np.log([2, 1, 1.25]) for view in views}, np.zeros(2))
    usual, found = (
        replace(baker, source=photos).with_vertex_colors() for photos in (baker.source, PhotoSource(views, brighter))
    )
    seen = usual.vertices[:, 2] > 0
    np.testing.assert_allclose(found.colors[seen], usual.colors[seen] / (2, 1, 1.25), atol=1.5)
