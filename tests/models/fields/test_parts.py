"""The maths of the published methods' parts, against sampling and brute force."""

import math
from itertools import product

import numpy as np
import pytest
import torch
from scipy.ndimage import map_coordinates
from scipy.special import sph_harm_y

from nvs.models.fields import space_warps
from nvs.models.fields.color import ShColor
from nvs.models.fields.density import Relu
from nvs.models.fields.encodings.growing_grid import GrowthConfig, cell_corners, interpolate
from nvs.models.fields.encodings.positional import AXES, IntegratedPositionalEncoding, PositionalEncoding
from nvs.models.fields.encodings.sample_encoders import frustum_gaussians, multisamples
from nvs.models.fields.encodings.sparse_voxels import SparseVoxels, VoxelConfig
from nvs.models.fields.encodings.tensor_factors import CANDECOMP, VECTOR_MATRIX, TensorFactors
from nvs.models.fields.losses import blurred_weights
from nvs.models.fields.methods.mip_nerf import max_blur
from nvs.models.fields.methods.mip_nerf_360 import icosahedral_axes
from nvs.models.fields.methods.nerf import Nerf
from nvs.models.fields.networks import Mlp
from nvs.models.fields.samplers.base import DisparitySpacing, UniformSpacing
from nvs.models.fields.scene_box import SceneBox, SceneInfo
from nvs.models.rays import Rays, RaySamples
from tests.kernels.gpu.mock_cuda import CUDA, mock_cuda

RAY = Rays(*torch.tensor([[[0.1], [0.2], [-1]], [[0.48], [-0.6], [0.64]]], dtype=torch.float64), torch.tensor([0.2]))


@pytest.fixture
def generator():
    return torch.Generator().manual_seed(0)


def points_in_frustum(near, far, count=400_000):
    """[3, count], by rejection from a box. The cone's section has the variance of the square pixel."""
    slope, (origin, direction) = 0.2 / math.sqrt(3), (each[:, 0].numpy() for each in (RAY.origins, RAY.directions))
    local = np.random.default_rng(0).uniform(
        (near, -slope * far, -slope * far), (far, slope * far, slope * far), (count, 3)
    )
    axes = np.vstack([direction, np.linalg.svd(direction[None])[2][1:]])
    return (origin + local[np.hypot(*local[:, 1:].T) < slope * local[:, 0]] @ axes).T


def between(near, far):
    return RaySamples.between(torch.tensor([[near, far]], dtype=torch.float64))


@pytest.mark.parametrize(("near", "far"), [(0.1, 2.0), (2.0, 2.3), (3.0, 3.001)])
def test_gaussians_and_multisamples_have_the_frustums_moments(near, far, generator):
    drawn = points_in_frustum(near, far)
    mean, covariance = frustum_gaussians(RAY, between(near, far))
    np.testing.assert_allclose(mean[:, 0], drawn.mean(1), atol=3e-3)
    np.testing.assert_allclose(covariance[..., 0], np.cov(drawn), atol=0.01 * np.cov(drawn).max())
    for rays in (RAY, Rays(RAY.origins, RAY.directions, RAY.pixel_angles, generator)):
        six = multisamples(rays, between(near, far))[0].flatten(1).numpy()
        np.testing.assert_allclose(six.mean(1), drawn.mean(1), atol=3e-3)
        along = RAY.directions[:, 0].numpy()
        pixel_angles = [
            (np.var(along @ each), np.var(each, axis=1).sum() - np.var(along @ each)) for each in (six, drawn)
        ]
        np.testing.assert_allclose(*pixel_angles, rtol=0.03)


@pytest.mark.parametrize("axes", [AXES, icosahedral_axes()], ids=["plain", "off-axis"])
def test_the_integrated_encoding_is_the_mean_of_the_plain_one(axes):
    mean, covariance = space_warps.LinearWarp(2).warp_gaussians(*frustum_gaussians(RAY, between(2.0, 2.3)))
    found = IntegratedPositionalEncoding(6, axes)(mean, covariance)[0].numpy()

    def mean_encoding(points):
        angles = np.concatenate([np.pi * 2**k * np.array(axes) @ (2 * points - 1) for k in range(6)])
        return np.concatenate([np.sin(angles), np.cos(angles)]).mean(1)

    gaussian = np.random.default_rng(0).multivariate_normal(mean[:, 0].numpy(), covariance[..., 0].numpy(), 40_000).T
    np.testing.assert_allclose(found, mean_encoding(gaussian), atol=0.015)
    # A frustum has edges, so its spectrum rings where the Gaussian's is gone.
    assert np.abs(found - mean_encoding(points_in_frustum(2.0, 2.3, 50_000) / 4 + 0.5)).mean() < 0.03
    assert np.abs(found).max() > 0.9 and np.abs(found[-3:]).max() < 0.01


def test_frequencies_are_octaves_of_pi():
    wanted = [0.5, -1, 0] + [f(math.pi * k * x) for f in (math.sin, math.cos) for k in (1, 2) for x in (0.5, -1, 0)]
    assert PositionalEncoding(2)(torch.tensor([[0.75], [0], [0.5]]), None)[0].tolist() == pytest.approx(
        wanted, abs=1e-6
    )


