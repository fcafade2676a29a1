"""This module defines the command `nvs render`."""

import re
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

import nvs
from nvs_cli import options
from nvs_cli.outcome import conclude, working
from nvs_cli.suggestions import mesh_suggestions, suggestion
from nvs_cli.text import counted, holes_lines


def render(
    file: options.SplatFile = None,
    path: Annotated[
        str | None,
        Option(
            "--path",
            metavar="NAME|FILE.json",
            help="orbit, spiral, interpolate or still; the photos' own: train or test; or a .json file of cameras. "
            "By default interpolate for a walk, else orbit.",
        ),
    ] = None,
    output: Annotated[
        Path | None,
        options.output(
            "An .mp4 or .gif, a folder for PNGs, or a .json to save the path. By default in renders/.", "FILE|DIR"
        ),
    ] = None,
    channel: Annotated[
        str, Option("--channel", metavar="NAME", help="rgb, depth, normal, alpha, or raw-depth for .npy arrays.")
    ] = "rgb",
    background: Annotated[
        str | None,
        Option(
            "--background", metavar="COLOUR", help="Such as white or '#f4f0e8'; or transparent, for PNGs with alpha."
        ),
    ] = None,
    object: options.OnlyObject = False,
    size: Annotated[str | None, Option("--size", metavar="WxH", help="By default the photos' size.")] = None,
    frames: Annotated[int | None, Option("--frames", metavar="N", help="By default it follows the path.")] = None,
    duration: Annotated[str | None, Option("--duration", metavar="8s", help="By default it follows the path.")] = None,
    fps: Annotated[float | None, Option("--fps", metavar="N", help="Frames a second. By default 30.")] = None,
    radius: Annotated[
        float | None, Option("--radius", metavar="X", help="Orbit at this many times the usual distance.")
    ] = None,
    height: Annotated[
        float | None,
        Option("--height", metavar="X", help="Raise the orbit by this share of its distance, or lower it."),
    ] = None,
    time: Annotated[
        str | None,
        Option("--time", metavar="T|FROM:TO", help="In a scene that moves. By default the path's own, or a sweep."),
    ] = None,
    appearance: Annotated[
        list[str] | None,
        Option(
            "--appearance", metavar="PHOTO", help="For nerf-w: that photo's light. Repeat it to pass among several."
        ),
    ] = None,
    blend: Annotated[
        float | None, Option("--blend", metavar="X", help="Stay between those appearances: 0 is the first, 1 the last.")
    ] = None,
    focus: Annotated[
        float | None, Option("--focus", metavar="DEPTH", help="For light-field: the depth of the focal plane.")
    ] = None,
    aperture: Annotated[
        float | None, Option("--aperture", metavar="X", help="For light-field: from 0, a pinhole, to 1, all photos.")
    ] = None,
    path_frame: Annotated[
        str | None,
        Option(
            "--path-frame",
            metavar="NAME|FILE",
            help="A path file's coordinates: project, source, or the transforms.json that nerfstudio trained on.",
        ),
    ] = None,
    dataparser: Annotated[
        Path | None,
        Option(
            "--dataparser",
            metavar="FILE",
            readable=False,
            help="dataparser_transforms.json, for a path from or for nerfstudio's viewer.",
        ),
    ] = None,
    up: options.FileUp = None,
    crop: options.Crop = True,
    force: options.Overwrite = False,
    project: options.Project = None,
    run: options.Run = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Render a video or pictures along a camera path."""
    arguments = options.forwarded(
        locals(), size=None if size is None else _parse_size(size), time=None if time is None else _parse_times(time)
    )
    with working(as_json):
        result = nvs.render(**arguments)
    lines = [f"Wrote {result.output}: {counted(result.frames, 'frame')} of {result.width}x{result.height}."]
    only = ["--object"] * object
    lines += holes_lines(result.holes)
    if result.output.suffix.lower() == ".json" and dataparser is None and path_frame in (None, "project"):
        shown = [] if file is None else [str(file), *(["--up", up] if up else [])]
        then = [suggestion("render", *shown, "--path", str(result.output), *only, project=project, run=result.run)]
    else:
        then = [] if result.run is None else mesh_suggestions(*only, project=project, run=result.run)
    conclude(result, as_json, lines, then)


def _parse_size(size: str) -> tuple[int, int]:
    if sides := re.fullmatch(r"(\d{1,9})[xX](\d{1,9})", size):
        return int(sides[1]), int(sides[2])
    raise BadParameter(f"{size!r} is not a width and a height, such as 1280x720.", param_hint="--size")


def _parse_times(text: str) -> tuple[float, float]:
    first, colon, last = text.partition(":")
    try:
        return float(first), float(last if colon else first)
    except ValueError:
        raise BadParameter(
            f"{text!r} is not a time, such as 0.5, or two, such as 0:0.5.", param_hint="--time"
        ) from None
