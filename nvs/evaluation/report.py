"""This module makes and checks the files that `eval` stores with a run: metrics.json, comparison.png and curves.png.

Stored scores count only while the model and the project's images are those that were scored.
"""

import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from statistics import fmean
from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from nvs.errors import NvsError
from nvs.evaluation.protocol import ModelFor, ViewScore, render_pair
from nvs.formats.files import file_digest, read_json
from nvs.formats.images.plot import line_plot
from nvs.formats.images.png import read_software, write_png
from nvs.project.layout import TRANSFORMS
from nvs.project.outputs import Outputs
from nvs.project.run_progress import read_log
from nvs.project.runs import Run
from nvs.project.views import View

_PANEL_SIDE = 640  # pixels, the long side
_CAPTION_HEIGHT = 26
_FULL_ERROR = 0.25  # the error that gets the brightest colour
_CURVES_SOFTWARE = "nvs curves"
FINGERPRINT = "fingerprint"  # its key in metrics.json
_CLOCK_SLACK = 2.0  # seconds; some file systems keep times no finer


def comparison_image(
    model_for: ModelFor, views: Sequence[View], scores: Sequence[ViewScore], half: str | None
) -> np.ndarray:
    """Return photo, render and error side by side, uint8 [H, W, 3], for the worst, the median and the best view."""
    by_name = {view.name: view for view in views}
    ranked = sorted(scores, key=lambda score: score.psnr)
    ranks = {len(ranked) // 2: "median", len(ranked) - 1: "best", 0: "worst"}
    rows = []
    for rank, label in sorted(ranks.items()):
        score = ranked[rank]
        caption = f"photo | render | error      {label}: {score.psnr:.2f} dB, SSIM {score.ssim:.3f}      {score.name}"
        view = by_name[score.name]
        rows.append(_comparison_row(*render_pair(model_for(view), view, half), caption))
    width = max(row.shape[1] for row in rows)
    return np.vstack([np.pad(row, ((0, 0), (0, width - row.shape[1]), (0, 0))) for row in rows])


def _comparison_row(photo: np.ndarray, image: np.ndarray, mask: np.ndarray, caption: str) -> np.ndarray:
    error = (np.abs(photo - image).mean(2) / _FULL_ERROR).clip(0, 1)
    heat = cv2.applyColorMap(np.rint(255 * error).astype(np.uint8), cv2.COLORMAP_INFERNO)[..., ::-1].copy()
    heat[~mask] = 128
    panels = [np.rint(255 * photo).astype(np.uint8), np.rint(255 * image).astype(np.uint8), heat]
    width, height = (max(1, round(side * _PANEL_SIDE / max(mask.shape))) for side in mask.shape[::-1])
    row = Image.new("RGB", (3 * width, _CAPTION_HEIGHT + height))
    for index, panel in enumerate(panels):
        row.paste(Image.fromarray(panel).resize((width, height)), (index * width, _CAPTION_HEIGHT))
    ImageDraw.Draw(row).text((6, 4), caption, "white", ImageFont.load_default(15))
    return np.array(row)


def write_curves(path: Path, runs: Sequence[Run]) -> None:
    """Plot each run's loss and PSNR against seconds, which, unlike steps, can be compared across methods."""
    logs = {run.name: log for run in runs if (log := read_log(run.log_path))}

    def plot(key: str, label: str, log_y: bool) -> np.ndarray:
        series = {name: ([line["seconds"] for line in log], [line[key] for line in log]) for name, log in logs.items()}
        return line_plot(series, "seconds of training", label, log_y=log_y)

    write_png(path, np.hstack([plot("loss", "loss", True), plot("psnr", "training PSNR, dB", False)]), _CURVES_SOFTWARE)


def score_files(run: Run) -> tuple[Path, Path, Path]:
    """Return the paths of the metrics, the comparison image and the training curves."""
    return run.metrics_path, run.folder / "comparison.png", run.folder / "curves.png"


def fingerprint(run: Run) -> str:
    """Return a digest of all that the run's scores depend on. It survives copying the project.

    The source's digest stands for the images' content, and their sizes show an edit within the project.
    """
    project = run.project
    files = [file_digest(path) for path in (run.model_path, run.corrections_path) if path.is_file()]
    sizes = [path.stat().st_size for view in project.views for path in (view.picture_path, view.mask_path) if path]
    facts = [files, project.cameras_digest, project.source_digest, sizes, run.config.held_out]
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]


def read_scores(run: Run) -> dict[str, Any]:
    """Return the content of metrics.json. It only describes the run, so a missing or damaged file counts as empty."""
    with suppress(NvsError):
        if isinstance(stored := read_json(run.metrics_path), dict):
            return stored
    return {}


def are_current(run: Run, stored: dict[str, Any]) -> bool:
    """Tell whether the `stored` scores are those of the run's model and the project's images as they are now."""
    try:
        if FINGERPRINT in stored:
            return bool(stored[FINGERPRINT] == fingerprint(run))
        return run.matches_cameras and run.has_model and _are_newer_than_their_inputs(run)
    except (OSError, ValueError):
        return False


def remove_outdated_scores(run: Run) -> None:
    """Keep a checkpoint's scores from being read as the finished model's. Files that the user has changed stay."""
    if (stored := read_scores(run)) and not are_current(run, stored):
        force = are_unrecorded_originals(run)
        for path in score_files(run):
            with suppress(NvsError, OSError):
                Outputs(run.folder, [path], run.project.root, force).check()
                path.unlink()


def are_unrecorded_originals(run: Run) -> bool:
    """Tell whether the score files are just as nvs 0.1.0 wrote them, which kept no record of its files.

    Either image may have been deleted since.
    """
    (metrics, comparison, curves), stored = score_files(run), read_scores(run)
    with suppress(OSError, ValueError, KeyError, TypeError):
        if os.path.lexists(comparison):
            with Image.open(comparison) as image:
                if image.info:  # Editors add their own metadata.
                    return False
        return bool(
            list(stored)[-3:] == ["views", "per_view", "fitted"]
            and metrics.read_text(encoding="utf-8") == json.dumps(stored, indent=2) + "\n"
            and all(stored[key] == fmean(view[key] for view in stored["per_view"]) for key in ("psnr", "ssim"))
            and (not os.path.lexists(curves) or read_software(curves) == _CURVES_SOFTWARE)
        )
    return False


def _are_newer_than_their_inputs(run: Run) -> bool:
    """Scores of nvs 0.1.0 have no fingerprint. The files' times tell instead, unless a copy has reset them."""
    began = datetime.fromisoformat(run.config.created).timestamp()
    if abs(run.config_path.stat().st_mtime - began) > _CLOCK_SLACK:
        return run.matches_images
    inputs = [run.model_path, *([] if run.matches_images else [run.project.root / TRANSFORMS])]
    return all(path.stat().st_mtime <= run.metrics_path.stat().st_mtime for path in inputs)
