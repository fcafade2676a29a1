import errno
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

import nvs
from tests.cli.running import invoke
from tests.cli.sources import snapshot, write_noise


def refusal(*arguments):
    """The one line that a command fails with, having changed nothing."""
    before = snapshot(Path())
    result = invoke(*arguments, status=1)
    assert snapshot(Path()) == before
    assert result.stdout == ""
    assert result.stderr.count("Error: ") == 1
    assert result.stderr.splitlines()[-1].startswith("Error: ")
    return result.stderr.splitlines()[-1]


@pytest.mark.parametrize("command", ["process", "run"])
def test_sources_that_cannot_be_used(command):
    assert "does not exist" in refusal(command, "absent")
    Path("empty").mkdir()
    assert "or TIFF pictures in empty" in refusal(command, "empty")
    assert "at least 3 photos" in refusal(command, write_noise(Path("two"), 2))
    Path("corrupt").mkdir()
    Path("corrupt/a.jpg").write_bytes(b"not a picture")
    assert "a.jpg" in refusal(command, "corrupt")
    assert not Path("nvs-project").exists()


def test_one_corrupt_picture_is_left_out_by_name(posed_source):
    picture = shutil.copytree(posed_source, Path("scene")) / "images/03.png"
    picture.write_bytes(picture.read_bytes()[:200])
    result = invoke("process", "scene")
    assert "03.png" in result.stderr
    assert "11 views" in result.stdout
    assert "03.png" in invoke("info").stdout


@pytest.mark.parametrize("command", ["train", "eval", "render", "export-mesh"])
def test_a_missing_or_half_written_project(command, posed_source):
    assert "nvs process" in refusal(command)
    nvs.process(posed_source)
    Path("nvs-project/transforms.json").write_text('{"frames": [')
    assert "transforms.json" in refusal(command)
    Path("nvs-project/nvs.json").write_text('{"format": 1, "unfinished": true}')
    assert "half written" in refusal(command)


@pytest.mark.parametrize("command", [["eval"], ["render"], ["export-mesh"], ["train", "--resume"]])
def test_commands_out_of_order(command, posed_source):
    nvs.process(posed_source)
    assert "nvs train" in refusal(*command)


def test_nothing_is_replaced_unasked(trained_project, posed_source):
    assert "--force" in refusal("process", posed_source)
    assert "exists already" in refusal("train", "--name", "splat-1")
    assert "not the demo's" in refusal("demo", "-p", trained_project)


@pytest.mark.parametrize(
    "arguments", [["polish"], ["process"], ["train", "--steps", "many"], ["render", "--size", "720"], ["eval", "-x"]]
)
def test_usage_errors(arguments):
    assert "Usage: nvs" in invoke(*arguments, status=2).stderr


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), 1, "No space left on device."),
        (PermissionError(errno.EACCES, "Permission denied", "a/b"), 1, "a/b: Permission denied."),
        (MemoryError(), 1, "Out of memory."),
        (KeyboardInterrupt(), 130, "Interrupted."),
    ],
)
def test_trouble_from_the_system_is_one_line(monkeypatch, error, status, message):
    def fail(**_):
        raise error

    monkeypatch.setattr("nvs.api.train.train", fail)
    result = invoke("train", "--json", status=status)
    assert message in result.stderr
    assert len(result.stderr.splitlines()) == 1
    assert json.loads(result.stdout)["error"].startswith(message)


def test_a_missing_library_is_named(trained_project, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    assert "'av'" in refusal("render", "--frames", 1)


def test_a_bug_is_not_passed_off_as_the_users_mistake(monkeypatch):
    monkeypatch.setattr("nvs.api.train.train", lambda **_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        invoke("train")


@pytest.mark.skipif(os.name == "nt", reason="Windows allows no such names")
def test_file_names_cannot_act_on_the_terminal(posed_source):
    name = "[red]a\x1b[2J\x9b\nNext: b\u202e"
    (write_noise(Path("photos"), 2) / f"{name}.jpg").write_bytes(b"no picture")
    results = [
        invoke("process", "photos", status=1),
        invoke("process", name, status=1),
        invoke("process", posed_source, "-p", name),
        invoke("info", "-p", name),
        invoke("info", name, status=2),
        invoke("info", f"--{name}", status=2),
    ]
    for result in results:
        assert "[red]a" in result.output
        assert not set(result.output) & set("\x1b\x9b\u202e")
        assert "\nNext: b" not in result.output
    assert json.loads(invoke("info", "-p", name, "--json").stdout)["project"]["root"] == name
