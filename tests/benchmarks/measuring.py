"""Running a command as a user would, and noting what it cost."""

import json
import os
import shlex
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]


class BenchError(Exception):
    """A row cannot be measured. The others go on."""


@dataclass(frozen=True)
class Measurement:
    output: str
    seconds: float
    peak_gb: float | None  # resident, of the largest single process; None where the system does not say

    @property
    def result(self):
        return json.loads(self.output)


def measure(command, environment=None):
    command = [str(word) for word in command]
    print(f"$ {shlex.join(command)}", file=sys.stderr, flush=True)
    began, peak_gb = time.perf_counter(), None
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | (environment or {})) as child:
        output = child.stdout.read()
        if hasattr(os, "wait4"):
            _, status, usage = os.wait4(child.pid, 0)
            child.returncode = os.waitstatus_to_exitcode(status)
            peak_gb = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    if child.returncode != 0:
        raise BenchError(f"{shlex.join(command[1:])} ended with status {child.returncode}")
    return Measurement(output, time.perf_counter() - began, peak_gb)


def nvs(*arguments, kernel_cache=None):
    """The checkout's own command line. An empty `kernel_cache` folder makes it a first use, which compiles."""
    return module("nvs_cli", *arguments, "--json", **({} if kernel_cache is None else {"NVS_CACHE_DIR": kernel_cache}))


def module(name, *arguments, **environment):
    """One of the checkout's, as a program."""
    environment["PYTHONPATH"] = os.pathsep.join([str(CHECKOUT), str(CHECKOUT / "cli")])
    return measure([sys.executable, "-m", name, *arguments], {key: str(value) for key, value in environment.items()})


def peak(*measurements):
    return max((each.peak_gb for each in measurements if each.peak_gb is not None), default=None)


def work(trained):
    """What a measured `nvs train` got done, in words."""
    counts = {"steps": trained.result["steps"], **trained.result["counts"]}
    fitted = [option for option in ("refine_poses", "appearance") if trained.result[option]]
    return ", ".join([*(f"{count:,} {name}" for name, count in counts.items()), *fitted])
