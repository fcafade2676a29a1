"""`warp` and `mpi`, against exact scenes and brute force."""

import numpy as np
import pytest
import torch
from scipy.ndimage import map_coordinates
from scipy.special import expit

import nvs
from nvs.geometry.camera import Camera
from nvs.geometry.se3 import apply_twists
from nvs.models.base import Viewpoint
from nvs.models.image_based.depth_maps import estimate_depth_maps
from nvs.models.image_based.mpi import Mpi, _SmoothnessLoss
from nvs.models.image_based.multiplane_image import MultiplaneModel
from nvs.models.image_based.rig import CameraRig, SceneExtent
from nvs.models.image_based.warp import Warp
from nvs.models.rays import camera_rays
from tests.support.exact_warp import exact_warp, warp_against_cross_fade
from tests.support.scenes import cards, facing_cameras, write_cards

SCENE, CAMERAS = cards(0.02), facing_cameras(8, 96)


def surface_points(camera, depth):
    return camera.position + camera.directions(camera.pixel_centres()) * np.asarray(depth)[..., None]


def test_warping_with_exact_depth_is_far_better_than_a_cross_fade():
    warped, faded, holes = warp_against_cross_fade(96, 3)
    assert warped > max(27, faded + 10) and holes < 0.1


def test_a_photos_own_viewpoint_gives_the_photo_and_others_give_the_true_depth_and_normals():
    model = exact_warp(SCENE, CAMERAS[1:])
    errors = (model.render(Viewpoint(CAMERAS[3])).color - model.images[2][:3] / 255).abs()
    assert errors.quantile(0.99) < 2 / 255
    drawn, truth = model.render(Viewpoint(CAMERAS[0]), geometry=True), SCENE.surface(CAMERAS[0])
    covered = ~drawn.holes.numpy()
    assert np.quantile(np.abs(drawn.geometry.depth.numpy() / truth.depth - 1)[covered], 0.97) < 0.005
    assert np.median((drawn.geometry.normal.permute(1, 2, 0).numpy() * truth.normal).sum(-1)[covered]) > 0.99


def test_holes_are_where_the_only_photo_cannot_see():
    source = CAMERAS[0]
    camera = source.at(apply_twists(source.pose, np.array([0, 0, 0, 0.5, 0, 0])))
    points = surface_points(camera, SCENE.surface(camera).depth)
    (pixels, depths), seen = source.project(points), source.sees(points)
    seen[seen] = depths[seen] < 1.05 * SCENE.surface(source).depth[*pixels[seen].astype(int).T[::-1]]
    drawn = exact_warp(SCENE, [source]).render(Viewpoint(camera, background=(1, 0, 1)))
    assert 1 - seen.mean() > 0.1 and np.mean(drawn.holes.numpy() == seen) < 0.02
    assert (torch.tensor([1, 0, 1]) == drawn.color[:, drawn.holes].T).all() and torch.equal(
        drawn.alpha == 0, drawn.holes
    )


def test_sweeping_finds_every_photos_depth():
    truths = [SCENE.surface(camera).depth for camera in CAMERAS]
    extent = SceneExtent(
        CameraRig(CAMERAS, 4.0, (0, 0, 0), False), surface_points(CAMERAS[0], truths[0]).reshape(-1, 3)
    )
    found = estimate_depth_maps([(camera, np.ascontiguousarray(SCENE.picture(camera))) for camera in CAMERAS], extent)
    assert np.median(np.abs(np.array(found) * truths - 1)) < 0.02


def test_the_weights_of_the_nearest_cameras_never_jump():
    rig, weights = CameraRig(CAMERAS, 4.0, (0, 0, 0), False), np.zeros((1000, len(CAMERAS)))
    for row, shift in zip(weights, np.linspace(-0.5, 0.5, len(weights)), strict=True):
        for index, weight in rig.nearest(CAMERAS[0].at(apply_twists(CAMERAS[0].pose, np.eye(6)[3] * shift)), 3):
            row[index] = weight
    assert (weights.max(0) > 0).sum() > 3 and np.abs(np.diff(weights, axis=0)).max() < 0.05
    np.testing.assert_allclose(weights.sum(1), 1)


def mpis_at(cameras, logits):
    wide = [Camera(24, 20, 9, 10, 11, 10.5, camera.pose) for camera in cameras]
    inv_depth = torch.linspace(0.6, 0.1, logits.shape[1]).repeat(len(wide), 1)
    return MultiplaneModel(CameraRig(wide, 4.0, (0, 0, 0), False), inv_depth, logits)


