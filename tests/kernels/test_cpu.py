from dataclasses import replace

import numpy as np
import pytest
import torch

from nvs.kernels import splat_layout as layout
from nvs.kernels.cpu.patch_lists import CHUNK
from nvs.kernels.cpu.runtime import buffers
from nvs.kernels.ops.l1_ssim import photometric_loss
from nvs.kernels.ops.projection import project_splats
from nvs.kernels.ops.rasterize import bin_splats, rasterize
from tests.kernels import comparisons, reference


@pytest.mark.parametrize("seed", range(8))
def test_projection(seed):
    comparisons.compare_projection("cpu", seed, degree=3 - seed % 4, moves=seed % 2)


@pytest.mark.parametrize("degree", [0, 2, 3])
@pytest.mark.parametrize("kept", [layout.MOMENT_ROWS, layout.ROWS])
def test_adam(degree, kept):
    comparisons.compare_adam("cpu", 0, degree, kept)


@pytest.mark.parametrize("seed", range(3))
def test_the_overdraw_penalty(seed):
    comparisons.compare_area_gradient("cpu", seed)


@pytest.mark.parametrize("count", [48, 400, 9600])  # sorted by insertion, in four passes, and in three
def test_binning(count):
    comparisons.compare_binning("cpu", count, count)


@pytest.mark.parametrize("geometry", [False, True])
@pytest.mark.parametrize(
    "scene", [{}, {"width": 64, "height": 32}, {"width": 3, "height": 70}, {"count": 320, "size": 0.3}, {"size": 0.02}]
)
@pytest.mark.parametrize("seed", range(2))
def test_rasterizer(seed, scene, geometry):
    comparisons.compare_rasterizer("cpu", seed, geometry, **scene)


@pytest.mark.parametrize(("width", "height"), [(1, 1), (7, 30), (96, 16), (101, 9), (200, 270)])
@pytest.mark.parametrize(("alpha", "masked"), [(False, False), (True, False), (True, True)])
def test_loss(width, height, alpha, masked):
    comparisons.compare_loss("cpu", width, width, height, alpha, masked)


@pytest.mark.parametrize(("width", "height"), [(1, 1), (7, 30), (200, 171)])
def test_exposure(width, height):
    comparisons.compare_exposure("cpu", width, width, height)


@pytest.mark.parametrize(("width", "height"), [(1, 1), (7, 30), (48, 16), (101, 37)])
def test_consistency(width, height):
    comparisons.compare_consistency("cpu", width, width, height)


@pytest.mark.parametrize("blocks", [9, 100])
def test_fusion(blocks):
    comparisons.compare_fusion("cpu", blocks, blocks)


def test_a_tile_with_more_pairs_than_are_listed_at_once():
    scene = {"count": 16000, "width": 16, "height": 12, "size": 0.01}
    table, pose, lens = comparisons.random_scene(0, **scene)
    assert bin_splats(project_splats(table, pose, lens, 0)).starts[1] > CHUNK
    comparisons.compare_rasterizer("cpu", 0, True, **scene)


def test_a_tolerance_leaves_out_little_and_the_gradient_is_of_what_was_drawn():
    table, pose, lens = comparisons.random_scene(0, count=800, width=90, height=70)
    projected = project_splats(table, pose, lens, 0)
    records, seen = comparisons.leaf(projected.records, "cpu"), projected.boxes[2] > 0
    exact = rasterize(projected, bin_splats(projected), (0, 0, 0))
    image = rasterize(replace(projected, records=records, tolerance=0.05), bin_splats(projected), (0, 0, 0))
    assert 1e-4 < (image - exact).abs().mean() < 0.02
    weights = comparisons.noise(3, 70, 90).abs()
    (image[:3] * weights).sum().backward()
    colors = slice(layout.COLOR, layout.COLOR + 3)  # The image is linear in them.
    comparisons.assert_close((records.grad * records)[seen, colors].sum(0), (image[:3] * weights).sum((1, 2)), 1e-5)


@pytest.mark.parametrize("seed", [0, 1])
def test_patch_scores(seed):
    comparisons.compare_patch_scores("cpu", seed, 301)


def test_selection():
    comparisons.compare_selection("cpu", 0)


def test_broken_splats():
    comparisons.compare_broken_splats("cpu")


def test_nothing_in_view():
    comparisons.compare_nothing_in_view("cpu")


def test_results_do_not_depend_on_the_number_of_threads():
    table, pose, lens = comparisons.random_scene(0, count=32000, width=200, height=150, size=0.02)
    photo = torch.randint(256, (3, 150, 200), dtype=torch.uint8)
    results, threads = [], torch.get_num_threads()
    try:
        for count in (1, 5):
            torch.set_num_threads(count)
            our_table, our_pose = comparisons.leaf(table, "cpu"), comparisons.leaf(pose, "cpu")
            loss, _ = photometric_loss(comparisons.draw(our_table, our_pose, lens), photo, None, (0, 0, 0), 0.2)
            loss.backward()
            results.append((loss, our_table.grad, our_pose.grad))
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(one, many) for one, many in zip(*results, strict=True))


def test_memory_is_recycled_only_after_its_last_view_is_gone():
    first = buffers.empty(123_456)
    address, view = first.data_ptr(), first[5:].numpy()
    del first
    second = buffers.empty(123_456)
    assert second.data_ptr() != address
    del view
    assert buffers.empty(123_000).data_ptr() == address


@pytest.mark.parametrize("seed", range(6))
def test_the_loss_is_the_same_where_it_skips_empty_space(seed):
    random, background = np.random.default_rng(seed), comparisons.BACKGROUND
    image, photo = (
        torch.tensor(background)[:, None, None].repeat(1, 300, 230),
        torch.zeros(4, 300, 230, dtype=torch.uint8),
    )
    for picture in (image, photo):
        for y, x in random.integers(0, (300, 230), (seed, 2)):
            picture[:, y : y + 3, x : x + 3] = 200 if picture is photo else 0.9
    ours, theirs = image.requires_grad_(), image.detach().double().requires_grad_()
    loss, truth = (
        photometric_loss(ours, photo, None, background, 0.2)[0],
        reference.photometric_loss(theirs, photo, None, tuple(torch.tensor(background).tolist()), 0.2)[0],
    )
    assert loss.item() == pytest.approx(truth.item(), abs=1e-5)
    torch.testing.assert_close(
        *(300 * 230 * torch.autograd.grad(*pair)[0].float() for pair in ((loss, ours), (truth, theirs))),
        atol=2e-3,
        rtol=1e-3,
    )
