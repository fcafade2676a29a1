"""Splats keep to the sky, the planes and the empty space that were found before training."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

import nvs
from nvs.kernels.ops.projection import project_splats
from nvs.kernels.ops.rasterize import bin_splats, rasterize
from nvs.kernels.splat_layout import DENSIFY_STATS, OPACITY_LOGIT
from nvs.models.base import Viewpoint
from nvs.models.load import load_run
from nvs.models.registry import make_method
from nvs.models.splats.clearance import clear_spheres, empty_spheres
from nvs.models.splats.densify import plan_densify
from nvs.models.splats.depth_prior import DepthTargets, depth_losses
from nvs.models.splats.io import open_splat_file
from nvs.models.splats.sky_dome import SkyDome
from nvs.project.photos import PhotoCache
from nvs.rendering.depth import surface_depth
from nvs.synthetic.capture import SyntheticCapture
from nvs.synthetic.hard_scenes import street
from nvs.synthetic.still_life import photo_cameras, still_life
from nvs.training.loop import plan_batch, take_steps
from tests.kernels.gpu.mock_cuda import CUDA, mock_cuda
from tests.kernels.gpu.watchers import no_default_device
from tests.models.test_splats import CAMERA, splats
from tests.support.sparse_points import as_project, in_memory, off_the_road

STREET = street(12, (128, 96))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The run and the model of a street, and the exact depths [V, H, W] and points [V, H, W, 3] of its views."""
    project = as_project(tmp_path_factory.mktemp("street"), STREET, off_the_road)
    nvs.train(project=project, steps=400, refine_poses=False, device="cpu")
    depths = np.array([STREET.scene.surface(camera).depth for camera in STREET.cameras])
    rays = np.array([camera.directions(camera.pixel_centres()) for camera in STREET.cameras])
    points = np.array([camera.position for camera in STREET.cameras])[:, None, None] + rays * depths[..., None]
    return *load_run(project, None, "cpu"), depths, points


def render_all(model, run):
    return [model.render(Viewpoint(view.camera), geometry=True) for view in run.training_views]


def test_the_sky_shows_in_color_and_has_no_depth(trained):
    run, model, depths, points = trained
    renderings, sky = render_all(model, run), (depths == 0) & (points[..., 2] > 0)
    found = np.array([surface_depth(each, faint=True).numpy() for each in renderings])
    colors = np.array([each.color.permute(1, 2, 0).numpy() for each in renderings])
    truth = np.array([STREET.scene.picture(camera)[..., :3] for camera in STREET.cameras])
    assert np.abs(colors - truth)[sky].mean() < 0.04
    assert np.mean(found[sky] > 0) < 0.1 and np.mean(found[(depths > 0) & (depths < 60)] == 0) < 0.01


def test_the_sky_goes_on_where_no_photo_looked(trained):
    run, model, *_ = trained
    camera = run.training_views[0].camera
    zenith = camera.at(np.block([[np.diag([1, -1, -1]), camera.position[:, None]], [np.eye(4)[3]]]))
    rendering = model.render(Viewpoint(zenith.cut((54, 38, 74, 58))), geometry=True)
    red, _, blue = rendering.color.mean((1, 2))
    assert rendering.alpha.min() > 0.7 and blue > red > 0.3 and not rendering.geometry.mean_depth.any()


def test_a_road_without_points_stays_where_it_is(trained):
    """The points put the ground at the pavement, 7% nearer. Left free, a road sinks to several times its depth."""
    run, model, depths, points = trained
    found = np.array([each.geometry.depth.numpy() for each in render_all(model, run)])
    road = (depths > 0) & (depths < 20) & (np.abs(points[..., 0]) < 3)
    assert np.quantile(np.abs(found[road] / depths[road] - 1), 0.8) < 0.2


@pytest.mark.parametrize("suffix", [".ply", ".spz"])
def test_a_splat_file_keeps_the_sky_and_its_lack_of_depth(trained, tmp_path, suffix):
    run, model, *_ = trained
    output = nvs.export_splats(project=run.project.root, output=tmp_path / f"street{suffix}").output
    scene = open_splat_file(output, torch.device("cpu"))
    own, read = render_all(model, run)[3], render_all(scene.model, run)[3]
    assert (own.color - read.color).abs().mean() < 0.02 and scene.distance < 40
    assert ((own.geometry.depth == 0) != (read.geometry.depth == 0)).float().mean() < 0.01


def test_a_run_with_a_sky_resumes_exactly_and_its_steps_never_wait_for_the_device():
    data, method = in_memory(STREET, off_the_road), replace(make_method("splat"), densify_rounds=0)
    with no_default_device():
        first = method.start(data, 0, None)
    second = method.resume(data, {name: values.clone() for name, values in first.state().items()})
    for trainer in first, second:
        with no_default_device():
            take_steps(trainer, plan_batch(0, 4, 0.9, 12))
        (loss,) = take_steps(trainer, plan_batch(0, 16, 0.9, 12))
        assert loss.terms["depth"] > 0 and loss.terms["sky"] > 0
    assert torch.equal(first.model.table, second.model.table)

    pytest.importorskip("triton", reason="Triton has no build for this system")
    with mock_cuda() as log:
        data = replace(data, photos=PhotoCache(data.photos.views, CUDA))
        trainer = method.resume(data, {name: values.to(CUDA) for name, values in first.state().items()})
        for _ in range(2):  # The first step reads its photo and counts the pairs.
            log.clear()
            (loss,) = take_steps(trainer, plan_batch(0, 16, 0.9, 12))
        assert not log.waits and {"depth", "sky"} <= loss.terms.keys()


