"""This module spells out the commands that are suggested next, ready to paste."""

from pathlib import Path

from nvs.errors import NvsError
from nvs_cli.text import quoted


def suggestion(*words: str, project: Path | None, run: str | None = None) -> str:
    """Return `nvs WORDS`, with --project and --run only where the defaults would lead elsewhere."""
    from nvs.project.directory import locate_project

    arguments = ["nvs", *words]
    if project is not None and project.resolve() != locate_project(None).resolve():
        arguments += ["-p", str(project)]
    if run is not None and run != _default_run(project):
        arguments += ["--run", run]
    return " ".join(map(quoted, arguments))


def _default_run(project: Path | None) -> str | None:
    from nvs.project.directory import open_project
    from nvs.project.runs import open_run

    try:
        return open_run(open_project(project)).name
    except NvsError:  # the latest run is damaged
        return None
