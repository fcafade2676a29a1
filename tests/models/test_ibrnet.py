"""IBRNet's maths are compared with brute force, and its shipped weights with scenes whose truth is known."""

import tomllib
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

import nvs
from nvs.models.feed_forward.ibrnet import network as ibrnet
from nvs.models.feed_forward.ibrnet import proposals
from nvs.models.feed_forward.ibrnet.method import IBRNet, footprint
from nvs.models.feed_forward.ibrnet.views import NUM_BLEND_CONTROLS, NUM_SUBSETS, ViewLayout
from nvs.models.feed_forward.network import Sources
from nvs.models.feed_forward.scenes import nearest_views, over_white
from nvs.synthetic.procedural.scenes import random_cameras, random_capture
from nvs.synthetic.procedural.supply import CapturedScene, generated_scenes
from nvs.training.weights import read_weights
from tests.support.exact_project import write_project

CPU = torch.device("cpu")
TARGET, *SOURCES = random_cameras(np.random.default_rng(0), 7, 40, 30, "forward")


def random(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(sum(shape)))


def test_a_subset_s_cost_is_half_the_mean_squared_difference_of_its_pairs():
    layout, values, seen = ViewLayout.of(SOURCES, TARGET, CPU), random(3, 6, 50) - 0.5, (random(6, 50) > 0.3).float()
    costs = layout.costs([values], seen).double()
    weights = (layout.subsets[..., None] * seen).double()
    weights /= weights.sum(1, keepdim=True).clamp(min=1e-12)
    pairs = {(a, b): 2 * weights[:, a] * weights[:, b] for a, b in combinations(range(6), 2)}
    support = sum(pairs.values())
    spread = sum(
        weight * (values[:, a] - values[:, b]).double().square().sum(0) / 2 for (a, b), weight in pairs.items()
    )
    torch.testing.assert_close(costs[NUM_SUBSETS:], 2 * support - 1, atol=1e-4, rtol=0)
    variance = (2 * (costs[:NUM_SUBSETS] - 3)).exp()
    torch.testing.assert_close(variance, spread / (support + 0.005), atol=1e-4, rtol=1e-3)


def test_the_subset_of_a_side_ignores_an_occluder_on_the_other():
    def beside(right):
        pose = TARGET.pose.copy()
        pose[:3, 3] += right * pose[:3, 0]
        return TARGET.at(pose)

    layout = ViewLayout.of([beside(right) for right in (-0.2, -0.1, 0.1, 0.2)], TARGET, CPU)
    everyone, _, _, right, left = layout.costs([torch.tensor([0.4, -0.3, 0.1, 0.1]).view(1, 4, 1)], torch.ones(4, 1))[
        :5
    ]
    assert right < min(everyone, left) - 1


def test_a_blend_is_convex_ignores_the_views_order_and_leaves_out_those_that_do_not_see():
    colors, controls, seen = random(3, 6, 40), 2 * random(NUM_BLEND_CONTROLS, 40) - 1, torch.ones(6, 40)
    colors[:, 2], seen[2] = 3, 0
    blended = ViewLayout.of(SOURCES, TARGET, CPU).blend(colors, seen, controls)
    others = colors[:, [0, 1, 3, 4, 5]]
    assert ((others.amin(1) - 1e-5 <= blended) & (blended <= others.amax(1) + 1e-5)).all()
    backwards = ViewLayout.of(SOURCES[::-1], TARGET, CPU).blend(colors.flip(1), seen.flip(0), controls)
    torch.testing.assert_close(backwards, blended)


def test_samples_invert_the_histograms():
    histograms, quantiles = proposals.tempered(random(5, 9) ** 8), (torch.arange(7) + 0.3) / 7
    fractions, density = proposals.sample(histograms, quantiles)
    for ray, histogram in enumerate(histograms.double().numpy()):
        exact = np.interp(quantiles, np.r_[0, histogram.cumsum()], np.linspace(0, 1, 10))
        np.testing.assert_allclose(fractions[:, ray], exact, atol=1e-5)
        np.testing.assert_allclose(density[:, ray], 9 * histogram[(9 * exact).astype(int)], rtol=1e-5)


