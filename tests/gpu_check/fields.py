"""The field kernels on a real GPU."""

from dataclasses import replace
from functools import partial

import torch

from nvs.kernels.field_layout import FEATURES, grid_levels, weight_count
from nvs.kernels.ops.adam import sparse_adam_step
from nvs.kernels.ops.compositing import distortion_loss, ray_sums, ray_weights
from nvs.kernels.ops.hash_grid import hash_encode
from nvs.kernels.ops.marching import clearance_grid, march
from nvs.kernels.ops.mlp import mlp, network_fault
from nvs.kernels.ops.proposal import interlevel_loss, resample
from nvs.kernels.selftest.compare import RandomInputs, relative_errors
from nvs.kernels.selftest.fields import NETWORKS, run_field_kernels
from nvs.models.registry import make_method
from nvs.training.loop import plan_batch, take_steps
from tests.gpu_check.measuring import host_waits, stage_times, train_with_and_without_graphs, training_set
from tests.kernels import field_comparisons as comparisons
from tests.kernels import fused_step_comparisons as fused

_SAMPLES = 32  # of a ray, when timing


def compare_with_references(device):
    for count in (1, 255, 1300):
        comparisons.compare_hash_grid(device, count, count)
    comparisons.compare_broken_points(device)
    comparisons.compare_image_level(device)
    for widths in (*(widths for widths, _ in NETWORKS), (48, 32, 64), (48, 64, 64, 16)):
        # In float32 a single ReLU that rounding switches would fail, so those have few rows.
        for count, outputs, mixed in ((1, 1, False), (130, widths[-1], False), (5001, 3, True)):
            fault = device.type != "cpu" and network_fault(device, widths, mixed)
            assert not fault, fault  # or the comparison would see torch's products in place of the kernel
            comparisons.compare_mlp(device, count, widths, outputs, mixed)
    for seed in range(3):
        comparisons.compare_marching(device, seed, 700)
    for rays, longest, channels in ((1, 1, 1), (9, 70, 3), (1100, 3, 2), (17, 300, 5)):
        comparisons.compare_compositing(device, 0, rays, longest, channels)
    for rays, bins, count in ((3, 1, 4), (300, 40, 12), (20, 9, 33)):
        comparisons.compare_histograms(device, 0, rays, bins, count)
    for count in (70, 70_001):
        comparisons.compare_sparse_adam(device, count)
        comparisons.compare_sparse_rmsprop(device, count)
    comparisons.compare_no_samples(device)
    fused.compare_rays(device, 4100)
    for sizes in ((1, 1, 1, 0), (180, 24, 1, 1.5), (3, 301, 16, 0.7)):
        fused.compare_bins(device, *sizes)
    fused.compare_marched_field(device, 300, 3.5, 0.02)
    for sizes in ((2, 1, 0), (19, 40, 0.8)):
        fused.compare_shading(device, *sizes)
    for sizes in ((1, 1, 16, 3), (20, 30, 1, 130), (20, 30, 16, 130)):
        fused.compare_picks(device, *sizes)
    fused.compare_empty_space(device)


def look_for_races(device, sizes):
    """Many samples add to each entry of the self-test's table, in any order. All else must repeat exactly: even
    the MLPs' gradients, which are sums of whole numbers."""
    first = run_field_kernels(device, rays=sizes.rays)
    found = relative_errors(first, run_field_kernels(torch.device("cpu"), rays=sizes.rays))
    worst = max(found, key=found.get)
    print(f"  {len(first['blending']):,} samples; furthest from the CPU is the {worst}, by {found[worst]:.0e}")
    assert all(share < 1e-3 for share in found.values()), f"the GPU differs from the CPU: {found}"
    for _ in range(sizes.repeats):
        for name, again in run_field_kernels(device, rays=sizes.rays).items():
            if name.endswith("by its table"):
                torch.testing.assert_close(again, first[name], rtol=1e-4, atol=5e-3)  # a lost addition shows
            else:
                assert torch.equal(again, first[name]), f"the {name} varies"


def count_host_waits(device, root):
    data = training_set(device, root)
    trainer = make_method("field").start(data, 0, None)
    step = partial(take_steps, trainer, plan_batch(0, 0, 0.0, len(data.photos)))
    step()
    most = 1 if trainer.model.box.bounded else 0
    assert len(host_waits(step)) <= most, f"a step of this capture should wait at most {most} times"


def check_graphs(device, root, sizes):
    """Only steps that sample by proposals are captured, so the project is not taken for an object with alpha."""
    data = replace(training_set(device, root), has_alpha=False)
    method = make_method("field").updated({"num_rays": max(sizes.rays, 256)})
    train_with_and_without_graphs(method, data, sizes.steps, lambda trainer: trainer.graphs)


def _timed_stages(draws, rays):
    """For `stage_times`: each kernel on short rays, whose samples are neighbours as they are in training."""
    count = rays * _SAMPLES
    levels, entries = grid_levels([16 << level for level in range(8)], 1 << 18)
    levels, table = levels.to(draws.device), draws.uniform(entries, FEATURES).requires_grad_()
    gradient, first, second = (torch.zeros_like(table) for _ in range(3))
    origins, directions = draws.uniform(3, rays), draws.uniform(3, rays) - 0.5
    edges = (draws.uniform(rays, _SAMPLES + 1) + 0.5).cumsum(1) / (8 * _SAMPLES)
    points = (origins[..., None] + directions[..., None] * edges[:, 1:]).flatten(1)
    networks = [(widths, (draws.uniform(weight_count(widths)) - 0.5).requires_grad_()) for widths, _ in NETWORKS]
    slopes, alphas = draws.uniform(count, 32), (draws.uniform(count) / 8).requires_grad_()
    inputs = {width: draws.uniform(count, width) for width in (3, 16, 32)}
    clearance, steps = clearance_grid(draws.uniform(128, 128, 128) < 0.1), (draws.uniform(rays) * 512).int()
    starts = torch.arange(rays + 1, device=draws.device).int() * _SAMPLES
    footprints, middles, lengths = torch.zeros_like(alphas), edges[:, 1:].flatten(), edges.diff().flatten()

    def stages():
        march(clearance, origins * 128, directions / 2, steps)
        yield "march"
        features = hash_encode(table, levels, points, footprints, gradient)
        yield "hash grid"
        features.backward(slopes)
        yield "table gradient"
        hash_encode(table.detach(), levels, points.detach().requires_grad_(), footprints).backward(slopes)
        yield "hash grid and point gradient"
        for widths, weights in networks:
            outputs = mlp(inputs[widths[0]], weights, widths, 16)
            yield f"MLP {'-'.join(map(str, widths))}"
            outputs.backward(inputs[16])
            yield f"MLP {'-'.join(map(str, widths))} backward"
        weights = ray_weights(alphas, starts)
        (ray_sums(weights, inputs[3], starts).sum() + distortion_loss(weights, middles, lengths, starts)).backward()
        yield "compositing in both passes"
        weights = weights.detach().view(rays, _SAMPLES)
        interlevel_loss(resample(edges, weights, _SAMPLES, origins[0], 0.01), weights, edges, weights)
        yield "histograms"
        sparse_adam_step(table, gradient, first, second, 0.0, 0.0)
        yield "Adam"

    return stages


def time_stages(device, sizes):
    figures = stage_times(device, _timed_stages(RandomInputs(device), sizes.rays), sizes.repeats)
    print(f"  {sizes.rays * _SAMPLES:,} samples, in ms: {figures}")
