"""`lumigraph`, against brute force and exact scenes, and where its mesh comes from."""

import shutil
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import trimesh
from PIL import Image
from safetensors.torch import load_file, save_file

import nvs
from nvs.geometry.box import OrientedBox
from nvs.geometry.epipolar import angles_between
from nvs.geometry.se3 import apply_twists
from nvs.geometry.selection import Selection
from nvs.meshing.fusion.tsdf import VolumeTooLarge
from nvs.models.base import Viewpoint
from nvs.models.image_based.blending import FEATHER, OCCLUSION_FACTOR, Blending
from nvs.models.image_based.depth_image_warping import WarpModel
from nvs.models.image_based.depth_maps import CoarseDepth
from nvs.models.image_based.lumigraph import LumigraphModel
from nvs.models.image_based.photos import SourcePhotos
from nvs.models.image_based.rig import CameraRig
from nvs.models.load import load_run
from nvs.project.directory import open_project
from nvs.project.scale import Scale, write_scale
from tests.support.scenes import facing_cameras, write_cards

CAMERA, *CAMERAS = facing_cameras(8, 64)
CARD, WALL = (trimesh.creation.box(bounds=[(-x, y, -x), (x, y + 0.001, x)]) for x, y in ((0.3, 1.5), (9, 4)))
MESH = CARD + WALL
TINY = CameraRig([CAMERA.scaled(1 / 8)], 4.0, (0, 0, 0), False)


def coarse_depth(inv_depth):
    white = torch.full((4, 6, 8), 255, dtype=torch.uint8)
    return CoarseDepth(WarpModel(TINY, [white], [torch.full((6, 8), inv_depth)]))


def lumigraph(images, blending=None):
    """`images` are uint8 [photos, 3, H, W], or broadcast to that."""
    opaque = np.insert(np.broadcast_to(images, (len(CAMERAS), 3, 48, 64)), 3, 255, axis=1).astype(np.uint8)
    masks = [torch.ones(1, 1, dtype=torch.bool)] * len(CAMERAS)
    photos = SourcePhotos(CameraRig(CAMERAS, 4.0, (0, 0, 0), False), list(torch.from_numpy(opaque)), masks)
    return LumigraphModel(
        photos, np.array(MESH.vertices), np.array(MESH.faces, np.int32), coarse_depth(0.1), blending or Blending()
    )


def first_hits(origin, directions):
    points, rays, _ = MESH.ray.intersects_location(np.tile(origin, (len(directions), 1)), directions, False)
    return points[np.argsort(rays)]


def test_the_weights_are_the_papers_with_visibility_by_ray_casting():
    colors, blending = np.random.default_rng(0).integers(256, size=(len(CAMERAS), 3)), Blending(3, 0.5)
    model = lumigraph(colors[..., None, None], blending)
    points = first_hits(CAMERA.position, CAMERA.directions(CAMERA.pixel_centres()).reshape(-1, 3))
    to_view, fades = CAMERA.position - points, dict(blending.candidates(model.photos, CAMERA))

    penalties, hidden = [], []
    for index, camera in enumerate(CAMERAS):
        to_photo, places = camera.position - points, camera.project(points)[0] / (64, 48)
        further = np.linalg.norm(to_photo, axis=1) / np.linalg.norm(to_view, axis=1) - 1
        inside = (np.minimum(places, 1 - places) / FEATHER).clip(1e-12, 1).prod(1) * fades.get(index, 1e-12)
        penalties.append((angles_between(to_view, to_photo) + 0.5 * further.clip(0)) / inside)
        hidden.append(np.linalg.norm(first_hits(camera.position, -to_photo) - points, axis=1) > 0.1)

    def wrong_pixels(drawn, penalties):
        weights = (1 - penalties / np.sort(penalties, 0)[3]).clip(0) / penalties
        expected = (weights.T @ colors / 255 / weights.sum(0)[:, None]).T
        return (np.abs(drawn.flatten(1).numpy() - expected).max(0) > 0.01)[penalties.min(0) < 1e6].mean()

    inv_depth = torch.from_numpy(1 / CAMERA.project(points)[1]).float().view(48, 64)
    cast, with_visibility = torch.tensor(np.array(hidden)), penalties * np.where(hidden, OCCLUSION_FACTOR, 1)
    exact = blending.render(model.photos, CAMERA, inv_depth, lambda index, *_: cast[index].view(48, 64))[0]
    assert wrong_pixels(exact[:3], with_visibility) < 0.003
    # A shadow map errs by about a pixel along each edge, which is much in so small a picture.
    drawn = model.render(Viewpoint(CAMERA), geometry=True)
    assert wrong_pixels(drawn.color, with_visibility) < 0.5 * wrong_pixels(drawn.color, np.array(penalties))
    np.testing.assert_allclose(drawn.geometry.depth, ~drawn.holes / inv_depth, rtol=1e-4)


def test_each_photo_comes_back_at_its_own_pose_whatever_it_shows():
    images = np.random.default_rng(0).integers(256, size=(len(CAMERAS), 3, 48, 64))
    model = lumigraph(images)
    for camera, image in zip(CAMERAS, images, strict=True):
        np.testing.assert_array_equal(np.rint(255 * model.render(Viewpoint(camera)).color.numpy()), image)


