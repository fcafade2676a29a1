import pytest
import torch

from nvs.kernels.field_layout import FEATURES, grid_levels
from nvs.kernels.ops.hash_grid import hash_encode
from tests.kernels import field_comparisons as comparisons


@pytest.mark.parametrize(("seed", "count"), [(0, 1), (1, 127), (2, 1300)])
def test_hash_grid(seed, count):
    comparisons.compare_hash_grid("cpu", seed, count)


def test_broken_points():
    comparisons.compare_broken_points("cpu")


def test_dense_levels_interpolate_as_grid_sample_does():
    levels, entries = grid_levels([6], 512)
    table, points = comparisons.noise(entries, FEATURES), comparisons.uniform(3, 200)
    volume = table[: 7**3].T.reshape(1, FEATURES, 7, 7, 7)
    truth = torch.nn.functional.grid_sample(volume, (2 * points.T - 1).view(1, 1, 1, -1, 3), align_corners=True)
    comparisons.assert_close(hash_encode(table, levels, points, torch.zeros(200)), truth.view(FEATURES, -1).T)


@pytest.mark.parametrize("axis", range(3))
def test_hashing_spreads_a_flat_surface_over_the_table(axis):
    """As many vertices as entries, thrown at random, would reach 1 - 1/e of them."""
    levels, entries = grid_levels([127], 2**14)
    table = torch.zeros(entries, FEATURES, requires_grad=True)
    points = torch.cartesian_prod(torch.arange(128.0), torch.arange(128.0), torch.zeros(1)).T.roll(axis, 0) / 127
    hash_encode(table, levels, points, torch.zeros(2**14)).sum().backward()
    assert (table.grad[:, 0] > 0.5).float().mean() > 0.55


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize(
    ("count", "widths", "outputs"),
    [(1, (16, 16), 1), (130, (32, 64, 16), 16), (2100, (32, 64, 64, 16), 3), (64, (48, 32, 16, 48, 64), 20)],
)
def test_mlp(count, widths, outputs, mixed):
    comparisons.compare_mlp("cpu", count, widths, outputs, mixed)


@pytest.mark.parametrize("seed", range(3))
def test_marching(seed):
    comparisons.compare_marching("cpu", seed, 700)


@pytest.mark.parametrize(("rays", "longest", "channels"), [(1, 1, 1), (9, 70, 3), (1100, 3, 2)])
def test_compositing(rays, longest, channels):
    comparisons.compare_compositing("cpu", 0, rays, longest, channels)


@pytest.mark.parametrize(("rays", "bins", "count"), [(3, 1, 4), (300, 40, 12), (20, 9, 33)])
def test_histograms(rays, bins, count):
    comparisons.compare_histograms("cpu", 0, rays, bins, count)


@pytest.mark.parametrize("count", [70, 70_001])
def test_sparse_adam(count):
    comparisons.compare_sparse_adam("cpu", count)


@pytest.mark.parametrize("entries", [21, 17_001])
def test_sparse_rmsprop(entries):
    comparisons.compare_sparse_rmsprop("cpu", entries)


def test_no_samples():
    comparisons.compare_no_samples("cpu")
