"""`light-field`, against brute force and exact scenes."""

from itertools import product

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.ndimage import map_coordinates

import nvs
from nvs.geometry.se3 import apply_twists
from nvs.models.base import Focusing, Viewpoint
from nvs.models.image_based.depth_maps import CoarseDepth
from nvs.models.image_based.light_field import LightField
from nvs.models.image_based.light_slab import LightSlab
from nvs.models.image_based.photos import SourcePhotos
from nvs.models.image_based.rig import CameraRig
from tests.cli.running import invoke
from tests.support.balls import write_balls
from tests.support.camera_grid import SPACING, grid_camera, psnr_at_the_focal_plane, sharpest_depths
from tests.support.exact_warp import exact_warp
from tests.support.scenes import cards

COLUMNS, ROWS = 5, 4
NODES = [grid_camera(24, column, 1.5 * row) for row in range(ROWS) for column in range(COLUMNS)]
RAYS = np.random.default_rng(0).integers(256, size=(ROWS, COLUMNS, 3, 18, 24), dtype=np.uint8)


def random_slab():
    images = [torch.cat([each, torch.full_like(each[:1], 255)]) for each in torch.from_numpy(RAYS).flatten(0, 1)]
    masks = [torch.ones(1, 1, dtype=torch.bool)] * len(NODES)
    nodes = SourcePhotos(CameraRig(NODES, 4.0, (0, 0, 0), False), images, masks)
    return LightSlab(nodes, COLUMNS, Focusing(2.0, 0.0, 1.0, 5.0), CoarseDepth(exact_warp(cards(0.1), NODES[:1])))


def by_brute_force(camera, focus, shift=(0, 0)):
    """[3, H, W]: SciPy interpolates a table of rays by (u, v) on the camera plane and (s, t) on the focal plane."""
    rays = camera.directions(camera.pixel_centres())
    at_cameras, at_focus = (camera.position + rays * (y - camera.position[1]) / rays[..., 1:2] for y in (0, focus))
    table = []  # Each pixel has its own (s, t), so its table has only the axes v and u left.
    for node, image in zip(NODES, RAYS.reshape(-1, 3, 18, 24), strict=True):
        x, y = np.moveaxis(node.project(at_focus)[0] - 0.5, -1, 0)
        table.append([map_coordinates(channel / 255, [y, x], order=1) for channel in image])
    table = np.reshape(table, (ROWS, COLUMNS, 3, camera.height, camera.width))
    v, u = (at_cameras[..., 2] + shift[1]) / (1.5 * SPACING), (at_cameras[..., 0] + shift[0]) / SPACING
    return map_coordinates(table, np.broadcast_arrays(v, u, *np.indices(table.shape[2:])), order=1)


@pytest.mark.parametrize("focus", [1.5, 40.0])
def test_the_lookup_is_quadrilinear_and_an_aperture_averages_it(focus):
    camera = grid_camera(24, 2.2, 2.1, -0.2).cut((9, 6, 15, 11))
    camera, slab = camera.at(apply_twists(camera.pose, np.array([0.02, -0.03, 0.3, 0, 0, 0]))), random_slab()
    np.testing.assert_allclose(
        slab.render(Viewpoint(camera, focus=focus)).color, by_brute_force(camera, focus), atol=1e-4
    )
    width = 0.4 * 1.5 * SPACING * (ROWS - 1)
    shifts = product(width * ((np.arange(12) + 0.5) / 12 - 0.5), repeat=2)
    blurred = np.mean([by_brute_force(camera, focus, shift) for shift in shifts], 0)
    np.testing.assert_allclose(slab.render(Viewpoint(camera, focus=focus, aperture=0.4)).color, blurred, atol=3e-3)


def test_rays_that_leave_the_slab_are_holes():
    slab, camera = random_slab(), grid_camera(24, 2, 2)
    assert not slab.render(Viewpoint(camera.cut((6, 6, 18, 12)))).holes.any()
    assert slab.render(Viewpoint(camera.at(apply_twists(camera.pose, np.eye(6)[1] * np.pi)))).holes.all()
    assert slab.render(Viewpoint(grid_camera(24, 2, 2, ahead=2.5))).holes.all()


@pytest.mark.parametrize(("columns", "rows"), [(5, 3), (2, 7), (6, 1), (1, 1)])
def test_the_nodes_fall_on_a_regular_grid_of_photos(columns, rows):
    photos = [grid_camera(24, column, row) for row in range(rows) for column in range(columns)]
    nodes, count = LightField(nodes_per_gap=1)._grid(photos, grid_camera(24, 0.3, 0.7).pose, 4.0)
    assert count == columns and (nodes[0].width, nodes[0].height, nodes[0].cx) == (24, 18, 12)
    np.testing.assert_allclose([each.pose for each in nodes], [each.pose for each in photos], atol=1e-9)
    nodes, _ = LightField(max_texels=1000)._grid(photos, photos[0].pose, 4.0)
    assert len(nodes) == len(photos) and len(nodes) * nodes[0].width * nodes[0].height < 1100


def test_what_lies_at_the_focal_plane_is_sharp_and_the_command_refocuses(tmp_path):
    focused, defocused = psnr_at_the_focal_plane(tmp_path, 176, 3).T
    assert focused.min() > 30 and (focused > defocused + 1).all()

    options = ["--path", "train", "--focus", 2.5, "--aperture", 0.7, "-p", tmp_path / "project"]
    assert invoke("render", *options, "-o", tmp_path / "frames").exit_code == 0
    scene, written = nvs.load(project=tmp_path / "project"), np.array(Image.open(tmp_path / "frames/004.png"))
    assert (
        np.abs(scene.render(scene.cameras["004.png"], focus=2.5, aperture=0.7).pixels - written.astype(int)).max() <= 1
    )
    assert np.abs(scene.render(scene.cameras["004.png"]).pixels - written.astype(int)).mean() > 1
    for wrong in ({"focus": 0}, {"aperture": 1.5}, {"focus": 2, "output": tmp_path / "path.json"}):
        with pytest.raises(nvs.NvsError, match=r"--focus|--aperture"):
            nvs.render(project=tmp_path / "project", **wrong)


def test_refocusing_moves_the_sharpest_depth(tmp_path):
    focuses = np.array([2.3, 3.0, 4.2])
    np.testing.assert_allclose(sharpest_depths(tmp_path, 96, 4, focuses), focuses, rtol=0.1)


def test_photos_all_round_an_object_are_refused_and_other_models_cannot_be_refocused(tmp_path, trained_project):
    nvs.process(write_balls(tmp_path / "balls", (32,), (8, 2)), project=tmp_path / "ring")
    with pytest.raises(nvs.NvsError, match="does not suit two planes"):
        nvs.train(method="light-field", project=tmp_path / "ring")
    with pytest.raises(nvs.NvsError, match="cannot be refocused"):
        nvs.render(project=trained_project, aperture=0.5)
