"""This module helps to run a module of nvs in a subprocess."""

import os
import sys
from pathlib import Path


def module_command(name: str) -> tuple[list[str], dict[str, str]]:
    """Return the command and its environment. The child finds this process's packages, and none in its own folder."""
    paths = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    return [sys.executable, "-P", "-m", name], os.environ | {"PYTHONPATH": paths}


def last_log_line(log: Path) -> str:
    return (log.read_text(encoding="utf-8", errors="replace").strip().splitlines() or ["nothing"])[-1][:300]
