"""This module declares the options that several commands share.

Values are checked by the functions that the commands call, so that Python callers get the same messages. For the same
reason paths have `readable=False`, which only turns typer's own check off.
"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from nvs.errors import NvsError

Project = Annotated[
    Path | None,
    Option(
        "--project",
        "-p",
        metavar="DIR",
        readable=False,
        help="The project. By default the current folder if it is one, else ./nvs-project.",
    ),
]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object; all else goes to stderr.")]
Device = Annotated[str, Option("--device", metavar="auto|cpu|cuda[:N]", help="Where to compute.")]
Run = Annotated[str | None, Option("--run", metavar="RUN", help="The run whose model to use. By default the latest.")]

Source = Annotated[
    Path,
    Argument(
        metavar="SOURCE",
        readable=False,
        help="A folder of photos or a video; a posed dataset or a scanning app's export; or a .zip of one.",
    ),
]
MaxSize = Annotated[int, Option("--max-size", metavar="PX", help="Shrink larger pictures to this long side.")]
Masks = Annotated[
    Path | None,
    Option("--masks", metavar="DIR", readable=False, help="Masks named like the pictures; black is ignored."),
]
ObjectMasks = Annotated[
    Path | None,
    Option("--object-masks", metavar="DIR", readable=False, help="A mask for each picture; black is empty space."),
]
ObjectWeights = Annotated[
    str | None,
    Option("--object-weights", metavar="NAME|DIR", help="The SAM 2 that makes object masks: a hub name or a folder."),
]
Lens = Annotated[
    str | None,
    Option(
        "--lens",
        metavar="KIND",
        help="perspective, fisheye or equirectangular. By default panoramas are recognised, and the rest perspective.",
    ),
]
Up = Annotated[
    str | None,
    Option(
        "--up",
        metavar="AXIS",
        help="Which way is up: z, -y, 0,1,1 and so on, in a posed source's frame or else as cameras.png shows without "
        "it; or the cameras' top, or their back if they look straight down.",
    ),
]
VideoFrames = Annotated[
    int | None, Option("--frames", metavar="N", help="How many to take from a video. By default it follows the motion.")
]
Exclude = Annotated[
    list[str] | None,
    Option("--exclude", metavar="NAME", help="Leave out this photo, or those that a wildcard names. May be repeated."),
]
StoreGps = Annotated[
    bool, Option("--gps", help="Store the place on Earth in the project. By default GPS gives only scale and north.")
]
Force = Annotated[
    bool, Option("--force", help="Replace an existing project's pictures and cameras. Its runs and outputs are kept.")
]
Overwrite = Annotated[
    bool, Option("--force", help="Replace files that nvs did not write, or that have been changed since.")
]

Time = Annotated[str | None, Option("--time", metavar="90s|5m", help="How long to train.")]
Steps = Annotated[int | None, Option("--steps", metavar="N", help="How many steps to train, in place of --time.")]
Size = Annotated[
    str | None,
    Option("--size", metavar="small|paper", help="A published method's size. By default it suits the budget."),
]
Seed = Annotated[
    int | None, Option("--seed", metavar="N", help="By default 0. With --steps, a run repeats exactly on the CPU.")
]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change a setting; repeat it for more. See `nvs methods NAME`."),
]
Gpus = Annotated[
    int | None, Option("--gpus", metavar="N", help="Train on this many GPUs; with --device cpu, in as many processes.")
]
Batch = Annotated[
    int | None, Option("--batch", metavar="N", help="Steps that are taken at once. By default one for each process.")
]
Holdout = Annotated[
    int | None, Option("--holdout", metavar="N", help="Keep every Nth photo out of training, for `nvs eval`.")
]

SplatFile = Annotated[
    Path | None,
    Argument(
        metavar="[FILE]", readable=False, help="A splat file, such as a .ply or .sog, in place of a project's model."
    ),
]
FileUp = Annotated[
    str | None, Option("--up", metavar="AXIS", help="FILE's up: z, y, -y and so on. By default what it states.")
]
Host = Annotated[
    str,
    Option(
        "--host",
        metavar="ADDRESS",
        help="Where the viewer listens. 0.0.0.0 lets in other machines that have its address.",
    ),
]
Port = Annotated[int, Option("--port", metavar="N", help="The viewer's port, or the next that is free.")]

Frame = Annotated[
    str, Option("--frame", metavar="upright|source", help="source keeps a posed input's own coordinates.")
]
Bounds = Annotated[
    str | None,
    Option(
        "--bounds",
        metavar="X0,Y0,Z0,X1,Y1,Z1",
        help="Keep only this box: two corners in the project frame, or in the source's with --frame source.",
    ),
]
Stereo = Annotated[
    bool, Option("--stereo/--no-stereo", help="Check the model's depth against the photos, or take it as it is.")
]
Crop = Annotated[bool, Option("--crop/--no-crop", help="Keep only what was cropped to, and not erased, in `nvs view`.")]
OnlyObject = Annotated[
    bool, Option("--object", help="Keep only the subject, without what it stands on. A crop box chooses among several.")
]
Resolution = Annotated[
    int | None,
    Option("--resolution", metavar="N", help="Voxels along the longest side. By default it follows the photos."),
]
SceneTime = Annotated[float | None, Option("--time", metavar="T", help="In a scene that moves. By default its first.")]
ExportGps = Annotated[
    bool, Option("--gps", help="State in the file where on Earth its origin is. It needs `nvs process --gps`.")
]

Fill = Annotated[
    bool | None,
    Option(
        "--fill/--no-fill",
        help="Flatten planes and bridge gaps, or keep to what is measured, which is the default for maps and LAS.",
    ),
]
Crs = Annotated[
    str | None,
    Option(
        "--crs",
        metavar="EPSG:N|local",
        help="A projected coordinate system. By default UTM, after `nvs process --gps`. local gives no place away.",
    ),
]


def output(description: str, metavar: str = "FILE") -> Any:
    return Option("--output", "-o", metavar=metavar, readable=False, help=description)


def forwarded(parameters: dict[str, Any], **parsed: Any) -> dict[str, Any]:
    """Turn a command's `locals()`, taken before it assigns any, into the arguments of the function of its name."""
    return {name: value for name, value in parameters.items() if name != "as_json"} | parsed


def by_key(assignments: list[str] | None) -> dict[str, str]:
    """Parse the values of --set."""
    values: dict[str, str] = {}
    for key, equals, value in (each.partition("=") for each in assignments or ()):
        if not equals or key.strip() in values:
            raise NvsError(f"--set {key!r} {'is given twice' if equals else 'has no value'}. Give KEY=VALUE once.")
        values[key.strip()] = value
    return values


def corners(bounds: str | None) -> tuple[float, ...] | None:
    """Parse the numbers of --bounds."""
    try:
        return None if bounds is None else tuple(map(float, bounds.split(",")))
    except ValueError:
        raise BadParameter("it must be six numbers with commas between them", param_hint="--bounds") from None
