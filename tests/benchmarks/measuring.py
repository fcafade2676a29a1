"""Run a version of nvs as a user would, and measure its time and memory."""

import io
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
import zipfile
from dataclasses import dataclass
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]


class BenchError(Exception):
    """A row cannot be measured. The other rows still run, and the run fails."""


@dataclass(frozen=True)
class Measurement:
    output: str
    seconds: float
    peak_gb: float | None  # the resident size of the largest single process; None where the system does not say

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
        raise BenchError(f"{shlex.join(command)} ended with status {child.returncode}")
    return Measurement(output, time.perf_counter() - began, peak_gb)


@dataclass(frozen=True)
class Version:
    """A source tree of nvs: either this checkout or the baseline."""

    name: str
    root: Path

    def python(self, *arguments, **environment):
        # Without PYTHONSAFEPATH, the baseline and its subprocesses would import nvs from the working directory.
        environment |= {"PYTHONPATH": f"{self.root}{os.pathsep}{self.root / 'cli'}", "PYTHONSAFEPATH": 1}
        return measure([sys.executable, *arguments], {key: str(value) for key, value in environment.items()})

    def nvs(self, *arguments, **environment):
        return self.python("-m", "nvs_cli", *arguments, "--json", **environment)

    def folder(self, row_folder):
        """Return the folder for this version's projects and outputs within a row."""
        return row_folder if self == CURRENT else row_folder / "baseline"

    def project(self, row_folder):
        return self.folder(row_folder) / "project"


CURRENT = Version("nvs", CHECKOUT)
nvs = CURRENT.nvs


def module(name, *arguments, **environment):
    """Run a module of this checkout as a program."""
    return CURRENT.python("-m", name, *arguments, **environment)


def export_baseline(revision, folder, repository=CHECKOUT):
    """Export a commit from git into a subfolder that is named after its hash."""
    git = [program("git"), "-C", repository]
    found = subprocess.run([*git, "rev-parse", "--verify", f"{revision}^{{commit}}"], capture_output=True, text=True)
    if found.returncode:
        raise BenchError(f"git finds no commit {revision!r} in {repository}; the baseline needs a clone with history")
    root = folder / found.stdout.strip()
    archive = subprocess.check_output([*git, "archive", "--format=zip", root.name])
    zipfile.ZipFile(io.BytesIO(archive)).extractall(root)
    if not (root / "cli/nvs_cli/__main__.py").is_file():  # Python would silently run the installed nvs instead.
        raise BenchError(f"commit {revision!r} has no nvs command line")
    return Version("baseline", root)


@dataclass(frozen=True)
class Bench:
    data: Path | None
    baseline: Version
    device: str
    opensplat: Path | None
    projects: Path | None = None  # trained projects for the mesh rows, each named after its scene
    run: str | None = None  # in each of those; by default the latest

    def interleave(self, run, repeats=1):
        """Call `run(version, repeat)` for both versions, and return the checkout's results and the baseline's.

        The order alternates, so that drift in the machine's speed affects both alike.
        """
        results = {CURRENT: [], self.baseline: []}
        for repeat in range(repeats):
            for version in list(results)[:: 1 if repeat % 2 else -1]:
                results[version].append(run(version, repeat))
        return tuple(results.values())


def program(name):
    if (found := shutil.which(name)) is None:
        raise BenchError(f"{name} is not on the PATH")
    return found


def peak(*measurements):
    return max((each.peak_gb for each in measurements if each.peak_gb is not None), default=None)


def work(trained):
    """Describe what a measured `nvs train` got done."""
    counts = {"steps": trained.result["steps"], **trained.result["counts"]}
    fitted = [option for option in ("refine_poses", "appearance") if trained.result[option]]
    amounts = [f"{count:,} {name}" for name, count in counts.items()]
    return ", ".join([f"{trained.result['seconds']:.0f} s", *amounts, *fitted])
