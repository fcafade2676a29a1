"""What each field method trains: its named loss terms, its parameter groups, and the settings that it ignores."""

import pytest
import torch

from nvs.models.fields.scene_box import SceneBox, SceneInfo
from nvs.models.registry import make_method
from nvs.training.loop import plan_batch
from tests.kernels.gpu.scenarios import training_set
from tests.support.small_project import small_project
from tests.support.tiny import make_tiny

PROPOSALS = {"color", "distortion", "proposal"}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return training_set(small_project(tmp_path_factory.mktemp("room"), alpha=False, count=6))


@pytest.mark.parametrize(
    ("name", "terms"),
    [
        ("nerf", {"color", "coarse_color"}),
        ("neus", PROPOSALS | {"eikonal", "curvature"}),
        ("plenoxels", PROPOSALS | {"density_tv", "sh_tv"}),
        ("tensorf", PROPOSALS | {"factor_l1"}),
    ],
)
def test_the_loss_is_the_sum_of_the_methods_named_terms(data, monkeypatch, name, terms):
    method = make_method(make_tiny(monkeypatch, name, depth_weight=0.0, dense_depth=False)).small()
    trainer, batch = method.start(data, 0, None), plan_batch(0, 0, 0.0, len(data.photos))
    trainer.prepare(batch)
    loss = trainer.loss(batch.first)
    assert set(loss.terms) == terms
    assert loss.total.item() == pytest.approx(sum(loss.terms.values()).item())


def untrained(method, bounded):
    hull = torch.ones(32, 32, 32, dtype=torch.bool) if bounded else None
    return method.build_model(SceneInfo(SceneBox(0, 0, 0, 1, 0.1, 3, 0.02, bounded), (1, 1, 1), hull, num_photos=2), 0)


def test_tables_and_networks_have_their_own_learning_rates(monkeypatch):
    method = make_method(make_tiny(monkeypatch, "nerf-w", lr=0.3, mlp_lr=0.2)).small()
    tables, networks = method.param_groups(untrained(method, bounded=False))
    grids = {f"{part}.encoding.table" for part in ("density", "sampler.proposal", "color_loss")}
    assert (set(tables.names), tables.lr, tables.sparse) == (grids | {"color.embeddings"}, 0.3, True)
    heads = {f"{part}.head.weights" for part in ("density", "color", "sampler.proposal", "color_loss")}
    assert (set(networks.names), networks.lr, networks.sparse) == (heads, 0.2, False)


@pytest.mark.parametrize("bounded", [True, False])
def test_the_other_samplers_settings_are_reported_as_ignored(monkeypatch, bounded):
    method = make_method(make_tiny(monkeypatch, "field")).small()
    ignored = method.ignored_settings(untrained(method, bounded))
    assert ("num_samples" in ignored, "min_weight" in ignored) == (bounded, not bounded)
    assert "lr" not in ignored and set(ignored) <= set(method.specs())
