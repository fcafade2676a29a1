import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from scipy.linalg import sqrtm

import nvs
from nvs.evaluation.fid import BLOCKS, MIN_FID_VIEWS, REDUCTIONS, Fid, frechet_distance
from nvs.evaluation.metrics import on_white
from nvs.rendering.channels import color_image, viewpoint_of
from nvs.synthetic.still_life import still_life
from tests.cli.running import invoke
from tests.support.exact_model import ExactModel
from tests.support.exact_run import exact_run, exact_views, serve

CPU = torch.device("cpu")


@pytest.mark.parametrize("count", [5, 200])  # The first leaves the covariance singular.
def test_a_shifted_and_scaled_copy_is_at_the_distance_of_the_closed_form(count):
    random = np.random.default_rng(0)
    samples, shift = random.normal(size=(count, 12)) @ random.normal(size=(12, 12)), random.normal(size=12)
    moved = samples.mean(0) + shift + 1.7 * (samples - samples.mean(0))
    expected = shift @ shift + 0.7**2 * samples.var(0, ddof=1).sum()
    assert frechet_distance(samples, random.permutation(moved)) == pytest.approx(expected)
    assert frechet_distance(samples, samples) == pytest.approx(0, abs=1e-9)


def test_it_agrees_with_the_formula_by_a_matrix_root():
    random = np.random.default_rng(1)
    a, b = (random.normal(size=(count, 6)) @ random.normal(size=(6, 6)) + count / 50 for count in (40, 70))
    first, second = np.cov(a.T), np.cov(b.T)
    expected = np.sum((a.mean(0) - b.mean(0)) ** 2) + np.trace(first + second - 2 * sqrtm(first @ second).real)
    assert frechet_distance(a, b) == pytest.approx(expected)


@pytest.fixture(scope="module")
def narrow_inception(tmp_path_factory):
    """A folder with Inception-v3's layers, each of two channels with random weights."""
    generator, weights = torch.Generator().manual_seed(0), {}

    def add(name, inputs):
        side = 3 if "x3" in name else 1
        kernels = torch.rand(2, inputs, side, side, generator=generator)
        weights[f"{name}.conv.weight"] = kernels / kernels.sum((1, 2, 3), keepdim=True)
        for part, value in {"running_mean": 0.0, "running_var": 1.0, "weight": 1.0, "bias": 0.01}.items():
            weights[f"{name}.bn.{part}"] = torch.full((2,), value)

    for name in ("1a_3x3", "2a_3x3", "2b_3x3", "3b_1x1", "4a_3x3"):
        add(f"Conv2d_{name}", 3 if name == "1a_3x3" else 2)
    width = 2
    for block, branches in BLOCKS.items():
        for branch in (*branches, "_pool"):
            for position, layer in enumerate(branch.split()):
                add(f"Mixed_{block}.branch{layer}", 2 if position else width)
        width = 2 * len(branches) + (width if block in REDUCTIONS else 2)
    save_file(weights, (folder := tmp_path_factory.mktemp("inception")) / "model.safetensors")
    return folder


def test_eval_compares_the_renders_with_the_photos_and_stores_it(narrow_inception, tmp_path, monkeypatch):
    model = ExactModel(still_life(backdrop=False))
    views = exact_views(model, tmp_path, 4)
    serve(monkeypatch, "eval", exact_run(model, tmp_path, views), model)
    with pytest.raises(nvs.NvsError, match=f"at least {MIN_FID_VIEWS} views.* has 4"):
        nvs.eval(fid_weights=narrow_inception)
    monkeypatch.setattr("nvs.api.eval.MIN_FID_VIEWS", 4)
    result, network = nvs.eval(fid_weights=narrow_inception), Fid(narrow_inception, CPU)
    pairs = [(color_image(model, viewpoint_of(view)), view.read_picture()) for view in views]
    features = [network.features(np.array(list(map(on_white, each)))) for each in zip(*pairs, strict=True)]
    assert 0 < result.fid == pytest.approx(frechet_distance(*features), rel=0.02)
    assert json.loads(result.metrics.read_text())["fid"] == result.fid
    assert "FID is" in invoke("eval", "--fid-weights", narrow_inception).stdout
    assert nvs.eval().fid is None


def test_what_is_masked_does_not_count_and_other_weights_are_refused(narrow_inception, tmp_path):
    fid, mask = Fid(narrow_inception, CPU), np.indices((20, 30))[1] < 12
    for photo in np.random.default_rng(0).random((3, 20, 30, 3)):
        fid.add(np.where(mask[..., None], photo, 0), photo, mask)
    assert fid.distance == pytest.approx(0, abs=1e-12)
    save_file({"other": torch.zeros(1)}, tmp_path / "model.safetensors")
    with pytest.raises(nvs.NvsError, match="not Inception-v3"):
        Fid(tmp_path, CPU)
