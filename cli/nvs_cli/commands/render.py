"""`nvs render`"""

import re
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

import nvs
from nvs_cli import options
from nvs_cli.outcome import conclude, working
from nvs_cli.suggestions import suggestion
from nvs_cli.text import counted


def render(
    path: Annotated[
        str, Option("--path", metavar="NAME", help="orbit, spiral or interpolate; or the photos' own: train or test.")
    ] = "orbit",
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="FILE.mp4|DIR",
            readable=False,
            help="A video, or a folder for PNGs. By default in the project's renders/.",
        ),
    ] = None,
    channel: Annotated[str, Option("--channel", metavar="NAME", help="rgb, depth, normal or alpha.")] = "rgb",
    size: Annotated[str | None, Option("--size", metavar="WxH", help="By default the photos' size.")] = None,
    frames: Annotated[int | None, Option("--frames", metavar="N", help="By default it follows the path.")] = None,
    project: options.Project = None,
    run: options.Run = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Render a video or pictures along a camera path."""
    sides = None if size is None else _parse_size(size)
    with working(as_json):
        result = nvs.render(
            project=project,
            run=run,
            device=device,
            path=path,
            output=output,
            channel=channel,
            size=sides,
            frames=frames,
        )
    lines = [f"Wrote {result.output}: {counted(result.frames, 'frame')} of {result.width}x{result.height}."]
    conclude(result, as_json, lines, [suggestion("export-mesh", project=project, run=result.run)])


def _parse_size(size: str) -> tuple[int, int]:
    if sides := re.fullmatch(r"(\d{1,9})[xX](\d{1,9})", size):
        return int(sides[1]), int(sides[2])
    raise BadParameter(f"{size!r} is not a width and a height, such as 1280x720.", param_hint="--size")
