"""Opening a trained run, for the functions that read one."""

from collections.abc import Callable
from pathlib import Path

from nvs import progress
from nvs.evaluation.halves import appearance_by_left_half
from nvs.kernels.devices import choose_device
from nvs.models.base import Model, WithAppearance
from nvs.models.exposure import with_exposure
from nvs.models.load import load_model
from nvs.models.registry import make_method
from nvs.project.directory import open_project
from nvs.project.runs import Run, open_run
from nvs.project.views import View


def load_run(project: str | Path | None, run: str | None, device: str) -> tuple[Run, Model]:
    opened = open_run(open_project(project), run)
    if not opened.finished:
        progress.note(f"The run '{opened.name}' has not finished training; this uses its last checkpoint.")
    kernels = make_method(opened.config.method, opened.config.settings).traits.kernels
    return opened, load_model(opened, choose_device(device, [kernels]))


def as_photographed(run: Run, model: Model) -> Callable[[View], Model]:
    """For each of the run's views, the model with the exposure, vignetting and appearance that the run has for it.

    A held-out view's appearance is fitted to the left half of its photo.
    """
    corrections, found = run.corrections, {}
    if model.appearances is not None:
        found = dict(zip((view.name for view in run.training_views), model.appearances, strict=True))

    def model_for(view: View) -> Model:
        exposure, shown = corrections.exposure(view), model
        if model.appearances is not None:
            if view.name not in found:
                found[view.name] = appearance_by_left_half(model, view, exposure)
            shown = WithAppearance(model, found[view.name])
        return with_exposure(shown, exposure, run.project.has_alpha)

    return model_for
