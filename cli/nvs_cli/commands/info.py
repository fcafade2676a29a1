"""This module defines the command `nvs info`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import nvs
from nvs.progress import duration
from nvs_cli import options
from nvs_cli.outcome import conclude, working
from nvs_cli.suggestions import mesh_suggestions, suggestion
from nvs_cli.text import counted, table

if TYPE_CHECKING:
    from nvs.api.info import InfoResult, ProjectSummary, RunSummary

_MAX_LEFT_OUT = 10


def info(
    curves: Annotated[
        Path | None, Option("--curves", metavar="FILE.png", readable=False, help="Draw all runs' loss and PSNR curves.")
    ] = None,
    force: options.Overwrite = False,
    project: options.Project = None,
    as_json: options.Json = False,
) -> None:
    """Show what the project holds and what this machine can do."""
    with working(as_json):
        result = nvs.info(project=project, curves=curves, force=force)
    held = ["There is no project here."] if result.project is None else _project_lines(result.project)
    wrote = [] if result.curves is None else [f"Wrote {result.curves}"]
    conclude(result, as_json, [*_machine_lines(result), *held, *wrote], _next_commands(result.project))


def _machine_lines(result: "InfoResult") -> Iterator[str]:
    machine = result.machine
    triton = "no Triton" if machine.triton_version is None else f"Triton {machine.triton_version}"
    yield f"nvs {result.version}, with PyTorch {machine.torch_version} and {triton}"
    yield f"  cpu       {counted(machine.cpu_threads, 'thread')}"
    for gpu in machine.gpus:
        yield f"  {gpu.device:8}  {gpu.name}, {gpu.memory_bytes / 2**30:.0f} GiB"
    verdict = "The GPU is in use." if machine.gpu_in_use else "No GPU is in use."
    yield f"  {verdict} {machine.why_no_gpu or ''}".rstrip()


def _project_lines(project: "ProjectSummary") -> Iterator[str]:
    yield f"Project {project.root}"
    if project.source is not None:
        yield f"  source    {project.source} ({project.kind})"
    poses = "" if project.has_poses else ", without poses"
    yield f"  views     {project.views:,}, of up to {project.width}x{project.height}{poses}"
    yield f"  points    {project.points:,}"
    yield f"  scale     {project.scale or 'none, so lengths have no unit; `nvs scale` gives one'}"
    for name, reason in list(project.left_out.items())[:_MAX_LEFT_OUT]:
        yield f"  left out  {name}: {reason}"
    if len(project.left_out) > _MAX_LEFT_OUT:
        yield f"  left out  {len(project.left_out) - _MAX_LEFT_OUT} more, which --json lists"
    for path in project.outputs:
        yield f"  output    {path}"
    if project.runs:
        yield "Runs"
        yield from (f"  {line}" for line in table([_run_cells(run) for run in project.runs]))
    if any(run.state == "outdated" for run in project.runs):
        yield "  An outdated run was trained before the cameras changed."
    for run in project.runs:
        if run.state == "damaged":
            yield f"  The model of {run.name} cannot be read. Restore it, or train again."
        elif run.scores_outdated and run.state in ("finished", "unfinished"):
            yield f"  The scores of {run.name} were of an earlier model or of other pictures. Run `nvs eval` again."
    for name, cause in project.damaged_runs.items():
        yield f"  The run {name} cannot be opened. {cause}"


def _run_cells(run: "RunSummary") -> dict[str, str]:
    def shown(value: float | None, style: str) -> str:
        return "" if value is None else format(value, style)

    return {
        "run": run.name,
        "method": run.method,
        "state": run.state,
        "budget": run.budget,
        "steps": shown(run.steps, ","),
        "time": "" if run.seconds is None else duration(run.seconds),
        "MB": shown(run.model_bytes and run.model_bytes / 1e6, ".1f"),
        "splats": shown(run.counts.get("splats"), ","),
        "held out": str(run.held_out),
        "PSNR": shown(run.psnr, ".2f")
        + " (train)" * (run.psnr is not None and not run.held_out)
        + " (half)" * run.right_half,
        "SSIM": shown(run.ssim, ".3f"),
        "LPIPS": shown(run.lpips, ".3f"),
    }


def _next_commands(project: "ProjectSummary | None") -> list[str]:
    if project is None:
        return ["nvs process PHOTOS", "nvs demo"]
    runs = [run for run in project.runs if run.state != "outdated"]
    if not runs or runs[-1].state == "damaged":
        return [suggestion("train", project=project.root)]
    if runs[-1].state != "finished":
        return [suggestion("train", "--resume", project=project.root)]
    root, name = project.root, runs[-1].name
    return [suggestion("render", project=root, run=name), *mesh_suggestions(project=root, run=name)]
