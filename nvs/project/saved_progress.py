"""How far training had come when a model was saved. The header of its safetensors file says so."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from nvs.errors import NvsError
from nvs.formats.records import record_from_json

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
        return None if stated is None else record_from_json(SavedProgress, json.loads(stated))
    except OSError as error:
        raise NvsError(f"Cannot read {model_path}. Check its permissions.") from error
    except (SafetensorError, TypeError, ValueError, RecursionError) as error:
        raise NvsError(
            f"{model_path} is damaged ({error}). Restore it, or start a new run with `nvs train`."
        ) from error