def test_reweighting_interpolates_the_logits_between_the_samples():
    histograms, logits = proposals.tempered(random(4, 6)), 3 * random(5, 4)
    for found, histogram, own in zip(proposals.reweighted(histograms, logits), histograms, logits.T, strict=True):
        quantiles = np.interp((np.arange(12) + 0.5) / 2, np.arange(7), np.r_[0, histogram.cumsum(0)])
        exact = histogram.numpy().repeat(2) * np.exp(np.interp(quantiles, (np.arange(5) + 0.5) / 5, own))
        np.testing.assert_allclose(found, exact / exact.sum(), rtol=1e-4)


def test_a_window_of_a_proposal_is_that_of_torch_s_interpolation():
    proposal = random(8, 11, 3)
    whole = functional.interpolate(proposal.permute(2, 0, 1)[None], (30, 40), mode="bilinear")[0].permute(1, 2, 0)
    torch.testing.assert_close(proposals.upsampled(proposal, TARGET, (5, 0, 40, 17)), whole[:17, 5:].flatten(0, 1))


def test_alphas_composite_to_their_shares():
    shares, transmittance = (5 * random(6, 20)).softmax(0), 1
    for share, alpha in zip(shares, ibrnet.alphas_of(shares), strict=True):
        torch.testing.assert_close(transmittance * alpha, share)
        transmittance = transmittance * (1 - alpha)


@pytest.mark.parametrize("rig", ["forward", "orbit", "walk"])
def test_a_footprint_holds_all_that_a_source_sees_of_the_frustum(rig):
    rng, shares = np.random.default_rng(1), []
    for _ in range(10):
        target, source = random_cameras(rng, 2, 301, 203, rig)
        target = target.cut((100, 80, 150, 120))
        left, top, right, bottom = window = footprint(target, (0.7, 2), source)
        points = target.position + rng.uniform(0.7, 2, (500, 1)) * target.directions(rng.random((500, 2)) * (50, 40))
        assert np.array_equal(source.cut(window).sees(points), source.sees(points))
        assert 0 <= left < right <= 301 and 0 <= top < bottom <= 203
        shares.append((right - left) * (bottom - top) / (301 * 203))
    assert np.mean(shares) < 0.6


@pytest.mark.parametrize("has_depth", [True, False])
def test_every_parameter_learns_with_or_without_exact_depth(shipped, has_depth):
    example = replace(IBRNet().small(), crop_size=24).draw_example(generated_scenes(0)(0), np.random.default_rng(0))
    if not has_depth:
        example = replace(example, targets=[replace(example.targets[0], depth=None)])
    loss = shipped.loss([example], 256, torch.Generator().manual_seed(0)).total
    for grad in torch.autograd.grad(loss, list(shipped.parameters())):
        assert grad.isfinite().all() and (grad.any() or grad.numel() == 1)  # A softmax ignores its logits' bias.


@pytest.fixture(scope="module")
def shipped():
    weights = read_weights(IBRNet.traits.shipped_weights, "ibrnet")
    return replace(weights.method, mixed_precision=False).load_network(weights.tensors)


def unseen(rig, size=(70, 50)):
    """Return a target and its sources. Pretraining seeds its scenes with three numbers, never with four."""
    scene = CapturedScene(random_capture(np.random.default_rng([0, 0, 1, 1]), 9, *size, rig, flaws=False), (0.8, 1.5))
    middle = np.mean([camera.position for camera in scene.cameras], 0)
    central = min(scene.cameras, key=lambda camera: np.linalg.norm(camera.position - middle))
    target, *sources = map(scene.image, nearest_views(scene, central))
    return target, sources


