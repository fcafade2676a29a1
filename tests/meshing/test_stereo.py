"""A model with wrong depth is meshed with exact photos, and the result is compared with the true scene."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.ndimage import binary_erosion

from nvs import progress
from nvs.geometry.box import OrientedBox
from nvs.geometry.camera import Camera
from nvs.geometry.paths import look_at
from nvs.geometry.planes import Plane
from nvs.geometry.selection import Selection
from nvs.meshing.options import MeshOptions
from nvs.meshing.pipeline import reconstruct
from nvs.meshing.stereo.completion import _is_refuted
from nvs.meshing.stereo.measurement import count_views
from nvs.meshing.stereo.planar import _bound, _Rays
from nvs.models.mesh_rasterizer import rasterize
from nvs.models.tangent_planes import plane_normals, tangent_planes, with_slopes
from nvs.project.views import View
from nvs.synthetic.capture import SyntheticCapture
from nvs.synthetic.hard_scenes import street
from nvs.synthetic.materials import stone
from nvs.synthetic.scene import Solid, SyntheticScene
from nvs.synthetic.shapes import Cuboid, Sphere
from tests.meshing.scenes import as_trimesh
from tests.support.exact_model import ExactModel

NO_POINTS = np.zeros((0, 3))
BALL = Sphere((-0.5, 0, 0.35), (0.35,) * 3)
FOOTPRINT = 3 / 300  # of a pixel on the ground


def on_the_paper(points):
    return np.abs(points[..., :2] - (0.5, 0)).max(-1) < 0.4


def ground(points):
    """Stone, with a plain sheet of paper on it."""
    return np.where(on_the_paper(points.T), 0.8, stone(0x908070, 4, 0.25)(points))


@cache
def yard():
    solids = [Solid(Cuboid((0, 0, -0.1), (4, 4, 0.1)), ground, 0.01), Solid(BALL, stone(0x5070A0, 6, 0.3), 0.01)]
    positions = [(x, y - 1.2, 2.6) for x in (-0.8, -0.25, 0.3, 0.85) for y in (0, 0.5)]
    cameras = [Camera(272, 208, 300, 300, 130, 108, look_at(np.array(each), np.zeros(3))) for each in positions]
    return SyntheticCapture(SyntheticScene(solids), cameras, noise=1 / 255, stops=0.3)


def points_of(capture, camera):
    depth = capture.scene.surface(camera).depth
    return camera.position + camera.directions(camera.pixel_centres()) * depth[..., None]


class Misled(ExactModel):
    """`wrong` gives the depth [H, W] from the camera and the true depth."""

    def __init__(self, scene, wrong, **placement):
        super().__init__(scene, **placement)
        self.wrong = wrong

    def render(self, viewpoint, *, geometry=False):
        exact = super().render(viewpoint, geometry=True)
        depth = torch.from_numpy(self.wrong(viewpoint.camera, exact.geometry.depth.numpy())).float()
        return replace(exact, geometry=replace(exact.geometry, depth=depth, mean_depth=depth))


def mesh(folder, capture, model, edit=lambda index, photo: photo, resolution=160, masks=(), **options):
    views = [View(f"{i}.png", model.placed(each), folder / f"{i}.png") for i, each in enumerate(capture.cameras)]
    for index, mask in enumerate(masks):
        views[index] = replace(views[index], mask_path=folder / f"mask-{index}.png")
        Image.fromarray(mask).save(views[index].mask_path)
    for index, view in enumerate(views):
        Image.fromarray(edit(index, capture.photo(index))).save(view.picture_path, compress_level=0)
    built = reconstruct(model, views, MeshOptions(resolution, **options), points=NO_POINTS)
    return replace(built, vertices=(built.vertices - model.shift) / model.scale)


def hits(built, camera):
    """Return the points [H, W, 3] of the mesh that a camera sees, or NaN."""
    inv_depth = rasterize(built.vertices, built.faces, camera).inv_depth
    rays = camera.directions(camera.pixel_centres())
    return camera.position + rays / np.where(inv_depth > 0, inv_depth, np.nan)[..., None]


@pytest.mark.parametrize(("scale", "shift"), [(1, (0, 0, 0)), (300, (4e5, 5e6, 0))])
def test_ground_that_the_model_has_sunk_comes_out_flat_with_its_plain_part(tmp_path, scale, shift):
    def bowl(camera, depth):
        points = (camera.position + camera.directions(camera.pixel_centres()) * depth[..., None] - shift) / scale
        return depth * (
            1 + 0.1 * (points[..., 2] < 1e-3) * np.exp(-((points[..., 0] - 0.5) ** 2 + points[..., 1] ** 2))
        )

    built, camera = mesh(tmp_path, yard(), Misled(yard().scene, bowl, scale=scale, shift=shift)), yard().cameras[3]
    truth, found = points_of(yard(), camera), hits(built, camera)
    assert np.percentile(np.abs(found[on_the_paper(truth), 2]), 99) < FOOTPRINT  # The model is 25 footprints off there.
    assert np.percentile(yard().scene.distance(built.vertices), 95) < 1.5 * FOOTPRINT
    assert np.mean(np.linalg.norm(found - truth, axis=-1)[truth[..., 2] > 0.35] < 3 * FOOTPRINT) > 0.9  # the ball


def test_refinement_finds_a_surface_that_is_too_near_the_model_for_stereo_to_overrule(tmp_path, monkeypatch):
    swollen = replace(yard().scene.solids[1], shape=Sphere(BALL.center, (0.35 + FOOTPRINT,) * 3))
    model = ExactModel(SyntheticScene([yard().scene.solids[0], swollen]))

    def error():
        vertices = mesh(tmp_path, yard(), model, resolution=256).vertices
        return np.median(np.abs(BALL.signed_distance(vertices[vertices[:, 2] > 0.55].T))) / FOOTPRINT

    refined = error()
    monkeypatch.setattr("nvs.meshing.pipeline.refine", lambda vertices, *_: vertices)
    assert refined < 0.3 and refined < 0.6 * error()


def test_moving_water_is_left_out_and_its_shore_is_kept(tmp_path):
    def ripple(index, photo):
        waves = np.random.default_rng(index).integers(60, 140, (52, 68, 1), np.uint8).repeat(4, 0).repeat(4, 1)
        return np.where(points_of(yard(), yard().cameras[index])[..., :1] > 0.05, waves, photo)

    def sunken(camera, depth):
        return depth * (1 + 0.5 * (points_of(yard(), camera)[..., 0] - 0.05).clip(0))

    built, camera = mesh(tmp_path, yard(), Misled(yard().scene, sunken), ripple), yard().cameras[3]
    truth, covered = points_of(yard(), camera), ~np.isnan(hits(built, camera)[..., 0])
    assert built.vertices[:, 2].min() > -0.5 and covered[truth[..., 0] > 0.4].mean() < 0.02  # The model sinks by 2.
    assert covered[np.abs(truth[..., :2] - (-0.5, 0)).max(-1) < 0.5].mean() > 0.95
    assert np.median(built.confidence[built.vertices[:, 0] > 0.1]) < np.median(built.confidence) > 0.8


def test_a_shallow_ditch_that_the_model_lacks_is_not_flattened(tmp_path):
    depth, paint = 3.5 * FOOTPRINT, stone(0x908070, 12, 0.5)
    banks = [Cuboid((side * 2.1, 0, -0.1), (2, 4, 0.1)) for side in (-1, 1)]
    bed = Cuboid((0, 0, -0.1 - depth), (4, 4, 0.1))
    capture = replace(yard(), scene=SyntheticScene([Solid(each, paint, 0.005) for each in (*banks, bed)]))
    level = ExactModel(SyntheticScene([Solid(Cuboid((0, 0, -0.1), (4, 4, 0.1)), paint, 0.01)]))
    found = hits(mesh(tmp_path, capture, level), capture.cameras[3])
    across, heights = np.abs(found[..., 0]), found[..., 2]
    assert np.median(heights[across < 0.05]) == pytest.approx(-depth, abs=FOOTPRINT)
    assert np.percentile(np.abs(heights[np.abs(across - 0.5) < 0.2]), 90) < FOOTPRINT / 2


def test_the_ground_is_not_carried_on_under_a_wood_that_cannot_be_measured(tmp_path):
    """Its crowns look different in each photo, and the model has put them anywhere."""
    crowns = Solid(Cuboid((-0.45, 0, 0.05), (0.4, 0.45, 0.05)), ground, 0.01)
    capture = replace(yard(), scene=SyntheticScene([yard().scene.solids[0], crowns]))

    def foliage(index, photo):
        leaves = np.random.default_rng(index).integers(20, 160, (104, 136, 1), np.uint8).repeat(2, 0).repeat(2, 1)
        return np.where(points_of(capture, capture.cameras[index])[..., 2:] > 1e-3, leaves, photo)

    def scattered(camera, depth):
        noise = np.random.default_rng(0).uniform(-0.15, 0.15, depth.shape)
        return depth * (1 + noise * (points_of(capture, camera)[..., 2] > 1e-3))

    built = mesh(tmp_path, capture, Misled(capture.scene, scattered), foliage)
    above = Camera(100, 100, 500, 500, 50, 50, look_at(np.array([0, -0.01, 10]), np.zeros(3)))
    truth, covered = points_of(capture, above), ~np.isnan(hits(built, above)[..., 0])
    assert covered[np.abs(truth[..., :2] - (-0.45, 0)).max(-1) < 0.3].mean() < 0.05
    assert covered[on_the_paper(truth)].mean() > 0.95


@pytest.mark.parametrize(
    ("degrees", "nearer", "refuted"), [(10, 0.7, True), (10, 1.4, True), (75, 0.7, False), (75, 1.4, True)]
)
def test_a_poor_match_does_not_refute_a_grazing_road_that_the_model_has_sunk(degrees, nearer, refuted):
    camera = Camera(32, 32, 300, 300, 16, 16, np.eye(4))
    plane = np.tile(1 + np.tan(np.radians(degrees)) * (np.arange(32)[:, None] - 15.5) / 300, 32)
    view = SimpleNamespace(
        camera=camera, grey=np.random.default_rng(0).integers(0, 255, (64, 64)), prior=nearer * plane
    )
    matcher = SimpleNamespace(
        views=[view], planes_of=lambda *_: None, map_scores=lambda _, chosen, *rest: np.zeros((1, chosen.sum()))
    )
    assert (_is_refuted(matcher, 0, plane, np.zeros((32, 32), bool)) == refuted).all()


def test_a_road_is_found_under_forward_motion_and_a_wall_of_sky_is_not(tmp_path):
    capture = street(24, (256, 192))
    capture = replace(capture, cameras=capture.cameras[:10])

    def ruined(camera, depth):
        return np.where(depth == 0, 25, depth * np.where(points_of(capture, camera)[..., 2] < 0.01, 1.6, 1))

    built, camera = mesh(tmp_path, capture, Misled(capture.scene, ruined), resolution=256), capture.cameras[5]
    depth, found = capture.scene.surface(camera).depth, hits(built, camera)
    road = (np.abs(points_of(capture, camera)[..., 0]) < 2.5) & (depth > 0) & (depth < 10)
    assert np.mean(np.abs(found[road, 2]) < 0.08) > 0.9
    open_sky = binary_erosion(depth == 0, iterations=16)  # A patch lends a roof's depth to the sky beside it.
    assert np.isfinite(found[open_sky, 0]).mean() < 0.05


def test_photos_that_give_stereo_nothing_leave_the_model_as_it_is_with_a_note(tmp_path, monkeypatch):
    notes = []
    monkeypatch.setattr(progress, "note", notes.append)
    built = mesh(tmp_path, yard(), ExactModel(yard().scene), lambda _, photo: photo * 0, resolution=64)
    assert as_trimesh(built).area > 4 and any("too plain" in note for note in notes)


def test_a_small_crop_of_a_plain_surface_is_bridged_from_the_edges_outside_it(tmp_path):
    crop = OrientedBox(np.array([0.5, 0, 0]), np.full(3, 0.3))
    built = mesh(tmp_path, yard(), ExactModel(yard().scene), resolution=32, crop=Selection(crop))
    assert as_trimesh(built).area > 0.7 * 0.3**2 and np.abs(built.vertices[:, 2]).max() < FOOTPRINT


def test_masked_pixels_do_not_count_against_what_other_views_show(tmp_path):
    capture = replace(yard(), cameras=[*yard().cameras, *yard().cameras, *yard().cameras][:20])
    masks = [points_of(capture, camera)[..., 0] < 0 for camera in capture.cameras[:17]]
    built = mesh(tmp_path, capture, ExactModel(capture.scene), resolution=64, masks=masks)
    assert np.mean(built.vertices[:, 0] > 0.3) > 0.15


def test_one_photo_with_alpha_does_not_stop_the_others_from_having_planes(tmp_path):
    def with_alpha(index, photo):
        return photo if index else np.dstack([photo, np.uint8(255) * (np.indices(photo.shape[:2])[0] > 3)])

    def dented(camera, depth):
        return depth * (1 + 0.03 * on_the_paper(points_of(yard(), camera)))

    built, camera = mesh(tmp_path, yard(), Misled(yard().scene, dented), with_alpha, 64), yard().cameras[3]
    assert np.median(np.abs(hits(built, camera)[on_the_paper(points_of(yard(), camera)), 2])) < FOOTPRINT


def test_tangent_planes_and_normals_agree_with_the_exact_surface():
    camera = yard().cameras[0]
    surface = yard().scene.surface(camera)
    inv_depth, normals = torch.from_numpy(1 / surface.depth), torch.from_numpy(surface.normal).permute(2, 0, 1)
    pixels = torch.from_numpy(camera.pixel_centres()).float().permute(2, 0, 1)
    torch.testing.assert_close(
        plane_normals(camera, tangent_planes(camera, pixels, inv_depth, normals))[2].median(), torch.tensor(1.0)
    )
    assert ((plane_normals(camera, with_slopes(inv_depth)) * normals).sum(0) > 0.995).float().mean() > 0.98


def test_views_agree_with_true_depth_and_see_through_what_is_too_near():
    first, second = yard().cameras[1:3]
    own, other = (torch.from_numpy(1 / yard().scene.surface(camera).depth) for camera in (first, second))
    inner = (torch.from_numpy(np.abs(points_of(yard(), first) - (0.6, 0, 0)).max(-1)) < 0.35).nonzero(as_tuple=True)
    for factor, expected in ((1, [1, 0]), (1.05, [0, 1]), (0.95, [0, 0]), (0, [0, 0])):
        counts = count_views(first, own * factor, [(second, with_slopes(other))])
        assert counts[:, *inner].float().mean(1).tolist() == expected


@pytest.mark.parametrize(("dip", "covered"), [(0, True), (0.5, False)])
def test_a_plane_spans_a_sparsely_measured_stretch_only_if_that_is_level_with_it(dip, covered):
    rng, count = np.random.default_rng(0), 200_000
    points = rng.uniform((-3, 0, 0), (3, 30, 0), (count, 3))
    between = np.abs(points[:, 1] - 15) < 8
    points[between, 2] -= dip
    up, ones = np.tile([0.0, 0, 1], (count, 1)), np.ones(count)
    rays = _Rays(points + 2 * up, -up, 300 * ones, ones / 2, ~between | (rng.random(count) < 0.1), up, up)
    plane = Plane(np.array([0.0, 15, 0]), np.eye(3), np.flatnonzero(~between))
    region = _bound(plane, 1, points, rays)
    assert (region.covered[region.at(np.array([[0, 2, 0], [0, 15, 0]]))] > 0).tolist() == [True, covered]
