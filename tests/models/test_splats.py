import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from nvs.distributed import SINGLE_PROCESS
from nvs.geometry.camera import Camera
from nvs.geometry.sh import SH_C0
from nvs.kernels.ops.projection import project_splats
from nvs.kernels.ops.rasterize import bin_splats, rasterize
from nvs.kernels.splat_layout import ABS_GRAD, DENSIFY_STATS, WEIGHT_SUM
from nvs.models.base import Viewpoint
from nvs.models.method import Step, significant_coefficients
from nvs.models.splats.config import SplatConfig
from nvs.models.splats.densifier import Densifier, DensifyState
from nvs.models.splats.densify import densify, plan_densify
from nvs.models.splats.model import SplatModel, pack, unpack
from nvs.models.splats.pixel_grid import PixelGrid
from nvs.models.splats.sky_dome import SkyDome

CAMERA = Camera(64, 48, 70, 60, 22.5, 30.5, np.eye(4))  # off centre, and looking down -z


def splats(positions, scales, opacity=0.9, quaternion=(1, 0, 0, 0), color=(1, 0.5, 0)):
    count = len(positions)
    harmonics = torch.zeros(count, 16, 3)
    harmonics[:, 0] = (torch.tensor(color) - 0.5) / SH_C0
    parts = {
        "positions": torch.tensor(positions).float(),
        "log_scales": torch.tensor(scales).log().expand(count, 3),
        "quaternions": torch.tensor(quaternion).float().expand(count, 4),
        "opacity_logits": torch.tensor(opacity).logit().expand(count),
        "harmonics": harmonics,
    }
    return SplatModel(pack(parts), 0.01, (0, 0, 1))


def test_a_splat_is_drawn_where_the_camera_projects_it():
    position = np.array([0.6, 0.5, -3])
    rendering = splats([position.tolist()], [0.06] * 3).render(Viewpoint(CAMERA))
    alpha = rendering.alpha.numpy()
    centre = (CAMERA.pixel_centres() * alpha[..., None]).sum((0, 1)) / alpha.sum()
    assert centre == pytest.approx(CAMERA.project(position)[0], abs=0.01)
    assert rendering.color.numpy() == pytest.approx(np.stack([alpha, alpha / 2, 1 - alpha]), abs=1e-5)


def test_a_tilted_disc_gives_its_depth_and_normal():
    half_turn = math.radians(15)
    disc = splats([[0, 0, -3]], [0.4, 0.4, 0.001], quaternion=(math.cos(half_turn), 0, math.sin(half_turn), 0))
    geometry = disc.render(Viewpoint(CAMERA), geometry=True).geometry
    rays, hit = CAMERA.directions(CAMERA.pixel_centres()), geometry.depth.numpy() > 0
    in_its_plane = 3 * math.sqrt(0.75) / -(rays @ (0.5, 0, math.sqrt(0.75)))
    assert np.ptp(in_its_plane[hit]) > 0.3
    for depth in (geometry.depth, geometry.mean_depth):
        assert depth.numpy()[hit] == pytest.approx(in_its_plane[hit], abs=1e-3)
    assert geometry.normal[:, 30, 22].tolist() == pytest.approx([0.5, 0, math.sqrt(0.75)], abs=2e-3)
    assert geometry.depth[0, 63] == geometry.mean_depth[0, 63] == geometry.normal[:, 0, 63].abs().sum() == 0


def test_splats_smaller_than_a_pixel_cover_the_same_share_of_the_picture_at_any_size():
    random = np.random.default_rng(0)
    dust = splats(random.uniform([-0.6, -0.5, -3.1], [1.4, 1.2, -3], (200, 3)), [0.012] * 3, opacity=0.5)
    small, large = (dust.render(Viewpoint(CAMERA.scaled(scale))).alpha.mean().item() for scale in (1, 8))
    assert small == pytest.approx(large, rel=0.06)


@pytest.mark.parametrize("stride", [1, 2, 3, 5])
def test_a_pixel_grid_renders_exactly_its_pixels_of_the_full_image(stride):
    random = np.random.default_rng(stride)
    model = splats((random.uniform(-0.6, 0.6, (300, 3)) - (0, 0, 3)).tolist(), [0.1, 0.03, 0.002], 0.6, (3, 1, 2, 1))

    def render(intrinsics):
        projected = project_splats(model.table, torch.eye(4), intrinsics, 0)
        return rasterize(projected, bin_splats(projected), (0, 0, 1), geometry=True)[:-1]  # The median can flip.

    full = render(model.intrinsics(CAMERA))
    for index in range(4):
        grid = PixelGrid.nth(stride, index)
        sampled = render(grid.intrinsics(model.intrinsics(CAMERA)))
        assert sampled.shape == grid.select(full).shape and (sampled - grid.select(full)).abs().mean() < 1e-5
        x, y = grid.photo_pixels(torch.tensor([0, 7]), torch.tensor([4, 1]))
        assert torch.equal(full[:, y, x], grid.select(full)[:, [4, 1], [0, 7]])


