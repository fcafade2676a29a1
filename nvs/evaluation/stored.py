"""The scores that `eval` stores with a run. They count only while the model and the pictures are those scored."""

import hashlib
import json
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from statistics import fmean
from typing import Any

from PIL import Image

from nvs.errors import NvsError
from nvs.evaluation.curves import CURVES_MARK
from nvs.formats.files import file_digest, read_json
from nvs.formats.images.png import read_software
from nvs.project.layout import TRANSFORMS
from nvs.project.outputs import Outputs
from nvs.project.runs import Run

FINGERPRINT = "fingerprint"  # its key in metrics.json

_CLOCK_SLACK = 2.0  # seconds; some file systems keep times no finer


def score_files(run: Run) -> tuple[Path, Path, Path]:
    """The figures, the side-by-side picture and the training curves."""
    return run.metrics_path, run.folder / "comparison.png", run.folder / "curves.png"


def fingerprint(run: Run) -> str:
    """A digest of all that the run's scores depend on. It survives copying the project.

    The source's digest stands for the pictures' content, and their sizes notice an edit within the project.
    """
    project = run.project
    files = [file_digest(path) for path in (run.model_path, run.corrections_path) if path.is_file()]
    sizes = [path.stat().st_size for view in project.views for path in (view.picture_path, view.mask_path) if path]
    facts = [files, project.cameras_digest, project.source_digest, sizes, run.config.held_out]
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]


def read_scores(run: Run) -> dict[str, Any]:
    """The content of metrics.json, which only describes the run: empty if it is missing or damaged."""
    with suppress(NvsError):
        if isinstance(stored := read_json(run.metrics_path), dict):
            return stored
    return {}


def are_current(run: Run, stored: dict[str, Any]) -> bool:
    """Whether the `stored` scores are those of the run's model and the project's pictures as they are now."""
    try:
        if FINGERPRINT in stored:
            return bool(stored[FINGERPRINT] == fingerprint(run))
        return run.matches_cameras and run.has_model and _are_newer_than_their_inputs(run)
    except (OSError, ValueError):
        return False


def remove_outdated_scores(run: Run) -> None:
    """So that nobody reads a checkpoint's scores as the finished model's. Files that the user has changed stay."""
    if (stored := read_scores(run)) and not are_current(run, stored):
        force = are_unrecorded_originals(run)
        for path in score_files(run):
            with suppress(NvsError, OSError):
                Outputs(run.folder, [path], run.project.root, force).check()
                path.unlink()


def are_unrecorded_originals(run: Run) -> bool:
    """Whether the run's score files are just as nvs 0.1.0 wrote them, which kept no record of its files."""
    (metrics, comparison, curves), stored = score_files(run), read_scores(run)
    with suppress(OSError, ValueError, KeyError, TypeError), Image.open(comparison) as picture:
        return bool(
            list(stored)[-3:] == ["views", "per_view", "fitted"]
            and metrics.read_text(encoding="utf-8") == json.dumps(stored, indent=2) + "\n"
            and all(stored[key] == fmean(view[key] for view in stored["per_view"]) for key in ("psnr", "ssim"))
            and not picture.info  # editors add their own metadata
            and read_software(curves) == CURVES_MARK
        )
    return False


def _are_newer_than_their_inputs(run: Run) -> bool:
    """Scores of nvs 0.1.0 have no fingerprint. The files' times tell instead, unless a copy has reset them."""
    began = datetime.fromisoformat(run.config.created).timestamp()
    if abs(run.config_path.stat().st_mtime - began) > _CLOCK_SLACK:
        return run.matches_images
    inputs = [run.model_path, *([] if run.matches_images else [run.project.root / TRANSFORMS])]
    return all(path.stat().st_mtime <= run.metrics_path.stat().st_mtime for path in inputs)
