import json
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torchmetrics.functional.image import lpips as reference

import nvs
from nvs.evaluation.lpips import Lpips
from tests.cli.running import invoke

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def vgg(tmp_path_factory):
    """VGG16's layers with random weights, and a folder that holds them."""
    layers, inputs, generator = [], 3, torch.Generator().manual_seed(0)
    for width, count in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(count):
            layers += [torch.nn.Conv2d(inputs, width, 3, padding=1), torch.nn.ReLU()]
            torch.nn.init.kaiming_normal_(layers[-2].weight, generator=generator)
            inputs = width
        layers.append(torch.nn.MaxPool2d(2))
    features, folder = torch.nn.Sequential(*layers), tmp_path_factory.mktemp("vgg")
    save_file(features.state_dict(prefix="features."), folder / "model.safetensors")
    return features, folder


def test_it_agrees_with_torchmetrics_and_ignores_what_is_masked(vgg, monkeypatch):
    monkeypatch.setattr(reference, "_get_tv_model_features", lambda *_, **__: vgg[0])
    (a, b, c), mask, lpips = (
        np.random.default_rng(0).random((3, 19, 35, 3)),
        np.ones((19, 35), bool),
        Lpips(vgg[1], CPU),
    )
    planes = (torch.tensor(each).float().permute(2, 0, 1)[None] for each in (a, b))
    # Since torch 2.16, torchmetrics cannot read its own weights without this.
    monkeypatch.setattr(torch, "load", partial(torch.load, weights_only=False))
    expected = reference._NoTrainLpips(net="vgg")(*planes, normalize=True).item()
    assert lpips(a, b, mask) == pytest.approx(expected, rel=1e-4)
    mask[:, :15] = False
    assert lpips(a, b, mask) == lpips(np.where(mask[..., None], a, c), b, mask) > 0.7 * expected


def test_eval_stores_it_and_info_shows_it(vgg, trained_project):
    result = json.loads(invoke("eval", "-p", trained_project, "--lpips-weights", vgg[1], "--json").stdout)
    assert 0 < result["lpips"] == pytest.approx(np.mean([view["lpips"] for view in result["per_view"]]))
    lines = invoke("info", "-p", trained_project).stdout.splitlines()
    heading, row = lines[lines.index("Runs") + 1 :][:2]
    for name, expected in {"LPIPS": f"{result['lpips']:.3f}", "PSNR": f"{result['psnr']:.2f}", "steps": "80"}.items():
        assert row[heading.index(name) :].split()[0] == expected


def test_weights_that_cannot_be_had_are_explained(tmp_path, monkeypatch):
    save_file({"other": torch.zeros(1)}, tmp_path / "model.safetensors")
    with pytest.raises(nvs.NvsError, match="not VGG16"):
        Lpips(tmp_path, CPU)

    def offline(*_):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    with pytest.raises(nvs.NvsError, match="--lpips-weights a folder"):
        Lpips("someone/vgg16", CPU)
