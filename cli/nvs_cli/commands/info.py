"""`nvs info`"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import nvs
from nvs_cli import options
from nvs_cli.outcome import conclude, working
from nvs_cli.suggestions import suggestion
from nvs_cli.text import counted

if TYPE_CHECKING:
    from nvs.api.info import InfoResult, ProjectSummary, RunSummary

_MOST_LEFT_OUT = 10


def info(project: options.Project = None, as_json: options.Json = False) -> None:
    """Show what the project holds and what this machine can do."""
    with working(as_json):
        result = nvs.info(project=project)
    held = ["There is no project here."] if result.project is None else _project_lines(result.project)
    conclude(result, as_json, [*_machine_lines(result), *held], _next_commands(result.project))


def _machine_lines(result: "InfoResult") -> Iterator[str]:
    machine = result.machine
    triton = "no Triton" if machine.triton_version is None else f"Triton {machine.triton_version}"
    yield f"nvs {result.version}, with PyTorch {machine.torch_version} and {triton}"
    yield f"  cpu       {counted(machine.cpu_threads, 'thread')}"
    for gpu in machine.gpus:
        yield f"  {gpu.device:8}  {gpu.name}, {gpu.memory_bytes / 2**30:.0f} GiB"
    yield "  The GPU is in use." if machine.gpu_in_use else f"  No GPU is in use. {machine.why_no_gpu}"


def _project_lines(project: "ProjectSummary") -> Iterator[str]:
    yield f"Project {project.root}"
    if project.source is not None:
        yield f"  source    {project.source} ({project.kind})"
    yield f"  views     {project.views:,}, of up to {project.width}x{project.height}"
    yield f"  points    {project.points:,}"
    for name, reason in list(project.left_out.items())[:_MOST_LEFT_OUT]:
        yield f"  left out  {name}: {reason}"
    if len(project.left_out) > _MOST_LEFT_OUT:
        yield f"  left out  {len(project.left_out) - _MOST_LEFT_OUT} more, which --json lists"
    for run in project.runs:
        yield f"  run       {run.name}: {', '.join(_run_facts(run))}"
    for path in project.outputs:
        yield f"  output    {path}"


def _run_facts(run: "RunSummary") -> Iterator[str]:
    yield "trained before the cameras changed" if run.state == "outdated" else run.state
    yield f"{run.method} for {run.budget}"
    if run.held_out:
        yield f"{counted(run.held_out, 'view')} held out"
    if run.psnr is not None:
        yield f"{run.psnr:.2f} dB on {'those' if run.held_out else 'its training views'}"


def _next_commands(project: "ProjectSummary | None") -> list[str]:
    if project is None:
        return ["nvs process PHOTOS", "nvs demo"]
    runs = [run for run in project.runs if run.state != "outdated"]
    if not runs:
        return [suggestion("train", project=project.root)]
    if runs[-1].state != "finished":
        return [suggestion("train", "--resume", project=project.root)]
    return [suggestion(*words, project=project.root) for words in (["render", "--path", "orbit"], ["export-mesh"])]
