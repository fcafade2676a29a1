"""`nvs info`: what a project holds, and what this machine can do."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from nvs import __version__
from nvs.api.destinations import check_destination, writing
from nvs.errors import NvsError
from nvs.evaluation.curves import write_curves
from nvs.formats.files import read_json
from nvs.kernels.devices import MachineReport, describe_machine
from nvs.project.directory import MANIFEST, Project, locate_project, open_project
from nvs.project.logs import counts_in, read_log
from nvs.project.runs import Run, list_runs
from nvs.training.budget import Budget

RunState = Literal["finished", "unfinished", "no model", "outdated"]


@dataclass(frozen=True)
class RunSummary:
    name: str
    method: str
    state: RunState  # outdated: the project's cameras have changed since
    budget: str
    held_out: int  # views
    right_half: bool  # whether the scores are of that half of each view
    psnr: float | None  # from `eval`; of training views if nothing was held out
    ssim: float | None
    lpips: float | None
    steps: int | None  # this and the next two: as last logged
    seconds: float | None
    counts: dict[str, int]  # such as splats
    model_bytes: int | None
    created: str


@dataclass(frozen=True)
class ProjectSummary:
    root: Path
    source: str | None  # its name
    kind: str | None
    views: int
    has_poses: bool
    points: int
    width: int  # of the largest picture
    height: int
    left_out: dict[str, str]
    runs: list[RunSummary]  # oldest first
    outputs: list[Path]  # what is in renders/ and exports/


@dataclass(frozen=True)
class InfoResult:
    version: str
    machine: MachineReport
    project: ProjectSummary | None
    curves: Path | None


def info(*, project: str | Path | None = None, curves: str | Path | None = None) -> InfoResult:
    """Describe this machine and the project. Having no project is an error only if one was named.

    `curves` is a .png file in which to draw the loss and PSNR of all the project's runs.
    """
    wanted = project is not None or curves is not None or (locate_project(None) / MANIFEST).exists()
    opened, picture = open_project(project) if wanted else None, None if curves is None else Path(curves)
    if opened and picture:
        _draw_curves(opened, picture)
    return InfoResult(__version__, describe_machine(), _summarise(opened) if opened else None, picture)


def _draw_curves(project: Project, path: Path) -> None:
    if path.suffix.lower() != ".png":
        raise NvsError(f"The curves are a PNG picture, which {path} does not name. End it in .png.")
    if not (runs := [run for run in list_runs(project) if read_log(run.log_path)]):
        raise NvsError("The project has no run with a log to draw. Run `nvs train` first.")
    check_destination(project, path, is_folder=False)
    with writing(path):
        write_curves(path, runs)


def _summarise(project: Project) -> ProjectSummary:
    source = _mapping(project.manifest.get("source"))
    largest = max((view.camera for view in project.views), key=lambda camera: camera.width * camera.height)
    return ProjectSummary(
        root=project.root,
        source=source.get("name"),
        kind=source.get("kind"),
        views=len(project.views),
        has_poses=project.has_poses,
        points=len(project.read_points()[0]),
        width=largest.width,
        height=largest.height,
        left_out=_mapping(project.manifest.get("left_out")),
        runs=[_summarise_run(run) for run in list_runs(project)],
        outputs=[*sorted(project.renders_folder.glob("[!.]*")), *sorted(project.exports_folder.glob("[!.]*"))],
    )


def _summarise_run(run: Run) -> RunSummary:
    config, scores, log = run.config, _scores(run), read_log(run.log_path)
    return RunSummary(
        name=run.name,
        method=config.method,
        state=_state(run),
        budget=str(Budget(config.steps, config.seconds)),
        held_out=len(config.held_out),
        right_half=bool(scores.get("right_half")),
        psnr=scores.get("psnr"),
        ssim=scores.get("ssim"),
        lpips=scores.get("lpips"),
        steps=int(log[-1]["step"]) if log else None,
        seconds=log[-1]["seconds"] if log else None,
        counts=counts_in(log[-1]) if log else {},
        model_bytes=run.model_path.stat().st_size if run.has_model else None,
        created=config.created,
    )


def _state(run: Run) -> RunState:
    if not run.fits_project:
        return "outdated"
    return "finished" if run.finished else "unfinished" if run.has_model else "no model"


def _scores(run: Run) -> dict[str, float]:
    try:
        stored = _mapping(read_json(run.metrics_path))
    except NvsError:
        return {}
    return {name: value for name, value in stored.items() if isinstance(value, float | bool)}


def _mapping(value: object) -> dict[str, Any]:
    """These parts of a project only describe it, so it opens without them."""
    return value if isinstance(value, dict) else {}
