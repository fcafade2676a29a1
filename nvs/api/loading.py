"""Opening a trained run, for the functions that read one."""

from pathlib import Path

from nvs import progress
from nvs.kernels.devices import choose_device
from nvs.models.interface import Model
from nvs.project.directory import open_project
from nvs.project.runs import Run, open_run
from nvs.training.checkpoints import load_model


def load_run(project: str | Path | None, run: str | None, device: str) -> tuple[Run, Model]:
    opened = open_run(open_project(project), run)
    if not opened.finished:
        progress.note(f"The run '{opened.name}' has not finished training; this uses its last checkpoint.")
    return opened, load_model(opened, choose_device(device))
