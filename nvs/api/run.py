"""`nvs run`: process, train, render and export-mesh in one go, skipping what is done."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from nvs import progress
from nvs.api.export_mesh import export_mesh
from nvs.api.render import render
from nvs.api.train import train
from nvs.arguments import MAX_COUNT, check_count, coerce_arguments
from nvs.capture.pipeline import ProcessOptions, process_if_needed
from nvs.errors import NvsError
from nvs.formats.files import file_digest, read_json, staging_folder, write_json
from nvs.kernels.devices import choose_device
from nvs.meshing.preview import preview_path
from nvs.project.crop import CROP
from nvs.project.destinations import translate_write_errors
from nvs.project.directory import Project, locate_project, open_project
from nvs.project.outputs import Outputs
from nvs.project.runs import Run, held_out_names, list_runs, open_run
from nvs.training.budget import Budget
from nvs.training.options import TrainOptions
from nvs.training.photo_errors import PoorFit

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
    poor_fits: list[PoorFit]  # as `train` gives them; empty if that step was skipped


@coerce_arguments()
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
    exclude: Sequence[str] | None = None,
    gps: bool = False,
    force: bool = False,
    time: str | float | None = None,
    steps: int | None = None,
    holdout: int | None = None,
    device: str = "auto",
) -> RunResult:
    """Take a source to a model, an orbit video and a mesh. The arguments are those of `process` and `train`.

    A project made from the same pictures is kept; one made from others is replaced only with `force`. The latest run
    that has the `time`, `steps` and `holdout` given is kept, and resumed if it was interrupted.

    A video or mesh that was made in another way, or has been changed, is never replaced, even with `force`: the new one
    gets a name such as exports/RUN.run.glb.
    """
    budget = check_training(time, steps, holdout, device)
    root, skipped = locate_project(project), []
    options = ProcessOptions(
        max_size=max_size, masks=masks, object_masks=object_masks, lens=lens, up=up, frames=frames, exclude=exclude, gps=gps, force=force
    )
    if not process_if_needed(Path(source), root, options):
        skipped.append("process")

    opened = open_project(root)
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
        return RunResult(root, name, False, skipped, trained.model_path, None, None, poor_fits)

    common: dict[str, Any] = {"project": root, "run": name, "device": device}
    crop = [root / CROP] if (root / CROP).is_file() else []
    video, video_kept = _kept_or_made(trained, opened.renders_folder / f"{name}-orbit.mp4", partial(render, **common))
    mesh, mesh_kept = _kept_or_made(
        trained, opened.exports_folder / f"{name}.glb", partial(export_mesh, **common), crop, with_preview=True
    )
    skipped += ["render"] * video_kept + ["export-mesh"] * mesh_kept
    return RunResult(root, name, True, skipped, trained.model_path, video, mesh, poor_fits)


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
        as_asked = budget in (None, Budget.of(candidate)) and (
            holdout is None or held_out == candidate.config.held_out
        )
        if as_asked and candidate.matches_images:
            return candidate
    return None


def _kept_or_made(
    trained: Run, usual: Path, make: Callable[..., object], settings: Sequence[Path] = (), *, with_preview: bool = False
) -> tuple[Path, bool]:
    """The output of this model and `settings`, and whether it was there already. Otherwise `make` writes it."""
    model = " ".join(map(file_digest, [trained.model_path, *settings]))
    for output in sorted(usual.parent.glob(f"*{usual.suffix}")):
        receipt = _receipts(trained).get(output.name)
        if receipt and receipt == {"model": model, "file": _digest_if_file(output)}:
            progress.note(f"{output} is up to date.")
            return output, True
    # The name is chosen afterwards, so that an export which another command makes meanwhile is safe too.
    with translate_write_errors(usual), staging_folder(usual.parent) as folder:
        make(output=(new := folder / usual.name))
        digest = file_digest(new)
        output = _place(trained, new, usual, with_preview)
    if output != usual:
        progress.note(f"{usual} was made otherwise, or it or its preview has been changed, so it is left as it is.")
    _add_receipt(trained, output.name, {"model": model, "file": digest})
    return output, False


def _place(trained: Run, new: Path, usual: Path, with_preview: bool) -> Path:
    """Move `new` to the first name that is free, or that holds only what an earlier `run` left there."""
    digest, receipts = file_digest(new), _receipts(trained)
    for output in _names(usual):
        held, receipt = _digest_if_file(output), receipts.get(output.name)
        if held == digest:  # the plain command made the very same, or a kill came before the receipt
            break
        moves = {output: new} | ({preview_path(output): preview_path(new)} if with_preview else {})
        outputs = Outputs(output.parent, list(moves), trained.project.root)
        if (held is None or (isinstance(receipt, dict) and held == receipt.get("file"))) and not outputs.in_the_way():
            with outputs.staging() as folder:
                for path, finished in moves.items():
                    finished.rename(folder / path.name)
            break
    return output


def _digest_if_file(path: Path) -> str | None:
    return file_digest(path) if path.is_file() else None


def _names(usual: Path) -> Iterator[Path]:
    """RUN.glb, RUN.run.glb, RUN.run-2.glb and so on."""
    yield usual
    yield usual.with_stem(f"{usual.stem}.run")
    yield from (usual.with_stem(f"{usual.stem}.run-{number}") for number in count(2))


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
