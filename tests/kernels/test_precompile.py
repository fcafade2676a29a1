"""A first run shares the compiling with a second process, and leaves nothing running."""

import subprocess
import sys

import pytest
import torch

from nvs.kernels.cpu.runtime import precompile
from nvs.kernels.cpu.runtime.jit import Kernel
from nvs.kernels.selftest import splats

CPU = torch.device("cpu")


def test_only_the_first_use_of_a_module_starts_a_compiler_and_that_ends_with_it(tmp_path, monkeypatch, threads):
    started, start = [], subprocess.Popen
    monkeypatch.setattr(precompile, "cache_folder", lambda: tmp_path / "kernels")
    monkeypatch.setattr(precompile, "module_command", lambda _: ([sys.executable, "-c", "while 1: pass"], {}))
    monkeypatch.setattr(
        subprocess, "Popen", lambda *given, **named: started.append(start(*given, **named)) or started[-1]
    )
    threads(2)
    for module in ("one", "one", "another"):
        with pytest.raises(KeyboardInterrupt), precompile.precompiling(module):
            raise KeyboardInterrupt
    assert len(started) == 2 and all(each.returncode is not None for each in started)


def test_the_two_processes_share_out_the_splat_kernels(monkeypatch, threads):
    called, call = [], Kernel.__call__
    monkeypatch.setattr(
        Kernel, "__call__", lambda self, *given, jobs: called.append(self) or call(self, *given, jobs=jobs)
    )
    threads(1)
    splats.run_splat_losses(CPU)
    second = set(called)
    called.clear()
    splats.compile_splat_kernels(CPU)
    until_it_needs_them = called[: next(index for index, kernel in enumerate(called) if kernel in second)]
    assert len(second) >= 4 and set(until_it_needs_them) == set(called) - second
