"""Stored results, each under a key of all that it depends on."""

import hashlib
import json
import os
import platform
from dataclasses import asdict
from importlib.metadata import distributions

from tests.benchmarks.figures import Figure
from tests.benchmarks.measuring import CHECKOUT

STORE = CHECKOUT / ".bench"


def key_of(settings, data):
    """Hash what a result depends on. The `data` folders are identified by their files' sizes and dates."""
    code = [path for folder in ("nvs", "cli", "tests/benchmarks") for path in (CHECKOUT / folder).rglob("*.py")]
    files = sorted(path for folder in data for path in folder.rglob("*") if path.is_file())
    facts = [
        settings,
        [platform.node(), platform.platform(), platform.python_version(), os.cpu_count()],
        sorted(item for item in os.environ.items() if item[0].startswith(("NVS_", "OMP_", "NUMBA_", "CUDA_"))),
        sorted({f"{package.name} {package.version}" for package in distributions()}),
        [(str(path), hashlib.sha256(path.read_bytes()).hexdigest()) for path in sorted(code)],
        [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files],
    ]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]


def load(row, key):
    """The figures and their date; None unless they were stored under this key."""
    path = STORE / f"{row}.json"
    if not path.is_file() or (stored := json.loads(path.read_text()))["key"] != key:
        return None
    return [Figure(**figure) for figure in stored["figures"]], stored["date"]


def save(row, key, figures, date):
    stored = {"key": key, "date": date, "figures": [asdict(figure) for figure in figures]}
    (partial := STORE / f"{row}.partial").write_text(json.dumps(stored, default=float))
    partial.replace(STORE / f"{row}.json")


def forget(row):
    (STORE / f"{row}.json").unlink(missing_ok=True)
