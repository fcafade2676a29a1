"""Reading how far a run has come, from its log.jsonl and from the header of its model.safetensors."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from nvs.errors import NvsError
from nvs.formats.typed_json import dataclass_from_json

TERM_PREFIX = "loss/"  # in a line of the log, this begins the name of each loss term
_LOG_FIELDS = ("step", "seconds", "loss", "psnr")  # every line has these, beside the terms and the method's counts
_HEADER_KEY = "training"  # safetensors writes several keys in a random order, so one holds everything


@dataclass(frozen=True)
class SavedProgress:
    finished: bool
    steps: int
    seconds: float = 0.0  # a finished model leaves this out, so that a repeated run gives the same bytes

    def metadata(self) -> dict[str, str]:
        return {_HEADER_KEY: json.dumps(asdict(self))}


def read_saved_progress(model_path: Path) -> SavedProgress | None:
    """Return None if the header does not say. Only the header is read, which also reveals a truncated file."""
    try:
        with safe_open(model_path, "np") as file:
            stated = (file.metadata() or {}).get(_HEADER_KEY)
        return None if stated is None else dataclass_from_json(SavedProgress, json.loads(stated))
    except OSError as error:
        raise NvsError(f"Cannot read {model_path}. Check its permissions.") from error
    except (SafetensorError, TypeError, ValueError, RecursionError) as error:
        raise NvsError(
            f"{model_path} is damaged ({error}). Restore it, or start a new run with `nvs train`."
        ) from error


def read_log(path: Path) -> list[dict[str, float]]:
    """A log only describes a run, so one that is missing counts as empty, and damaged lines are skipped."""
    try:
        lines = path.read_bytes().splitlines()
    except OSError:
        return []
    return [line for line in map(_numbers, lines) if all(name in line for name in _LOG_FIELDS)]


def counts_in(line: dict[str, float]) -> dict[str, int]:
    return {name: int(value) for name, value in line.items() if not (name in _LOG_FIELDS or TERM_PREFIX in name)}


def _numbers(text: bytes) -> dict[str, float]:
    try:
        return {name: value for name, value in json.loads(text).items() if abs(value) < 1e15}
    except (ValueError, TypeError, AttributeError, RecursionError):
        return {}
