"""Pretraining, and applying its weights to a project, through the public functions and the command line."""

import json
import shutil
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.nn import functional

import nvs
from nvs.models.feed_forward.method import FeedForwardMethod
from nvs.models.feed_forward.network import Network, RenderedRays
from nvs.models.method import Traits
from nvs.models.registry import METHODS
from nvs.project.directory import open_project
from nvs.project.runs import open_run
from nvs.training.weights import Weights, write_weights
from tests.cli.running import interrupt_training_at, invoke, suggested
from tests.kernels.gpu.watchers import no_default_device
from tests.support.exact_project import write_scene_project
from tests.support.scenes import cards, facing_cameras

METHOD = "stereo-magnification"
TINY = {"method": METHOD, "settings": {"num_planes": 16, "width": 4, "crop_size": 24, "rays_per_step": 256}}
CPU = {"device": "cpu"}


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    folder, scene = tmp_path_factory.mktemp("scenes"), cards(0.05)
    for seed in range(2):
        write_scene_project(folder / str(seed), scene, facing_cameras(6, 32, seed), False)
    return folder


@pytest.fixture(scope="module")
def weights(scenes, tmp_path_factory):
    return nvs.pretrain([scenes], output=tmp_path_factory.mktemp("weights") / "w", steps=6, **TINY, **CPU).weights


@pytest.fixture
def project(scenes, tmp_path):
    return shutil.copytree(scenes / "0", tmp_path / "project")


def test_an_interrupted_run_leaves_weights_and_resumes_exactly(scenes, weights, project, tmp_path, monkeypatch):
    interrupt_training_at(monkeypatch, 2)
    words = [word for key, value in TINY["settings"].items() for word in ("--set", f"{key}={value}")]
    output = tmp_path / "new folder" / "w"
    words += "--method", METHOD, scenes, "-o", output, "--steps", 6, "--device", "cpu"
    resume, apply = suggested(invoke("pretrain", *words, status=130).stdout)
    invoke(*apply, "-p", project)
    assert "--resume" in invoke("pretrain", *words, status=1).stderr
    assert json.loads(invoke(*resume, "--json").stdout)["steps"] == 6
    assert output.read_bytes() == weights.read_bytes()
    assert "has finished" in invoke(*resume, status=1).stderr
    output.unlink()
    invoke(*resume)
    assert output.read_bytes() == weights.read_bytes()


def test_a_run_starts_from_earlier_weights_and_follows_its_seed(scenes, weights, tmp_path):
    def further(**options):
        return nvs.pretrain([scenes], output=tmp_path / "w", weights=weights, force=True, **options, **CPU).weights

    assert further(steps=0).read_bytes() == weights.read_bytes()
    with no_default_device():
        results = [further(steps=1, seed=seed).read_bytes() for seed in (1, 2, 1)]
    assert results[0] == results[2] != results[1]


def test_two_processes_take_the_steps_of_one_with_a_batch_of_two(scenes, weights, tmp_path):
    options = {"weights": weights, "steps": 4, "settings": {"mixed_precision": False}, **CPU}
    one = load_file(nvs.pretrain([scenes], output=tmp_path / "one", batch=2, **options).weights)
    two = load_file(nvs.pretrain([scenes], output=tmp_path / "two", gpus=2, **options).weights)

    def distance(a, b):
        return sum(float((a[name] - b[name]).abs().sum()) for name in a)

    assert distance(one, two) < 0.02 * distance(one, load_file(weights))


def test_weights_are_applied_with_no_step_and_the_run_needs_no_other_file(weights, project, tmp_path):
    copy = shutil.copy(weights, tmp_path / "copy")
    result = nvs.train(project=project, weights=copy, sources=["4", "1.JPG"], **CPU)
    copy.unlink()
    stored = load_file(result.model)
    assert (result.method, result.steps, result.held_out, result.counts["photos"]) == (METHOD, 0, 4, 2)
    assert all(torch.equal(values, stored[name]) for name, values in load_file(weights).items())
    assert [view.name for view in open_run(open_project(project)).training_views] == ["1.png", "4.png"]
    assert [view.name for view in nvs.eval(project=project, **CPU).per_view] == ["0.png", "2.png", "3.png", "5.png"]
    scene = nvs.load(project=project, **CPU)
    picture = scene.render(scene.cameras["1.png"], geometry=True)
    assert picture.depth.min() > 1 and np.allclose(picture.alpha, 1, atol=1e-4)


