"""`--device` with pycolmap's CUDA build, for which the CPU's build stands in."""

import sys

import pytest

import nvs
from nvs.capture import estimation
from nvs.subprocesses import module_command
from tests.capture.test_estimation import write_noise
from tests.support.notes import collected_notes

WORKER = """
import os, runpy, pycolmap
match = pycolmap.match_image_pairs

def matching(path, options, *rest, device):
    on_gpu = device == pycolmap.Device.cuda
    with open({log!r}, "a") as log:
        print(f"cuda:{{options.gpu_index}}" if on_gpu else "cpu", file=log)
    {on_gpu} if on_gpu else match(path, options, *rest)

pycolmap.has_cuda, pycolmap.match_image_pairs = True, matching
runpy.run_module("nvs.capture.sfm", run_name="__main__")
"""


@pytest.mark.parametrize(
    ("device", "on_gpu", "used"),
    [
        ("cpu", "None", ["cpu"]),
        ("cuda:1", "match(path, options, *rest)", ["cuda:1"]),
        ("auto", "os._exit(6)", ["cuda:0", "cpu"]),
        ("auto", "None", ["cuda:0", "cpu"]),
    ],
)
def test_features_are_matched_where_asked_and_on_the_cpu_if_that_fails(tmp_path, monkeypatch, device, on_gpu, used):
    command = [sys.executable, "-c", WORKER.format(log=str(tmp_path / "log"), on_gpu=on_gpu)]
    monkeypatch.setattr(estimation, "module_command", lambda name: (command, module_command(name)[1]))
    monkeypatch.setattr(estimation, "_GOOD_RATIO", 0)  # with the next line, no second attempt is made
    monkeypatch.setattr(estimation._Attempt, "only_rotates", True)
    with collected_notes() as notes, pytest.raises(nvs.NvsError, match="stood still"):
        nvs.process(write_noise(tmp_path / "source", 3), project=tmp_path / "project", device=device)
    assert list(dict.fromkeys((tmp_path / "log").read_text().split())) == used
    assert any("Matching on the CPU" in note for note in notes) == (len(used) == 2)


def test_a_bad_device_is_refused(tmp_path):
    with pytest.raises(nvs.NvsError, match="no device called"):
        nvs.process(tmp_path, project=tmp_path / "project", device="gpu")
