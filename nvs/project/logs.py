"""Reading a run's log.jsonl."""

import json
from pathlib import Path

_ALWAYS = ("step", "seconds", "loss", "psnr")


def read_log(path: Path) -> list[dict[str, float]]:
    """Each line has step, seconds, loss and psnr, and the method's counts. A log only describes a run, so one that is
    missing is empty, and damaged lines are passed over."""
    try:
        lines = path.read_bytes().splitlines()
    except OSError:
        return []
    return [line for line in map(_numbers, lines) if all(name in line for name in _ALWAYS)]


def counts_in(line: dict[str, float]) -> dict[str, int]:
    return {name: int(value) for name, value in line.items() if name not in _ALWAYS}


def _numbers(text: bytes) -> dict[str, float]:
    try:
        return {name: value for name, value in json.loads(text).items() if abs(value) < 1e15}
    except (ValueError, TypeError, AttributeError, RecursionError):
        return {}
