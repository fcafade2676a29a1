"""This module spells out the commands that are suggested next, ready to paste."""

from contextlib import suppress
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


def mesh_suggestions(*words: str, project: Path | None, run: str | None) -> list[str]:
    """Return `nvs export-mesh WORDS`, or nothing if the run's method has no geometry."""
    from nvs.models.registry import make_method
    from nvs.project.directory import open_project
    from nvs.project.runs import open_run

    with suppress(NvsError):  # If the run cannot be opened, the command will say why.
        if not make_method(open_run(open_project(project), run).config.method).traits.has_geometry:
            return []
    return [suggestion("export-mesh", *words, project=project, run=run)]


def _default_run(project: Path | None) -> str | None:
    from nvs.project.directory import open_project
    from nvs.project.runs import open_run

    try:
        return open_run(open_project(project)).name
    except NvsError:  # the latest run is damaged
        return None
