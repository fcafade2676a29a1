"""How training went, as a picture: loss and PSNR against time."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nvs.formats.images.plot import line_plot
from nvs.formats.images.png import write_png
from nvs.project.run_progress import read_log
from nvs.project.runs import Run

CURVES_MARK = "nvs curves"


def write_curves(path: Path, runs: Sequence[Run]) -> None:
    """One line for each run, against seconds: unlike steps, those compare across methods."""
    logs = {run.name: log for run in runs if (log := read_log(run.log_path))}

    def plot(key: str, label: str, log_y: bool) -> np.ndarray:
        series = {name: ([line["seconds"] for line in log], [line[key] for line in log]) for name, log in logs.items()}
        return line_plot(series, "seconds of training", label, log_y=log_y)

    write_png(path, np.hstack([plot("loss", "loss", True), plot("psnr", "training PSNR, dB", False)]), CURVES_MARK)
