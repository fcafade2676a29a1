from pathlib import Path

from nvs import progress
from nvs.kernels.devices import choose_device
from nvs.models.base import Model
from nvs.models.load import load_model
from nvs.models.registry import make_method
from nvs.project.directory import open_project
from nvs.project.runs import Run, open_run


def load_run(project: str | Path | None, run: str | None, device: str) -> tuple[Run, Model]:
    """Open a project's run, by default its latest, and load its model onto the device."""
    opened = open_run(open_project(project), run)
    if not opened.finished:
        progress.note(f"The run '{opened.name}' has not finished training; this uses its last checkpoint.")
    kernels = make_method(opened.config.method, opened.config.settings).traits.kernels
    return opened, load_model(opened, choose_device(device, [kernels]))