@torch.no_grad()
def render(network, target, sources):
    """Return premultiplied RGBA [4, H, W] and the depth [H, W] of the heaviest sample."""
    encoding = network.encode_scene(Sources(sources, [network.encode_image(each) for each in sources]))
    bands = list(network.render_view(encoding, target.camera, target.bounds, None))
    depth = torch.cat([each.depths.gather(1, each.weights.argmax(1, keepdim=True)) for each in bands])
    return torch.cat([each.rgba for each in bands], 1).view(target.rgba.shape), depth.view(target.rgba.shape[1:])


def psnr(rgba, target):
    return -10 * (over_white(rgba) - target.color).square().mean().log10().item()


def test_the_shipped_weights_are_small_packaged_and_of_the_small_size():
    assert IBRNet.traits.shipped_weights.stat().st_size <= 3e6
    assert read_weights(IBRNet.traits.shipped_weights, "ibrnet").method == IBRNet().small()
    packaged = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["tool"]["setuptools"]
    assert IBRNet.traits.shipped_weights.name in packaged["package-data"][IBRNet.__module__.rpartition(".")[0]]


@pytest.mark.parametrize("rig", ["forward", "orbit", "walk"])
def test_the_shipped_weights_find_the_colours_and_depth_of_an_unseen_scene(shipped, rig):
    target, sources = unseen(rig, (130, 98))
    rgba, depth = render(shipped, target, sources)
    assert psnr(rgba, target) > max(psnr(each.rgba, target) for each in sources) + 5
    error, spread = ((1 / each - 1 / target.depth).abs().mean() for each in (depth, target.depth.median()))
    assert error < 0.7 * spread
    assert rgba[3].min() > 0.99


def test_neither_the_scene_s_units_nor_the_tiles_change_the_picture(shipped, monkeypatch):
    def enlarged(image):
        pose = image.camera.pose.copy()
        pose[:3, 3] *= 64
        return replace(image, camera=image.camera.at(pose), bounds=tuple(64 * each for each in image.bounds))

    target, sources = unseen("forward", (44, 70))
    whole = render(shipped, target, sources)[0]
    monkeypatch.setattr(ibrnet, "_CPU_TILE", 1)
    torch.testing.assert_close(
        render(shipped, enlarged(target), [*map(enlarged, sources)])[0], whole, atol=5e-3, rtol=0
    )


def test_masked_pixels_stay_out_of_the_picture(shipped):
    target, sources = unseen("forward")
    mask = torch.ones(50, 70, dtype=torch.bool)
    mask[10:40, 20:50] = False
    spoilt = [replace(each, rgba=each.rgba.where(mask, 1)) for each in sources[:3]]
    masked = render(shipped, target, [replace(each, mask=mask) for each in spoilt] + sources[3:])[0]
    assert psnr(masked, target) > psnr(render(shipped, target, spoilt + sources[3:])[0], target) + 3


def test_an_object_keeps_its_outline(shipped):
    def cut_out(image):
        return replace(image, rgba=image.rgba * (image.depth < limit))

    target, sources = unseen("orbit")
    limit = target.depth.median()
    alpha = render(shipped, cut_out(target), [*map(cut_out, sources)])[0][3]
    assert ((alpha > 0.5) == (target.depth < limit)).float().mean() > 0.85


def test_tuning_the_shipped_weights_changes_the_fine_pass_alone(tmp_path):
    capture = random_capture(np.random.default_rng(0), 4, 32, 24, "forward")
    project = write_project(tmp_path / "project", capture.cameras, capture.images, capture.depths[-1])
    tuned = load_file(nvs.train(project=project, method="ibrnet", steps=2, device="cpu").model)
    shipped = load_file(IBRNet.traits.shipped_weights)
    assert {name.split(".")[1] for name, values in shipped.items() if not values.equal(tuned[name])} == {"fine"}