def test_the_icosahedrons_axes_are_21_and_evenly_spread():
    cosines = np.abs(np.array(icosahedral_axes()) @ np.transpose(icosahedral_axes()))
    assert np.diag(cosines) == pytest.approx(np.ones(21))
    assert np.degrees(np.arccos((cosines - np.eye(21)).max(1))) == pytest.approx(31.72, abs=0.01)


def test_gaussians_are_contracted_through_the_jacobian(generator):
    def contract(point):
        return (point if point.norm() < 1 else (2 - 1 / point.norm()) * point / point.norm()) / 4 + 0.5

    means = torch.randn(3, 12, generator=generator, dtype=torch.float64) * torch.logspace(-1, 2, 12)
    roots = torch.randn(12, 3, 3, generator=generator, dtype=torch.float64)
    warped, covariances = space_warps.contract_gaussians(means, (roots @ roots.mT).permute(1, 2, 0))
    for index, root in enumerate(roots):
        carried = torch.autograd.functional.jacobian(contract, means[:, index]) @ root
        torch.testing.assert_close(warped[:, index], contract(means[:, index]))
        torch.testing.assert_close(covariances[..., index], carried @ carried.T, rtol=1e-6, atol=1e-14)


def test_ndc_keeps_rays_straight_and_spaces_disparity_evenly():
    ray = Rays(torch.tensor([[0.3], [-0.2], [2]]), torch.tensor([[0.36], [0.48], [-0.8]]), torch.ones(1))
    warp = space_warps.NdcWarp(((1, 0, 0, 0), (0, 1, 0, 0), (0, 0, 1, -2)), near=0.5)
    distances = DisparitySpacing(0.6)(ray, torch.linspace(0, 0.999, 9)[None])
    warped, stretch = warp(ray.origins + ray.directions * distances)
    torch.testing.assert_close(warped.diff(), warped.diff()[:, :1].expand(3, 8))
    assert warped[:, -1].tolist() == pytest.approx([0.5 + 0.45 / 2, 0.5 + 0.6 / 2, 1], abs=2e-3)
    assert stretch.tolist() == pytest.approx((0.5 / (0.8 * distances[0]) ** 2).tolist(), rel=1e-4)


def test_a_ray_is_sampled_where_it_crosses_the_cube_and_a_miss_has_no_length():
    rays = Rays(torch.tensor([[-3.0, -3], [0, 2], [0, 0]]), torch.tensor([[1.0, 1], [0, 0], [0, 0]]), torch.ones(2))
    assert UniformSpacing(0.5)(rays, torch.tensor([[0, 0.5, 1]] * 2)).tolist() == [[2, 3, 4], [0.5] * 3]


def test_density_noise_is_for_training_alone(generator):
    activation, raw, lengths = Relu(3, noise_std=0.5), torch.zeros(50_000, 1), torch.full((50_000,), 1e-3)
    assert not activation.alphas(raw, lengths, None)[0].any()
    assert activation.alphas(raw, lengths, generator)[0].mean() == pytest.approx(
        3e-3 * 0.5 / math.sqrt(2 * math.pi), rel=0.03
    )


def test_nerf_has_the_papers_sizes_and_a_late_direction(generator):
    density, color, sampler, *_ = Nerf().compose(
        SceneInfo(SceneBox(0, 0, 0, 1, 0.1, 3, 0.01, True), (1, 1, 1)), generator
    )
    assert [len(matrix) for matrix in density.head.matrices] == [63, 256, 256, 256, 256, 319, 256, 256, 256]
    assert [tuple(matrix.shape) for matrix in color.head.matrices] == [(256 + 27, 128), (128, 3)]
    sampling = sampler(
        Rays(RAY.origins.float(), RAY.directions.float(), RAY.pixel_angles), density, torch.tensor([0.5])
    )
    assert sampling.samples.lengths.shape == (1, 64 + 128) and sampling.samples.lengths.min() >= 0
    assert sampling.coarse[0] == 1 and sampler.coarse[0] is not density


def test_mip_nerfs_max_blur():
    assert max_blur(torch.tensor([[4.0, 0, 0, 2, 0, 0]])).tolist() == [[4, 2, 1, 2, 1, 0]]


@pytest.mark.parametrize("reach", [0.003, 0.1])
def test_blurred_weights_are_those_of_shaken_samples(reach, generator):
    edges, new_edges = (torch.rand(1, count, generator=generator).sort().values for count in (9, 14))
    edges[0, 4] = edges[0, 3]
    weights, random = torch.rand(1, 8, generator=generator) * (edges.diff() > 0) / 8, np.random.default_rng(0)
    places = edges[0, :-1].numpy() + edges.diff()[0].numpy() * random.random((50_000, 8))
    shaken = places + random.uniform(-reach, reach, places.shape)
    truth = np.histogram(shaken, new_edges[0].numpy(), weights=weights.expand(50_000, 8).numpy())[0] / 50_000
    np.testing.assert_allclose(blurred_weights(edges, weights, reach, new_edges)[0], truth, atol=1e-3)


