"""Naming the photos that a run fits far worse than the rest."""

import json
import shlex
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import nvs
from nvs.distributed import SINGLE_PROCESS
from nvs.models.method import StepLoss
from nvs.training.loop import plan_batch
from nvs.training.photo_errors import PhotoErrors, find_outliers
from tests.cli.running import interrupt_training_at, invoke
from tests.support.small_project import small_project
from tests.support.tiny import make_tiny

PLAIN = {"refine_poses": False, "appearance": False, "device": "cpu"}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return small_project(tmp_path_factory.mktemp("clean"), alpha=True, size=(64, 48))


@pytest.fixture
def misplaced(clean, tmp_path):
    """The camera of 05.png is rolled by 120 degrees."""
    root = shutil.copytree(clean, tmp_path / "project")
    content = json.loads((root / "transforms.json").read_text())
    pose = np.array(content["frames"][5]["transform_matrix"])
    pose[:3, :3] = pose[:3, :3] @ Rotation.from_euler("z", 120, degrees=True).as_matrix()
    content["frames"][5]["transform_matrix"] = pose.tolist()
    (root / "transforms.json").write_text(json.dumps(content))
    return root


@pytest.mark.parametrize(("method", "steps"), [("splat", 160), ("field", 200)])
def test_only_a_misplaced_camera_is_named(clean, misplaced, monkeypatch, method, steps):
    if method != "splat":
        make_tiny(monkeypatch, method)
    assert nvs.train(project=clean, method=method, steps=steps, **PLAIN).poor_fits == []
    (found,) = nvs.train(project=misplaced, method=method, steps=steps, **PLAIN).poor_fits
    scores = {score.name: score.psnr for score in nvs.eval(project=misplaced).per_view}
    assert found.name == min(scores, key=scores.get) == "05.png"
    assert (found.psnr, found.median_psnr) == pytest.approx((scores["05.png"], np.median([*scores.values()])), abs=2)


def test_a_resumed_run_names_the_same_and_the_command_gives_the_remedy(misplaced, monkeypatch):
    whole = nvs.train(project=misplaced, steps=160, **PLAIN)
    interrupt_training_at(monkeypatch, 157)
    assert nvs.train(project=misplaced, steps=160, **PLAIN).poor_fits == []
    result = invoke("train", "--resume", "-p", misplaced, "--device", "cpu", "--json")
    assert json.loads(result.stdout)["poor_fits"] == [vars(fit) for fit in whole.poor_fits] != []
    remedy = next(line for line in result.stderr.splitlines() if "nvs process" in line).rpartition(": ")[2]
    assert shlex.split(remedy) == ["--exclude", "05.png", "--force"]


@pytest.mark.parametrize("seed", range(20))
def test_a_spread_of_scores_is_no_outlier_but_a_sixth_of_the_photos_can_be(seed):
    random = np.random.default_rng(seed)
    count = int(random.integers(12, 500))
    psnrs = random.uniform(27, 35) + random.uniform(-5, 5, count)
    assert find_outliers(psnrs, lambda _: 13) == []
    psnrs[: count // 6] = random.uniform(8, 13, count // 6)
    assert find_outliers(psnrs, lambda _: 13) == np.argsort(psnrs)[: count // 6].tolist()


def test_a_lesser_outlier_counts_only_if_its_photo_is_barely_learned():
    psnrs = np.array([23.0, *np.linspace(29, 30, 20)])
    assert [find_outliers(psnrs, lambda _, flat=flat: flat) for flat in (11, 21)] == [[], [0]]


def test_ignored_pixels_and_skipped_steps_do_not_count():
    errors = PhotoErrors([SimpleNamespace(name=name) for name in "abcdefg"], torch.device("cpu"))
    views = torch.tensor([0, 0, 0, 1, 2, 3, 4, 5, 6])
    squared = torch.tensor([0.1, 0, torch.nan, 1e-3, 1e-3, 1e-3, 1e-3, 0, torch.inf])
    errors.add(plan_batch(0, 9, 0.9, 7), [StepLoss(squared.sum(), squared.mean(), (views, squared))])
    (found,) = errors.poor_fits(SINGLE_PROCESS)
    assert (found.name, found.psnr, found.median_psnr) == ("a", pytest.approx(10), pytest.approx(30))