@pytest.mark.parametrize("stride", [2, 3, 4, 6])
def test_successive_pixel_grids_cover_the_photo_evenly(stride):
    visits = torch.zeros(13, 17)
    for index in range(1000, 1000 + 8 * stride**2):
        PixelGrid.nth(stride, index).select(visits).add_(1)
    assert visits.min() >= 5 and visits.max() <= 11


def test_a_run_ends_on_more_pixels_and_on_whole_splats():
    config, camera = SplatConfig(), CAMERA.scaled(25)
    middle, end = (Step(int(1000 * fraction), fraction, 0, np.random.default_rng(0)) for fraction in (0.6, 0.95))
    assert config.pixel_stride(camera, 1, 200_000, middle, 100) > config.pixel_stride(camera, 1, 200_000, end, 100)
    assert config.pixel_stride(camera, 1, 200_000, middle, 100) > config.pixel_stride(camera, 1, 200_000, middle, 5)
    assert config.raster_tolerance(middle, 100) > config.raster_tolerance(middle, 10) > 0
    assert config.raster_tolerance(end, 100) == 0


def test_a_budget_of_steps_or_a_gpu_gets_the_splats_that_much_detail_needs():
    config = SplatConfig()
    rich, plain, on_gpu = (
        SimpleNamespace(photos=range(160), useful_detail=lambda *_, n=n: n, device=torch.device(device))
        for n, device in ((80e6, "cpu"), (1e6, "cpu"), (80e6, "cuda"))
    )
    assert config.cap(on_gpu, 15_000, is_timed=True) == config.cap(rich, 15_000, is_timed=False)
    assert config.cap(rich, 15_000, is_timed=False) > 2.5e6 > 2 * config.cap(rich, 15_000, is_timed=True)
    assert config.cap(rich, 100, is_timed=False) == config.cap(rich, 100, is_timed=True)
    assert config.cap(plain, 15_000, is_timed=False) == config.cap(plain, 15_000, is_timed=True)
    assert config.cap(rich, 15_000, paced_steps=2000) < config.cap(rich, 3000, paced_steps=2000)  # It has more epochs.


def test_a_timed_run_with_much_detail_for_its_steps_keeps_the_overdraw_penalty_through_many_epochs():
    config, timed = SplatConfig(), Step(2000, 0.5, 0, np.random.default_rng(0), is_timed=True)
    plain, some, rich, richer = (config.overdraw_penalty(timed, 20, detail) for detail in (1e6, 2e7, 1e8, 1e9))
    assert 0 < plain < some < rich == richer == config.overdraw_weight == config.overdraw_penalty(timed, 2000, 1e6)
    assert config.overdraw_penalty(replace(timed, is_timed=False), 20, 1e9) == plain


_LATE_STEP = Step(7000, 0.7, 0, np.random.default_rng(0))


def _after_a_late_round(config, model, warm_start=False, photos=2, detail=1.0, state=None, step=_LATE_STEP):
    """Return the opacities of the splats."""
    data = SimpleNamespace(photos=range(photos), useful_detail=lambda *_: detail, device=torch.device("cpu"))
    densifier = Densifier(config, data, model, None, 10**6)
    densifier.start(warm_start)
    densifier.state = state or densifier.state
    densifier.stats += 1
    densifier.run_round(step, SINGLE_PROCESS, [model.table, model.table])
    return model.tensors()["opacity_logits"].sigmoid()


def test_a_run_from_a_larger_model_keeps_its_number_of_splats_unless_it_is_given_a_limit():
    def count(config):
        model = splats(np.random.default_rng(0).normal(size=(1600, 3)).tolist(), [0.1] * 3, 0.5)
        return len(_after_a_late_round(config, model, warm_start=True))

    assert count(SplatConfig()) == 1600 > count(SplatConfig(max_splats=1000))


def test_opacity_decay_spares_the_sky():
    model = splats([[0, 0, -3], [0, 0, -1000]], [0.1] * 3, 0.9)
    model.sky = SkyDome(0, 0, 0, 100, 1000)
    opacities = _after_a_late_round(SplatConfig(cap_scale=0.01, opacity_decay=0.5), model)
    assert opacities.tolist() == pytest.approx([0.45, 0.9], abs=0.01)


def test_the_cap_of_a_timed_run_follows_its_present_pace_and_never_undoes_growth():
    def count_after_last_round(count, steps_before, steps_since):
        config = SplatConfig(clearance=0, cap_scale=0.1)
        model = splats(np.random.default_rng(0).normal(size=(count, 3)).tolist(), [0.1] * 3, 0.5)
        state = DensifyState(16, count, rounds=13, last_step=steps_before)
        step = Step(steps_before + steps_since, 0.7, 0, np.random.default_rng(0), is_timed=True)
        return len(_after_a_late_round(config, model, photos=5000, detail=1e6, state=state, step=step))

    # A round is a twentieth of the budget, so at this pace that holds 400 steps: the cap is 0.1 sqrt(1e6 x 400).
    assert (
        count_after_last_round(1600, 300, 20) == count_after_last_round(1600, 30_000, 20) == pytest.approx(2000, 1e-3)
    )
    assert count_after_last_round(16_000, 999, 1000) == 16_000  # The cap is 14,142, and relocation has pruned to less.


