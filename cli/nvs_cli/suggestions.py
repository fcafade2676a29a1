"""The commands that are suggested next, ready to paste."""

from pathlib import Path

from nvs_cli.text import quoted


def suggestion(*words: str, project: Path | None, run: str | None = None) -> str:
    """`nvs WORDS`, with --project and --run only where the defaults would lead elsewhere."""
    from nvs.project.directory import locate_project, open_project
    from nvs.project.runs import open_run

    arguments = ["nvs", *words]
    if project is not None and project.resolve() != locate_project(None).resolve():
        arguments += ["-p", str(project)]
    if run is not None and run != open_run(open_project(project)).name:
        arguments += ["--run", run]
    return " ".join(map(quoted, arguments))
