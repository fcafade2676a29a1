"""Both samplers, with a ball of known density in place of the networks."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from nvs.geometry.camera import Camera
from nvs.geometry.paths import look_at
from nvs.models.base import Viewpoint
from nvs.models.fields import space_warps
from nvs.models.fields.config import FieldConfig
from nvs.models.fields.density import DensityField, TruncExp
from nvs.models.fields.encodings.sample_encoders import PointEncoder
from nvs.models.fields.model import FieldModel, FieldParts
from nvs.models.fields.samplers.base import UnboundedSpacing
from nvs.models.fields.samplers.occupancy_grid import SIDE, MarchingConfig, OccupancySampler
from nvs.models.fields.samplers.proposal import ProposalConfig, ProposalSampler
from nvs.models.fields.scene_box import SceneBox, SceneInfo
from nvs.models.rays import RaySamples, camera_rays
from nvs.training.loop import plan_batch

CENTRE, RADIUS, SCALE = np.array([5.0, -2.0, 1.0]), 1.5, 3.0  # of the ball, and the scene box's radius
CAMERA = Camera(40, 30, 50, 55, 18, 17, look_at(CENTRE + np.array([4, 3, 2]), CENTRE))


class Ball(DensityField):
    """`density` is for each unit of the project. It falls off steeply outside, so that there are normals."""

    def __init__(self, density):
        super().__init__(
            PointEncoder(space_warps.LinearWarp(1)), self.encode, nn.Identity(), TruncExp(math.log(2 * density * SCALE))
        )
        self.unused = nn.Parameter(torch.zeros(1))

    def encode(self, points, _):
        outside = (2 * points - 1).norm(dim=0) * SCALE - RADIUS
        return -(outside * 150).clamp(min=0)[:, None]


def red(features, *_):
    return torch.tensor([1.0, 0, 0]).expand(len(features), 3)


def model_of(density, sampler):
    box = SceneBox(*CENTRE, SCALE, near=0.1, distance=1.5, footprint=0.01, bounded=sampler == "occupancy")
    if box.bounded:
        chosen = OccupancySampler(
            MarchingConfig(0, 0.002, 0.05, 1e-5, 1e-4, 0), box, torch.ones((SIDE,) * 3, dtype=torch.bool)
        )
    else:
        chosen = ProposalSampler(
            ProposalConfig((256, 128), 256, (1, 0.3), 0, 1), UnboundedSpacing(0.1, 1.5, 0.999), Ball(density)
        )
    return FieldModel(SceneInfo(box, (0, 0, 1)), FieldParts(Ball(density), red, chosen), FieldConfig())


def exact_crossing():
    """For each pixel: the depth at which its ray enters the ball, the chord's length, and length over depth."""
    rays = CAMERA.directions(CAMERA.pixel_centres())
    stretch = np.linalg.norm(rays, axis=-1)
    along = rays @ (CENTRE - CAMERA.position) / stretch
    half = np.sqrt(np.maximum(RADIUS**2 - np.sum((CENTRE - CAMERA.position) ** 2) + along**2, 0))
    return (along - half) / stretch, 2 * half, stretch


@pytest.mark.parametrize("sampler", ["occupancy", "proposal"])
def test_fog_obeys_the_law_of_absorption(sampler):
    entry, chord, stretch = exact_crossing()
    rendering = model_of(0.6, sampler).render(Viewpoint(CAMERA), geometry=True)
    alpha, deep = 1 - np.exp(-0.6 * chord), chord > 1.5
    assert np.abs(rendering.alpha.numpy() - alpha).mean() < 0.01
    assert np.abs(rendering.color.numpy() - [alpha, 0 * alpha, 1 - alpha]).mean() < 0.01
    assert np.abs(rendering.geometry.depth.numpy() - entry - math.log(2) / 0.6 / stretch)[deep].max() < 0.05
    mean = entry + (1 / 0.6 - chord * (1 - alpha) / np.maximum(alpha, 1e-9)) / stretch
    assert np.abs(rendering.geometry.mean_depth.numpy() - mean)[deep].max() < 0.03
    assert not rendering.geometry.depth.numpy()[chord < 0.8].any()


