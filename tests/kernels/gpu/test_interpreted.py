"""The GPU splat kernels' results, from Triton's interpreter. It is slow, so scenes are small."""

import numpy as np
import pytest
import torch

from nvs.kernels.selftest.compare import relative_errors
from nvs.kernels.selftest.splats import run_splat_kernels
from nvs.kernels.splat_layout import MOMENT_ROWS, ROWS
from tests.kernels import comparisons
from tests.kernels.gpu import scenarios
from tests.support.small_project import small_project


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return small_project(tmp_path_factory.mktemp("tiny"), alpha=True, count=8, size=(32, 16))


@pytest.mark.parametrize("degree", range(4))
def test_projection(compare, degree):
    compare(comparisons.compare_projection, "cpu", degree, degree, degree % 2)


@pytest.mark.parametrize(("degree", "kept"), [(0, MOMENT_ROWS), (2, MOMENT_ROWS), (3, MOMENT_ROWS), (2, ROWS)])
def test_adam(compare, degree, kept):
    compare(comparisons.compare_adam, "cpu", degree, degree, kept)


def test_the_overdraw_penalty(compare):
    compare(comparisons.compare_area_gradient, "cpu", 1)


@pytest.mark.parametrize("count", [48, 256, 1040])
def test_binning_drops_only_pairs_that_miss(compare, count):
    assert compare(comparisons.compare_binning, "cpu", count, count) > 0


def test_binning_within_limits(compare):
    compare(comparisons.compare_bin_limits, "cpu")


@pytest.mark.parametrize(
    ("geometry", "scene"),
    [
        (False, {"width": 35, "height": 20}),
        (True, {"width": 3, "height": 37, "count": 48}),
        (True, {"width": 16, "height": 16, "count": 272, "size": 0.5}),  # opaque before the list ends
    ],
)
def test_rasterizer(compare, geometry, scene):
    compare(comparisons.compare_rasterizer, "cpu", 0, geometry, **scene)


@pytest.mark.parametrize(
    ("width", "height", "alpha", "masked"), [(1, 1, False, True), (22, 16, False, False), (27, 53, True, True)]
)
def test_loss(compare, width, height, alpha, masked):
    compare(comparisons.compare_loss, "cpu", width, width, height, alpha, masked)


@pytest.mark.parametrize("width", [36, 37])
def test_exposure(compare, width):
    compare(comparisons.compare_exposure, "cpu", 0, width, 20)


def test_consistency(compare):
    compare(comparisons.compare_consistency, "cpu", 0, 37, 20)


def test_fusion(compare):
    compare(comparisons.compare_fusion, "cpu", 9, 9)


def test_patch_scores(compare):
    compare(comparisons.compare_patch_scores, "cpu", 1, 101)


def test_selection(compare):
    compare(comparisons.compare_selection, "cpu", 0)


def test_broken_splats(compare):
    compare(comparisons.compare_broken_splats, "cpu")


def test_nothing_in_view(compare):
    compare(comparisons.compare_nothing_in_view, "cpu")


def test_the_first_use_check_passes_with_room_to_spare(interpreter_worker):
    results = {name: torch.from_numpy(values) for name, values in interpreter_worker(scenarios.workload, True).items()}
    found = relative_errors(results, run_splat_kernels(torch.device("cpu"), geometry=True))
    assert all(difference < 1e-4 for difference in found.values()), found
    assert any(found.values())  # or the CPU's kernels ran both times


def test_training_with_densification_agrees_with_the_cpu(interpreter_worker, project):
    losses, counts, picture = interpreter_worker(scenarios.short_training, project, on_gpu=True)
    cpu_losses, cpu_counts, cpu_picture = scenarios.short_training(project, on_gpu=False)
    assert counts == cpu_counts
    assert counts[-1] > counts[0]
    np.testing.assert_allclose(losses, cpu_losses, rtol=1e-3)
    np.testing.assert_allclose(picture, cpu_picture, atol=5e-3)


@pytest.mark.parametrize("geometry", [False, True])
def test_replayed_steps_agree_with_the_cpu(interpreter_worker, project, geometry):
    replays, results = interpreter_worker(scenarios.replayed_training, project, on_gpu=True, geometry=geometry)
    assert replays == 3
    for name, expected in scenarios.replayed_training(project, on_gpu=False, geometry=geometry)[1].items():
        assert np.abs(results[name] - expected).sum() < 1e-3 * np.abs(expected).sum(), name


def test_a_step_that_overflows_its_buffers_does_nothing_and_the_next_has_room(interpreter_worker, project):
    _, overflowing, (error, changed) = interpreter_worker(scenarios.overflowing_step, project)
    assert overflowing == (-1, False)
    assert error > 0 and changed
