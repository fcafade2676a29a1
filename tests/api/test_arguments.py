"""What the public functions make of the values that Python callers really pass."""

import inspect
import os
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
import torch

import nvs
from nvs.arguments import coerce_arguments
from tests.cli.running import invoke

FUNCTIONS = [name for name in nvs.__all__ if name.islower() and name[0] != "_"]


@coerce_arguments()
def echo(
    *,
    count: int | None = None,
    time: str | float = 0,
    flag: bool = False,
    size: tuple[int, int] = (1, 1),
    names: Sequence[str] = (),
    file: str | Path = "",
):
    return locals()


@pytest.mark.parametrize(
    ("name", "given", "plain"),
    [
        *(("count", each, 3) for each in (np.uint8(3), np.array(3), torch.tensor(3), 3.0, np.float32(3))),
        *(("time", each, 0.5) for each in (np.float16(0.5), np.array(0.5), torch.tensor(0.5), Fraction(1, 2))),
        ("count", None, None),
        ("time", np.str_("5m"), "5m"),
        ("time", torch.device("cpu"), "cpu"),
        ("flag", np.True_, True),
        *(("size", each, (4, 3)) for each in (np.array([4, 3]), [np.int64(4), 3], torch.Size([4, 3]))),
        *(("names", each, ("a.jpg",)) for each in ("a.jpg", Path("a.jpg"), [Path("a.jpg")], np.array(["a.jpg"]))),
        ("file", Path("a"), "a"),
    ],
)
def test_values_arrive_plain(name, given, plain):
    assert repr(echo(**{name: given})[name]) == repr(plain)


@pytest.mark.parametrize(
    ("name", "given"),
    [
        *(("count", each) for each in (True, np.True_, 2.5, "3", np.nan, np.inf, np.array([1, 2]), 3j, 10**400)),
        *(("time", each) for each in (False, np.nan, -np.inf, None, [1])),
        *(("flag", each) for each in ("no", 2, None)),
        *(("size", each) for each in (4, (4, 3, 2), (True, 3), {4, 3}, "43", np.ones((2, 2)))),
        *(("file", each) for each in (3, "a\0b", "a" * 5000)),
        ("names", [1]),
    ],
)
def test_other_values_are_refused_by_name(name, given):
    with pytest.raises(nvs.NvsError, match=f"^--{name} "):
        echo(**{name: given})


@pytest.mark.parametrize("name", FUNCTIONS)
def test_no_public_function_takes_true_or_nan_for_a_number(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    function = getattr(nvs, name)
    parameters = inspect.signature(function).parameters.values()
    needed = {each.name: "absent" for each in parameters if each.default is each.empty}
    for parameter in parameters:
        if {int, float} & {parameter.annotation, *get_args(parameter.annotation)}:
            for value in (True, np.nan):
                with pytest.raises(nvs.NvsError, match=f"{parameter.name.replace('_', '-')} must be"):
                    function(**needed | {parameter.name: value})


def test_numpy_values_give_what_plain_ones_do(trained_project, tmp_path):
    plain = {"frames": 2, "size": (32, 24), "fps": 12.5, "radius": 1.5}
    results = [
        nvs.render(project=trained_project, output=tmp_path / name, **arguments)
        for name, arguments in (("a.json", plain), ("b.json", {key: np.array(each) for key, each in plain.items()}))
    ]
    assert results[0].output.read_bytes() == results[1].output.read_bytes() and type(results[1].fps) is float


@pytest.mark.skipif(os.name == "nt", reason="it makes links")
def test_a_loop_of_links_is_named(trained_project, posed_source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("loop").symlink_to("loop")
    (trained_project / "exports").symlink_to("exports")
    for words in (
        ("render", "-o", "loop"),
        ("export-mesh", "-o", "loop/a.glb"),
        ("export-splats",),
        ("render", "-p", "loop"),
        ("process", posed_source, "-p", "loop/below"),
        ("run", "loop"),
        ("demo", "-p", "loop"),
    ):
        assert "loop of symbolic links" in invoke(*words, status=1).stderr
