"""This module defines the command `nvs run`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import nvs
from nvs_cli import options
from nvs_cli.outcome import conclude, working
from nvs_cli.suggestions import suggestion
from nvs_cli.text import poor_fit_lines

if TYPE_CHECKING:
    from nvs.api.run import RunResult


def run(
    source: options.Source,
    max_size: options.MaxSize = 1600,
    masks: options.Masks = None,
    object_masks: options.ObjectMasks = None,
    object: options.OnlyObject = False,
    object_weights: options.ObjectWeights = None,
    lens: options.Lens = None,
    up: options.Up = None,
    frames: options.VideoFrames = None,
    exclude: options.Exclude = None,
    gps: options.StoreGps = False,
    force: options.Force = False,
    time: options.Time = None,
    steps: options.Steps = None,
    holdout: options.Holdout = None,
    project: options.Project = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Process, train, render and export a mesh in one go.

    What is done already is skipped, and an interrupted run is resumed.
    """
    with working(as_json):
        result = nvs.run(**options.forwarded(locals()))
    conclude_run(result, as_json, is_object=object or object_weights is not None)


def conclude_run(result: "RunResult", as_json: bool, more: Sequence[str] = (), is_object: bool = False) -> None:
    if result.finished:
        outputs = {"train": result.model, "render": result.video, "export-mesh": result.mesh}
        lines = [f"{'Kept' if step in result.skipped else 'Wrote'} {path}" for step, path in outputs.items()]
    else:
        lines = [
            f"Wrote {result.model}",
            "Training was interrupted. The model can be used as it is; to resume, repeat this command.",
        ]
    path = ["--path", "spiral"] if result.finished else []
    then = [suggestion("render", *path, *["--object"] * is_object, project=result.project, run=result.run)]
    if is_object and result.finished and not result.has_scale:
        then = [suggestion("scale", "--object-height", "HEIGHT", project=result.project, run=result.run)]
    conclude(result, as_json, [*lines, *more, *poor_fit_lines(result.poor_fits)], then, finished=result.finished)