def test_tuning_resumes_exactly(weights, project, monkeypatch):
    options = {"project": project, "weights": weights, **CPU}
    whole = nvs.train(steps=4, **options)
    interrupt_training_at(monkeypatch, 1)
    assert not nvs.train(steps=4, **options).finished
    assert nvs.train(project=project, resume=True, **CPU).model.read_bytes() == whole.model.read_bytes()


class _OneColor(Network):
    def __init__(self):
        super().__init__()
        self.color = torch.nn.Parameter(torch.zeros(3))

    def encode_image(self, image):
        return self.color.clone()

    def render_rays(self, encoding, target):
        return RenderedRays(functional.pad(encoding.features[0], (0, 1), value=1)[:, None].expand(4, len(target)))


@dataclass(frozen=True)
class OneColor(FeedForwardMethod):
    name = "one-color"
    traits = Traits(has_geometry=False, is_pretrained=True)

    def make_network(self):
        return _OneColor()


def test_a_method_of_one_colour_learns_the_mean_and_refuses_geometry(scenes, project, tmp_path, monkeypatch):
    monkeypatch.setitem(METHODS, OneColor.name, OneColor)
    settings = {"lr": 0.1, "tuning_lr": 0.1, "examples_per_step": 2}
    options = {"method": OneColor.name, "settings": settings, **CPU}
    black, learned = (nvs.pretrain([scenes], output=tmp_path / str(n), steps=n, **options).weights for n in (0, 80))
    mean = np.mean([view.read_picture() / 255 for view in open_project(project).views], (0, 1, 2))
    for run in ({"weights": learned, "sources": 1}, {"weights": black, "steps": 80}):
        nvs.train(project=project, **run, **CPU)
        scene = nvs.load(project=project, **CPU)
        assert np.allclose(scene.render(scene.cameras["0.png"]).rgb, mean, atol=0.03)
    for path in ("orbit", "interpolate"):
        assert nvs.render(project=project, path=path, frames=2, output=tmp_path / path, **CPU).frames == 2
    for command in (nvs.export_points, nvs.export_mesh, partial(nvs.render, channel="depth", frames=1)):
        with pytest.raises(nvs.NvsError, match="has no geometry"):
            command(project=project, **CPU)
    assert suggested(invoke("info", "-p", project).stdout) == [["render", "-p", str(project)]]
    assert "export-mesh" not in invoke("render", "-p", project, "--frames", 1, "-o", tmp_path / "frames").stdout


def test_the_feed_forward_methods_are_those_that_say_they_are_pretrained():
    assert all(kind.traits.is_pretrained == issubclass(kind, FeedForwardMethod) for kind in METHODS.values())


def test_a_run_that_diverges_leaves_weights_to_start_from(scenes, weights, tmp_path, monkeypatch):
    output, loss = shutil.copy(weights, tmp_path / "w"), Network.ray_losses
    monkeypatch.setitem(METHODS, OneColor.name, OneColor)
    monkeypatch.setattr(Network, "ray_losses", lambda *given: {"color": loss(*given)["color"] * np.nan})
    with pytest.raises(nvs.NvsError, match="broke down") as raised:
        nvs.pretrain([scenes], output=output, method=OneColor.name, steps=25, force=True, **CPU)
    kept = str(raised.value).partition("--weights ")[2].removesuffix(".")
    assert nvs.pretrain([scenes], output=tmp_path / "next", weights=kept, steps=0, **CPU).method == OneColor.name
    assert output.read_bytes() == weights.read_bytes()


