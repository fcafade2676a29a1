"""What the geometry losses add to training, against the generated scene's exact geometry."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import nvs
from nvs.models import registry
from nvs.models.base import Viewpoint
from nvs.models.init.dense_points import dense_points
from nvs.models.load import load_run
from nvs.models.method import TrainingSet
from nvs.models.multiview_ncc import MultiviewNcc, sample_pixels
from nvs.project.directory import open_project
from nvs.project.photos import PhotoCache
from nvs.synthetic.still_life import still_life
from nvs.training.loop import plan_step
from tests.kernels.gpu.watchers import no_default_device
from tests.support.geometry_losses import geometry_losses
from tests.support.small_field import SmallField
from tests.support.small_project import small_project

SCENE = still_life()


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return small_project(tmp_path_factory.mktemp("surfaces"), alpha=False, count=20, size=(128, 96))


@pytest.fixture(scope="module")
def data(project):
    """In the scene's own frame, with a few exact points."""
    opened = open_project(project)
    back = np.linalg.inv(opened.source_to_project)
    views = [replace(view, camera=view.camera.at(back @ view.camera.pose)) for view in opened.views]
    points = np.concatenate([shown(view.camera.scaled(0.05), SCENE.surface).reshape(-1, 3) for view in views])
    return TrainingSet(PhotoCache(views, torch.device("cpu")), points, np.zeros_like(points, np.uint8), False)


def shown(camera, geometry_of):
    return (
        camera.position + camera.directions(camera.pixel_centres()) * np.asarray(geometry_of(camera).depth)[..., None]
    )


def test_plane_sweeping_finds_the_surface_and_the_bare_floor_too(data):
    points, colors = dense_points(data.photos, data.points, data.point_colors + 0.5)
    footprint = 2.5 / data.photos.views[0].camera.fx
    assert (np.percentile(SCENE.distance(points), [50, 90]) < (footprint, 6 * footprint)).all()
    on_floor = np.abs(points[:, 2] + 0.3) < 2 * footprint
    assert on_floor.sum() > 500 and np.median(colors[on_floor]) < 0.5 < np.median(colors[np.abs(points[:, 2]) < 0.02])


def test_patches_match_best_on_the_true_surface_and_pull_a_wrong_one_towards_it(data):
    step = plan_step(0, 0, 0.5, len(data.photos))
    photo = data.photos.get(step.view)
    x, y = sample_pixels(step, photo.pixels, 2000)
    truth = SCENE.surface(photo.camera)
    inv_depth = torch.from_numpy(1 / truth.depth).float()[y, x]
    normals = torch.from_numpy(truth.normal @ photo.camera.pose[:3, :3]).float()[y, x].T

    def ncc_loss(factor, normals=normals):
        factor, same = torch.tensor(factor, requires_grad=True), replace(step, rng=np.random.default_rng(0))
        cost = MultiviewNcc(data).ncc_loss(same, 1.0, photo, x, y, inv_depth * factor, normals, x >= 0)
        return cost.item(), torch.autograd.grad(cost, factor)[0].item()

    (far, far_slope), (right, _), (near, near_slope) = map(ncc_loss, (0.97, 1.0, 1.03))
    assert right < 0.9 * min(far, near) and far_slope < 0 < near_slope
    assert right < ncc_loss(1.0, torch.tensor([[0.0], [0], [1]]).expand(3, 2000))[0]


def depth_error(project, **options):
    with no_default_device():
        name = nvs.train(project=project, refine_poses=False, appearance=False, device="cpu", **options).run
    run, model = load_run(project, name, "cpu")
    back = np.linalg.inv(run.project.source_to_project)

    def geometry_of(camera):
        return model.render(Viewpoint(camera), geometry=True).geometry

    points = np.concatenate([shown(view.camera, geometry_of).reshape(-1, 3) for view in run.training_views[::7]])
    return np.median(SCENE.distance(points @ back[:3, :3].T + back[:3, 3]))


def test_splats_trained_for_surfaces_lie_nearer_the_truth(project):
    settings = geometry_losses("splat") | {"geometry_loss_from": 0.1}
    assert depth_error(project, steps=200, settings=settings) < 0.7 * depth_error(project, steps=200)


def test_a_fields_surface_losses_bring_it_nearer_the_truth(project, monkeypatch):
    monkeypatch.setitem(registry.METHODS, "field", SmallField)
    plain, constrained = (
        depth_error(project, method="field", steps=150, settings=each) for each in ({}, geometry_losses("field"))
    )
    assert constrained < 0.95 * plain