def test_the_blend_never_jumps_as_photos_come_and_go():
    model, small = (
        lumigraph(np.linspace(0, 255, len(CAMERAS))[:, None, None, None], Blending(2)),
        CAMERA.cut((4, 4, 6, 6)),
    )
    path = [small.at(apply_twists(small.pose, np.eye(6)[3] * shift)) for shift in np.linspace(-0.1, 0.3, 150)]
    greys = np.array([float(model.render(Viewpoint(each)).color[0, 0, 0]) for each in path])
    assert np.ptp(greys) > 0.15 and np.abs(np.diff(greys)).max() < 0.03


def test_where_the_mesh_has_a_gap_the_farther_of_its_surroundings_and_the_coarse_depth_counts():
    model = lumigraph(np.array(200))
    model.faces = model.faces[: len(CARD.faces)]
    on_mesh, inv_depth = model._inv_depth(CAMERA)
    assert 0.05 < (on_mesh > 0).float().mean() < 0.5
    np.testing.assert_allclose(inv_depth, torch.where(on_mesh > 0, on_mesh, 0.1), rtol=1e-4)


def test_without_any_mesh_the_coarse_depth_counts_even_where_it_is_near():
    model = lumigraph(np.array(200))
    model.faces, model.coarse = model.faces[:0], coarse_depth(0.8)
    np.testing.assert_allclose(model._inv_depth(CAMERA)[1], 0.8, rtol=1e-4)


def test_a_selection_drops_faces_and_shows_what_they_hid():
    model, near = lumigraph(np.array(200)), OrientedBox.between(np.array([-1, 0, -1.0]), np.array([1, 2, 1.0]))
    whole, card, wall = (
        model.restricted_to(each).render(Viewpoint(CAMERA), geometry=True)
        for each in (Selection(), Selection(near), Selection(erased=(near,)))
    )
    assert torch.equal(card.alpha > 0, (whole.geometry.depth < 2.5) & ~whole.holes) and 0.05 < card.alpha.mean() < 0.5
    assert (wall.geometry.depth[card.alpha > 0] > 3).all()


@pytest.fixture(scope="module")
def cards_project(tmp_path_factory):
    """It has the runs `all` and `most` of warp. The second holds out two photos."""
    folder = tmp_path_factory.mktemp("cards")
    write_cards(folder / "cards", 9, 48)
    project = nvs.process(folder / "cards", project=folder / "project").project
    for name, holdout in (("all", None), ("most", 8)):
        nvs.train(method="warp", name=name, holdout=holdout, project=project, device="cpu")
    return project


@pytest.fixture
def common(cards_project, tmp_path):
    return {"project": shutil.copytree(cards_project, tmp_path / "project"), "device": "cpu"}


def mesh_of_a_lumigraph(common, **options):
    model = load_run(common["project"], nvs.train(method="lumigraph", **options, **common).run, "cpu")[1]
    return model.vertices[model.faces]


def export(common, run, name, **options):
    output = common["project"] / "exports" / name
    return nvs.export_mesh(run=run, output=output, resolution=32, texture=False, **options, **common).output


def test_an_export_is_brought_back_to_the_projects_frame_and_units(common):
    in_project = trimesh.load_mesh(export(common, "most", "../plain.ply"), process=False).triangles
    for name in ("unscaled.glb", "metres.obj", "metres.ply"):
        file = export(common, "most", name)
        np.testing.assert_allclose(mesh_of_a_lumigraph(common, holdout=8), in_project, atol=1e-4, err_msg=name)
        file.unlink()
        write_scale(open_project(common["project"]), Scale(2.5))


def test_no_held_out_photo_reaches_the_mesh_and_part_of_a_scene_is_not_used(common):
    by_stereo = mesh_of_a_lumigraph(common, holdout=8)
    from_all = trimesh.load_mesh(export(common, "all", "most.ply"), process=False).triangles
    export(common, "most", "cropped.ply", bounds=(-9, -9, 0, 9, 9, 9))
    export(common, "most", "source.ply", frame="source")
    export(common, nvs.train(method="warp", sources=1, **common).run, "one-photo.ply", stereo=False)
    np.testing.assert_allclose(mesh_of_a_lumigraph(common), from_all, atol=1e-4)
    assert len(mesh_of_a_lumigraph(common, settings={"use_export": False})) != len(from_all)
    for name in ("000.png", "008.png"):
        Image.new("RGB", (48, 36), "red").save(common["project"] / "images" / name)
    np.testing.assert_array_equal(mesh_of_a_lumigraph(common, holdout=8), by_stereo)


def test_a_lack_of_memory_is_not_taken_for_a_lack_of_surface(common, monkeypatch):
    monkeypatch.setattr("nvs.meshing.pipeline.reconstruct", Mock(side_effect=VolumeTooLarge(0)))
    with pytest.raises(nvs.NvsError, match="free memory"):
        nvs.train(method="lumigraph", **common)


def test_a_damaged_export_or_model_is_named(common):
    file = export(common, "all", "all.glb")
    model = nvs.train(method="lumigraph", **common).model
    tensors = {name: values.clone() for name, values in load_file(model).items()}
    save_file(tensors | {"faces": tensors["faces"] + 1}, model)
    with pytest.raises(nvs.NvsError, match="damaged"):
        nvs.eval(**common)
    file.write_bytes(file.read_bytes()[:3000])
    with pytest.raises(nvs.NvsError, match=r"all\.glb is damaged"):
        nvs.train(method="lumigraph", **common)
