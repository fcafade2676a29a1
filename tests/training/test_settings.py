"""`nvs train --set`, and `nvs methods NAME`."""

import json
import math
import re
from dataclasses import asdict, dataclass, fields

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import nvs
from nvs.models.load import reading_tensors
from nvs.models.registry import METHODS, make_method
from nvs.models.settings import Settings, parse_settings, setting
from tests.cli.running import interrupt_training_at, invoke


@dataclass(frozen=True)
class Base(Settings):
    lr: float = setting(0.1, "(0, 1]", "The learning rate.")
    rays: int | None = setting(None, "[1, 1e6)", "Rays in a step.")
    widths: tuple[int, ...] = setting((16,), {16, 32}, "Hidden layers.", length="[0, 2]")
    jitter: bool = setting(False, None, "Whether to jitter.")


@dataclass(frozen=True)
class Derived(Base):
    unused_settings = ("jitter",)
    renamed_settings = {"rate": "lr", "decay": None}  # noqa: RUF012
    renamed_tensors = {"colour": "color"}  # noqa: RUF012
    lr: float = 0.5


@pytest.mark.parametrize(
    ("key", "given", "expected"),
    [
        *(("lr", each, 1.0) for each in ("1", " 1e0 ", 1, np.float32(1))),
        *(("rays", each, 1000) for each in ("1000", "1e3", "1_000", np.int64(1000))),
        *(("rays", each, None) for each in ("none", "None", "null", None)),
        *(("widths", each, (16, 32)) for each in ("16,32", "[16, 32]", "(16, 32)", [16, 32], np.array([16, 32]))),
        *(("widths", each, (32,)) for each in ("32", 32)),
        ("widths", "[]", ()),
        *(("jitter", each, True) for each in ("true", "True", True)),
    ],
)
def test_values_are_read_as_their_settings_types(key, given, expected):
    value = parse_settings(Base, "base", {key: given})[key]
    assert value == expected and type(value) is type(expected)


@pytest.mark.parametrize(
    ("key", "given"),
    [
        *(("lr", each) for each in ("0", "1.01", "nan", "inf", "1e999", "", "high", "none", "true", "1j", "1,1")),
        *(("lr", each) for each in ("(" * 500, "9" * 5000, "{[]}", "\0", math.nan, True, [0.5])),
        *(("rays", each) for each in ("0", "1e6", "2.5", "-3")),
        *(("widths", each) for each in ("17", "16,16,16", "none", "16;32", "{16, 32}", "[[16]]")),
        *(("jitter", each) for each in ("2", "yes", "none")),
    ],
)
def test_other_values_are_refused_by_name(key, given):
    with pytest.raises(nvs.NvsError, match=key):
        parse_settings(Base, "base", {key: given})


def test_a_subclass_inherits_ranges_and_hides_what_it_does_not_use():
    assert Derived().lr == 0.5 and Derived.specs()["lr"] == Base.specs()["lr"]
    with pytest.raises(nvs.NvsError, match="no setting 'jitter'"):
        parse_settings(Derived, "derived", {"jitter": True})
    with pytest.raises(nvs.NvsError, match="Did you mean widths"):
        parse_settings(Derived, "derived", {"Width": 16})


def test_old_names_are_migrated(monkeypatch, tmp_path):
    monkeypatch.setitem(METHODS, "derived", Derived)
    assert make_method("derived", {"rate": 0.25, "decay": 0.0}) == make_method("derived", {"lr": 0.25}) == Derived(0.25)
    save_file({name: torch.zeros(1) for name in ("colour", "moments.colour.0", "colours")}, path := tmp_path / "model")
    with reading_tensors(path, Derived(), torch.device("cpu"), "") as tensors:
        assert set(tensors) == {"color", "moments.color.0", "colours"}


@pytest.mark.parametrize("name", METHODS)
def test_the_listed_defaults_can_be_typed_back(name):
    kind, method = METHODS[name], make_method(name)
    unused = {key for base in kind.__mro__ for key in vars(base).get("unused_settings", ())}
    listed = dict(re.findall(r"^(\w+)=(\S+)", invoke("methods", name).stdout, re.MULTILINE))
    assert set(listed) == {each.name for each in fields(kind)} - unused
    assert method.updated(parse_settings(kind, name, listed)) == (method.small() or method)
    described = json.loads(invoke("methods", name, "--json").stdout)["settings"]
    assert [each["key"] for each in described] == list(listed) and all(each["description"] for each in described)
    assert not set(listed) & {key for base in kind.__mro__ for key in vars(base).get("renamed_settings", ())}


def stored(project, run):
    return json.loads((project / "runs" / run / "config.json").read_text())["settings"]


def test_a_setting_changes_the_model_and_stays_with_the_run(trained_project, monkeypatch):
    common = {"project": trained_project, "steps": 6, "from_run": "splat-1", "device": "cpu"}
    plain, changed = nvs.train(**common), nvs.train(**common, settings={"ssim_weight": 0.9}, name="changed")
    assert not torch.equal(load_file(plain.model)["positions"], load_file(changed.model)["positions"])
    assert stored(trained_project, "changed") == stored(trained_project, plain.run) | {"ssim_weight": 0.9}

    interrupt_training_at(monkeypatch, 2)
    words = "train", "-p", trained_project, "--device", "cpu"
    invoke(*words, "--steps", 6, "--from", "splat-1", "--set", "ssim_weight=0.9", status=130)
    assert "leave out --set" in invoke(*words, "--resume", "--set", "ssim_weight=0.1", status=1).stderr
    assert nvs.train(project=trained_project, resume=True).model.read_bytes() == changed.model.read_bytes()
    further = nvs.train(**common | {"from_run": "changed", "steps": 0})
    assert stored(trained_project, further.run)["ssim_weight"] == 0.9


def test_settings_come_after_the_size(trained_project):
    preset = make_method("nerf").small()
    given = {"width": 24, "normal_weight": 0.002}
    result = nvs.train(project=trained_project, method="nerf", steps=0, settings=given, device="cpu")
    assert stored(trained_project, result.run) == json.loads(json.dumps(asdict(preset) | given))
    with pytest.raises(nvs.NvsError, match="width is fixed"):
        nvs.train(project=trained_project, from_run=result.run, steps=0, settings={"width": 32})


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--set", "ssim_weight"], "has no value"),
        (["--set", "ssim_weight=0.1", "--set", "ssim_weight=0.2"], "given twice"),
        (["--set", "ssim-weight=0.1"], "Did you mean ssim_weight?"),
        (["--set", "ssim_weight=2"], "must be in [0, 1]"),
        (["--set", "max_splats=500", "--max-splats", "500"], "not both"),
        (["--set", "cap_scale=1", "--max-splats", "500"], "would have no effect"),
    ],
)
def test_mistakes_are_named_and_leave_no_run(trained_project, words, message):
    assert message in invoke("train", "-p", trained_project, "--steps", 1, *words, status=1).stderr
    assert [path.name for path in (trained_project / "runs").glob("[!.]*")] == ["splat-1"]


def test_the_logs_terms_add_up_to_its_loss(trained_project):
    for line in map(json.loads, (trained_project / "runs/splat-1/log.jsonl").read_text().splitlines()):
        terms = [value for name, value in line.items() if name.startswith("loss/")]
        assert sum(terms) == pytest.approx(line["loss"], abs=1e-5)
    assert "loss/photometric" in line and list(nvs.info(project=trained_project).project.runs[0].counts) == ["splats"]
