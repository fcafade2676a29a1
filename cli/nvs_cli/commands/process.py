"""This module defines the command `nvs process`."""

from typing import Annotated

from typer import Option

import nvs
from nvs_cli import options
from nvs_cli.outcome import conclude, working
from nvs_cli.suggestions import suggestion
from nvs_cli.text import counted


def process(
    source: options.Source,
    max_size: options.MaxSize = 1600,
    masks: options.Masks = None,
    object_masks: options.ObjectMasks = None,
    object: Annotated[
        bool, Option("--object", help="Make object masks with SAM 2.1: for a turntable, or an object turned over.")
    ] = False,
    object_weights: options.ObjectWeights = None,
    lens: options.Lens = None,
    up: options.Up = None,
    frames: options.VideoFrames = None,
    poses: Annotated[
        bool, Option("--poses/--no-poses", help="Without poses, `nvs train` finds them, for photos that face one way.")
    ] = True,
    fov: Annotated[
        float | None,
        Option("--fov", metavar="DEGREES", help="With --no-poses: across the long side. By default from EXIF."),
    ] = None,
    exclude: options.Exclude = None,
    split: Annotated[
        str | None,
        Option("--split", metavar="NAME", help="DTU's sparse-view protocol: dtu-1, dtu-3, dtu-6 or dtu-9 input views."),
    ] = None,
    gps: options.StoreGps = False,
    force: options.Force = False,
    project: options.Project = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Estimate or import camera poses, and make a project.

    If it is interrupted, the same command goes on from the last stage that was finished.
    """
    with working(as_json):
        result = nvs.process(**options.forwarded(locals()))
    facts = [
        f"{counted(result.views, 'view')} of up to {result.width}x{result.height}",
        counted(result.points, "point") if result.has_poses else "no poses",
    ]
    if result.reprojection_error is not None:
        facts.append(f"a reprojection error of {result.reprojection_error:.2f} px")
    if result.in_metres:
        facts.append("in metres")
    if result.left_out:
        facts.append(f"{counted(len(result.left_out), 'file')} left out")
    lines = [f"Wrote the project {result.project}: {', '.join(facts)}.", f"{result.overview} shows the cameras."]
    if result.contact_sheet:
        lines.append(f"{result.contact_sheet} shows the object masks. Check them before you train.")
    if result.left_out:
        lines.append(f"{result.report} lists what was left out, and what to do about it.")
    conclude(result, as_json, lines, [suggestion("train", project=result.project)])