def test_the_depth_loss_pulls_a_surface_towards_the_points_and_never_moves_one_that_hides_them():
    points = np.random.default_rng(0).uniform((-0.5, -0.5, -3), (0.5, 0.5, -3), (500, 3))
    anchors = torch.from_numpy(np.column_stack([points, np.full(500, 3)]).T).float()
    targets, method = DepthTargets(anchors), make_method("splat")

    def loss(model):
        projected = project_splats(model.table, torch.eye(4), model.intrinsics(CAMERA), 0)
        image = rasterize(projected, bin_splats(projected), (0, 0, 0), geometry=True)
        return depth_losses(image, torch.eye(4), projected.lens, targets, method, None)[1]["depth"]

    def slope(depth):
        """Return the loss's derivative by the logarithm of a wall's depth, checked against finite differences."""
        wall, nearer, farther = (splats([[0, 0, -depth * step]], [9, 9, 0.001], 0.99) for step in (1, 0.999, 1.001))
        table = wall.table.requires_grad_()
        found = -depth * torch.autograd.grad(loss(wall), table)[0][0, 2, 0].item()
        assert found == pytest.approx((loss(farther) - loss(nearer)).item() / 0.002, rel=0.03)
        return found

    assert loss(splats([[0, 0, -3]], [9, 9, 0.001], 0.99)) < 1e-3
    assert slope(3.3) > 0 > slope(2.95) and slope(2.0) == 0


def test_a_pixel_has_the_depth_of_what_covers_most_of_it_and_none_from_the_dome():
    def centre(opacity):
        model = splats([[0, 0, -3], [0, 0, -1000]], [[0.5] * 3, [900.0] * 3], [opacity, 0.999])
        model.sky = SkyDome(0, 0, 0, 100, 1000)
        geometry = model.render(Viewpoint(CAMERA), geometry=True).geometry
        assert model.scalar_field().values(torch.tensor([[0.0, 0, -1000]]), 900.0) == 0
        return [each[..., 30, 22].abs().sum().item() for each in (geometry.depth, geometry.mean_depth, geometry.normal)]

    assert centre(0.3) == [0, 0, 0] and centre(0.99) == pytest.approx([3, 3, 1], rel=0.02)


def test_a_round_brings_the_dome_back_unchanged_to_the_eye_and_keeps_its_unseen_splats():
    model, dome = splats([[0, 0, -3], [900, 0, -9000]], [[0.1] * 3, [900.0] * 3]), SkyDome(0, 0, 0, 100, 1000)
    before, stats = model.render(Viewpoint(CAMERA)).color, torch.zeros(16, DENSIFY_STATS)
    sky = dome.maintain(model.table)
    assert model.tensors()["positions"].norm(dim=1).tolist() == pytest.approx([3, 1500])
    assert (model.render(Viewpoint(CAMERA)).color - before).abs().max() < 1e-4
    plan = plan_densify(model.table, stats, 2, all_views_seen=True, relocated_share=1, protected=sky)
    assert plan.parents[: plan.count].tolist() == [1]


def test_floaters_on_the_camera_path_are_cleared_and_a_wall_beside_it_is_not():
    random = np.random.default_rng(0)
    cameras = np.column_stack([np.arange(8.0), np.zeros(8), np.linspace(0.2, 3, 8)])
    wall = random.uniform((-2, -3, 0), (10, 3, 0), (6000, 3))
    positions = np.vstack([wall[:500], random.uniform((-2, -3, 0), (10, 3, 5), (1500, 3))])
    positions = positions[positions[:, 0].argsort()]
    model, spheres = splats(positions.tolist(), [0.1] * 3), empty_spheres(cameras, np.vstack([wall, cameras[5:]]))
    clear_spheres(model.table, torch.from_numpy(spheres).float(), 0.6)
    cleared = model.table[:, OPACITY_LOGIT].flatten()[: len(positions)].numpy() < -10
    assert np.array_equal(cleared, (cdist(positions, spheres[:, :3]) < 0.6 * spheres[:, 3]).any(1))
    between = np.linalg.norm(positions - cameras[5:7].mean(0), axis=1) < 1.3
    assert between.sum() > 20 and cleared[between].all() and not cleared[positions[:, 2] == 0].any()


@pytest.mark.parametrize("has_subject", [False, True])
def test_without_sparse_points_no_true_surface_is_cleared(has_subject):
    """Down a street, the guessed points begin well behind the road."""
    capture = SyntheticCapture(still_life(backdrop=False), photo_cameras(12, (48, 36))) if has_subject else STREET
    data = in_memory(capture, lambda points: points[:, 2] > -1)
    method = replace(make_method("splat"), max_splats=2000)
    bare = replace(data, points=data.points[:0], point_colors=data.point_colors[:0])
    spheres = method.start(bare, 0, None).prior.spheres.numpy()
    assert (cdist(data.points, spheres[:, :3]) > method.clearance * spheres[:, 3]).all()
    assert spheres[:, 3].any() == has_subject
