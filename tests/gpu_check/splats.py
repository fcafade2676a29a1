"""The splat kernels on a real GPU."""

from dataclasses import replace
from functools import partial

import torch

from nvs.kernels.graphs import StepGraphs
from nvs.kernels.ops.l1_ssim import photometric_loss
from nvs.kernels.ops.projection import project_splats, zero_moments
from nvs.kernels.ops.rasterize import bin_splats, rasterize
from nvs.kernels.selftest.compare import relative_errors
from nvs.kernels.selftest.splats import training_step
from nvs.kernels.splat_layout import DENSIFY_STATS, AdamUpdate, LearningRates
from nvs.models.registry import make_method
from nvs.training.loop import plan_batch, take_steps
from tests.gpu_check.measuring import host_waits, stage_times, train_with_and_without_graphs, training_set
from tests.kernels import comparisons


def compare_with_references(device):
    for seed in range(4):
        comparisons.compare_projection(device, seed, degree=3 - seed, moves=seed % 2)
        comparisons.compare_adam(device, seed, degree=3 - seed)
        comparisons.compare_area_gradient(device, seed)
    for count in (48, 400, 9600):
        comparisons.compare_binning(device, count, count)
    if device.type != "cpu":
        comparisons.compare_bin_limits(device)
    for scene in ({}, {"width": 64, "height": 32}, {"width": 3, "height": 70}, {"count": 320, "size": 0.3}):
        for geometry in (False, True):
            comparisons.compare_rasterizer(device, 0, geometry, **scene)
    for width, height in ((1, 1), (7, 30), (96, 16), (200, 270)):
        for alpha, masked in ((False, False), (True, False), (True, True)):
            comparisons.compare_loss(device, width, width, height, alpha, masked)
        comparisons.compare_consistency(device, width, width, height)
        comparisons.compare_exposure(device, width, width, height)
    comparisons.compare_fusion(device, 0, 100)
    comparisons.compare_patch_scores(device, 0, 1001)
    comparisons.compare_selection(device, 0)
    comparisons.compare_broken_splats(device)
    comparisons.compare_nothing_in_view(device)


def _large_scene(device, count, width, height):
    """(table, pose, lens, photo). Splats shrink as they multiply, so that rays pass through many of them."""
    table, pose, lens = comparisons.random_scene(0, count, width, height, size=1.5 / count**0.5)
    photo = torch.randint(256, (3, height, width), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    return table.to(device), pose.to(device), lens, photo.to(device)


def look_for_races(device, sizes):
    """Against the CPU, a few pixels fall on the other side of a threshold. Between repeats, only the order of the
    atomic additions may change, and the forward pass has none."""
    for index, size in enumerate(sizes.scenes):
        scene, geometry = _large_scene(device, *size), index % 2 == 0
        first = training_step(*scene, geometry)
        found = relative_errors(first, training_step(*_large_scene("cpu", *size), geometry))
        print(f"  {_name(size)}, from the CPU:", ", ".join(f"{name} {share:.0e}" for name, share in found.items()))
        assert all(share < 2e-2 for share in found.values()), "the GPU differs from the CPU"
        for _ in range(sizes.repeats):
            again = training_step(*scene, geometry)
            assert all(torch.equal(again[name], first[name]) for name in ("image", "loss")), "a forward pass varies"
            found = relative_errors(again, first)
            assert all(share < 1e-3 for share in found.values()), f"a backward pass varies: {found}"
            torch.testing.assert_close(
                again["densification statistics"], first["densification statistics"], rtol=1e-3, atol=1e-9
            )  # a lost addition shows


def count_host_waits(device, root):
    data = training_set(device, root)
    step = partial(take_steps, make_method("splat").start(data, 0, None), plan_batch(0, 0, 0.0, len(data.photos)))
    step()  # brings the photo to the device, and counts the pairs
    assert not host_waits(step), "a step should not wait"


def check_graphs(device, root, sizes):
    """The same steps, between two rounds of densification, with and without graphs."""
    method, data = make_method("splat").updated({"densify_rounds": 0}), training_set(device, root)
    train_with_and_without_graphs(method, data, sizes.steps, lambda trainer: trainer.gpu_steps.graphs)

    # CUDA invalidates a capture that waits for the device, and the steps after that must still run.
    graphs, total = StepGraphs(device), torch.zeros(1, device=device)
    for _ in range(8):
        graphs.run((), lambda: total.fill_(total.item() + 1).clone(), [], [total])
    assert not graphs.enabled and total.item() == 8, "a capture that failed was not survived"


def _stages_of_a_step(table, pose, lens, photo, update, densify_stats):
    projected = project_splats(table, pose, lens, 3, update)
    yield "project"
    tiles = bin_splats(projected)
    yield "bin"
    records = projected.records.detach().requires_grad_()
    planes = rasterize(replace(projected, records=records), tiles, comparisons.BACKGROUND, densify_stats=densify_stats)
    yield "rasterise"
    loss, _ = photometric_loss(planes, photo, None, comparisons.BACKGROUND, 0.2)
    yield "loss"
    (d_records,) = torch.autograd.grad(loss, records)
    yield "rasterise backward"
    projected.records.backward(d_records)
    yield "project backward and Adam"


def time_stages(device, sizes):
    for size in sizes.scenes:
        table, pose, lens, photo = _large_scene(device, *size)
        update = AdamUpdate(
            zero_moments(table), zero_moments(table), LearningRates(*[0.0] * len(LearningRates._fields))
        )
        step = partial(
            _stages_of_a_step,
            table.requires_grad_(),
            pose,
            lens,
            photo,
            update,
            table.new_zeros(size[0], DENSIFY_STATS),
        )
        pairs = int(bin_splats(project_splats(table, pose, lens, 0)).starts[-1])
        print(f"  {_name(size)}, {pairs:,} pairs, in ms: {stage_times(device, step, sizes.repeats)}")


def _name(size):
    return "{:,} splats at {}x{}".format(*size)
