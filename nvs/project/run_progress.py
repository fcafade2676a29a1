"""Reading a run's log.jsonl.

How far training had come when a model was saved. The header of its safetensors file says so.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from nvs.errors import NvsError
from nvs.formats.typed_json import dataclass_from_json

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


_KEY = "training"  # safetensors writes several keys in a random order, so one holds everything


@dataclass(frozen=True)
class SavedProgress:
    finished: bool
    steps: int
    seconds: float = 0.0  # a finished model leaves this out, so that a repeated run gives the same bytes

    def metadata(self) -> dict[str, str]:
        return {_KEY: json.dumps(asdict(self))}


def read_saved_progress(model_path: Path) -> SavedProgress | None:
    """None if the header does not say. Only the header is read, which also shows a file that was cut short."""
    try:
        with safe_open(model_path, "np") as file:
            stated = (file.metadata() or {}).get(_KEY)
        return None if stated is None else dataclass_from_json(SavedProgress, json.loads(stated))
    except OSError as error:
        raise NvsError(f"Cannot read {model_path}. Check its permissions.") from error
    except (SafetensorError, TypeError, ValueError, RecursionError) as error:
        raise NvsError(
            f"{model_path} is damaged ({error}). Restore it, or start a new run with `nvs train`."
        ) from error
