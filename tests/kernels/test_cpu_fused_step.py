import pytest
import torch

from nvs.kernels.cpu import hash_field
from nvs.kernels.ops.field_step import pick_samples
from tests.kernels import fused_step_comparisons as comparisons


@pytest.mark.parametrize("count", [1, 4100])
def test_rays(count):
    comparisons.compare_rays("cpu", count)


@pytest.mark.parametrize(("count", "bins", "outputs", "half_way"), [(1, 1, 1, 0), (180, 24, 1, 1.5), (3, 301, 16, 0.7)])
def test_bins(count, bins, outputs, half_way):
    comparisons.compare_bins("cpu", count, bins, outputs, half_way)


def test_marching_stops_where_rays_turn_opaque():
    assert comparisons.compare_marched_field("cpu", 300, 3.5, 0.02) < 0.8


def test_marching_finds_room_for_more_samples_than_it_expected(monkeypatch):
    monkeypatch.setattr(hash_field, "_FIRST_CAPACITY", 0)
    assert comparisons.compare_marched_field("cpu", 1030, 0.0, 0.0) == 1


@pytest.mark.parametrize(("count", "longest", "half_way"), [(2, 1, 0), (19, 40, 0.8), (1030, 2, 0)])
def test_shading(count, longest, half_way):
    comparisons.compare_shading("cpu", count, longest, half_way)


@pytest.mark.parametrize(("rays", "longest", "columns", "count"), [(1, 1, 16, 3), (40, 30, 16, 90), (900, 20, 1, 4000)])
def test_picks(rays, longest, columns, count):
    comparisons.compare_picks("cpu", rays, longest, columns, count)


def test_picks_estimate_the_whole_gradient_without_bias():
    field, samples = comparisons.random_field(16, 0.0), comparisons.random_samples(1, 12, 16)
    (grads, whole), rays, mean = comparisons.random_gradients(samples), comparisons.random_rays(1), torch.zeros(12, 16)
    for offset in (torch.arange(400) + 0.5).div(400).split(1):
        picked = pick_samples(field, rays, samples, grads, 5, offset)
        mean[(picked.distances[:, None] - samples.middles).abs().argmin(1)] += picked.d_outputs / 400
    assert (mean - whole).abs().sum() < 0.01 * whole.abs().sum()


def test_empty_space():
    comparisons.compare_empty_space("cpu")
