"""The maths of nerf-w, barf, d-nerf and neus, against brute force and exact cases."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.integrate import quad
from scipy.special import expit
from scipy.stats import norm

import nvs
from nvs.kernels.ops.compositing import ray_weights
from nvs.models.base import Viewpoint
from nvs.models.fields.encodings.positional import CoarseToFineEncoding, PositionalEncoding
from nvs.models.fields.methods.d_nerf import time_encoding
from nvs.models.fields.methods.nerf_w import TransientLoss
from nvs.models.fields.pixel_pool import PixelBatch
from nvs.models.fields.samplers.base import packed_starts
from nvs.models.fields.scene_box import SceneBox, SceneInfo
from nvs.models.fields.sdf import neus_alphas
from nvs.models.rays import Rays, RaySamples
from nvs.models.registry import make_method

CAMERA = nvs.look_at((1, -5, 2), (0, 0, 0), fov=40, size=(32, 24))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def untrained(name, *, noise=0.0, **settings):
    """In a scene box of radius 2 about the origin. `noise` fills its tables."""
    box, method = SceneBox(0, 0, 0, 2, 0.1, 2.7, 0.02, bounded=name != "nerf-w"), make_method(name)
    model = replace(method, table_size=1 << 12, **settings).build_model(SceneInfo(box, (1, 1, 1), num_photos=5), 0)
    for path, values in model.named_parameters():
        if noise and ("encoding" in path or "embeddings" in path):
            values.data.normal_(0, noise)
    return model


def weights_along(distance, edges, sharpness):
    samples = RaySamples.between(edges[None])
    alphas = neus_alphas(distance(samples.distances), samples.lengths, torch.tensor(sharpness))
    return ray_weights(alphas.flatten(), packed_starts(edges[None])), samples.distances[0]


@pytest.mark.parametrize("cosine", [1, 0.5, 0.15])
def test_weights_centre_on_a_plane_at_any_slant_and_equal_the_integral_of_the_opaque_density(cosine):
    edges = torch.rand(400).sort().values * 4
    weights, middles = weights_along(lambda t: (2 - t) * cosine, edges, 40.0)
    assert float(weights.sum()) == pytest.approx(1, abs=1e-3)
    assert float(weights @ middles) == pytest.approx(2, abs=2e-3)
    depths = [quad(lambda t: 40 * cosine * expit(40 * cosine * (t - 2)), edges[0], end)[0] for end in edges.tolist()]
    np.testing.assert_allclose(weights, -np.diff(np.exp(-np.array(depths))), atol=2e-4)


def test_a_surface_hides_the_next_and_leaving_a_solid_stops_no_light():
    edges = torch.linspace(0, 4, 801)
    weights, middles = weights_along(lambda t: torch.minimum((t - 1).abs(), (t - 3).abs()) - 0.3, edges, 50.0)
    assert weights[middles < 1].sum() > 0.999
    weights, middles = weights_along(lambda t: torch.minimum(t - 0.5, 3 - t), edges, 50.0)
    assert weights[middles < 2.5].sum() < 1e-4 and float(weights @ middles) == pytest.approx(3, abs=0.01)


def test_a_ball_has_its_exact_distance_depth_and_normals_and_no_eikonal_loss():
    model = untrained("neus", init_sharpness=100.0, num_samples=128, eikonal_weight=1.0)
    points = torch.randn(200, 3)
    field = model.scalar_field()
    assert field.level == 0
    np.testing.assert_allclose(field.values(points, 0.01), 1 - points.norm(dim=1), atol=1e-3)
    geometry = model.render(Viewpoint(CAMERA), geometry=True).geometry
    hit = geometry.depth.numpy() > 0
    surface = CAMERA.position + CAMERA.directions(CAMERA.pixel_centres())[hit] * geometry.depth.numpy()[hit, None]
    assert hit.sum() > 50 and np.median(np.abs(np.linalg.norm(surface, axis=1) - 1)) < 0.005
    assert np.median((geometry.normal.permute(1, 2, 0).numpy()[hit] * surface).sum(1)) > 0.99

    rays = model.rays_of(Viewpoint(CAMERA.scaled(8)))[:4000]
    samples = RaySamples.between(torch.linspace(2, 3, 5).expand(len(rays), -1))
    assert model.density.losses(rays, samples, None)["eikonal"] < 1e-3
    exact = model.density.in_cube
    model.density.in_cube = lambda *where: (3 * exact(*where)[0], None)
    assert model.density.losses(rays, samples, None)["eikonal"].item() == pytest.approx((3 - 1) ** 2, rel=0.02)


def test_the_sdfs_gradient_is_that_of_autograd():
    distance = untrained("neus", noise=1.0, min_res=2, cells_per_pixel=0.05).density
    points, footprints = torch.rand(3, 300, requires_grad=True), torch.full((300,), 1e-4)
    (exact,) = torch.autograd.grad(distance.in_cube(points, footprints)[0].sum() / distance.side, points)
    errors = (distance.derivatives(points.detach(), footprints)[0] - exact).norm(dim=0) / exact.norm(dim=0)
    assert errors.median() < 0.01 and (exact.norm(dim=0) - 1).abs().median() > 0.1


def test_frequencies_rise_one_after_another_and_never_sink_again():
    encoding, points = CoarseToFineEncoding(4, (0.1, 0.5)), torch.rand(3, 7)
    plain = PositionalEncoding(4)(points, None)
    for fraction, wanted in ((0, [0, 0, 0, 0]), (0.25, [1, 0.5, 0, 0]), (0.1, [1, 0.5, 0, 0]), (0.5, [1, 1, 1, 1])):
        encoding.anneal(fraction)
        weights = torch.tensor([1.0] * 3 + 2 * np.repeat(wanted, 3).tolist())
        torch.testing.assert_close(encoding(points, None)[:, :27], plain * weights)


def test_nothing_is_deformed_at_time_0_and_later_the_canonical_field_is_seen_through_the_deformation():
    model = untrained("d-nerf", noise=1.0)
    deformation, points, footprints = model.density.deform, torch.rand(3, 50) - 0.5, torch.full((50,), 0.02)
    deformation.head.weights.data.normal_(0, 0.2)
    start, later = torch.zeros(50), torch.full((50,), 0.4)
    assert torch.equal(deformation(points, start, time_encoding(start)), points)
    moved = deformation(points, later, time_encoding(later))
    assert (moved - points).norm(dim=0).median() > 0.01
    torch.testing.assert_close(model.density(points, footprints, later), model.density(moved, footprints, start))

    rays = Rays(points, torch.eye(3)[:, :1].expand(3, 50), footprints, times=later)
    alphas, _ = model.density.alphas(rays, RaySamples(torch.ones(50, 1), torch.full((50, 1), 0.1)))
    torch.testing.assert_close(alphas, 1 - (-0.1 * model.density(points + rays.directions, footprints, later)).exp())
    at = [model.render(Viewpoint(CAMERA, time)).color for time in (None, -1, 0.4)]
    assert torch.equal(at[0], at[1]) and not torch.equal(at[0], at[2])
    assert torch.equal(model.at_time(0.4).render(Viewpoint(CAMERA, 0.9)).color, at[2])


def pixels_of(views):
    places = torch.rand(2, len(views)) - 0.5
    ones = torch.ones(len(views))
    return PixelBatch(views, places, ones, places.square().sum(0) * 2, ones, None, None, None)


def test_the_transient_loss_is_a_gaussians_negative_log_likelihood_and_sparsity():
    loss = TransientLoss(16, 1 << 12, 0.1, (0.3, 1), torch.default_generator)
    loss.encoding.table.data.normal_(0, 5)
    pixels, (shown, wanted) = pixels_of(torch.arange(40)), torch.rand(2, 3, 40)
    optical_depth, color, uncertainty = (each.detach().numpy() for each in loss.layer(pixels))
    passed = np.exp(-optical_depth)
    spread = 0.1 + (1 - passed) * uncertainty
    likelihood = norm.logpdf(wanted, passed * shown.numpy() + (1 - passed) * color, spread) - norm.logpdf(0, 0, 0.1)
    assert np.ptp(spread) > 0.1
    expected = 2 * 0.1**2 * (0.3 * np.log(1 + 10 * optical_depth).mean() - likelihood.mean())
    assert loss(shown, wanted, pixels).item() == pytest.approx(expected, rel=1e-4)
    assert loss(shown, wanted, replace(pixels, mask=0 * pixels.mask)) == 0


@pytest.mark.parametrize("other", [8, 7 + 48, 7 + 48**2])
def test_photos_share_no_cell_of_their_transient_layers(other):
    loss = TransientLoss(8, 1 << 20, 0.1, (0.3, 1), torch.default_generator)
    touched = []
    for view in (7, other):
        (gradient,) = torch.autograd.grad(loss.layer(pixels_of(torch.full((500,), view)))[0].sum(), loss.encoding.table)
        touched.append(gradient.any(1))
    assert touched[0].sum() > 100 and (touched[0] & touched[1]).sum() < 0.02 * touched[0].sum()


def test_an_appearance_changes_colour_alone_and_is_found_again_from_half_a_picture():
    model = untrained("nerf-w", noise=1.0, init_density=20.0)
    own, usual = (
        model.render(Viewpoint(CAMERA, appearance=code), geometry=True) for code in (model.appearances[3], None)
    )
    assert torch.equal(own.geometry.depth, usual.geometry.depth)
    photo = (own.color - (1 - own.alpha)) / own.alpha
    photo[:, :, 16:] = 0
    code = model.fit_appearance(Viewpoint(CAMERA), photo, (torch.arange(32) < 16).expand(24, 32))
    fitted = model.render(Viewpoint(CAMERA, appearance=code))
    errors = [(each.color - own.color)[:, :, 16:].square().mean() for each in (fitted, usual)]
    assert errors[0] < errors[1] / 4