@pytest.mark.parametrize("sampler", ["occupancy", "proposal"])
def test_a_solid_has_its_depth_and_normals(sampler):
    entry, chord, _ = exact_crossing()
    geometry = model_of(300, sampler).render(Viewpoint(CAMERA), geometry=True).geometry
    normal = (CAMERA.position + CAMERA.directions(CAMERA.pixel_centres()) * entry[..., None] - CENTRE) / RADIUS
    assert np.abs(geometry.depth.numpy() - entry)[chord > 1.5].max() < 0.03
    assert np.median((geometry.normal.permute(1, 2, 0).numpy() * normal).sum(-1)[chord > 1.5]) > 0.9


def test_the_occupancy_grid_learns_where_the_ball_is_and_marching_stops_at_it():
    model = model_of(300, "occupancy")
    before = model.render(Viewpoint(CAMERA)).alpha
    model.sampler.prepare(plan_batch(0, 15, 0.5, 1), model.density)
    occupied = (model.sampler.clearance == 0).float().mean().item()
    assert occupied == pytest.approx(math.pi / 6 * (RADIUS / SCALE) ** 3, rel=0.3)
    assert (model.render(Viewpoint(CAMERA)).alpha - before).abs().mean() < 0.005
    rays = model.box.normalize_rays(camera_rays(CAMERA, "cpu"))
    sampling = model.sampler(rays, model.density, torch.full((len(rays),), 0.5))
    assert sampling.cost < 25 * (before > 0.5).sum()  # straight through the ball would be 170 samples


@pytest.mark.parametrize("sampler", ["occupancy", "proposal"])
def test_the_scalar_field_is_in_the_units_of_the_project(sampler):
    points = torch.from_numpy(CENTRE + np.array([[0, 0.5, 1], [0, 2, 1], [40, 0, 0]])).float()
    assert model_of(7, sampler).scalar_field().values(points, 0.01).tolist() == pytest.approx([7, 0, 0], abs=1e-3)


def test_a_camera_that_looks_away_sees_the_background():
    away = CAMERA.at(look_at(CENTRE + 9, CENTRE + 20))
    rendering = model_of(300, "occupancy").render(Viewpoint(away, background=(0, 1, 0)), geometry=True)
    assert torch.equal(rendering.color, torch.tensor([0.0, 1, 0])[:, None, None].expand(3, 30, 40))
    assert not (rendering.alpha.any() or rendering.geometry.depth.any() or rendering.geometry.normal.any())


def test_contraction_keeps_all_space_in_the_cube_and_in_order():
    directions = torch.randn(3, 50, 1, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    warped, stretch = space_warps.contract_linf(directions * torch.logspace(-2, 6, 200, dtype=torch.float64))
    assert ((warped > 0) & (warped < 1)).all()
    assert ((warped - 0.5).norm(dim=0).diff() > 0).all()
    assert stretch[:, 0].tolist() == [0.25] * 50
    assert space_warps.contract_linf(torch.tensor([2.0, -1, 0]))[0].tolist() == [0.875, 0.3125, 0.5]


def test_alphas_have_the_gradient_of_their_formula():
    logs = torch.linspace(-4, 1, 12, requires_grad=True)
    density = DensityField(
        PointEncoder(space_warps.LinearWarp(1)), lambda *_: logs[:, None].expand(-1, 2), nn.Identity(), TruncExp(0.3)
    )
    rays = camera_rays(CAMERA, "cpu")[:3]
    samples = RaySamples.between(torch.linspace(0.2, 3, 5).expand(3, 5))
    (slopes,) = torch.autograd.grad(density.alphas(rays, samples)[0].sum(), logs)
    (truth,) = torch.autograd.grad((1 - torch.exp(-(logs + 0.3).exp() * samples.lengths.flatten() / 2)).sum(), logs)
    torch.testing.assert_close(slopes, truth)


def test_a_render_may_take_more_proposal_samples_than_training():
    sampler = model_of(1, "proposal").sampler
    sampler.render_scale = 5
    assert (sampler.counts(training=True), sampler.counts(training=False)) == ([256, 128, 256], [1024, 640, 256])