def by_brute_force(model, stack, camera, logits):
    """[4, H, W]: rays are cut with each plane in space, and laid over one another from the back."""
    own, rays = model.rig.cameras[stack], camera.directions(camera.pixel_centres())
    total = np.zeros((4, camera.height, camera.width))
    for depth, plane in zip(1 / model.inv_depth[stack].numpy()[::-1], logits[stack][::-1], strict=True):
        reach = (depth - (camera.position - own.position) @ own.forward) / (rays @ own.forward)
        x, y = np.moveaxis(own.project(camera.position + rays * reach[..., None])[0] - 0.5, -1, 0)
        *color, alpha = (expit(map_coordinates(each, [y, x], order=1)) for each in np.moveaxis(plane, -1, 0))
        total += (np.array([*color, np.ones_like(alpha)]) - total) * alpha * (reach > 0)
    return total


@pytest.mark.parametrize("forward", [0, 2.0])
def test_planes_are_warped_and_composited_as_by_brute_force_and_so_is_the_gradient(forward):
    random, camera = np.random.default_rng(0), CAMERAS[2].scaled(1 / 8)
    camera = camera.at(apply_twists(camera.pose, np.eye(6)[5] * -forward))  # past the first plane
    (logits, change), slopes = random.normal(size=(2, 2, 5, 20, 24, 4)), random.normal(size=(4, 9, 12))
    model = mpis_at(CAMERAS[:2], torch.from_numpy(logits).float())
    planes = model.render_rays(1, camera_rays(camera, model.device)).rgba.view(4, 9, 12)
    np.testing.assert_allclose(planes.detach(), by_brute_force(model, 1, camera, logits), atol=1e-4)
    (planes * torch.from_numpy(slopes)).sum().backward()
    above, below = (by_brute_force(model, 1, camera, logits + step * change) for step in (1e-4, -1e-4))
    found = model.table.grad.flatten()[: change.size].numpy() @ change.ravel()
    assert found == pytest.approx(np.sum((above - below) * slopes) / 2e-4, rel=1e-3)

    blend = sum(share * by_brute_force(model, stack, camera, logits) for stack, share in model.rig.nearest(camera, 2))
    np.testing.assert_allclose(model.render(Viewpoint(camera)).color, blend[:3], atol=1e-4)


def test_smoothness_and_its_gradient_are_those_of_the_plain_formula():
    values = torch.randn(3, 4, 5, generator=torch.Generator().manual_seed(0), requires_grad=True)
    both = _SmoothnessLoss.apply(values), sum(values.diff(dim=axis).square().sum() for axis in (0, 1)) / values.numel()
    torch.testing.assert_close(*both)
    torch.testing.assert_close(*(torch.autograd.grad(3 * each, values) for each in both))


def test_one_solid_plane_has_its_depth_and_normal_and_beyond_its_edge_is_a_hole():
    logits = torch.full((1, 6, 20, 24, 4), -15.0)
    logits[0, 2] = 15
    model, camera = mpis_at(CAMERAS[:1], logits), CAMERAS[1].scaled(1 / 4)
    drawn = model.render(Viewpoint(camera), geometry=True)
    np.testing.assert_allclose(CAMERAS[0].project(surface_points(camera, drawn.geometry.depth))[1], 2.5, rtol=1e-3)
    np.testing.assert_allclose(drawn.geometry.normal[:, 9, 12], -CAMERAS[0].forward, atol=1e-2)
    assert not drawn.holes.any()
    assert model.render(Viewpoint(camera.at(apply_twists(camera.pose, np.eye(6)[1] * 2)))).holes.all()


@pytest.mark.parametrize("method", [Mpi, Warp])
def test_both_ends_of_every_settings_range_train_and_render(method, tmp_path):
    write_cards(tmp_path / "cards", 9, 32)
    common = {"project": tmp_path / "project", "device": "cpu"}
    nvs.process(tmp_path / "cards", project=common["project"])
    base = {"num_planes": 4, "cluster_radius": 1e-9} if method is Mpi else {}  # This radius gives two MPIs.
    for name, spec in method.specs().items():
        low, high = map(float, spec.range[1:-1].split(","))
        default = getattr(method(), name)
        for end in (low if spec.range[0] == "[" else low + 1e-9, high):
            settings = base | {name: (end,) * len(default) if isinstance(default, tuple) else type(default)(end)}
            steps = {"steps": 3} if method is Mpi else {}
            run = nvs.train(method=method.name, settings=settings, holdout=9, **steps, **common).run
            assert np.isfinite(nvs.eval(run=run, **common).psnr), settings
