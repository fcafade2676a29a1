"""`nvs export-mesh`"""

from pathlib import Path
from typing import Annotated

from typer import Option

import nvs
from nvs_cli import options
from nvs_cli.outcome import conclude, working
from nvs_cli.suggestions import suggestion


def export_mesh(
    method: Annotated[
        str,
        Option(
            "--method", metavar="NAME", help="tsdf fuses the model's depth maps; marching-cubes follows its density."
        ),
    ] = "tsdf",
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            readable=False,
            help="A .glb, .obj or .ply file. By default the project's exports/RUN.glb.",
        ),
    ] = None,
    resolution: Annotated[
        int | None,
        Option("--resolution", metavar="N", help="Voxels along the longest side. By default it follows the photos."),
    ] = None,
    level: Annotated[
        float | None,
        Option(
            "--level",
            metavar="X",
            help="The density that marching-cubes follows. By default the one that best fits rendered depth.",
        ),
    ] = None,
    frame: Annotated[
        str, Option("--frame", metavar="upright|source", help="source keeps a posed input's own coordinates.")
    ] = "upright",
    gps: Annotated[
        bool, Option("--gps", help="State in the file where on Earth its origin is, if the photos' GPS placed it.")
    ] = False,
    project: options.Project = None,
    run: options.Run = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Write the model's surface as a coloured mesh."""
    with working(as_json):
        result = nvs.export_mesh(
            project=project,
            run=run,
            device=device,
            method=method,
            output=output,
            resolution=resolution,
            level=level,
            frame=frame,
            gps=gps,
        )
    at_level = "" if result.level is None else f" and level {result.level:g}"
    lines = [
        f"Wrote {result.output}: {result.faces:,} faces and {result.vertices:,} vertices, "
        f"at resolution {result.resolution}{at_level}.",
        "Open it in Blender or any other mesh viewer.",
    ]
    conclude(result, as_json, lines, [suggestion("info", project=project)])
