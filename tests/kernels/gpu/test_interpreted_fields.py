"""The GPU field kernels' results, from Triton's interpreter. Sizes lie just past those of a block."""

import numpy as np
import pytest
import torch

from nvs.kernels.ops.mlp import mlp
from nvs.kernels.selftest.compare import relative_errors
from nvs.kernels.selftest.field_step import run_fused_step_kernels
from nvs.kernels.selftest.fields import run_field_kernels
from tests.kernels import field_comparisons as comparisons
from tests.kernels import fused_step_comparisons as fused
from tests.kernels.gpu import field_scenarios as scenarios
from tests.support.small_project import small_project


@pytest.fixture(scope="module")
def projects(tmp_path_factory):
    """By the sampler that a field takes for each."""
    return {
        sampler: small_project(tmp_path_factory.mktemp(sampler), alpha=alpha, count=8, size=(32, 24))
        for sampler, alpha in (("OccupancySampler", True), ("ProposalSampler", False))
    }


@pytest.mark.parametrize("count", [1, 300])
def test_hash_grid(compare, count):
    compare(comparisons.compare_hash_grid, "cpu", count, count)


def test_a_level_that_is_a_picture(compare):
    compare(comparisons.compare_image_level, "cpu")


def test_broken_points(compare):
    compare(comparisons.compare_broken_points, "cpu")


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize(
    ("count", "widths", "outputs"),
    [(1, (16, 16), 1), (130, (32, 64, 16), 16), (330, (32, 64, 64, 16), 3), (64, (48, 32, 16, 48, 64), 20)],
)
def test_mlp(compare, count, widths, outputs, mixed):
    compare(comparisons.compare_mlp, "cpu", count, widths, outputs, mixed)


def test_a_mixed_mlp_rounds_to_bfloat16(compare):
    inputs, weights = comparisons.noise(5, 16), comparisons.noise(256, seed=1)
    truth = inputs.bfloat16().float() @ weights.bfloat16().float().view(16, 16)
    comparisons.assert_close(compare(mlp, inputs, weights, (16, 16), 16), truth)


def test_marching(compare):
    compare(comparisons.compare_marching, "cpu", 0, 80)


@pytest.mark.parametrize(("rays", "longest", "channels"), [(1, 1, 1), (9, 70, 3), (12, 32, 2)])
def test_compositing(compare, rays, longest, channels):
    compare(comparisons.compare_compositing, "cpu", 0, rays, longest, channels)


@pytest.mark.parametrize(("rays", "bins", "count"), [(3, 1, 4), (43, 40, 12), (20, 16, 33)])
def test_histograms(compare, rays, bins, count):
    compare(comparisons.compare_histograms, "cpu", 0, rays, bins, count)


@pytest.mark.parametrize("count", [70, 4099])
def test_sparse_adam(compare, count):
    compare(comparisons.compare_sparse_adam, "cpu", count)


def test_sparse_rmsprop(compare):
    compare(comparisons.compare_sparse_rmsprop, "cpu", 300)


def test_no_samples(compare):
    compare(comparisons.compare_no_samples, "cpu")


@pytest.mark.parametrize(
    ("comparison", "sizes"),
    [
        (fused.compare_rays, (260,)),
        (fused.compare_bins, (1, 1, 1, 0)),
        (fused.compare_bins, (16, 16, 1, 1.5)),
        (fused.compare_bins, (9, 31, 16, 0.7)),
        (fused.compare_marched_field, (24, 3.5, 0.02)),
        (fused.compare_shading, (2, 1, 0)),
        (fused.compare_shading, (9, 35, 0.8)),
        (fused.compare_picks, (1, 1, 16, 3)),
        (fused.compare_picks, (20, 30, 1, 130)),
        (fused.compare_picks, (20, 30, 16, 130)),
        (fused.compare_empty_space, ()),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_the_fused_step(compare, comparison, sizes):
    compare(comparison, "cpu", *sizes)


@pytest.mark.parametrize(("run", "limit"), [(run_field_kernels, 1e-5), (run_fused_step_kernels, 1e-4)])
def test_the_first_use_check_passes_with_room_to_spare(interpreter_worker, run, limit):
    results = {name: torch.from_numpy(values) for name, values in interpreter_worker(scenarios.workload, run).items()}
    found = relative_errors(results, run(torch.device("cpu")))
    assert all(difference < limit for difference in found.values()), found
    assert any(found.values())  # or the CPU's kernels ran both times


def test_the_self_test_of_a_network_passes_its_kernel_and_catches_a_wrong_gradient(interpreter_worker):
    assert interpreter_worker(scenarios.fault_of_a_network, (48, 64, 16), spoil_backward=False) is None
    fault = interpreter_worker(scenarios.fault_of_a_network, (48, 64, 16), spoil_backward=True)
    assert "the gradient of the mixed MLP 48-64-16 by its weights differs" in fault


@pytest.mark.parametrize("is_fused", [True, False])
@pytest.mark.parametrize("sampler", ["OccupancySampler", "ProposalSampler"])
def test_training_agrees_with_the_cpu(interpreter_worker, projects, sampler, is_fused):
    used, losses, results = interpreter_worker(scenarios.short_training, projects[sampler], is_fused, on_gpu=True)
    _, cpu_losses, cpu_results = scenarios.short_training(projects[sampler], is_fused, on_gpu=False)
    assert used == sampler
    np.testing.assert_allclose(losses, cpu_losses, rtol=1e-3)
    for name, truth in cpu_results.items():
        assert np.abs(results[name] - truth).sum() < 5e-3 * np.abs(truth).sum(), name


@pytest.mark.parametrize(("sampler", "most"), [("OccupancySampler", 4), ("ProposalSampler", 0)])
def test_a_step_by_autograd_seldom_waits_for_the_gpu(interpreter_worker, projects, sampler, most):
    # For the samples of each of two rounds of probing, the rays that go on between them, and the samples that are kept.
    waits = interpreter_worker(scenarios.waits_in_a_step, projects[sampler])
    assert len(waits) <= most, waits


@pytest.mark.parametrize(("sampler", "most"), [("OccupancySampler", 1), ("ProposalSampler", 0)])
def test_a_fused_step_has_at_most_one_wait_and_60_operations(projects, sampler, most):
    for waits, launches in scenarios.work_of_fused_steps(projects[sampler]):
        assert len(waits) <= most, waits
        assert "_color_loss" in launches and len(launches) <= 60, launches


def test_steps_with_proposals_are_replayed_as_graphs_to_the_same_model(interpreter_worker, projects):
    (replays, replayed), (none, plain) = (
        interpreter_worker(scenarios.steps_with_graphs, projects["ProposalSampler"], enabled)
        for enabled in (True, False)
    )
    assert (replays, none) == (2, 0)
    np.testing.assert_array_equal(replayed, plain)
