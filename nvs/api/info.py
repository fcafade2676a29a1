"""`nvs info`: what a project holds, and what this machine can do."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from nvs import __version__
from nvs.errors import NvsError
from nvs.formats.files import read_json
from nvs.kernels.devices import MachineReport, describe_machine
from nvs.project.directory import MANIFEST, Project, locate_project, open_project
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
    psnr: float | None  # from `eval`; of training views if nothing was held out
    created: str


@dataclass(frozen=True)
class ProjectSummary:
    root: Path
    source: str | None  # its name
    kind: str | None
    views: int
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


def info(*, project: str | Path | None = None) -> InfoResult:
    """Describe this machine and the project. Having no project is an error only if one was named."""
    wanted = project is not None or (locate_project(None) / MANIFEST).exists()
    summary = _summarise(open_project(project)) if wanted else None
    return InfoResult(__version__, describe_machine(), summary)


def _summarise(project: Project) -> ProjectSummary:
    source = _mapping(project.manifest.get("source"))
    largest = max((view.camera for view in project.views), key=lambda camera: camera.width * camera.height)
    return ProjectSummary(
        root=project.root,
        source=source.get("name"),
        kind=source.get("kind"),
        views=len(project.views),
        points=len(project.read_points()[0]),
        width=largest.width,
        height=largest.height,
        left_out=_mapping(project.manifest.get("left_out")),
        runs=[_summarise_run(run) for run in list_runs(project)],
        outputs=[*sorted(project.renders_folder.glob("[!.]*")), *sorted(project.exports_folder.glob("[!.]*"))],
    )


def _summarise_run(run: Run) -> RunSummary:
    config, budget = run.config, str(Budget(run.config.steps, run.config.seconds))
    return RunSummary(run.name, config.method, _state(run), budget, len(config.held_out), _psnr(run), config.created)


def _state(run: Run) -> RunState:
    if not run.fits_project:
        return "outdated"
    return "finished" if run.finished else "unfinished" if run.has_model else "no model"


def _psnr(run: Run) -> float | None:
    try:
        psnr = _mapping(read_json(run.metrics_path)).get("psnr")
    except NvsError:
        return None
    return psnr if isinstance(psnr, float) else None


def _mapping(value: object) -> dict[str, Any]:
    """These parts of a project only describe it, so it opens without them."""
    return value if isinstance(value, dict) else {}