def test_detail_counts_edges_and_neither_size_nor_mild_noise():
    random = np.random.default_rng(0)
    blocks = random.integers(40, 216, (32, 32)).repeat(4, 0).repeat(4, 1)
    framed = np.pad(blocks, 64, constant_values=128)
    noisy = framed + random.normal(0, 2, framed.shape)
    counts = [significant_coefficients(np.stack([each] * 3).astype(np.uint8)) for each in (blocks, framed, noisy)]
    assert counts[0] > blocks.size / 2 and counts[1:] == pytest.approx([counts[0]] * 2, rel=0.15)
    assert significant_coefficients(np.full((3, 50, 70), 200, np.uint8)) == 0


def test_the_pose_gradient_matches_finite_differences():
    model = splats(
        [[0.3, 0.2, -3], [0, 0.4, -4], [0.5, 0.5, -2]], [0.9, 0.6, 0.7], opacity=0.6, quaternion=(3, 1, 2, 1)
    )
    weights = torch.linspace(-1, 1, 64) * torch.linspace(0, 1, 48)[:, None]

    def score(twist):
        x, y, z = twist[:3]
        zero = twist.new_zeros(())
        motion = torch.stack([zero, -z, y, twist[3], z, zero, -x, twist[4], -y, x, zero, twist[5], *[zero] * 4])
        projected = project_splats(model.table, motion.view(4, 4).matrix_exp(), model.intrinsics(CAMERA), 3)
        return (rasterize(projected, bin_splats(projected), model.background, geometry=True)[:8] * weights).sum()

    twist = torch.zeros(6, requires_grad=True)
    score(twist).backward()
    differences = [(score(step) - score(-step)).item() / 2e-3 for step in 1e-3 * torch.eye(6)]
    assert twist.grad.tolist() == pytest.approx(differences, rel=0.03, abs=0.005 * max(map(abs, differences)))


@pytest.mark.parametrize("count", [0, 1, 16, 37])
def test_a_model_survives_storage_whole(count):
    shapes = {"positions": (3,), "log_scales": (3,), "quaternions": (4,), "opacity_logits": (), "harmonics": (16, 3)}
    parts = {name: torch.randn(count, *shape) for name, shape in shapes.items()}
    again = SplatModel.from_tensors(SplatModel(pack(parts), 0.25, (0.1, 0.2, 0.3)).tensors())
    assert all(torch.equal(again.tensors()[name], values) for name, values in parts.items())
    assert (again.near, again.background) == (0.25, (0.1, 0.2, 0.3))


def test_densification_prunes_the_faint_and_the_unused_and_splits_the_largest_absgrad_along_its_length():
    turn = (1, 0, 0, 1)  # a quarter turn about z: the long axis lies along y
    model = splats([[x, 0, -5] for x in range(6)], [0.2, 0.05, 0.05], quaternion=turn)
    model.table[0, 10, 1] = -7
    densify_stats = torch.zeros(16, DENSIFY_STATS)
    densify_stats[:6, ABS_GRAD], densify_stats[:6, WEIGHT_SUM] = (
        torch.tensor([1, 9, 2, 5, 0, 1]),
        torch.tensor([9, 9, 9, 9, 0, 9]),
    )
    grown = unpack(densify(model.table, plan_densify(model.table, densify_stats, 5, all_views_seen=True), 1))
    assert grown["positions"][:, 0].tolist() == pytest.approx([0, 2, 3, 3, 5], abs=1e-6)
    assert 0.1 < grown["positions"][3, 1] == -grown["positions"][2, 1] < 0.2
    assert plan_densify(model.table, densify_stats, 5, all_views_seen=False).parents[:5].tolist() == [0, 2, 3, 4, 5]


def test_relocation_trades_the_least_useful_splats_for_splits_once_all_views_are_seen():
    model, stats = splats([[x, 0, -5] for x in range(10)], [0.1] * 3), torch.zeros(16, DENSIFY_STATS)
    stats[:10, ABS_GRAD], stats[:10, WEIGHT_SUM] = torch.tensor([5, 1, 9, 6, 2, 8, 7, 3, 4, 4]), 1

    def parents(all_views_seen, protected=None):
        plan = plan_densify(model.table, stats, 10, all_views_seen, 0.25, protected)
        return plan.parents[: plan.count].tolist()

    assert parents(True) == [0, 2, 2, 3, 5, 5, 6, 7, 8, 9]
    assert parents(True, torch.arange(16) == 1) == [0, 1, 2, 2, 3, 5, 5, 6, 8, 9]
    assert parents(False) == list(range(10))
    stats[1, WEIGHT_SUM] = 50  # as on a plain wall
    assert parents(True) == [0, 1, 2, 2, 3, 5, 5, 6, 8, 9]


def test_densification_never_leaves_nothing():
    model = splats([[0, 0, -5]] * 3, [0.1] * 3, opacity=1e-4)
    assert plan_densify(model.table, torch.zeros(16, DENSIFY_STATS), 100, all_views_seen=True).count == 3
