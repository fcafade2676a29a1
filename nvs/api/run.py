"""`nvs.run` processes, trains, renders and exports a mesh in one go, and skips what is done already."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from nvs import progress
from nvs.api.export_mesh import export_mesh
from nvs.api.render import render
from nvs.api.train import train
from nvs.arguments import MAX_COUNT, check_count, coerce_arguments
from nvs.capture.pipeline import ProcessOptions, process_if_needed
from nvs.kernels.devices import choose_device
from nvs.meshing.preview import preview_path
from nvs.project.crop import CROP, read_crop
from nvs.project.directory import Project, locate_project, open_project
from nvs.project.receipts import reuse_or_make
from nvs.project.runs import Run, held_out_names, list_runs, open_run
from nvs.project.scale import SCALE, read_scale
from nvs.rendering.trajectories import default_path
from nvs.training.budget import Budget
from nvs.training.options import TrainOptions
from nvs.training.photo_errors import PoorFit


@dataclass(frozen=True)
class RunResult:
    project: Path
    run: str
    finished: bool  # false after Ctrl-C in training: there is a model, but no video or mesh
    skipped: list[str]  # the commands whose work was done already
    model: Path
    video: Path | None
    mesh: Path | None
    poor_fits: list[PoorFit]  # as `train` gives them; empty if that step was skipped
    has_scale: bool  # whether the project has a true size, so that the mesh is in metres


@coerce_arguments()
def run(
    source: str | Path,
    *,
    project: str | Path | None = None,
    max_size: int = 1600,
    masks: str | Path | None = None,
    object_masks: str | Path | None = None,
    object: bool = False,
    object_weights: str | Path | None = None,
    lens: str | None = None,
    up: str | None = None,
    frames: int | None = None,
    exclude: Sequence[str] | None = None,
    gps: bool = False,
    force: bool = False,
    time: str | float | None = None,
    steps: int | None = None,
    holdout: int | None = None,
    device: str = "auto",
) -> RunResult:
    """Take a source to a model, a video and a mesh. The arguments are those of `process` and `train`.

    With `object`, the video and the mesh show the subject alone, and masks are made if the capture needs them.

    A project made from the same pictures is kept; one made from others is replaced only with `force`. The latest run
    that has the `time`, `steps` and `holdout` given is kept, and resumed if it was interrupted. One that took no steps,
    or had `sources` or `weights`, is passed over, since it would give a poor video and mesh, or none.

    A video or mesh that was made in another way, or has been changed, is never replaced, even with `force`: the new one
    gets a name such as exports/RUN.run.glb.
    """
    budget, object = check_training(time, steps, holdout, device), object or object_weights is not None
    root, skipped = locate_project(project), []
    options = ProcessOptions(
        max_size=max_size,
        masks=masks,
        object_masks=object_masks,
        object="if-needed" if object else False,
        object_weights=object_weights,
        lens=lens,
        up=up,
        frames=frames,
        exclude=exclude,
        gps=gps,
        force=force,
        device=device,
    )
    if not process_if_needed(Path(source), root, options):
        skipped.append("process")

    opened = open_project(root)
    read_crop(opened)
    has_scale = read_scale(opened) is not None  # Damage to either file is refused before the training.
    trained, poor_fits = _run_to_keep(opened, budget, holdout), []
    if trained is None:
        result = train(project=root, time=time, steps=steps, holdout=holdout, device=device)
        trained, poor_fits = open_run(opened, result.run), result.poor_fits
    elif trained.finished:
        progress.note(f"Using '{trained.name}', a finished run of {Budget.of(trained)}.")
        skipped.append("train")
    else:
        poor_fits = train(project=root, name=trained.name, resume=True, device=device).poor_fits
    name = trained.name
    if not trained.finished:
        return RunResult(root, name, False, skipped, trained.model_path, None, None, poor_fits, has_scale)

    common: dict[str, Any] = {"project": root, "run": name, "device": device, "object": object}
    crop, scale = ([path] if path.is_file() else [] for path in (root / CROP, root / SCALE))
    variant = "-object" * object
    path = "orbit" if object else default_path(trained, read_crop(opened))
    default = opened.renders_folder / f"{name}{variant}-{path}.mp4"
    film = partial(render, path=path, **common)
    video, video_kept = reuse_or_make(trained, default, film, crop, variant=variant)
    default = opened.exports_folder / f"{name}{variant}.glb"
    mesh, mesh_kept = reuse_or_make(
        trained, default, partial(export_mesh, **common), crop + scale, preview_path, variant
    )
    skipped += ["render"] * video_kept + ["export-mesh"] * mesh_kept
    return RunResult(root, name, True, skipped, trained.model_path, video, mesh, poor_fits, has_scale)


def check_training(time: str | float | None, steps: int | None, holdout: int | None, device: str) -> Budget | None:
    """Refuse now what `train` would refuse only after the poses are estimated. Returns the budget, if one is given."""
    if steps is not None:
        check_count("--steps", steps, 1, MAX_COUNT)
    budget = TrainOptions(time=time, steps=steps, holdout=holdout).budget
    choose_device(device, ["splats"])
    return budget


def _run_to_keep(project: Project, budget: Budget | None, holdout: int | None) -> Run | None:
    with progress.reporting_to(progress.Reporter()):
        held_out = held_out_names(project, holdout)
    for candidate in reversed(list_runs(project)):
        config = candidate.config
        is_fitted = config.steps != 0 and config.sources is None and config.weights is None
        as_asked = budget in (None, Budget.of(candidate)) and (holdout is None or held_out == config.held_out)
        if is_fitted and as_asked and candidate.matches_images:
            return candidate
    return None
