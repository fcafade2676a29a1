"""How training went, as a picture: loss and PSNR against time."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nvs.errors import NvsError
from nvs.formats.plot import line_plot
from nvs.formats.png import read_software, write_png
from nvs.project.logs import read_log
from nvs.project.runs import Run

_MARK = "nvs curves"


def write_curves(path: Path, runs: Sequence[Run]) -> None:
    """One line for each run, against seconds: unlike steps, those compare across methods."""
    if path.exists() and read_software(path) != _MARK:
        raise NvsError(f"{path} is in the way, and nvs did not draw it. Remove it, or choose another name.")
    logs = {run.name: log for run in runs if (log := read_log(run.log_path))}

    def plot(key: str, label: str, log_y: bool) -> np.ndarray:
        series = {name: ([line["seconds"] for line in log], [line[key] for line in log]) for name, log in logs.items()}
        return line_plot(series, "seconds of training", label, log_y=log_y)

    write_png(path, np.hstack([plot("loss", "loss", True), plot("psnr", "training PSNR, dB", False)]), _MARK)


def write_own_curves(run: Run) -> Path:
    """Into the run's folder."""
    path = run.folder / "curves.png"
    path.unlink(missing_ok=True)  # this name is ours, whatever has become of the file
    write_curves(path, [run])
    return path
