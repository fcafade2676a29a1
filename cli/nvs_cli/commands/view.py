"""This module defines the command `nvs view`."""

from typing import Annotated

from typer import Option

import nvs
from nvs_cli import options
from nvs_cli.outcome import conclude, working
from nvs_cli.suggestions import mesh_suggestions, suggestion


def view(
    file: options.SplatFile = None,
    up: options.FileUp = None,
    host: options.Host = "127.0.0.1",
    port: options.Port = 8080,
    browser: Annotated[bool, Option("--browser/--no-browser", help="Open the page in the default browser.")] = True,
    project: options.Project = None,
    run: options.Run = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Look round the scene in a browser, crop, erase floaters, measure, and set a path. Ctrl-C ends it."""
    with working(as_json):
        result = nvs.view(**options.forwarded(locals()))
    lines = [f"Wrote {path}" for path in result.paths]
    if result.crop is not None:
        lines.append(f"Exports and renders keep only what {result.crop} selects.")
    path_words = ["--path", str(result.paths[-1])] if result.paths else []
    if file is not None:
        then = [suggestion("render", str(file), *path_words, *(["--up", up] if up else []), project=None)]
    elif result.run is None:
        then = [suggestion("train", project=project)]
    else:
        then = [suggestion("render", *path_words, project=project, run=result.run)]
        then += mesh_suggestions(project=project, run=result.run)
    conclude(result, as_json, lines, then)
