"""Opening a trained run, for the functions that read one."""

from collections.abc import Callable
from pathlib import Path

from nvs import progress
from nvs.kernels.devices import choose_device
from nvs.models.interface import Model
from nvs.models.looks import photographed
from nvs.project.directory import open_project
from nvs.project.runs import Run, open_run
from nvs.project.views import View
from nvs.training.checkpoints import load_model


def load_run(project: str | Path | None, run: str | None, device: str) -> tuple[Run, Model]:
    opened = open_run(open_project(project), run)
    if not opened.finished:
        progress.note(f"The run '{opened.name}' has not finished training; this uses its last checkpoint.")
    return opened, load_model(opened, choose_device(device))


def as_photographed(run: Run, model: Model) -> Callable[[View], Model]:
    """For each of the run's views, the model with the exposure and vignetting that the run found for it, if any."""
    corrections = run.corrections
    return lambda view: photographed(model, corrections.look(view), run.project.has_alpha)