def test_a_number_of_sources_takes_varied_photos_for_any_method(project):
    invoke("train", "-p", project, "--method", "warp", "--sources", 2, "--holdout", 6, "--device", "cpu")
    run = open_run(open_project(project))
    assert len(run.config.sources) == 2 and run.config.held_out == ["0.png"]
    places = np.array([view.camera.position for view in open_project(project).views[1:]])
    gap = np.linalg.norm(np.subtract(*(view.camera.position for view in run.training_views)))
    assert gap > np.median(np.linalg.norm(places[:, None] - places, axis=2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": None, "method": METHOD}, "needs --weights"),
        ({"weights": "absent"}, "no file of weights"),
        ({"method": "splat"}, f"weights of {METHOD}, not of splat"),
        ({"size": "paper"}, "Leave out --size"),
        ({"settings": {"width": 8}}, "width is fixed"),
        ({"refine_poses": True}, "Leave out --refine-poses"),
        ({"sources": 1}, "needs 2 source photos"),
        ({"sources": 0}, "--sources must be"),
        ({"sources": 7}, "more than the 6"),
        ({"sources": 2, "steps": 1}, "Give more --sources"),
        ({"sources": ["1", "nine"]}, "no photo called 'nine'"),
        ({"sources": ["0", "1"], "holdout": 2}, "0.png is held out"),
    ],
)
def test_train_refuses_with_the_reason_and_makes_no_run(weights, project, options, message):
    with pytest.raises(nvs.NvsError, match=message):
        nvs.train(project=project, **{"weights": weights} | options, **CPU)
    assert not list(project.glob("runs/*"))


@pytest.mark.parametrize("fault", ["cut short", "no metadata", "a tensor missing", "not a number"])
def test_damaged_weights_are_refused(weights, project, tmp_path, fault):
    tensors, path = {name: values.clone() for name, values in load_file(weights).items()}, tmp_path / "bad"
    with safe_open(weights, "pt") as file:
        metadata = None if fault == "no metadata" else file.metadata()
    if fault == "a tensor missing":
        tensors.popitem()
    next(iter(tensors.values())).mul_(np.nan if fault == "not a number" else 1)
    save_file(tensors, path, metadata)
    path.write_bytes(path.read_bytes()[: -9 if fault == "cut short" else None])
    with pytest.raises(nvs.NvsError, match="Give a file that `nvs pretrain` wrote"):
        nvs.train(project=project, weights=path, **CPU)


def test_weights_that_state_a_huge_network_are_refused_before_it_is_allocated(project, tmp_path, monkeypatch):
    def on_meta(module, name, values):
        assert values is None or values.is_meta
        register(module, name, values)

    register, huge = torch.nn.Module.register_parameter, METHODS["srt"](width=4096, heads=8, encoder_layers=64)
    monkeypatch.setattr(torch.nn.Module, "register_parameter", on_meta)
    write_weights(Weights(tmp_path / "huge", huge, {"network.color.0.weight": torch.zeros(3)}))
    with pytest.raises(nvs.NvsError, match="do not fit"):
        nvs.train(project=project, weights=tmp_path / "huge", **CPU)


def test_pretrain_refuses_with_the_reason_and_writes_nothing(scenes, weights, tmp_path):
    (own := tmp_path / "notes.txt").write_text("mine")
    for names, options, message in [
        ([], {}, "Name the scenes"),
        ([scenes], {"method": "splat"}, "Only a feed-forward method"),
        (["generated:cats"], {}, "SCENES cannot be"),
        ([tmp_path / "absent"], {}, "does not exist"),
        ([tmp_path], {}, "has no scene"),
        ([scenes], {"output": own}, "exists already"),
        ([scenes], {"output": weights, "weights": weights, "force": True}, "is an input"),
        ([], {"resume": True, "method": None, "steps": None}, "There is no run"),
    ]:
        with pytest.raises(nvs.NvsError, match=message):
            nvs.pretrain(names, **{"output": tmp_path / "w", "method": METHOD, "steps": 1, **CPU} | options)
    assert list(tmp_path.iterdir()) == [own] and own.read_text() == "mine"