def trilinear(volume, points):
    """`volume` is [z, y, x]."""
    return map_coordinates(volume.detach().numpy(), (points.flip(0) * (len(volume) - 1)).numpy(), order=1)


def test_blending_has_the_gradients_of_finite_differences(generator):
    table, points = (torch.rand(*shape, generator=generator).double().requires_grad_() for shape in ((27, 2), (3, 9)))
    assert torch.autograd.gradcheck(lambda table, points: interpolate(table, *cell_corners(points, 2)), (table, points))


@pytest.mark.parametrize(("decomposition", "sums"), [(VECTOR_MATRIX, "yx,z zx,y zy,x"), (CANDECOMP, "x,y,z")])
def test_factors_are_their_dense_grid_before_and_after_upsampling(decomposition, sums, generator):
    factors, points = (
        TensorFactors(GrowthConfig((4, 8), (0.5,)), decomposition, 2, 0, generator),
        torch.rand(3, 50, generator=generator),
    )
    tables, truth = iter(factors.tables), []
    for term in sums.split():
        parts = [next(tables).T.reshape(2, *[5] * len(axes)) for axes in term.split(",")]
        truth += [trilinear(torch.einsum(f"{term}->zyx", *(part[k] for part in parts)), points) for k in range(2)]
    np.testing.assert_allclose(factors(points, None).detach().T, truth, atol=1e-7)
    assert not factors.is_due(0.4) and factors.is_due(0.5)
    factors.grow()
    np.testing.assert_allclose(factors(points, None).detach().T, truth, atol=1e-7)
    assert factors.cells == 8 and not factors.is_due(1)


def test_voxels_interpolate_and_keep_their_values_where_they_are_subdivided(generator):
    voxels, points = (
        SparseVoxels(VoxelConfig((8, 16), (0.5,), 0, (0, 0), 0.1, 0.2), None),
        torch.rand(3, 2000, generator=generator),
    )
    volume = voxels.densities.detach().view(9, 9, 9)
    volume[1:4, 2:5, 5:8] = 1 + torch.rand(3, 3, 3, generator=generator)
    voxels.harmonics.detach().normal_(generator=generator)
    truth = np.array([trilinear(volume, points), trilinear(voxels.harmonics[:, 2].view(9, 9, 9), points)])

    def found():
        return torch.stack([voxels(points, None)[:, 0], voxels.sh_features(points, None)[:, 2]]).detach().numpy()

    np.testing.assert_allclose(found(), truth, atol=1e-5)
    voxels.grow()
    offsets = (8 * points.T - torch.tensor([6, 3, 2])).abs().amax(1).numpy()
    np.testing.assert_allclose(found()[:, offsets < 2], truth[:, offsets < 2], atol=1e-5)
    assert not found()[:, offsets > 3].any() and len(voxels.densities) < 0.3 * 17**3


def test_total_variation_is_the_mean_slope(generator):
    voxels = SparseVoxels(VoxelConfig((4,), (), 0, (2.0, 0.0), 0.1, 0.2), None)
    volume = voxels.densities.detach().normal_(generator=generator).view(5, 5, 5).numpy()
    slopes = [
        math.dist([volume[tuple(np.minimum(at + step, 4))] for step in np.eye(3, dtype=int)], [volume[at]] * 3)
        for at in product(range(5), repeat=3)
    ]
    assert sum(voxels.losses(generator).values()).item() == pytest.approx(2 * np.mean(slopes) * 4 / 256, rel=0.03)


def test_harmonic_colour_is_a_sum_of_scipys_harmonics(generator):
    x, y, z = RAY.directions[:, 0].tolist()
    complex_terms = [
        (m, sph_harm_y(n, abs(m), math.acos(z), math.atan2(y, x))) for n in range(3) for m in range(-n, n + 1)
    ]
    basis = [(term.imag if m < 0 else term.real) * (math.sqrt(2) if m else 1) for m, term in complex_terms]
    features = 0.1 * torch.randn(1, 27, generator=generator, dtype=torch.float64)
    truth = 0.5 + features.view(3, 9).numpy() @ basis
    np.testing.assert_allclose(ShColor(1)(features, RAY, between(1, 2))[0], truth)


@pytest.mark.parametrize("mixed", [True, False])
def test_a_deep_mlp_multiplies_in_bfloat16_only_on_a_gpu(mixed):
    pytest.importorskip("triton", reason="Triton has no build for this system")
    generator = torch.Generator().manual_seed(0)
    network, inputs = Mlp(9, [80] * 4, 3, generator, skip=2, mixed=mixed), torch.randn(50, 9, generator=generator)
    exact = network(inputs).detach()
    with mock_cuda():
        outputs = network.to(CUDA)(inputs.to(CUDA))
        outputs.sum().backward()
        error = float((outputs.detach().cpu() - exact).abs().sum() / exact.abs().sum())
    assert 1e-4 < error < 0.02 if mixed else error == 0
    assert outputs.dtype == network.matrices[0].grad.dtype == torch.float32
    assert not torch.backends.cuda.matmul.allow_tf32
