"""`nvs run`: process, train, render and export-mesh in one go, skipping what is done."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nvs import progress
from nvs.api.arguments import MOST_COUNT, check_count
from nvs.api.export_mesh import export_mesh
from nvs.api.process import is_processed, process
from nvs.api.render import render
from nvs.api.train import train
from nvs.errors import NvsError
from nvs.formats.files import read_json, write_json
from nvs.kernels.devices import choose_device
from nvs.project.crop import CROP
from nvs.project.directory import Project, locate_project, open_project
from nvs.project.runs import Run, held_out_names, list_runs, open_run
from nvs.training.budget import Budget, parse_duration

# In a run's folder: which video and mesh were made from which state of its model.
_RECEIPTS = "receipts.json"


@dataclass(frozen=True)
class RunResult:
    project: Path
    run: str
    finished: bool  # false after Ctrl-C in training: there is a model, but no video or mesh
    skipped: list[str]  # the commands whose work was done already
    model: Path
    video: Path | None
    mesh: Path | None


def run(
    source: str | Path,
    *,
    project: str | Path | None = None,
    max_size: int = 1600,
    masks: str | Path | None = None,
    object_masks: str | Path | None = None,
    lens: str | None = None,
    up: str | None = None,
    frames: int | None = None,
    force: bool = False,
    time: str | float | None = None,
    steps: int | None = None,
    holdout: int | None = None,
    device: str = "auto",
) -> RunResult:
    """Take a source to a model, an orbit video and a mesh. The arguments are those of `process` and `train`.

    A project made from the same pictures is kept; one made from others is replaced only with `force`. The latest run
    that has the `time`, `steps` and `holdout` given is kept, and resumed if it was interrupted.
    """
    budget = check_training(time, steps, holdout, device)
    root, skipped = locate_project(project), []
    options: dict[str, Any] = {"max_size": max_size, "masks": masks, "object_masks": object_masks}
    options |= {"lens": lens, "up": up, "frames": frames}
    if is_processed(source, project=root, **options):
        progress.note("The project holds these pictures already.")
        skipped.append("process")
    else:
        process(source, project=root, force=force, **options)

    opened = open_project(root)
    trained = _run_to_keep(opened, budget, holdout)
    if trained is None:
        trained = open_run(opened, train(project=root, time=time, steps=steps, holdout=holdout, device=device).run)
    elif trained.finished:
        progress.note(f"Using '{trained.name}', a finished run of {_budget_of(trained)}.")
        skipped.append("train")
    else:
        train(project=root, name=trained.name, resume=True, device=device)
    name = trained.name
    if not trained.finished:
        return RunResult(root, name, False, skipped, trained.model_path, None, None)

    video, mesh = opened.renders_folder / f"{name}-orbit.mp4", opened.exports_folder / f"{name}.glb"
    if _kept_or_made(trained, video, lambda: render(project=root, run=name, device=device, output=video), []):
        skipped.append("render")
    crop = [root / CROP] if (root / CROP).is_file() else []
    if _kept_or_made(trained, mesh, lambda: export_mesh(project=root, run=name, device=device, output=mesh), crop):
        skipped.append("export-mesh")
    return RunResult(root, name, True, skipped, trained.model_path, video, mesh)


def check_training(time: str | float | None, steps: int | None, holdout: int | None, device: str) -> Budget | None:
    """Refuse now what `train` would refuse only after the poses are estimated. Returns the budget, if one is given."""
    if time is not None and steps is not None:
        raise NvsError("Give --time or --steps, not both.")
    for option, value, least in (("--steps", steps, 1), ("--holdout", holdout, 2)):
        if value is not None:
            check_count(option, value, least, MOST_COUNT)
    seconds = None if time is None else parse_duration(time)
    choose_device(device)
    return None if steps is None and seconds is None else Budget(steps, seconds)


def _run_to_keep(project: Project, budget: Budget | None, holdout: int | None) -> Run | None:
    with progress.reporting_to(progress.Reporter()):
        held_out = held_out_names(project, holdout)
    for candidate in reversed(list_runs(project)):
        as_asked = budget in (None, _budget_of(candidate)) and (
            holdout is None or held_out == candidate.config.held_out
        )
        if as_asked and candidate.learnt_these_pictures:
            return candidate
    return None


def _budget_of(trained: Run) -> Budget:
    return Budget(trained.config.steps, trained.config.seconds)


def _kept_or_made(trained: Run, output: Path, make: Callable[[], object], settings: list[Path]) -> bool:
    """True if `output` is, byte for byte, what was made from this model and `settings`. Otherwise make it."""
    model = " ".join(map(_digest, [trained.model_path, *settings]))
    if output.is_file() and _receipts(trained).get(output.name) == {"model": model, "file": _digest(output)}:
        progress.note(f"{output} is up to date.")
        return True
    make()
    _add_receipt(trained, output.name, {"model": model, "file": _digest(output)})
    return False


def _receipts(trained: Run) -> dict[str, Any]:
    """Losing them only costs doing the work again."""
    try:
        receipts = read_json(trained.folder / _RECEIPTS)
    except NvsError:
        return {}
    return receipts if isinstance(receipts, dict) else {}


def _add_receipt(trained: Run, key: str, value: object) -> None:
    receipts = _receipts(trained)
    if receipts.get(key) != value:
        write_json(trained.folder / _RECEIPTS, receipts | {key: value})


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
