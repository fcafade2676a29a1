"""This module defines the command `nvs scale`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import nvs
from nvs.geometry.units import format_length
from nvs_cli import options
from nvs_cli.outcome import conclude, working
from nvs_cli.suggestions import mesh_suggestions, suggestion
from nvs_cli.text import counted

if TYPE_CHECKING:
    from nvs.api.scale import ScaleResult


def scale(
    object_height: Annotated[
        str | None, Option("--object-height", metavar="56mm", help="The true height of what --object keeps.")
    ] = None,
    bounds: Annotated[
        str | None,
        Option("--bounds", metavar="X0,Y0,Z0,X1,Y1,Z1", help="A box in the project frame that chooses that object."),
    ] = None,
    crop: options.Crop = True,
    distance: Annotated[
        str | None, Option("--distance", metavar="12cm", help="The true distance from --start to --end.")
    ] = None,
    start: Annotated[
        list[str] | None,
        Option(
            "--start",
            metavar="PHOTO:X,Y",
            help="A pixel of a picture in the project's images/, or of the original photo at that path. "
            "Repeat it for the same place in other photos, which is more exact.",
        ),
    ] = None,
    end: Annotated[
        list[str] | None,
        Option("--end", metavar="PHOTO:X,Y", help="The other place. Without --distance, the two are only measured."),
    ] = None,
    markers: Annotated[
        str | None, Option("--markers", metavar="28mm", help="The side of the printed ArUco markers' black squares.")
    ] = None,
    sheet: Annotated[
        Path | None, Option("--sheet", metavar="FILE.pdf", readable=False, help="Write a page of markers to print.")
    ] = None,
    clear: Annotated[bool, Option("--clear", help="Remove the stored scale.")] = False,
    force: options.Overwrite = False,
    project: options.Project = None,
    run: options.Run = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Give the project its true size, or show its scale."""
    arguments = options.forwarded(locals(), bounds=options.corners(bounds))
    with working(as_json):
        result = nvs.scale(**arguments)
    if sheet is not None:
        lines = [f"Wrote {sheet}. Print it at actual size, stand the object on it, and take the photos."]
        then = [suggestion("run", "PHOTOS", "--object", project=project)]
    elif result.scale is None:
        lines = list(_describe(result))
        ways = ["--object-height", "LENGTH"], ["--distance", "LENGTH", "--start", "PHOTO:X,Y", "--end", "PHOTO:X,Y"]
        then = [suggestion("scale", *way, project=project) for way in (*ways, ["--markers", "LENGTH"])]
    else:
        lines = list(_describe(result))
        same = ["--object", *[f"--bounds={bounds}"] * (bounds is not None), *["--no-crop"] * (not crop)]
        then = mesh_suggestions(*same * (object_height is not None), project=project, run=run)
    conclude(result, as_json, lines, then)


def _describe(result: "ScaleResult") -> Iterator[str]:
    metres = result.scale.metres_per_unit if result.scale else None
    if result.scale is None:
        yield "The project has no scale, so its lengths have no unit."
    else:
        yield f"Wrote {result.output}: {result.scale}." if result.output else f"In this project, {result.scale}."
    if result.markers is not None:
        yield f"It rests on {counted(result.markers, 'marker')}."
    if result.size is not None:
        yield f"The object measures {format_length(result.size, metres)}."
    if result.length is not None and result.length_error is not None:
        length, error = format_length(result.length, metres), format_length(result.length_error, metres)
        yield f"The places are {length} apart, with a standard error of {error}. Check them in {result.preview}."
