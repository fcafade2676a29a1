"""This module defines the command `nvs export-splats`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import nvs
from nvs_cli import options
from nvs_cli.outcome import conclude, working
from nvs_cli.suggestions import suggestion
from nvs_cli.text import counted


def export_splats(
    output: Annotated[
        Path | None,
        options.output(
            "A .ply, .splat or .spz file, or an .html page. By default the project's exports/RUN-splats.ply."
        ),
    ] = None,
    frame: options.Frame = "upright",
    bounds: options.Bounds = None,
    crop: options.Crop = True,
    bake: Annotated[
        bool, Option("--bake/--no-bake", help="Bake anti-aliasing into the opacities, for viewers that have none.")
    ] = True,
    force: options.Overwrite = False,
    project: options.Project = None,
    run: options.Run = None,
    as_json: options.Json = False,
) -> None:
    """Write the model's splats for other viewers, or as a web page."""
    arguments = options.forwarded(locals(), bounds=options.corners(bounds))
    with working(as_json):
        result = nvs.export_splats(**arguments)
    lines = [f"Wrote {result.output}: {counted(result.splats, 'splat')}, {result.bytes / 1e6:.1f} MB."]
    if result.offset is not None:
        lines.append(f"Add {result.offset} to its positions for the source's coordinates. The file says so too.")
    if result.output.suffix.lower() == ".html":
        lines.append("Open it in a browser. It needs no network and no other file.")
        conclude(result, as_json, lines, [suggestion("info", project=project)])
    else:
        conclude(result, as_json, lines, [suggestion("view", str(result.output), project=None)])
