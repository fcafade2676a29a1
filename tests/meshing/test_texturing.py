"""These tests cover rasterizing and coloring a mesh."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
import trimesh
from PIL import Image

from nvs.formats.meshes.gltf import write_glb
from nvs.kernels.formulas.exposure import respond
from nvs.meshing.cleanup.finishing import SurfaceDetail
from nvs.meshing.texturing.baking import ColorBaker
from nvs.meshing.texturing.mesh_renderer import MeshRenderer
from nvs.meshing.texturing.source_images import PhotoSource, undo_response_in_place
from nvs.models.mesh_rasterizer import rasterize
from nvs.project.corrections import Corrections
from nvs.synthetic.scene import Solid, SyntheticScene
from nvs.synthetic.shapes import Sphere
from tests.meshing.scenes import ALL_ROUND, views_from
from tests.meshing.test_uv_atlas import lumpy
from tests.support.exact_model import ExactModel
from tests.support.exact_run import exact_run
from tests.viewer.test_mesh_files import parts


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
    views, usual = baker.source.views, baker.with_vertex_colors()
    gains = {view.name: np.array([0.6, 1, 0.8]) - 0.1 * (index % 3) for index, view in enumerate(views)}
    for view in views:
        pixels = np.asarray(Image.open(view.picture_path)) / 255
        across = np.exp(-0.3 * (np.arange(view.camera.width)[:, None] + 0.5) / view.camera.width)
        light = pixels[..., :3] / (1 - 0.5 * pixels[..., :3]) * gains[view.name] * across
        pixels[..., :3] = light / (1 + 0.5 * light) + 0.04  # Reinhard's curve, and a black level
        Image.fromarray(np.rint(255 * pixels).astype(np.uint8)).save(view.picture_path)
    parts = {"tone": np.array([0, 0.04]), "local_gains": np.tile([0, -0.1, -0.2, -0.3], 4)}
    corrections = Corrections({}, {name: np.log(each) for name, each in gains.items()}, np.zeros(2), shoulder=0.5)
    corrections = replace(corrections, parts={part: dict.fromkeys(gains, values) for part, values in parts.items()})
    found = replace(baker, source=PhotoSource(views, corrections)).with_vertex_colors()
    assert np.abs(found.colors - usual.colors.astype(int)).mean() < 0.5


def wallpaper(x, y):
    """Return the colors [..., 3] of a wall in z = 0, with a period of about eight pixels."""
    return 0.45 + 0.15 * np.sin(23 * x[..., None] + (0, 1, 2)) * np.cos(19 * y[..., None]) + 0.1 * x[..., None]


def photograph_wall(camera):
    rays = camera.directions(camera.pixel_centres())
    x, y, _ = np.moveaxis(camera.position - rays * (camera.position[2] / rays[..., 2:]), -1, 0)
    return wallpaper(x, y)


def wall_errors(folder, spoil):
    """Texture a wall of two faces from nine photos, which `spoil(index, photo)` changes. The first is the nearest.

    Return the difference [H, W, 3] between a rendering of it and the truth.
    """
    ring = [(np.cos(angle), np.sin(angle), 3) for angle in np.linspace(0, 2 * np.pi, 8, endpoint=False)]
    views = views_from(np.array([(0, -0.1, 1.7), *ring]), np.zeros(3))
    views = [replace(view, picture_path=folder / view.name) for view in views]
    for index, view in enumerate(views):
        photo = spoil(index, photograph_wall(view.camera))
        Image.fromarray(np.rint(255 * photo).astype(np.uint8)).save(view.picture_path)
    corners = np.array([(-1.0, -1, 0), (1, -1, 0), (1, 1, 0), (-1, 1, 0)])
    faces, photos = np.array([(0, 1, 2), (0, 2, 3)], np.int32), PhotoSource(views, Corrections.none())
    mesh = ColorBaker(corners, faces, balls(COLOURS), photos).with_texture(None)
    camera = views_from(np.array([(0, -0.05, 2.0)]), np.zeros(3))[0].camera
    return MeshRenderer(mesh).render(camera)[0] - photograph_wall(camera)


def test_the_texture_is_as_sharp_as_the_sharp_photos(tmp_path):
    assert wall_errors(tmp_path, lambda _, photo: photo).std() < 0.008  # The pattern's own is 0.075.
    shaken = wall_errors(tmp_path, lambda index, photo: photo if index % 2 else cv2.GaussianBlur(photo, (0, 0), 3))
    assert shaken.std() < 0.015


def test_a_passer_by_in_the_best_photo_leaves_no_trace(tmp_path):
    def spoil(index, photo):
        if index in (0, 3):
            photo[25:55, 30:45] = np.random.default_rng(index).uniform(0, 0.2, (30, 15, 3)) + np.array([0.75, 0, 0])
        return photo

    assert np.abs(wall_errors(tmp_path, spoil)).max() < 0.04


def test_photos_that_differ_in_brightness_leave_no_seam(tmp_path):
    errors = wall_errors(tmp_path, lambda index, photo: photo + (0.08, -0.04, 0.0)[index % 3])
    assert np.abs(np.diff(cv2.blur(errors, (9, 9))[::8, ::8], axis=1)).max() < 0.015


def test_the_normal_map_restores_the_normals_that_decimation_took(baker, tmp_path):
    """The file is read by trimesh, and decoded as the glTF specification says."""

    def rippled(points):
        normals = points / np.linalg.norm(points, axis=1, keepdims=True) + 0.3 * np.sin(9 * points[:, [1, 2, 0]])
        return normals / np.linalg.norm(normals, axis=1, keepdims=True)

    dense, ball = trimesh.creation.icosphere(6), trimesh.creation.icosphere(2)
    detail = SurfaceDetail(np.array(dense.vertices), rippled(dense.vertices).astype(np.float32), 0.02)
    baker = replace(baker, vertices=np.array(ball.vertices), faces=ball.faces.astype(np.int32))
    turn = trimesh.transformations.euler_matrix(1, 2, 3)
    write_glb(tmp_path / "a.glb", baker.with_texture(512, detail).transformed(turn))
    read = trimesh.load_scene(tmp_path / "a.glb", process=False).geometry.popitem()[1]
    attribute, weights = parts((tmp_path / "a.glb").read_bytes())[1], np.array([0.5, 0.3, 0.2])
    point, normal, tangent, uv = (
        weights @ attribute(name)[read.faces] for name in ("POSITION", "NORMAL", "TANGENT", "TEXCOORD_0")
    )
    image = np.asarray(read.visual.material.normalTexture) / 127.5 - 1
    red, green, blue = image[*(uv * len(image)).astype(int).T[::-1]].T[..., None]
    found = red * tangent[:, :3] + green * np.cross(normal, tangent[:, :3]) * tangent[:, 3:] + blue * normal
    truth = rippled(point @ turn[:3, :3]) @ turn[:3, :3].T
    with_map, without = (np.degrees(np.arccos((trimesh.unitize(each) * truth).sum(1))) for each in (found, normal))
    assert with_map.mean() < 3 and without.mean() > 15


def test_undoing_the_response_gives_back_the_scenes_color():
    generator, curve = torch.Generator().manual_seed(0), (0.4, -0.1, 0.02)
    scene, gains = 0.6 * torch.rand(3, 7, 13, generator=generator), 0.5 + torch.rand(3, 7, 13, generator=generator)
    photo = respond(scene, 0.0, 1.0, gains, curve).numpy()
    undo_response_in_place(photo, gains, curve)
    np.testing.assert_allclose(photo, scene, atol=1e-5)
