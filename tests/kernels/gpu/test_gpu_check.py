"""The script for real GPUs must not rot between the rare times that one is at hand."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.gpu_check.measuring import Sizes
from tests.gpu_check.stages import report, run_stages, stages
from tests.kernels.gpu.mock_cuda import CPU, CUDA, mock_cuda

TINY = Sizes(
    scenes=((160, 40, 24),), rays=50, repeats=2, steps=10, picture=(32, 24), seconds=0.5, methods=("splat", "warp")
)


def test_its_stages_run_on_the_cpu(trained_project, capsys):
    before = sorted(trained_project.rglob("*"))
    needs_a_gpu = "host waits", "CUDA graphs"
    chosen = {name: each for name, each in stages(CPU, trained_project, TINY).items() if not name.endswith(needs_a_gpu)}
    assert [each for each in run_stages(chosen) if each.error] == []
    assert "dB" in capsys.readouterr().out
    assert sorted(trained_project.rglob("*")) == before


@pytest.mark.parametrize("kind", ["Splats", "Fields"])
def test_its_check_of_graphs_fails_where_they_are_given_up(kind, trained_project, capsys):
    pytest.importorskip("triton", reason="Triton has no build for this system")
    with mock_cuda(), pytest.raises(AssertionError, match="given up"):  # the mock cannot capture the CPU's kernels
        stages(CUDA, trained_project, TINY)[f"{kind}: CUDA graphs"]()
    assert capsys.readouterr().out.count("0 replays, 0 overflows") == 2


def test_a_failure_is_reported_and_the_rest_still_run(monkeypatch):
    card = SimpleNamespace(name="Card", major=8, minor=9, gcnArchName="gfx1100", total_memory=8 << 30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    block = report(CPU, run_stages({"First": lambda: 1 / 0, "Second": lambda: print("  3 ms")})).splitlines()
    assert block[0] == block[-1] == "```" and "Card" in block[1] and block[3] == "1 of 2 stages passed"
    assert block[5:-1] == [
        "FAIL First (0 s)",
        "  ZeroDivisionError in <lambda>: division by zero",
        "pass Second (0 s)",
        "  3 ms",
    ]


def test_on_a_bare_machine_without_a_gpu_it_says_so():
    absent = ["pytest", "av", "pycolmap", "trimesh", "skimage"]
    script = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({absent})); import nvs; nvs.train, nvs.eval, nvs.render; "
        "runpy.run_module('tests.gpu_check', run_name='__main__')"
    )
    ended = subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 1
    assert ended.stderr.startswith("This check needs a GPU.")
